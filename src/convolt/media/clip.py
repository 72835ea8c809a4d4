"""Describes a clip, which is a video or an animation, apart from the format of its file."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from convolt.media.clip_colours import Colours
from convolt.media.picture import Pixels, resize_pixels
from convolt.notices import notices


class Frame(NamedTuple):
    pixels: Pixels  # upright RGB or RGBA, with straight alpha: uint8, or uint16 for more than 8 bits
    time: Fraction  # seconds
    duration: Fraction


@dataclass(frozen=True)
class Clip:
    """What is known of a clip before its frames are read. It holds no file open."""

    path: Path | None  # None if no file holds the clip
    frames: Callable[[], Generator[Frame]]  # each call decodes anew, a frame at a time
    rate: Fraction  # frames a second, on average
    tick: Fraction  # the seconds of which every time is a multiple
    count: int = 0  # of frames; some formats allow only an estimate, and 0 stands for none
    pixel_aspect: Fraction = Fraction(1)  # a pixel's width over its height
    colours: Colours = field(default_factory=Colours)
    plays: int | None = None  # how often an animation plays, 0 being for ever; None for a video
    extras: Sequence[str] = ()  # names for what the file holds with its frames, but no result can keep
    is_steady: bool = False  # whether it is known that all frames last about equally long

    def shown_width(self, width: int) -> int:
        return max(round(width * self.pixel_aspect), 1)

    def with_square_pixels(self, pixels: Pixels) -> Pixels:
        """Resamples a frame, of any size, to the shape in which a player shows it."""
        if self.pixel_aspect == 1:
            return pixels
        height, width, _ = pixels.shape
        return resize_pixels(pixels, height, self.shown_width(width), Image.Resampling.LANCZOS)


def notice(path: Path | None, message: str) -> None:
    """Tells the user what could not be kept of a file."""
    text = f"{path}: {message}"
    notices.warning("convolt: %s", text if text.isprintable() else repr(text))
