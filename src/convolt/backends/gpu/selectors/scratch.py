"""Helps ops that feed the matrix product from scratch memory, a bounded chunk at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from convolt.backends.gpu.launch import KernelTarget, ceil_div
from convolt.formats.dtypes import F16, F32, DType
from convolt.graph.node import Shape
from convolt.graph.view import View

# In one scratch tensor. Chunks follow each other, so the memory planner gives them the same bytes.
SCRATCH_BYTES = 2**26

Chunk = tuple[range, ...]


def operand_type(target: KernelTarget) -> DType:
    """Returns the type that the matrix product would round its operands to anyway."""
    return F16 if target.usable("matmul_gemm") else F32


def chunks(shape: Shape, bytes_each: int) -> Iterator[Chunk]:
    """Covers `shape` with boxes that fit the scratch memory, unless one position alone does not."""
    most, cuts = max(SCRATCH_BYTES // bytes_each, 1), []
    for axis, length in enumerate(shape):
        pieces = ceil_div(length, max(most // math.prod(shape[axis + 1 :]), 1))
        size = ceil_div(length, pieces)
        cuts.append([range(start, min(start + size, length)) for start in range(0, length, size)])
    return itertools.product(*cuts)


def part(view: View, chunk: Chunk) -> View:
    """Returns the view with its leading axes cut to a chunk."""
    for axis, kept in enumerate(chunk):
        view = view.sliced(axis, kept.start, len(kept))
    return view
