"""Reads files, Pillow images and arrays as pictures."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from convolt.errors import UsageError
from convolt.media import heic
from convolt.media.colour_tags import ColourTags, tags_of_avif, tags_of_png, without_tags
from convolt.media.decoding import BoundedFile, decoding
from convolt.media.picture import Picture, srgb_image
from convolt.media.tiff import deep_grey, is_tiff, read_unusual_tiff

ImageLike = str | os.PathLike[str] | Image.Image | NDArray[Any] | Picture

# Pillow knows more, but some of the others start external programs, such as Ghostscript for EPS.
_FORMATS = {  # each with the name of its plugin
    "PNG": "Png",
    "JPEG": "Jpeg",
    "WEBP": "WebP",
    "TIFF": "Tiff",
    "AVIF": "Avif",
    "BMP": "Bmp",
    "GIF": "Gif",
    "JPEG2000": "Jpeg2K",
    "PPM": "Ppm",
}
_DEEP_COLOUR = re.compile(r"(RGB[AX]?);16([BLN])")
_HEAD_BYTES = 64
_DECODED_BYTES = 2**22  # at a time: between two pieces, a reading thread waits for all the others
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations
_MOST_DPI = 65535  # which JPEG can hold


def as_picture(image: ImageLike) -> Picture:
    if isinstance(image, Picture):
        return image
    if isinstance(image, str | os.PathLike):
        return read_picture(Path(image))
    if isinstance(image, Image.Image):
        with decoding("the image"):
            return _from_pillow(ImageOps.exif_transpose(image))
    return _from_array(np.asarray(image))


def as_shown(image: ImageLike) -> Image.Image:
    """Gives a picture as a viewer shows it: upright, in 8-bit sRGB, and over white.

    A plain RGB file stays in Pillow throughout, as a trip through NumPy would hold up other threads.
    """
    if isinstance(image, str | os.PathLike):
        with decoding(path := Path(image)):
            decoded = _decode(path)
            if (
                isinstance(decoded, Image.Image)
                and decoded.mode == "RGB"
                and not decoded.has_transparency_data
            ):
                return srgb_image(decoded, decoded.info.get("icc_profile"))
            image = _as_picture(decoded)
    return Image.fromarray(as_picture(image).in_srgb().over_white().colour)


def is_picture_name(path: Path) -> bool:
    register_formats()
    return Image.EXTENSION.get(path.suffix.lower()) in _FORMATS or path.suffix.lower() in heic.SUFFIXES


def read_picture(path: Path) -> Picture:
    """Reads the first frame of a picture file, upright and at its full depth."""
    with decoding(path):
        return _as_picture(_decode(path))


def _as_picture(decoded: Picture | Image.Image) -> Picture:
    return decoded if isinstance(decoded, Picture) else _from_pillow(decoded)


@functools.cache
def register_formats() -> None:
    """Imports Pillow's plugins for our formats. `Image.init` would import dozens more."""
    for plugin in _FORMATS.values():
        with suppress(ImportError):  # an older Pillow has none for AVIF
            import_module(f"PIL.{plugin}ImagePlugin")


@contextmanager
def _open(path: Path) -> Iterator[ImageFile.ImageFile]:
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is stored turned.
    register_formats()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with BoundedFile(path) as stream, Image.open(stream, formats=formats) as file:
        yield file


def _decode(path: Path) -> Picture | Image.Image:
    """Gives Pillow's image wherever that says all about the picture."""
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if heic.is_heic(head):
        return _from_heic(path)
    if is_tiff(head) and (tiff := read_unusual_tiff(path)) is not None:
        return _from_samples(tiff.samples, {"icc_profile": tiff.profile, "dpi": tiff.dpi})
    with _open(path) as file:
        raw_mode, image = _raw_mode(file), _upright(file)
    decoded = _at_full_depth(path, image, raw_mode)
    tags = (
        tags_of_png(path) if file.format == "PNG" else tags_of_avif(path) if file.format == "AVIF" else None
    )
    return without_tags(_as_picture(decoded), tags, path) if tags else decoded


def _upright(file: ImageFile.ImageFile) -> Image.Image:
    """Decodes and turns a file, and leaves in its `info` the resolution that it truly states."""
    file.decodermaxblock = _DECODED_BYTES
    exif = file.getexif()
    is_stated = (
        file.info.get("jfif_unit") in (1, 2)
        or ExifTags.Base.XResolution in exif
        or file.format in ("PNG", "BMP")
    )
    if (dpi := file.info.pop("dpi", None)) and is_stated:  # Pillow makes one up for JPEG and TIFF
        file.info["dpi"] = dpi[::-1] if exif.get(ExifTags.Base.Orientation) in _ON_ITS_SIDE else dpi
    ImageOps.exif_transpose(file, in_place=True)
    return file


