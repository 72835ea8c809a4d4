"""What every output format provides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby

from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.results import Result
from convolt.harness.ggml_cases.sweep import Sweep

Outcomes = Sequence[tuple[Case, Result]]


class Report:
    """Gives the lines to print before the first case, for each case, and after the last."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.mode = sweep.settings.mode
        self.device = sweep.device
        self.precision = ",".join(filter(None, sweep.precisions))

    def opening(self) -> Iterable[str]:
        return ()

    def case(self, case: Case, result: Result) -> Iterable[str]:
        return ()

    def closing(self, outcomes: Outcomes) -> Iterable[str]:
        return ()


def one_line(text: str) -> str:
    """A driver's message cannot start a line of its own or steer a terminal."""
    runs = groupby(text, str.isprintable)
    return "".join("".join(run) if is_printable else " " for is_printable, run in runs).strip()


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in cells) + " |"

    return [line(header), "|" + "---|" * len(header), *map(line, rows)]
