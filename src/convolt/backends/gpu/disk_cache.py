"""Keeps compiled pipelines on disk, one file each. A cache that is damaged or read-only only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from pathlib import Path

from convolt.atomic import atomic_file
from convolt.caches import cache_folder
from convolt.errors import FileError

MAX_BYTES = 512 * 2**20
_DIGEST_BYTES = 32
_PRUNINGS_PER_FILL = 16


class DiskCache:
    """Stores bytes by key. Each file starts with a hash of both, so no damaged bytes reach a driver."""

    def __init__(self) -> None:
        self.folder = cache_folder("pipelines")
        self._room = 0  # bytes that may be added before the folder is looked at again
        self._pruning = threading.Lock()

    def load(self, key: bytes) -> bytes | None:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        return content if stored[:_DIGEST_BYTES] == hashlib.sha256(key + content).digest() else None

    def store(self, key: bytes, content: bytes) -> None:
        with contextlib.suppress(OSError, FileError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_file(self._path(key)) as file:
                file.write(hashlib.sha256(key + content).digest() + content)
            with self._pruning:
                self._room -= _DIGEST_BYTES + len(content)
                if self._room < 0:
                    self._room = MAX_BYTES // _PRUNINGS_PER_FILL
                    self._prune(MAX_BYTES - self._room)

    def _path(self, key: bytes) -> Path:
        return self.folder / hashlib.sha256(key).hexdigest()[:40]

    def _prune(self, limit: int) -> None:
        kept, files = 0, []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another writer has renamed or pruned it
                files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            kept += status.st_size
            if kept > limit:
                path.unlink(missing_ok=True)
