"""Reads JSON within the limits on its size and nesting."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from convolt.errors import FileError
from convolt.input_limits import JSON_BYTES, NESTING

_DOS_END = "\x1a"  # which `copy` on Windows appends to a text file


def read_json(path: Path) -> Any:
    data = JSON_BYTES.read_file(path)
    try:
        return parse_json(data.decode(json.detect_encoding(data)).rstrip(_DOS_END), path)
    except UnicodeError as error:
        raise FileError(f"cannot read {path}: it is neither UTF-8 nor UTF-16; save it as UTF-8") from error
    except ValueError as error:
        raise FileError(f"cannot read {path}: it is no valid JSON: {error}") from error


def parse_json(text: str | bytes, subject: object) -> Any:
    """Parses `text`. It raises `ValueError` for bad JSON, and `FileError` for JSON past a limit."""
    JSON_BYTES.check(len(text), subject)
    try:
        value = json.loads(text)
    except RecursionError:
        raise NESTING.exceeded_by(subject) from None
    level: list[Any] = [[value]]
    for _ in range(NESTING.most + 1):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            return value
    raise NESTING.exceeded_by(subject)
