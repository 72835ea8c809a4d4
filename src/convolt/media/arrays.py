"""Reads NumPy's .npy files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import FileError
from convolt.input_limits import NPY_HEADER_BYTES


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
