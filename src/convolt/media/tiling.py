"""Runs a function over a large picture in overlapping tiles, all of one size.

Along each axis:

    window 0   |--------- kept ---------~~~~~~|-halo-|
    window 1                    |-halo-|~~~~~~--------- kept ---------|
                                         fade

A halo gives the function context and is thrown away. Windows never reach outside the picture, so its
edges look to the function as they would untiled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from convolt.media.picture import Pixels

_SIZES_PER_TILE = 16


class Geometry(NamedTuple):
    """What tiling must know of a function. Lengths are in input pixels."""

    scale: int
    halo: int  # if the function sees no further than this, tiling is exact
    fade: int = 0  # hides the seams of one that does
    multiple: int = 1  # of which windows' sizes and positions must be


class Span(NamedTuple):
    window: range
    kept: range


class Tiling:
    """Cuts a picture into windows of at most `tile` pixels a side, plus halos and fades, and joins them."""

    def __init__(self, height: int, width: int, tile: int, geometry: Geometry) -> None:
        self._height, self._width, self._geometry = height, width, geometry
        self.rows, self.columns = _spans(height, tile, geometry), _spans(width, tile, geometry)

    def __len__(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def window_size(self) -> tuple[int, int]:
        return len(self.rows[0].window), len(self.columns[0].window)

    def window(self, pixels: Pixels, row: Span, column: Span) -> Pixels:
        """Cuts out one window. If rounding takes it past the picture's edge, reflection completes it."""
        inside = pixels[row.window.start : row.window.stop, column.window.start : column.window.stop]
        missing = [(0, len(row.window) - inside.shape[0]), (0, len(column.window) - inside.shape[1]), (0, 0)]
        return np.pad(inside, missing, "reflect")

    def windows(self, pixels: Pixels) -> Iterator[Pixels]:
        return (self.window(pixels, row, column) for row in self.rows for column in self.columns)

    def join(self, results: Iterator[Pixels]) -> Pixels:
        """Joins one result for each of `windows`, and holds no more than the whole and one row of them."""
        scale = self._geometry.scale
        bands = (_join(islice(results, len(self.columns)), self.columns, scale, axis=1) for _ in self.rows)
        return _join(bands, self.rows, scale, axis=0)[: self._height * scale, : self._width * scale]

    def apply(self, function: Callable[[Pixels], Pixels], pixels: Pixels) -> Pixels:
        return self.join(map(function, self.windows(pixels)))


def _spans(length: int, tile: int, geometry: Geometry) -> list[Span]:
    """Finds the fewest windows that cover `length`, each about as small as can be."""
    unit = geometry.multiple
    size, step = math.ceil(length / unit), max(tile // unit, 1)
    overlap = math.ceil((2 * geometry.halo + geometry.fade) / unit)
    count = max(math.ceil((size - overlap) / step), 1)
    window = math.ceil((size + (count - 1) * overlap) / count)
    if count > 1:  # few sizes serve all pictures, so the network is seldom compiled again
        spare = (step + overlap - window) // (granule := max(step // _SIZES_PER_TILE, 1)) * granule
        window = min(step + overlap - spare, size - count + 1)
    starts = [index * (size - window) // max(count - 1, 1) for index in range(count)]
    windows = [range(start * unit, (start + window) * unit) for start in starts]

    fade_starts = [(after.start + before.stop - geometry.fade) // 2 for before, after in pairwise(windows)]
    kept_stops = [*(start + geometry.fade for start in fade_starts), size * unit]
    return list(map(Span, windows, map(range, [0, *fade_starts], kept_stops)))


def _join(pieces: Iterable[Pixels], spans: Sequence[Span], scale: int, axis: int) -> Pixels:
    whole, filled = None, 0
    for piece, (window, kept) in zip(pieces, spans, strict=True):
        if whole is None:
            shape = list(piece.shape)
            shape[axis] = spans[-1].kept.stop * scale
            whole = np.empty(shape, piece.dtype)
        start, stop, origin = kept.start * scale, kept.stop * scale, window.start * scale
        source, target = piece.swapaxes(0, axis), whole.swapaxes(0, axis)
        target[start:filled] = _cross_fade(target[start:filled], source[start - origin : filled - origin])
        target[filled:stop] = source[filled - origin : stop - origin]
        filled = stop
    assert whole is not None
    return whole


def _cross_fade(old: Pixels, new: Pixels) -> Pixels:
    ramp = np.linspace(0, 1, len(old) + 2, dtype=np.float32)[1:-1].reshape(-1, *[1] * (old.ndim - 1))
    mixed: Pixels = old + ramp * (new.astype(np.float32) - old)
    return np.rint(mixed) if old.dtype.kind == "u" else mixed
