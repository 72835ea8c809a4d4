"""Gives the frames of videos, animations, folders and arrays as plain pictures."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageSequence

from convolt.errors import FileError, UsageError
from convolt.media.animation.reading import is_animated
from convolt.media.arrays import read_array
from convolt.media.clip import Clip, notice
from convolt.media.picture import Picture
from convolt.media.reading import ImageLike, as_picture, is_picture_name, read_picture

FramesLike = ImageLike | Iterable[ImageLike]


def as_frames(source: FramesLike) -> Iterator[Picture]:
    """Gives the source's frames, each decoded when it is asked for. A source without any is an error."""
    frames = _frames(source)
    if (first := next(frames, None)) is None:
        raise UsageError("there are no frames to read")
    yield first
    yield from frames


def _frames(source: FramesLike) -> Iterator[Picture]:
    if isinstance(source, str | os.PathLike):
        yield from _read(Path(source))
    elif isinstance(source, Image.Image):
        yield from map(as_picture, ImageSequence.Iterator(source) if is_animated(source) else [source])
    elif isinstance(source, Iterable) and getattr(source, "ndim", 4) == 4:
        for item in source:
            yield from _frames(item) if isinstance(item, str | os.PathLike) else [as_picture(item)]
    else:
        yield as_picture(source)  # type: ignore[arg-type]


def _read(path: Path) -> Iterator[Picture]:
    from convolt.media.clip_files import is_clip, open_clip  # which would slow every model's start

    try:
        if path.is_dir():
            yield from map(read_picture, _pictures_in(path))
        elif is_clip(path):
            yield from _as_shown(open_clip(path))
        elif path.suffix.lower() == ".npy":
            yield from _frames(read_array(path))
        else:
            yield read_picture(path)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error


def _pictures_in(folder: Path) -> list[Path]:
    def counting_order(path: Path) -> list[Any]:
        """Gives a sorting key under which 2.png comes before 10.png."""
        parts = re.split(r"([0-9]+)", path.name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    found = [p for p in folder.iterdir() if is_picture_name(p) and not p.name.startswith(".")]
    if not found:
        raise FileError(f"{folder} holds no pictures")
    return sorted(sorted(found), key=counting_order)


def _as_shown(clip: Clip) -> Iterator[Picture]:
    """Gives a clip's frames with square pixels and without HDR, since a picture can describe neither."""
    if clip.colours.is_hdr:
        notice(clip.path, "its HDR is tone-mapped to BT.709")
    if clip.pixel_aspect != 1:
        notice(clip.path, "its pixels are not square, so it is resampled to the width at which it is shown")
    to_srgb = clip.colours.srgb_converter()
    for frame in clip.frames():
        yield as_picture(clip.with_square_pixels(to_srgb(frame.pixels)))
