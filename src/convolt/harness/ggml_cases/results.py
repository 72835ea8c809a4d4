"""Holds the result of a case, and the exit status that a run's results add up to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from convolt.harness.reporting import Status
from convolt.harness.timing import Timing

Mode = Literal["test", "perf", "support"]


@dataclass(frozen=True)
class Result:
    status: Status
    reason: str = ""
    kernel: str = ""
    nmse: float | None = None  # None: no value was compared, or the error has no finite size
    timing: Timing | None = None
    peers: Mapping[str, Result] = field(default_factory=dict)


def exit_status(mode: Mode, results: Sequence[Result]) -> int:
    """Returns 1 if a case failed or crashed, 2 if the run checked nothing, and otherwise 0."""
    if any(result.status in ("fail", "crashed") for result in results):
        return 1
    return 0 if any(mode == "support" or result.nmse is not None for result in results) else 2
