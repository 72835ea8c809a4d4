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
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, product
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
    windows: tuple[tuple[int, int], ...] = ()  # the only heights and widths that it takes, if it has such


class Span(NamedTuple):
    window: range
    kept: range


class Tiling:
    """Cuts a picture into windows of at most `tile` pixels a side, plus halos and fades, and joins them."""

    def __init__(self, height: int, width: int, tile: int, geometry: Geometry) -> None:
        self.height, self.width, self.scale = height, width, geometry.scale
        if geometry.windows:
            rows, columns = _fixed_window(height, width, tile, geometry)
            self.rows, self.columns = (
                _fixed_spans(height, rows, geometry),
                _fixed_spans(width, columns, geometry),
            )
        else:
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
        return inside if inside.shape[:2] == self.window_size else np.pad(inside, missing, "reflect")

    def windows(self, pixels: Pixels) -> Iterator[Pixels]:
        return (self.window(pixels, row, column) for row in self.rows for column in self.columns)

    def join(self, results: Iterable[Pixels]) -> Pixels:
        """Joins one result for each of `windows`."""
        mosaic = Mosaic(self)
        for piece in results:
            mosaic.add(piece)
        return mosaic.whole()

    def apply(self, function: Callable[[Pixels], Pixels], pixels: Pixels) -> Pixels:
        return self.join(map(function, self.windows(pixels)))


class Mosaic:
    """Joins the results of a tiling's windows, given in order. It copies each once, and a lone one never."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        rows, columns = (_seats(spans, tiling.scale) for spans in (tiling.rows, tiling.columns))
        self._size = rows[-1].target.stop, columns[-1].target.stop
        self._seats = product(rows, columns)
        self._whole: Pixels | None = None

    def add(self, piece: Pixels) -> None:
        row, column = next(self._seats)
        if len(self._tiling) == 1:
            self._whole = piece
            return
        if self._whole is None:
            self._whole = np.empty((*self._size, *piece.shape[2:]), piece.dtype)
        band, kept = self._whole[row.target], piece[row.source, column.source]
        if column.target.start == 0:
            self._above = band[: row.fade].copy()  # fades into this row of tiles once that is whole
        target, fade = band[:, column.target], column.fade
        _fade_in(target[:, :fade].swapaxes(0, 1), kept[:, :fade].swapaxes(0, 1))
        target[:, fade:] = kept[:, fade:]
        if column.target.stop == self._size[1]:
            _fade_in(self._above, band[: row.fade])
            band[: row.fade] = self._above

    def whole(self) -> Pixels:
        assert self._whole is not None
        tiling = self._tiling
        return self._whole[: tiling.height * tiling.scale, : tiling.width * tiling.scale]


class _Seat(NamedTuple):
    """Where the kept part of a result goes along one axis, in the result's pixels."""

    source: slice
    target: slice
    fade: int  # how much of its start lies over the one before


def _seats(spans: list[Span], scale: int) -> list[_Seat]:
    seats, filled = [], 0
    for window, kept in spans:
        start, stop, origin = kept.start * scale, kept.stop * scale, window.start * scale
        seats.append(_Seat(slice(start - origin, stop - origin), slice(start, stop), filled - start))
        filled = stop
    return seats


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
    return _spread(count, window, size, geometry)


def _fixed_window(height: int, width: int, tile: int, geometry: Geometry) -> tuple[int, int]:
    """Picks the largest window that fits both the picture and the tile, or else the smallest."""
    longest = tile + 2 * geometry.halo + geometry.fade
    fitting = [
        each for each in geometry.windows if each[0] <= height and each[1] <= width and max(each) <= longest
    ]
    return max(fitting, key=math.prod) if fitting else min(geometry.windows, key=math.prod)


def _fixed_spans(length: int, side: int, geometry: Geometry) -> list[Span]:
    """Covers `length` with windows of one side. A small one gets a small halo, so that they still advance."""
    unit, fade = geometry.multiple, min(geometry.fade, side // 8)
    size, window = math.ceil(length / unit), side // unit
    overlap = min(math.ceil((2 * geometry.halo + fade) / unit), window * 3 // 4)
    count = max(math.ceil((size - overlap) / (window - overlap)), 1)
    return _spread(count, window, size, geometry._replace(fade=min(fade, overlap * unit)))


def _spread(count: int, window: int, size: int, geometry: Geometry) -> list[Span]:
    """Places windows evenly over `size`. Both lengths count the geometry's multiples."""
    unit = geometry.multiple
    starts = [index * (size - window) // max(count - 1, 1) for index in range(count)]
    windows = [range(start * unit, (start + window) * unit) for start in starts]

    fade_starts = [(after.start + before.stop - geometry.fade) // 2 for before, after in pairwise(windows)]
    kept_stops = [*(start + geometry.fade for start in fade_starts), size * unit]
    return list(map(Span, windows, map(range, [0, *fade_starts], kept_stops)))


def _fade_in(old: Pixels, new: Pixels) -> None:
    """Changes `old` so that it turns into `new` along the first axis."""
    ramp = np.linspace(0, 1, len(old) + 2, dtype=np.float32)[1:-1].reshape(-1, *[1] * (old.ndim - 1))
    mixed = old + ramp * (new.astype(np.float32) - old)
    old[...] = np.rint(mixed) if old.dtype.kind == "u" else mixed
