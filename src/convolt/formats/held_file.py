"""A weight file that stays open, so that its tensors can be read again long after it was loaded."""

from __future__ import annotations

import io
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convolt.errors import FileError

_CHUNK_BYTES = 2**30  # macOS refuses a read of 2 GiB or more


class HeldFile(io.RawIOBase):
    """Reads the file that `path` named at first, even after that name is deleted, moved or replaced.

    It copies and never maps: mapped pages count as the process's memory, and touching one after the file was
    truncated kills the process. The file is closed when the last reference to this object goes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0  # ours, since forked processes share the system's
        self._seeking = threading.Lock()
        self._file = io.FileIO(os.fspath(path))
        self.size = os.fstat(self.fileno()).st_size

    def array(self, offset: int, count: int, dtype: DTypeLike, subject: str) -> NDArray[Any]:
        """Reads `count` elements into a fresh flat array. Errors say that they belong to `subject`."""
        values = np.empty(count, dtype)
        try:
            filled = self._fill(values.view(np.uint8).data, offset)
        except OSError as error:
            raise FileError(f"{self.path}: cannot read {subject}: {error.strerror or error}") from error
        if filled < values.nbytes:
            raise FileError(f"{self.path} was cut short after it was opened: it ends before {subject} does")
        return values

    def _fill(self, buffer: memoryview, offset: int) -> int:
        filled = 0
        while count := self._read_at(buffer[filled : filled + _CHUNK_BYTES], offset + filled):
            filled += count
        return filled

    def _read_at(self, buffer: memoryview, offset: int) -> int:
        if sys.platform != "win32":
            return os.preadv(self.fileno(), [buffer], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    # The rest lets `zipfile` and `mmap` use it as an ordinary file.

    def readinto(self, buffer: Any) -> int:
        count = self._fill(memoryview(buffer), self._position)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        if position < 0:
            raise OSError("cannot seek to before the start of the file")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        if hasattr(self, "_file"):  # it has none if opening failed
            self._file.close()
        super().close()
