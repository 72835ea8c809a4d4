"""Reads frames from videos, animations, folders and arrays, and writes frames as videos."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence, UnidentifiedImageError

from convolt.atomic import atomic_file
from convolt.errors import FileError, UsageError
from convolt.input_limits import FRAME_PIXELS, NPY_HEADER_BYTES
from convolt.media.decoding import BoundedFile, decoding
from convolt.media.picture import Picture
from convolt.media.reading import ImageLike, as_picture, read_picture

FramesLike = ImageLike | Iterable[ImageLike]


class _Codec(NamedTuple):
    container: str
    name: str
    options: dict[str, str]


VIDEO_FORMATS = {
    ".mp4": _Codec("mp4", "libx264", {"crf": "17"}),
    ".mov": _Codec("mov", "libx264", {"crf": "17"}),
    ".mkv": _Codec("matroska", "libx264", {"crf": "17"}),
    ".webm": _Codec("webm", "libvpx-vp9", {"crf": "20", "b": "0"}),
}
_READ_VIDEOS = {*VIDEO_FORMATS, ".m4v", ".avi"}
_DEMUXERS = "mov,matroska,avi"  # FFmpeg's others include playlists, which open further files and URLs
_ANIMATIONS = ("GIF", "WEBP", "PNG")
_PICTURES = {".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".avif", ".bmp", ".ppm"}
_BT709 = 1  # FFmpeg's code for that matrix, and for those primaries and that transfer function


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
        yield from map(as_picture, ImageSequence.Iterator(source) if _is_animated(source) else [source])
    elif isinstance(source, Iterable) and getattr(source, "ndim", 4) == 4:
        for item in source:
            yield from _frames(item) if isinstance(item, str | os.PathLike) else [as_picture(item)]
    else:
        yield as_picture(source)  # type: ignore[arg-type]


def _is_animated(image: Image.Image) -> bool:
    """Says whether an image is an animation. The further frames of a JPEG or TIFF are previews or pages."""
    return image.format in _ANIMATIONS and getattr(image, "is_animated", False)


def _read(path: Path) -> Iterator[Picture]:
    try:
        if path.is_dir():
            yield from map(read_picture, _pictures_in(path))
        elif path.suffix.lower() in _READ_VIDEOS:
            yield from _read_video(path)
        elif path.suffix.lower() == ".npy":
            yield from _frames(read_array(path))
        else:
            yield from _read_pictures(path)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error


def _pictures_in(folder: Path) -> list[Path]:
    def counting_order(path: Path) -> list[Any]:
        """Gives a sorting key under which 2.png comes before 10.png."""
        parts = re.split(r"([0-9]+)", path.name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    found = [p for p in folder.iterdir() if p.suffix.lower() in _PICTURES and not p.name.startswith(".")]
    if not found:
        raise FileError(f"{folder} holds no pictures")
    return sorted(sorted(found), key=counting_order)


def _read_pictures(path: Path) -> Iterator[Picture]:
    yield read_picture(path)
    with BoundedFile(path) as stream:
        with decoding(path):
            try:
                file = Image.open(stream, formats=_ANIMATIONS)
            except UnidentifiedImageError:
                return
        for index in count(1):
            with decoding(path):
                if not (_is_animated(file) and _seek(file, index)):
                    return
                frame = as_picture(file)
            yield frame


def _seek(file: Image.Image, index: int) -> bool:
    try:
        file.seek(index)
    except EOFError:
        return False
    return True


def _read_video(path: Path) -> Iterator[Picture]:
    import av

    is_empty = True
    demuxing, bounded = {"format_whitelist": _DEMUXERS}, {"max_pixels": str(FRAME_PIXELS.most)}
    try:
        with (
            path.open("rb") as file,
            av.open(
                file, "r", options=bounded, container_options=demuxing, metadata_errors="ignore"
            ) as video,
        ):
            for stream in video.streams.video[:1]:
                if (decoder := stream.codec_context) is None:
                    raise FileError(f"cannot read {path}: its video is of an unknown codec")
                FRAME_PIXELS.check(decoder.width * decoder.height, path)
                decoder.options = bounded  # for a size that changes midway
                for frame in video.decode(stream):
                    is_empty = False
                    yield Picture(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
    except av.FFmpegError as error:
        raise FileError(f"cannot read {path}: it is damaged, or no video of a known format") from error
    if is_empty:
        raise FileError(f"{path} holds no video frames")


def write_video(frames: Iterable[Picture], path: Path, rate: float) -> None:
    """Saves RGB frames of an even width and height as a video, compressing each as it comes."""
    import av

    try:
        with atomic_file(path) as file:
            _compress(
                frames, file, VIDEO_FORMATS[path.suffix.lower()], Fraction(rate).limit_denominator(1001)
            )
    except av.FFmpegError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error


def _compress(frames: Iterable[Picture], file: BinaryIO, codec: _Codec, rate: Fraction) -> None:
    import av

    with av.open(file, "w", codec.container) as video:
        stream: Any = video.add_stream(codec.name, rate, dict(codec.options))
        stream.pix_fmt = "yuv420p"  # the one that every player shows
        # Untagged, players guess the colours from the size.
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        for index, picture in enumerate(frames):
            if index == 0:
                stream.width, stream.height = picture.width, picture.height
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture.as_type(np.uint8).colour), "rgb24")
            video.mux(
                stream.encode(rgb.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"))
            )
        video.mux(stream.encode())


def read_array(path: Path) -> NDArray[Any]:
    """Maps a .npy file into memory, so that its header cannot ask for more than the file holds."""
    try:
        with path.open("rb") as file:
            start = file.read(12)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            NPY_HEADER_BYTES.check(
                int.from_bytes(start[8 : 10 if start[6:7] == b"\1" else 12], "little"), path
            )
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except FileError:
        raise
    except Exception as error:  # the header is Python source, and NumPy lets its parser's errors through
        raise FileError(f"cannot read {path}: it is cut short, or no .npy file of numbers") from error
