"""Resizes arrays on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.cores import in_bands
from convolt.graph.definitions.resize import AxisResize, Filter


def resized(values: NDArray[Any], height: int, width: int, filter: Filter) -> NDArray[np.float32]:
    """Resizes the first two axes, as `ops.interpolate` does the last two. Pillow's filters differ."""
    result = np.asarray(values, np.float32)
    # Rows come last, when there is most to move: they are gathered whole.
    for axis, size in (1, width), (0, height):
        if size != result.shape[axis]:
            result = _along(np.ascontiguousarray(result.swapaxes(0, axis)), size, filter).swapaxes(0, axis)
    return np.ascontiguousarray(result)


def _along(rows: NDArray[np.float32], size: int, filter: Filter) -> NDArray[np.float32]:
    taps = AxisResize(size, filter).taps(len(rows))
    total = np.zeros((size, *rows.shape[1:]), np.float32)

    def fill(band: slice) -> None:
        for indices, weights in zip(taps.indices[band].T, taps.weights[band].T, strict=True):
            term = rows[indices]
            term *= weights.reshape(-1, *[1] * (rows.ndim - 1))
            total[band] += term

    in_bands(fill, size, rows[0].nbytes)
    return total
