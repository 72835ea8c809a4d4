"""Reads the TIFF files that Pillow refuses or misreads: deep grey, and channels in planes."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.input_limits import PICTURE_PIXELS
from convolt.media.decoding import BoundedFile
from convolt.media.picture import convert

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_CHANNELS = 4
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # tags
_WHITE_IS_ZERO, _PREMULTIPLIED, _SIGNED = 0, 1, 2  # their values
_UNCOMPRESSED_OR_DEFLATED = (1, 8, 32946)
# For each value of the Orientation tag: whether to swap rows and columns, then the step down and across.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_SILENT = logging.NullHandler()  # or tifffile prints what our error is about to say


class Tiff(NamedTuple):
    samples: NDArray[Any]  # upright, channels last
    profile: bytes | None
    dpi: tuple[float, ...] | None


def is_tiff(head: bytes) -> bool:
    return head.startswith(_SIGNATURES)


def deep_grey(samples: NDArray[Any], tags: Mapping[int, Any]) -> NDArray[Any]:
    """Gives grey samples of more than 8 bits the meaning that their tags say. Pillow leaves them raw."""
    (bits, *_), (kind, *_) = tags.get(_BITS, (16,)), tags.get(_SAMPLE_FORMAT, (1,))
    white = 2 ** (bits - (kind == _SIGNED)) - 1
    if samples.dtype.kind == "u" and white < 65535:
        samples = ((samples.astype(np.uint32) * 65535 + white // 2) // white).astype(np.uint16)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        return 1 - samples if samples.dtype.kind == "f" else ~samples
    return samples


def read_unusual_tiff(path: Path) -> Tiff | None:
    """Reads a TIFF that Pillow cannot, or gives None for any other. Call it within `decoding`."""
    import tifffile

    logging.getLogger("tifffile").addHandler(_SILENT)
    with BoundedFile(path) as bounded, tifffile.TiffFile(bounded) as file:
        page = file.pages.first
        PICTURE_PIXELS.check(page.imagelength * page.imagewidth * page.imagedepth, path)
        PICTURE_PIXELS.check(page.tilelength * page.tilewidth * page.tiledepth, f"a tile of {path}")
        if page.samplesperpixel > 1 and page.bitspersample in range(9, 16):
            raise ValueError(f"its colours have {page.bitspersample} bits; save it with 8 or 16")
        if not _is_unusual(page):
            return None
        if page.samplesperpixel > _MAX_CHANNELS:
            raise ValueError(f"it has {page.samplesperpixel} channels, and a picture at most {_MAX_CHANNELS}")
        samples = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
        swap, down, across = _UPRIGHT.get(page.tags.valueof("Orientation"), (False, 1, 1))
        if page.extrasamples[:1] == (_PREMULTIPLIED,):
            samples = _unmultiplied(samples)
        has_unit = "XResolution" in page.tags and page.resolutionunit > 1
        dpi = page.get_resolution("inch")[:: -1 if swap else 1] if has_unit else None
        return Tiff((samples.swapaxes(0, 1) if swap else samples)[::down, ::across], page.iccprofile, dpi)


def _unmultiplied(samples: NDArray[Any]) -> NDArray[Any]:
    colour, alpha = samples[..., :-1].astype(np.float32), samples[..., -1:]
    return np.dstack([convert(colour / np.maximum(alpha, 1), samples.dtype), alpha])


def _is_unusual(page: Any) -> bool:
    is_grey_or_rgb = page.photometric in (1, 2) and page.dtype in (np.uint8, np.uint16)
    is_deep_grey_with_alpha = page.samplesperpixel == 2 and page.bitspersample == 16
    # Other codecs need a large package. Pillow hands those planes to libtiff, which gives their high bytes.
    has_planes = page.axes == "SYX" and page.compression in _UNCOMPRESSED_OR_DEFLATED
    return bool(is_grey_or_rgb and (is_deep_grey_with_alpha or has_planes))
