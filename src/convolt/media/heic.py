"""Reads HEIC, the photos of iPhones and many cameras, with the optional package pillow-heif."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.input_limits import PICTURE_PIXELS

SUFFIXES = (".heic", ".heif", ".hif")

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


def is_heic(head: bytes) -> bool:
    """Looks among the brands in a file's first box. AVIF has the same boxes and other brands."""
    brands = head[8 : int.from_bytes(head[:4], "big")] if head[4:8] == b"ftyp" else b""
    return any(brand in brands for brand in _BRANDS)


def read_heic(path: Path) -> tuple[NDArray[Any], dict[str, Any]]:
    """Gives the main picture's samples, upright and at 8 or 16 bits, and what the file says of them."""
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("HEIC needs one more package: pip install pillow-heif") from None
    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    PICTURE_PIXELS.check(file.size[0] * file.size[1], path)
    return np.array(file), dict(file.info)
