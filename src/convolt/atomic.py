"""Writes files so that they appear whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from convolt.errors import FileError

_unfinished: set[Path] = set()


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a hidden file beside `path`, which replaces `path` if the block ends without an error."""
    # Not from `tempfile`, whose files only their owner may read.
    partial = path.with_name(f".convolt-{os.urandom(8).hex()}.part")
    _unfinished.add(partial)
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
        _unfinished.discard(partial)


def discard_unfinished() -> None:
    """Deletes the files that are being written, for a process that is about to end without unwinding."""
    for partial in _unfinished.copy():
        with suppress(OSError):
            partial.unlink()
