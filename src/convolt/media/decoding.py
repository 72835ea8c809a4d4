"""Guards around Pillow and tifffile, which trust what a file says of itself."""

from __future__ import annotations

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from convolt.errors import FileError
from convolt.input_limits import PICTURE_PIXELS

# Pillow's limit and the warning filters are global: the first reader sets them, the last restores them.
_lock = threading.Lock()
_readers = 0
_restore = ExitStack()


class BoundedFile(io.BufferedReader):
    """A file that caps each `read` at its own size. A plain one allocates all that is asked for."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(os.fspath(path)))
        self._size = os.fstat(self.fileno()).st_size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size, self._size) if size and self._size else size)


@contextmanager
def decoding(subject: object) -> Iterator[None]:
    """Turns a decoder's failure into `FileError`, and puts our limit on pixels in place of Pillow's."""
    _count_readers(+1)
    try:
        yield
    except FileError:
        raise
    except Image.DecompressionBombError:
        raise PICTURE_PIXELS.exceeded_by(subject) from None
    except Exception as error:  # a damaged file makes a decoder raise almost anything
        raise FileError(f"cannot read {subject}: {_reason(error)}") from error
    finally:
        _count_readers(-1)


def _reason(error: Exception) -> str:
    match error:
        case UnidentifiedImageError():
            return "it is damaged, or no picture of a known format"
        case MemoryError():
            return "there is not enough memory"
        case OSError() | ValueError():
            reason = getattr(error, "strerror", None) or str(error)
            return f"{reason:.200}" if reason.isprintable() else f"{reason!r:.200}"
    return "it is damaged or cut short"


def _count_readers(change: int) -> None:
    global _readers
    with _lock:
        if not _readers:
            _restore.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
            Image.MAX_IMAGE_PIXELS = (
                PICTURE_PIXELS.most // 2
            )  # Pillow warns from here, and refuses from twice
            _restore.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"PIL\.")  # of that, and of odd metadata
        _readers += change
        if not _readers:
            _restore.close()
