"""Defines `Report`, the base of every output format for cases."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.results import Result
from convolt.harness.ggml_cases.sweep import CaseSweep

CaseResults = Sequence[tuple[Case, Result]]


class Report:
    """Gives the lines to print before the first case, for each case, and after the last."""

    def __init__(self, sweep: CaseSweep) -> None:
        self.sweep = sweep
        self.mode = sweep.settings.mode
        self.device = sweep.device
        self.precision = ",".join(filter(None, sweep.precisions))

    def opening(self) -> Iterable[str]:
        return ()

    def case(self, case: Case, result: Result) -> Iterable[str]:
        return ()

    def closing(self, outcomes: CaseResults) -> Iterable[str]:
        return ()
