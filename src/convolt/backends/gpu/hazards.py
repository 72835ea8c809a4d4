"""Finds the launches that must wait for earlier ones. The others overlap with their neighbours."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from convolt.backends.base import Buffer, Launch, Places
from convolt.graph.node import Shape
from convolt.graph.view import View

# Keeps the search linear when hundreds of weights are packed, none depending on another.
_MAX_OVERLAPPING = 16
_MAX_SOLVER_WORK = 1000  # after which two views are taken to share an element

_Span = tuple[Buffer, int, int, View]  # from a view's first byte to just past its last
_Pattern = tuple[int, Shape, Shape, int]  # an element's bytes, then the shape, strides and offset


def waits(launches: Sequence[Launch], places: Places) -> list[bool]:
    """Says of each launch whether it needs a barrier before it."""

    def span(view: View) -> _Span:
        place, (start, end) = places[view.storage], view.byte_range
        return place.buffer, place.offset + start, place.offset + end, view

    # Nothing overwrites a constant that no launch here makes.
    made = {view.storage for launch in launches for view in launch.writes}
    result: list[bool] = []
    read: list[_Span] = []
    written: list[_Span] = []
    for launch in launches:
        reads = [span(view) for view in launch.reads if not view.is_constant or view.storage in made]
        writes = list(map(span, launch.writes))
        must_wait = (
            not result
            or len(written) >= _MAX_OVERLAPPING
            or bool(_overlapping(reads, written))
            or any(_overwrites(*views) for views in _overlapping(writes, read + written))
        )
        if must_wait:
            read, written = [], []
        read += reads
        written += writes
        result.append(must_wait)
    return result


def _overlapping(spans: Sequence[_Span], earlier: Sequence[_Span]) -> list[tuple[View, View]]:
    return [
        (view, other)
        for buffer, start, end, view in spans
        for other_buffer, other_start, other_end, other in earlier
        if buffer is other_buffer and start < other_end and other_start < end
    ]


def _overwrites(view: View, earlier: View) -> bool:
    """Views of one storage often interleave without touching, as the parts of a concatenation do."""
    if view.storage is not earlier.storage or view.dtype.is_blocked or earlier.dtype.is_blocked:
        return True
    return _share_bytes(*((v.dtype.block_bytes, v.shape, v.strides, v.offset) for v in (view, earlier)))


@functools.lru_cache(1024)
def _share_bytes(first: _Pattern, second: _Pattern) -> bool:
    origin = np.empty(1, np.uint8)

    def addresses(size: int, shape: Shape, strides: Shape, offset: int) -> NDArray[Any]:
        """An array that lies like the view. It is never read, so it needs no memory."""
        steps = [size * step for step in (offset, *strides)]
        return as_strided(origin, (2, *shape, size), (*steps, 1), writeable=False)[1:]

    try:
        return np.shares_memory(addresses(*first), addresses(*second), max_work=_MAX_SOLVER_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True
