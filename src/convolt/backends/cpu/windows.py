"""Slides windows over one tile of an input, padded only where the tile needs it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from convolt.backends.cpu.floats import convert
from convolt.backends.cpu.tiling import Floats, Tile, memory_order, scratch, shape_of
from convolt.graph.node import Shape


class Window(NamedTuple):
    """How a kernel slides: tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape  # may be negative


class Patch:
    """The part of `x [N, C, *spatial]` that the output `positions` read."""

    def __init__(
        self, x: NDArray[Any], window: Window, positions: Tile, order: Shape | None = None, fill: float = 0
    ) -> None:
        """Takes a patch of `x`, in the same order of axes unless `order` is given. It may be a view."""
        self._window, self._counts, self._fill = window, shape_of(positions), fill
        self._borders: list[Tile] = []
        shape, kept, inside = list(x.shape[:2]), [slice(None)] * 2, [slice(None)] * 2
        for size, cut, taps, stride, dilation, before in zip(x.shape[2:], positions, *window, strict=True):
            start = cut.start * stride - before
            length = (cut.stop - cut.start - 1) * stride + (taps - 1) * dilation + 1
            first, last = (min(max(edge - start, 0), length) for edge in (0, size))
            self._borders += [(*inside, slice(a, b)) for a, b in ((0, first), (last, length)) if a < b]
            shape.append(length)
            inside.append(slice(first, last))
            kept.append(slice(start + first, start + last))
        self._source, self._shape, self._inside = x[tuple(kept)], tuple(shape), tuple(inside)
        self._order = order or memory_order(x)
        in_place = order is None and not self._borders and x.dtype == np.float32
        self.windows_in_place = self._slide(self._source) if in_place else None

    def values(self) -> Floats:
        if self.windows_in_place is not None:
            return self._source
        padded = scratch("patch", self._shape, self._order)
        for border in self._borders:
            padded[border] = self._fill
        convert(self._source, padded[self._inside])
        return padded

    def windows(self) -> Floats:
        """Returns the taps of every position, as an array `[N, C, *kernel, *positions]`."""
        return self._slide(self.values()) if self.windows_in_place is None else self.windows_in_place

    def _slide(self, padded: Floats) -> Floats:
        window, steps = self._window, padded.strides[2:]
        taps = [step * gap for step, gap in zip(steps, window.dilation, strict=True)]
        moves = [step * gap for step, gap in zip(steps, window.stride, strict=True)]
        shape = (*padded.shape[:2], *window.kernel, *self._counts)
        return as_strided(padded, shape, (*padded.strides[:2], *taps, *moves))
