"""Lists the codecs and containers that convolt writes, and sets their encoders up."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convolt.errors import UsageError
from convolt.media.clip_colours import Colours

Options = dict[str, str]

DEFAULT_QUALITY = 95

_QUALITIES = (1, 50, 75, 95, 100)
_H26X_FACTORS = (51, 30, 23, 17, 10)  # the rate factor at each of those qualities
_VPX_FACTORS = (63, 42, 32, 20, 10)


def _factor(quality: int, factors: tuple[int, ...]) -> str:
    return str(round(np.interp(quality, _QUALITIES, factors)))


def _hdr_parameters(colours: Colours, names: tuple[str, str], in_steps: bool) -> list[str]:
    """Spells HDR's static metadata under an encoder's names. x264 and x265 want it in whole steps."""
    parameters = []
    if display := colours.mastering:
        points = [round(value * 50_000) if in_steps else value for value in display.points]
        nits = [round(n * 10_000) if in_steps else n for n in (display.most_nits, display.least_nits)]
        spelled = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({8},{9})".format(*points, *nits)
        parameters.append(f"{names[0]}={spelled}")
    if levels := colours.light_levels:
        parameters.append(f"{names[1]}={levels[0]},{levels[1]}")
    return parameters


# The presets are quick ones: at 4K and 8K, an encoder at its default is many times slower than the network.
def _x264(quality: int, colours: Colours) -> Options:
    parameters = ":".join(_hdr_parameters(colours, ("mastering-display", "cll"), True))
    return {"crf": _factor(quality, _H26X_FACTORS), "preset": "veryfast", "x264-params": parameters}


def _x265(quality: int, colours: Colours) -> Options:
    parameters = ":".join(["log-level=none", *_hdr_parameters(colours, ("master-display", "max-cll"), True)])
    return {"crf": _factor(quality, _H26X_FACTORS), "preset": "veryfast", "x265-params": parameters}


def _svt_av1(quality: int, colours: Colours) -> Options:
    parameters = ":".join(_hdr_parameters(colours, ("mastering-display", "content-light"), False))
    # From preset 9 on, it chooses its modes on 8 bits, and flat areas of a 10-bit clip stray.
    return {"crf": _factor(quality, _VPX_FACTORS), "preset": "8", "svtav1-params": parameters}


def _vp9(quality: int, colours: Colours) -> Options:
    return {"crf": _factor(quality, _VPX_FACTORS), "b": "0", "cpu-used": "4", "row-mt": "1"}


def _prores(quality: int, colours: Colours) -> Options:
    return {}  # the pixel format chooses between 422 HQ and 4444


def _ffv1(quality: int, colours: Colours) -> Options:
    return {"level": "3", "g": "1"}  # version 3 has slices, which threads share


class Codec(NamedTuple):
    name: str
    encoder: str
    options: Callable[[int, Colours], Options]
    opaque: tuple[str, str] = ("yuv420p", "yuv420p10le")  # pixel formats for 8 bits, and for more
    with_alpha: tuple[str, str] | None = None
    needs_even_sides: bool = False
    keeps_mastering: bool = False

    @property
    def has_more_bits(self) -> bool:
        """Says whether it can hold more than 8 bits."""
        return self.opaque[1] != "yuv420p"


_ALL = (
    Codec("h264", "libx264", _x264, needs_even_sides=True, keeps_mastering=True),
    Codec("hevc", "libx265", _x265, needs_even_sides=True, keeps_mastering=True),
    Codec("av1", "libsvtav1", _svt_av1, needs_even_sides=True, keeps_mastering=True),
    Codec("vp9", "libvpx-vp9", _vp9, ("yuv420p",) * 2, ("yuva420p",) * 2),  # PyAV's build has 8 bits only
    Codec("prores", "prores_ks", _prores, ("yuv422p10le",) * 2, ("yuva444p10le",) * 2, needs_even_sides=True),
    Codec("ffv1", "ffv1", _ffv1, ("bgr0", "gbrp16le"), ("bgra", "gbrap16le")),
)
CODECS = {codec.name: codec for codec in _ALL}
_OTHER_NAMES = {"h265": "hevc", "x265": "hevc", "x264": "h264", "avc": "h264"} | {
    codec.encoder: codec.name for codec in _ALL
}


class Container(NamedTuple):
    muxer: str
    codecs: tuple[str, ...]  # the first that can hold a clip is its default
    sound: str  # the encoder for sound that cannot be copied
    subtitles: str  # and that for text


_MP4 = Container("mp4", ("h264", "hevc", "av1", "vp9"), "aac", "mov_text")
CONTAINERS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": Container("mov", ("h264", "hevc", "prores"), "aac", "mov_text"),
    ".mkv": Container("matroska", ("h264", "hevc", "av1", "vp9", "ffv1", "prores"), "aac", "ass"),
    ".webm": Container("webm", ("vp9", "av1"), "libopus", "webvtt"),
}


def named_codec(name: str, target: Path) -> Codec:
    """Finds the codec that the user asked for, and raises `UsageError` unless the target can hold it."""
    plain = name.lower().replace(".", "")
    if (codec := CODECS.get(_OTHER_NAMES.get(plain, plain))) is None:
        raise UsageError(f"the codec is one of {', '.join(CODECS)}, not {name!r}")
    held = CONTAINERS[target.suffix.lower()].codecs
    if codec.name not in held:
        raise UsageError(f"cannot write {target}: its format holds {', '.join(held)}, but not {codec.name}")
    return codec


def holds_alpha(codec: Codec, target: Path) -> bool:
    return codec.with_alpha is not None and CONTAINERS[target.suffix.lower()] is not _MP4


def default_codec(target: Path, is_deep: bool, has_alpha: bool) -> Codec:
    codecs = [CODECS[name] for name in CONTAINERS[target.suffix.lower()].codecs]

    def losses(codec: Codec) -> tuple[bool, bool]:
        lacks_bits = not codec.has_more_bits or codec.name == "h264"  # few players show 10-bit H.264
        return has_alpha and not holds_alpha(codec, target), is_deep and lacks_bits

    return min(codecs, key=losses)
