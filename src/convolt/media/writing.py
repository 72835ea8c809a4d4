"""Saves pictures, with as much of their depth, alpha, colour profile and resolution as the format holds."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from convolt.atomic import atomic_file
from convolt.errors import UsageError
from convolt.media.picture import Picture
from convolt.media.png import Chunk, write_png

LOSSY_QUALITY = 95

_INCH = 0.0254  # in metres, by which PNG counts pixels


def _save_8_bit(picture: Picture, file: BinaryIO, name: str, **options: Any) -> None:
    image = Image.fromarray(picture.as_type(np.uint8).array())
    options |= {"dpi": picture.dpi} if picture.dpi else {}
    image.save(file, name, icc_profile=picture.profile, **options)


def _save_jpeg(picture: Picture, file: BinaryIO, quality: int) -> None:
    _save_8_bit(picture.over_white(), file, "JPEG", quality=quality, subsampling="4:4:4")


def _save_webp(picture: Picture, file: BinaryIO, quality: int) -> None:
    # WebP has no grey, so a grey profile would not fit it.
    _save_8_bit(picture.in_srgb() if picture.is_grey else picture, file, "WEBP", quality=quality)


def _save_tiff(picture: Picture, file: BinaryIO, _quality: int) -> None:
    import tifffile

    tifffile.imwrite(
        file,
        picture.array(),
        photometric="minisblack" if picture.is_grey else "rgb",
        planarconfig=None if picture.is_grey and picture.alpha is None else "contig",
        extrasamples=None if picture.alpha is None else ["unassalpha"],
        iccprofile=picture.profile,
        resolution=picture.dpi,
        compression="zlib",
        metadata=None,
    )


def _save_png(picture: Picture, file: BinaryIO, _quality: int) -> None:
    whole = picture if picture.colour.dtype == np.uint8 else picture.as_type(np.uint16)
    write_png(file, whole.pixels(), _png_chunks(picture))


def _png_chunks(picture: Picture) -> list[Chunk]:
    chunks = [(b"iCCP", b"ICC Profile\0\0" + zlib.compress(picture.profile))] if picture.profile else []
    if picture.dpi:
        chunks.append((b"pHYs", struct.pack(">IIB", *(round(each / _INCH) for each in picture.dpi), 1)))
    return chunks


class _Format(NamedTuple):
    save: Callable[[Picture, BinaryIO, int], None]
    max_side: int = 2**31 - 1


FORMATS = {
    ".png": _Format(_save_png),
    ".jpg": _Format(_save_jpeg, 65500),
    ".jpeg": _Format(_save_jpeg, 65500),
    ".webp": _Format(_save_webp, 16383),
    ".tif": _Format(_save_tiff),
    ".tiff": _Format(_save_tiff),
}


def check_format(path: Path, longest_side: int = 1) -> None:
    """Raises `UsageError` unless the name's format can hold the picture. Call it before the work starts."""
    found = FORMATS.get(path.suffix.lower())
    if found is None:
        raise UsageError(f"cannot write {path}: a picture's name ends in one of {', '.join(FORMATS)}")
    if longest_side > found.max_side:
        raise UsageError(
            f"cannot write {path}: its format holds {found.max_side} pixels a side, not {longest_side}; "
            "use .png"
        )


def write_picture(picture: Picture, path: Path, quality: int | None = None) -> None:
    check_format(path, max(picture.height, picture.width))
    with atomic_file(path) as file:
        FORMATS[path.suffix.lower()].save(picture, file, quality or LOSSY_QUALITY)
