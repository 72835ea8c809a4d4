"""Turns a map of depths into a picture."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from convolt.cores import in_bands
from convolt.media.picture import Picture, convert

# From far to near. Each is brighter than the last, so the order holds in grey and for the colour-blind.
_COLOURS = np.array([[8, 8, 40], [72, 24, 128], [176, 48, 112], [244, 128, 48], [255, 244, 168]])
_LEVELS = 1024


def depth_picture(
    nearness: NDArray[np.float32], grey: bool, ends: tuple[float, float] | None = None
) -> Picture:
    """Draws the farthest pixel darkest and the nearest brightest, in colour or in 16-bit grey.

    `ends` are the values to draw darkest and brightest, in place of the map's own least and most.
    """
    low, high = ends or (nearness.min(), nearness.max())
    steps, stops = np.linspace(0, 1, _LEVELS), np.linspace(0, 1, len(_COLOURS))
    palette = np.stack([np.interp(steps, stops, channel) for channel in _COLOURS.T], axis=1)
    palette = palette.round().astype(np.uint8)
    pixels = np.empty((*nearness.shape, 1 if grey else 3), np.uint16 if grey else np.uint8)

    def draw(band: slice) -> None:
        fractions = ((nearness[band] - low) / (high - low or 1)).clip(0, 1)
        if grey:
            pixels[band] = convert(fractions[..., None], np.uint16)
        else:
            pixels[band] = palette.take(np.rint(fractions * (_LEVELS - 1)).astype(np.intp), axis=0)

    in_bands(draw, len(nearness), nearness[0].nbytes)
    return Picture(pixels)
