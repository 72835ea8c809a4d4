"""Saves pictures, with as much of their depth, alpha and colour profile as the format holds."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from convolt.atomic import atomic_file
from convolt.errors import UsageError
from convolt.media.picture import Picture

LOSSY_QUALITY = 95


def _save_8_bit(picture: Picture, file: BinaryIO, name: str, **options: Any) -> None:
    image = Image.fromarray(picture.as_type(np.uint8).array())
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
        compression="zlib",
        metadata=None,
    )


def _save_png(picture: Picture, file: BinaryIO, _quality: int) -> None:
    if picture.colour.dtype == np.uint8:
        _save_8_bit(picture, file, "PNG")
    elif picture.is_grey and picture.alpha is None:  # the only kind that Pillow saves with 16 bits
        Image.fromarray(picture.as_type(np.uint16).array()).save(file, "PNG", icc_profile=picture.profile)
    else:
        _save_16_bit_png(picture.as_type(np.uint16), file)


def _save_16_bit_png(picture: Picture, file: BinaryIO) -> None:
    import png

    class WriterWithProfile(png.Writer):  # type: ignore[misc]
        def write_preamble(self, outfile: BinaryIO) -> None:
            super().write_preamble(outfile)
            if picture.profile:
                png.write_chunk(outfile, b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.profile))

    writer = WriterWithProfile(
        picture.width, picture.height, greyscale=picture.is_grey, alpha=picture.alpha is not None, bitdepth=16
    )
    writer.write_packed(file, (row.astype(">u2").tobytes() for row in picture.array()))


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
