"""Turns views into the structs of operand.slang, epilogue.slang, sweep.slang and grid.slang.

Every view here has five axes: batch, channel, depth, row, column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import ceil_div
from convolt.formats.dtypes import BF16, F16, F32, I32
from convolt.graph.definitions.elementwise import BINARY, UNARY
from convolt.graph.node import Shape, Stage
from convolt.graph.view import View

OCTET = 8
GATHER, VECTOR, SPLAT, SCALAR = (access << 2 for access in range(4))
_TYPES = {F32: 0, F16: 1, BF16: 2, I32: 3}
_FUNCTIONS = {name: number for number, name in enumerate(UNARY + BINARY, start=1)}


class Bound(NamedTuple):
    """A struct's fields, and the specialisation constants that go with them."""

    fields: dict[str, Any]
    constants: dict[str, int]


def five_axes(view: View) -> View:
    """Gives `[N, C, *spatial]` five axes, by putting spatial axes of length 1 before those that it has."""
    return view.unsqueezed(2, 5 - len(view.shape))


def type_code(view: View) -> int:
    if view.dtype not in _TYPES:
        raise Refusal(f"this kernel takes f32, f16, bf16 and i32, not {view.dtype}")
    return _TYPES[view.dtype]


def has_aligned_octets(view: View, axis: int = 1, groups: int = 1) -> bool:
    """Says whether every octet along `axis` is whole, contiguous and 16-byte aligned."""
    return _has_aligned_octets(view.dtype.block_bytes, view.shape, view.strides, view.offset, axis, groups)


@functools.lru_cache(1024)  # every candidate for a layer asks
def _has_aligned_octets(size: int, shape: Shape, strides: Shape, offset: int, axis: int, groups: int) -> bool:
    others = (s for other, (n, s) in enumerate(zip(shape, strides, strict=True)) if other != axis and n > 1)
    whole = shape[axis] % (OCTET * groups) == 0
    return strides[axis] == 1 and whole and all(step % (16 // size) == 0 for step in (offset, *others))


def format_of(view: View, groups: int = 1) -> int:
    """Returns the code of a view's type and way of access. Octets start afresh in each of the `groups`."""
    return type_code(view) | (VECTOR if has_aligned_octets(view, groups=groups) else GATHER)


def operand(view: View) -> dict[str, Any]:
    batch, channel, *spatial = view.strides
    return {"address": view, "channelStride": channel, "strides": (batch, *spatial)}


def result(output: View, epilogue: Sequence[Stage[View]] = (), groups: int = 1) -> Bound:
    constants = {"OUTPUT_FORMAT": format_of(output, groups), "CHANNEL_STAGES": 0}
    stages = []
    for index, stage in enumerate(epilogue):
        view = stage.tensor
        if view is None:
            stages.append({"scalar": nearest_f32(stage.operand if isinstance(stage.operand, float) else 0.0)})
            access = SCALAR
        else:
            stages.append(operand(view))
            access = type_code(view) | SPLAT if view.strides[1] == 0 else format_of(view, groups)
            constants["CHANNEL_STAGES"] |= (not any((view.strides[0], *view.strides[2:]))) << index
        constants[f"STAGE_{index}"] = _FUNCTIONS[stage.function] << 4 | access
    return Bound({"output": operand(output), "stages": stages}, constants)


def nearest_f32(value: float) -> float:
    """Returns infinity for a value that rounds past the largest f32, which `struct` would refuse."""
    return math.copysign(math.inf, value) if abs(value) >= 2.0**128 - 2.0**103 else value


def divisor(value: int) -> dict[str, int]:
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": (1 << 32) * ((1 << shift) - value) // value + 1, "shift": shift}


def extent(depth: int, rows: int, columns: int) -> dict[str, Any]:
    return {"depth": divisor(depth), "rows": divisor(rows), "columns": divisor(columns)}


def sweep(output: View, source: View | None = None, near: int = 0) -> dict[str, Any]:
    """Describes a grid with a thread for each octet of `output`, in an order that suits it and `source`."""
    batch, channels, depth, rows, columns = output.shape
    octets = ceil_div(channels, OCTET)
    channels_last = [view.strides[1] == 1 for view in (output, source or output)]
    # Between layouts, a warp takes 4 octets of 8 pixels: whole 32-byte sectors on both sides.
    near = near or (octets if all(channels_last) else min(octets, 4) if any(channels_last) else 1)
    far = ceil_div(octets, near)
    return {
        "near": divisor(near),
        "far": divisor(far),
        **extent(depth, rows, columns),
        "threads": batch * depth * rows * columns * near * far,
        "channels": channels,
    }


def with_views(epilogue: Sequence[Stage[View]], views: Sequence[View]) -> tuple[Stage[View], ...]:
    """Returns the same stages over other views, one for each stage that has a tensor."""
    remaining = iter(views)
    return tuple(
        stage if stage.tensor is None else replace(stage, operand=next(remaining)) for stage in epilogue
    )
