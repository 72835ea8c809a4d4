"""Holds what the reports of cases and of networks share: statuses, the JSON version, and safe text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Literal

Status = Literal["ok", "unsupported", "fail", "crashed"]

# The version of the JSON lines that we write. Fields may be added under it, but not changed or removed.
JSON_FORMAT = 1


def one_line(text: str) -> str:
    """Blanks control characters, so that a driver's message cannot break a line or steer a terminal."""
    runs = groupby(text, str.isprintable)
    return "".join("".join(run) if is_printable else " " for is_printable, run in runs).strip()


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in cells) + " |"

    return [line(header), "|" + "---|" * len(header), *map(line, rows)]
