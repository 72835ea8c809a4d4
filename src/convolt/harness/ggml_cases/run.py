"""Carries out one run of `test`, `perf` or `support`, from its cases to its exit status."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from convolt.errors import FileError
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.reports import REPORTS
from convolt.harness.ggml_cases.results import exit_status
from convolt.harness.ggml_cases.sweep import CaseSweep, SweepSettings
from convolt.notices import notices


def run(settings: SweepSettings, cases: Sequence[Case], output: str = "console") -> int:
    """Prints each result as soon as it and those before it are known."""
    if settings.dump:
        try:
            settings.dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make the folder {settings.dump}: {error.strerror}") from None
    outcomes = []
    with CaseSweep(settings, cases) as sweep, contextlib.closing(sweep.results()) as results:
        report = REPORTS[output](sweep)
        _print(report.opening())
        for case, result in results:
            outcomes.append((case, result))
            _print(report.case(case, result))
        _print(report.closing(outcomes))
    status = exit_status(settings.mode, [result for _, result in outcomes])
    if status == 2:
        notices.warning("convolt: nothing was checked: every case is unsupported or empty")
    return status


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)
