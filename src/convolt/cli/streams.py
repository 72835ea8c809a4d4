"""Decides, for every command at once, what happens when stdout or stderr cannot be written."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from convolt.errors import FileError


@contextmanager
def guarded_stdout() -> Iterator[None]:
    """Makes a failed write to stdout raise `FileError`, or `BrokenPipeError` if its reader has gone."""
    if sys.stdout is None:
        raise FileError("cannot write to standard output: it is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a label or name that its encoding lacks
    with redirect_stdout(stdout := _Results(sys.stdout)):
        try:
            yield
        finally:
            stdout.flush()


@contextmanager
def guarded_stderr() -> Iterator[None]:
    """Drops the notices that cannot be written to stderr, since they are no reason to stop the work."""
    with redirect_stderr(_Guard(sys.stderr or io.StringIO())):
        yield


class _Guard:
    """Passes text on to a stream, and notes a failure to write it instead of raising an error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        with self._writing():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._writing():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # typer would write to it, past this guard, if the encoding is ASCII
            raise AttributeError(name)
        return getattr(self._stream, name)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            # Python flushes the stream again at exit, and would complain of what is left in its buffer.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


class _Results(_Guard):
    """Raises an error from the first failure on, so that no command can go on as if it had printed."""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with super()._writing():
            yield
        if (failure := self.failure) is None:
            return
        # Windows reports a pipe without a reader as an invalid argument.
        if failure.errno == errno.EPIPE or (failure.errno == errno.EINVAL and sys.platform == "win32"):
            raise BrokenPipeError
        raise FileError(f"cannot write to standard output: {failure.strerror or failure}")
