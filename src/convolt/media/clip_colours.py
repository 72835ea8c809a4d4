"""Says what a clip's RGB values mean, and converts them to sRGB for whatever understands nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from convolt.media.picture import Picture, Pixels
from convolt.media.video.filtering import Filters, as_av_frame

# The code points of ITU-T H.273, which FFmpeg uses too.
BT709, BT601, BT2020, DISPLAY_P3, SRGB, PQ, HLG = 1, 6, 9, 12, 13, 16, 18

_TO_BT709 = {  # for linear light
    BT2020: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],
}
_WHITE_NITS = 203  # HDR's reference white, from ITU-R BT.2408
_KNEE = 0.5  # of white: brighter light is squeezed into the rest of the range
_TABLE_SIDE = 33


@dataclass(frozen=True)
class Mastering:
    """The display on which HDR was graded, from which a player learns how to fit it to its own."""

    points: tuple[float, ...]  # x and y of red, green, blue and white
    least_nits: float
    most_nits: float


@dataclass(frozen=True)
class Colours:
    primaries: int = BT709
    transfer: int = BT709
    profile: bytes | None = None  # an animation's ICC profile
    mastering: Mastering | None = None
    light_levels: tuple[int, int] | None = None  # nits of the brightest pixel and of the brightest frame

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)

    @property
    def is_wide(self) -> bool:
        return self.primaries in _TO_BT709

    def srgb_converter(self) -> Callable[[Pixels], Pixels]:
        """Returns a function that turns this clip's frames into sRGB. One thread at a time may call it."""
        if self.profile:
            return lambda pixels: _through_profile(pixels, self.profile)
        if self.is_hdr or self.is_wide:
            return _ThroughTable(self)
        return lambda pixels: pixels


def _through_profile(pixels: Pixels, profile: bytes | None) -> Pixels:
    return np.dstack([Picture(pixels[..., :3], profile=profile).in_srgb().colour, pixels[..., 3:]])


class _ThroughTable:
    """Looks colours up in a table, which FFmpeg does on every core."""

    def __init__(self, colours: Colours) -> None:
        blue, green, red = np.indices([_TABLE_SIDE] * 3).reshape(3, -1) / (_TABLE_SIDE - 1)
        self._table = _as_srgb(np.stack([red, green, blue], axis=1), colours)
        self._filters: Filters | None = None

    def __call__(self, pixels: Pixels) -> Pixels:
        frame = as_av_frame(pixels)
        if self._filters is None:
            with TemporaryDirectory(prefix="convolt-") as folder:
                path = Path(folder, "table.cube")
                np.savetxt(path, self._table, "%.5f", header=f"LUT_3D_SIZE {_TABLE_SIDE}", comments="")
                self._filters = Filters(frame, [("lut3d", {"file": str(path)})])
        return np.asarray(self._filters.feed(frame)[0].to_ndarray())


def _as_srgb(signals: NDArray[np.float64], colours: Colours) -> NDArray[np.float64]:
    light = _light(signals, colours.transfer)
    light = (light @ np.transpose(_TO_BT709.get(colours.primaries, np.eye(3)))).clip(0)
    if colours.is_hdr:
        # All three channels shrink alike, which keeps hue and saturation.
        brightest = np.maximum(light.max(axis=1, keepdims=True), _KNEE)
        excess = (brightest - _KNEE) / (1 - _KNEE)
        light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / brightest
    light = light.clip(0, 1)
    return np.asarray(np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055))


def _light(signals: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    """Gives the light that a display makes of the signals, with white as 1. ITU-R BT.2100 has the curves."""
    if transfer == PQ:
        power = signals ** (32 / 2523)
        share = ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        return np.asarray(10_000 / _WHITE_NITS * share)
    if transfer == HLG:
        upper = (np.exp((signals - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signals <= 0.5, signals**2 / 3, upper)
        return np.asarray(1000 / _WHITE_NITS * scene * (scene @ [[0.2627], [0.678], [0.0593]]) ** 0.2)
    return np.where(signals <= 0.04045, signals / 12.92, ((signals + 0.055) / 1.055) ** 2.4)
