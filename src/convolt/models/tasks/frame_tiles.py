"""Cuts an autoencoder's frames or latents into tiles. Tiles are measured in latent cells."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.media.tiling import Geometry, Tiling

Floats = NDArray[np.float32]

_SIDES = (128, 96, 64, 48, 32, 24, 16, 8)
_HALO = 4
_FADE = 4


class Plane(NamedTuple):
    """Where frames or latents have their height and width."""

    axes: tuple[int, int]
    cell: int  # the length of a latent cell on them

    def cut(self, x: Floats, rows: range, columns: range) -> Floats:
        index = [slice(None)] * x.ndim
        for axis, cells in zip(self.axes, (rows, columns), strict=True):
            index[axis] = slice(cells.start * self.cell, cells.stop * self.cell)
        return x[tuple(index)]


class FrameTiles(NamedTuple):
    source: Plane
    result: Plane

    def tilings(self, x: Floats) -> Iterator[Tiling]:
        """Yields ways to tile `x`: first as one whole, and then in ever smaller tiles."""
        height, width = (x.shape[axis] // self.source.cell for axis in self.source.axes)
        longer = max(height, width)
        for side in (longer, *(side for side in _SIDES if side < longer)):
            yield Tiling(height, width, side, Geometry(self.result.cell, _HALO, _FADE))

    def first_window(self, x: Floats, tiling: Tiling) -> Floats:
        return self.source.cut(x, tiling.rows[0].window, tiling.columns[0].window)

    def apply(self, code: Callable[[list[Floats]], Floats], clip: Sequence[Floats], tiling: Tiling) -> Floats:
        """Codes a clip tile by tile, and joins the results.

        One tile goes through the whole clip before the next, so that a frame cache is only a tile's.
        """
        windows = ((row.window, column.window) for row in tiling.rows for column in tiling.columns)
        results = (code([self.source.cut(x, *window) for x in clip]) for window in windows)
        whole = tiling.join(np.moveaxis(result, self.result.axes, (0, 1)) for result in results)
        return np.moveaxis(whole, (0, 1), self.result.axes)
