"""Reads with tifffile what Pillow refuses or misreads: 16-bit grey with alpha, and channels in planes."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.input_limits import PICTURE_PIXELS
from convolt.media.decoding import BoundedFile

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_CHANNELS = 4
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


def read_unusual_tiff(path: Path) -> Tiff | None:
    """Reads a TIFF that Pillow cannot, or gives None for any other file. Call it within `decoding`."""
    with path.open("rb") as stream:
        if stream.read(4) not in _SIGNATURES:
            return None
    import tifffile

    logging.getLogger("tifffile").addHandler(_SILENT)
    with BoundedFile(path) as bounded, tifffile.TiffFile(bounded) as file:
        page = file.pages.first
        PICTURE_PIXELS.check(page.imagelength * page.imagewidth * page.imagedepth, path)
        PICTURE_PIXELS.check(page.tilelength * page.tilewidth * page.tiledepth, f"a tile of {path}")
        if not _is_unusual(page):
            return None
        if page.samplesperpixel > _MAX_CHANNELS:
            raise ValueError(f"it has {page.samplesperpixel} channels, and a picture at most {_MAX_CHANNELS}")
        samples = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
        swap, down, across = _UPRIGHT.get(page.tags.valueof("Orientation"), (False, 1, 1))
        return Tiff((samples.swapaxes(0, 1) if swap else samples)[::down, ::across], page.iccprofile)


def _is_unusual(page: Any) -> bool:
    is_grey_or_rgb = page.photometric in (1, 2) and page.dtype in (np.uint8, np.uint16)
    is_deep_grey_with_alpha = page.samplesperpixel == 2 and page.bitspersample == 16
    # Other codecs need a large package. Pillow hands those planes to libtiff, which gives their high bytes.
    has_planes = page.axes == "SYX" and page.compression in _UNCOMPRESSED_OR_DEFLATED
    return bool(is_grey_or_rgb and (is_deep_grey_with_alpha or has_planes))
