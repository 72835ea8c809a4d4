"""Holds the checks that several shape rules share."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from convolt.errors import UsageError
from convolt.formats.dtypes import BF16, F16, F32, DType
from convolt.graph.node import Node, Shape

FLOATS = (F32, F16, BF16)

_broadcast = functools.lru_cache(1024)(np.broadcast_shapes)  # networks repeat their shapes


def require(condition: bool, op: str, problem: str) -> None:
    if not condition:
        raise UsageError(f"{op}: {problem}")


def require_floats(op: str, *nodes: Node) -> None:
    for node in nodes:
        if node.dtype not in FLOATS:
            raise UsageError(f"{op}: needs f32, f16 or bf16, not {node.dtype}; cast it first")


def require_whole_blocks(op: str, shape: Shape, dtype: DType) -> None:
    whole = not dtype.is_blocked or (len(shape) > 0 and shape[-1] % dtype.block_size == 0)
    require(
        whole, op, f"{dtype} needs a last axis that is a multiple of {dtype.block_size}, not {list(shape)}"
    )


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    try:
        return _broadcast(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise UsageError(f"{op}: shapes {listed} do not broadcast") from None


def window_counts(
    op: str,
    sizes: Shape,
    kernel: Shape,
    stride: Shape,
    padding: Sequence[tuple[int, int]],
    dilation: Shape,
) -> Shape:
    """Checks a sliding window, and returns how many positions it takes along each axis."""
    require(min(kernel) > 0, op, f"the kernel size must be positive, not {list(kernel)}")
    require(min(stride) > 0, op, f"stride must be positive, not {list(stride)}")
    require(min(dilation) > 0, op, f"dilation must be positive, not {list(dilation)}")
    require(min(min(pair) for pair in padding) >= 0, op, "padding must not be negative")
    padded = [size + before + after for size, (before, after) in zip(sizes, padding, strict=True)]
    spans = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    fits = all(span <= size for span, size in zip(spans, padded, strict=True))
    require(fits, op, f"the kernel spans {spans}, more than the padded input's {padded}")
    return tuple((size - span) // step + 1 for size, span, step in zip(padded, spans, stride, strict=True))
