"""Opens and writes clips, as videos or as animations."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import numpy as np

from convolt.atomic import atomic_file
from convolt.media.animation.reading import is_animation, open_animation
from convolt.media.animation.writing import FORMATS, write_animation
from convolt.media.clip import Clip, Frame
from convolt.media.picture import Picture
from convolt.media.video.codecs import CONTAINERS
from convolt.media.video.reading import SUFFIXES, open_video
from convolt.media.video.writing import write_video

CLIP_SUFFIXES = (*CONTAINERS, *FORMATS)  # that can be written


def is_video_name(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def is_clip(path: Path) -> bool:
    return is_video_name(path) or is_animation(path)


def open_clip(path: Path) -> Clip:
    return open_animation(path) if is_animation(path) else open_video(path)


def write_clip(
    clip: Clip, file: BinaryIO, target: Path, codec: str | None = None, quality: int | None = None
) -> None:
    """Writes a clip to `file`, in the format that the name `target` says, taking its frames as they come."""
    if target.suffix.lower() in CONTAINERS:
        write_video(clip, file, target, codec, quality)
    else:
        write_animation(clip, file, target, quality)


def save_pictures(pictures: Iterable[Picture], target: Path, rate: float) -> None:
    """Saves RGB pictures as a clip of `rate` frames a second, compressing each as it comes."""
    tick = 1 / Fraction(rate).limit_denominator(1001)

    def frames() -> Generator[Frame]:
        for index, picture in enumerate(pictures):
            yield Frame(picture.as_type(np.uint8).colour, index * tick, tick)

    with atomic_file(target) as file:
        write_clip(Clip(None, frames, 1 / tick, tick, is_steady=True), file, target)
