"""Presents views as rows.slang takes them: rows along the last axis, of a plain or a quantised type."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import ceil_div
from convolt.backends.gpu.selectors.operands import (
    GATHER,
    OCTET,
    VECTOR,
    has_aligned_octets,
    operand,
    type_code,
)
from convolt.formats.dtypes import I32
from convolt.graph.view import View, merge_axes

# In the order of BlockType in blocks.slang.
ENCODED = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "pq2_0", "ptq1_0")
DECODED = (
    *ENCODED,
    *("q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4", "tq1_0", "tq2_0", "q1_0", "q2_0"),
)

POSITION_AXES = 4
_ALIGNMENT = 16
_MAX_LAUNCHES = 256


def as_channels(view: View) -> View:
    """Rearranges `[*positions, row]` into the five axes of operands.py, with the row as the channels."""
    return view.unsqueezed(0, POSITION_AXES + 1 - len(view.shape)).permuted((0, 4, 1, 2, 3))


def row_format(view: View) -> int:
    dtype = view.dtype
    if not dtype.is_blocked:
        return type_code(view) | (VECTOR if has_aligned_octets(view, len(view.shape) - 1) else GATHER)
    if dtype.name not in DECODED:
        raise Refusal(f"there is no GPU decoder for {dtype}")
    number = DECODED.index(dtype.name) + 1
    return VECTOR | number << 4 | dtype.block_size // OCTET << 9 | dtype.block_bytes << 15


def in_units(view: View, elements: int) -> int:
    """Converts a stride to the unit of rows.slang, which is bytes for a block type and else elements."""
    return view.dtype.nbytes(elements) if view.dtype.is_blocked else elements


def rows(view: View, reach: View | None = None) -> dict[str, Any]:
    """Returns the fields that rows.slang reads a view by.

    `reach` is all that the kernel may touch, where that is more than the view.
    """
    first, end = (reach or view).byte_range
    first -= first % _ALIGNMENT
    dtype = I32 if view.dtype.is_blocked else view.dtype
    size = dtype.block_bytes
    window = View(view.storage, dtype, (ceil_div(end - first, size),), (1,), first // size)
    in_place = replace(view, strides=tuple(in_units(view, stride) for stride in view.strides))
    return {
        "operand": operand(as_channels(in_place)) | {"address": window},
        "start": (view.byte_offset - first) // (1 if view.dtype.is_blocked else size),
        "length": view.shape[-1],
    }


def merge_positions(views: Sequence[View]) -> list[View]:
    """Merges the axes before the rows as far as possible, in views that differ at most in row length."""
    merged = merge_axes([replace(view, shape=view.shape[:-1], strides=view.strides[:-1]) for view in views])
    return [
        replace(view, shape=(*outer.shape, view.shape[-1]), strides=(*outer.strides, view.strides[-1]))
        for view, outer in zip(views, merged, strict=True)
    ]


def pieces(views: Sequence[View]) -> Iterator[list[View]]:
    """Yields each launch's views, with exactly four axes before the rows. The last two are never cut."""
    shape = views[0].shape
    by_length = sorted(range(len(shape) - 2), key=shape.__getitem__)
    cut = by_length[: max(len(shape) - 1 - POSITION_AXES, 0)]
    if math.prod(shape[axis] for axis in cut) > _MAX_LAUNCHES:
        raise Refusal(f"{len(shape)} unmergeable axes would take too many launches")
    kept = [axis for axis in range(len(shape)) if axis not in cut]
    for indices in itertools.product(*(range(shape[axis]) for axis in cut)):
        piece = list(views)
        for axis, index in zip(cut, indices, strict=True):
            piece = [view.sliced(axis, index, 1) for view in piece]
        yield [view.permuted(kept).unsqueezed(0, POSITION_AXES + 1 - len(kept)) for view in piece]
