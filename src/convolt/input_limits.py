"""Limits on the size of input files. Each lies above real use; docs/input-limits.md says by how much."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from convolt.errors import FileError

_CHUNK_BYTES = 2**20


class Limit:
    def __init__(self, most: int, unit: str) -> None:
        self.most, self.unit = most, unit

    def __str__(self) -> str:
        return f"{self.most:,} {self.unit}"

    def check(self, count: float, subject: object) -> None:
        if count > self.most:
            raise self.exceeded_by(subject)

    def exceeded_by(self, subject: object) -> FileError:
        return FileError(f"{subject} is over the limit of {self}")

    def read_file(self, path: Path) -> bytes:
        """Reads a whole file, unless it has more bytes than this limit allows."""
        try:
            with path.open("rb") as file:
                return self.read_stream(file, path)
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror or error}") from error

    def read_stream(self, file: IO[bytes], subject: object) -> bytes:
        """Reads an open file or a pipe to its end, unless it has more bytes than this limit allows."""
        with suppress(OSError):
            self.check(os.fstat(file.fileno()).st_size, subject)
        data = io.BytesIO()
        while chunk := file.read(_CHUNK_BYTES):
            self.check(data.tell() + len(chunk), subject)
            data.write(chunk)
        return data.getvalue()


PICTURE_PIXELS = Limit(500_000_000, "pixels")
FRAME_PIXELS = Limit(150_000_000, "pixels a frame")
AUDIO_HOURS = Limit(24, "hours")
NPY_HEADER_BYTES = Limit(10_000, "bytes of header")

TENSORS = Limit(1_000_000, "tensors")
AXES = Limit(16, "axes")
NAME_LENGTH = Limit(1_000, "characters a name")
HEADER_BYTES = Limit(250_000_000, "bytes of header")
HEADER_VALUES = Limit(10_000_000, "header values")
NESTING = Limit(32, "levels of nesting")
EXPANSION = Limit(100, "times its own size")
JSON_BYTES = Limit(100_000_000, "bytes of JSON")
PARAM_BYTES = Limit(16_000_000, "bytes of layers")
ONNX_BYTES = Limit(2**31 - 1, "bytes in one ONNX file")

LOG_BYTES = Limit(500_000_000, "bytes of text")
LISTED_CASES = Limit(250_000, "different cases")
CASE_LENGTH = Limit(1_000, "characters a case")
CASE_NUMBER = Limit(2**26, "for a number")
