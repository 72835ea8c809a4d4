"""Chooses the depths that are drawn darkest and brightest in each frame of a clip, without flicker."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from convolt.media.picture import Pixels, convert

Floats = NDArray[np.float32]

_SAMPLES_A_SIDE = 64
_SAME_COLOUR = 0.04  # the most that a pixel may change and still count as standing still
_ENOUGH_STILL = 0.25  # the share of still pixels from which they alone are compared
_ALIKE = 0.7  # without so many, the correlation of two frames' depths under which there was a cut
_WIDENING_SECONDS, _NARROWING_SECONDS = 0.5, 2.0  # depths outside the range are clipped, so it widens sooner


class SteadyRange:
    """Follows a clip's range of depths slowly, and starts afresh at a cut.

    A relative model gives each frame a scale and a shift of its own. The range moves with those at once, as
    measured on the pixels that stood still, so that such pixels keep their shade.
    """

    def __init__(self, is_relative: bool) -> None:
        self._is_relative = is_relative
        self._before: tuple[Floats, Floats] | None = None  # samples of the last frame's depths and colours
        self._range = (0.0, 0.0)

    def update(self, nearness: Floats, pixels: Pixels, seconds: float) -> tuple[float, float]:
        """Takes the next frame, with the time that it lasts, and gives its darkest and brightest depth."""
        grid = tuple(slice(None, None, math.ceil(side / _SAMPLES_A_SIDE)) for side in nearness.shape)
        depths, colours = nearness[grid].flatten(), convert(pixels[grid][..., :3].reshape(-1, 3), np.float32)
        least, most = float(nearness.min()), float(nearness.max())
        low, high = self._carried_over(depths, colours) or (least, most)
        self._range = _approach(low, least, least < low, seconds), _approach(high, most, most > high, seconds)
        self._before = depths, colours
        return self._range

    def _carried_over(self, depths: Floats, colours: Floats) -> tuple[float, float] | None:
        """Gives the last frame's range in this frame's units, or None if the two have nothing in common."""
        if self._before is None or self._range[0] == self._range[1]:
            return None
        earlier, earlier_colours = self._before
        is_still = np.abs(colours - earlier_colours).max(axis=1) <= _SAME_COLOUR
        has_enough_still = is_still.mean() >= _ENOUGH_STILL
        if has_enough_still:
            earlier, depths = earlier[is_still], depths[is_still]
        if not (np.ptp(earlier) and np.ptp(depths)):
            return self._range if has_enough_still else None
        if not has_enough_still and np.corrcoef(earlier, depths)[0, 1] < _ALIKE:
            return None
        if not self._is_relative:
            return self._range
        scale = depths.std() / earlier.std()
        low, high = (float((end - earlier.mean()) * scale + depths.mean()) for end in self._range)
        return low, high


def _approach(end: float, goal: float, widens: bool, seconds: float) -> float:
    return goal + (end - goal) * math.exp(-seconds / (_WIDENING_SECONDS if widens else _NARROWING_SECONDS))