def _from_heic(path: Path) -> Picture:
    samples, info = heic.read_heic(path)
    picture, named = _from_samples(samples, info), info.get("nclx_profile")
    if not named:
        return picture
    return without_tags(
        picture, ColourTags(named["color_primaries"], named["transfer_characteristics"]), path
    )


def _at_full_depth(path: Path, image: Image.Image, raw_mode: str) -> Picture | Image.Image:
    if image.format == "TIFF" and (image.mode == "F" or image.mode.startswith("I")):
        return _from_samples(deep_grey(_checked_range(image), getattr(image, "tag_v2", {})), image.info)
    # Pillow has no mode for 16-bit colour, and keeps each sample's high byte. Told that the file has the
    # opposite byte order, it keeps the low one.
    if match := _DEEP_COLOUR.fullmatch(raw_mode):
        is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
        low = _decode_as(path, f"{match[1]};16{'L' if is_big_endian else 'B'}")
        return _from_samples(np.asarray(image).astype(np.uint16) << 8 | low, image.info)
    if raw_mode == "LA;16B":
        return _from_samples(_decode_as(path, "RGBA").view(">u2"), image.info)
    return image


def _raw_mode(file: ImageFile.ImageFile) -> str:
    """Gives Pillow's name for the layout of the samples in a PNG or TIFF file."""
    if file.format not in ("PNG", "TIFF") or not file.tile:
        return ""
    arguments = file.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decode_as(path: Path, raw_mode: str) -> NDArray[np.uint8]:
    with _open(path) as file:
        file.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in file.tile
        ]
        return np.asarray(ImageOps.exif_transpose(file))


def _checked_range(image: Image.Image) -> NDArray[Any]:
    """Gives the samples of a grey image of floats or of wide integers."""
    samples, limit = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (samples.min() >= 0 and samples.max() <= limit):
        raise ValueError(f"its values are not between 0 and {limit}")
    return samples if image.mode == "F" else samples.astype(np.uint16)


def _from_pillow(image: Image.Image) -> Picture:
    if image.mode == "CMYK":
        return Picture(np.asarray(srgb_image(image, image.info.get("icc_profile"))), dpi=_dpi_in(image.info))
    if image.mode == "F" or image.mode.startswith("I"):
        return _from_samples(_checked_range(image), image.info)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    return _from_samples(np.asarray(image.convert(mode + "A" * image.has_transparency_data)), image.info)


def _from_samples(samples: NDArray[Any], info: Mapping[Any, Any]) -> Picture:
    picture = _from_array(samples)
    colour, alpha, key = picture.colour, picture.alpha, info.get("transparency")
    if alpha is None and key is not None:  # a 16-bit PNG that names one colour as transparent
        alpha = (colour != key).any(axis=2, keepdims=True).astype(np.uint16) * np.uint16(65535)
    profile = info.get("icc_profile")
    colour_space = b"GRAY" if picture.is_grey else b"RGB "
    fits = isinstance(profile, bytes) and profile[16:20] == colour_space
    return Picture(colour, alpha, profile if fits else None, _dpi_in(info))


def _dpi_in(info: Mapping[Any, Any]) -> tuple[float, float] | None:
    across, down = map(float, info.get("dpi") or (0, 0))
    return (across, down) if 1 <= across <= _MOST_DPI and 1 <= down <= _MOST_DPI else None


def _from_array(array: NDArray[Any]) -> Picture:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] > 4 or pixels.size == 0:
        raise UsageError(
            f"an image array is [height, width] or [height, width, 1 to 4 channels], not {list(array.shape)}"
        )
    if pixels.dtype.kind == "f":
        pixels = pixels.astype(np.float32, copy=False)
        low, high = pixels.min(), pixels.max()
        if not (low >= -0.5 and high <= 1.5):  # filters overshoot a little; 0 to 255 is a mistake
            raise UsageError(f"an image of floats runs from 0 to 1, not from {low:g} to {high:g}")
    elif pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    else:
        raise UsageError(f"an image array holds uint8, uint16 or floats, not {pixels.dtype}")
    has_alpha = pixels.shape[2] in (2, 4)
    return Picture(pixels[..., :-1], pixels[..., -1:]) if has_alpha else Picture(pixels)
