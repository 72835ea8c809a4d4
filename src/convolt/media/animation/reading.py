"""Decodes the frames of an animation, with their delays."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from convolt.errors import FileError
from convolt.media.clip import Clip, Frame
from convolt.media.clip_colours import SRGB, Colours
from convolt.media.decoding import BoundedFile, decoding
from convolt.media.reading import register_formats

MILLISECOND = Fraction(1, 1000)

_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # the further frames of a JPEG or TIFF are previews or pages


def is_animated(image: Image.Image) -> bool:
    return image.format in _FORMATS and getattr(image, "is_animated", False)


def is_animation(path: Path) -> bool:
    """Says whether a file holds an animation. One that cannot be opened is left to the picture reader."""
    is_open = False
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with _open(path) as image, decoding(path):
            is_open = True
            return is_animated(image)
    except (FileError, OSError):
        return is_open  # damage after the first frame, which reading the animation will report


def open_animation(path: Path) -> Clip:
    """Describes an animation. It decodes every frame, since any of them may be the one with alpha."""
    with _open(path) as image:
        loop, profile = image.info.get("loop"), image.info.get("icc_profile")
        # A GIF counts its repeats, and the others their plays.
        plays = (1 if loop is None else loop and loop + 1) if image.format == "GIF" else loop or 0
    count, has_alpha = 0, False
    for frame in _frames(path, "RGBA"):
        count, has_alpha = count + 1, has_alpha or bool(frame.pixels[..., 3].min() < 255)
    seconds = frame.time + frame.duration
    is_for_rgb = isinstance(profile, bytes) and profile[16:20] == b"RGB "
    return Clip(
        path,
        partial(_frames, path, "RGBA" if has_alpha else "RGB"),
        count / seconds if seconds else Fraction(10),
        MILLISECOND,
        count,
        colours=Colours(transfer=SRGB, profile=profile if is_for_rgb else None),
        plays=plays,
    )


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    register_formats()
    with decoding(path):
        stream = BoundedFile(path)
    with stream:
        with decoding(path):
            image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
        yield image


def _frames(path: Path, mode: str) -> Generator[Frame]:
    time = Fraction(0)
    with _open(path) as image:
        with decoding(path):
            # A PNG may begin with a still for viewers that cannot animate.
            indices = range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1))
        for index in indices:
            with decoding(path):
                image.seek(index)
                upright = ImageOps.exif_transpose(image)
                if upright.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                    upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
                pixels = np.asarray(upright.convert(mode))
                duration = Fraction(image.info.get("duration") or 0).limit_denominator(1000) * MILLISECOND
            yield Frame(pixels, time, duration)
            time += duration
