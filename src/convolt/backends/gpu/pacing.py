"""Keeps submissions short, so that no driver's watchdog ends one and Ctrl-C is heard between them.

A recording is cut by a pessimistic estimate. Its parts are then timed as they run, and submitted together
as far as those times allow, so a fast GPU soon gets a whole network in one submission again.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convolt.backends.base import Command, DeviceKind, Launch, Places, Recording
from convolt.graph.view import View
from convolt.graph.work import Work

# FLOPS that a core reaches even on a poor kernel: about a tenth of a weak device's peak.
_CORE_FLOPS: dict[DeviceKind, float] = {
    "discrete": 20e9,
    "integrated": 5e9,
    "virtual": 5e9,
    "software": 0.5e9,
}
_MATRIX_GAIN = 4
_FLOPS_PER_BYTE = 16
LEAST_SECONDS = 5e-6  # of any dispatch


class Pace(NamedTuple):
    flops: float
    matrix_flops: float
    budget: float = 0.25  # seconds in a submission; Windows resets a GPU after 2

    @staticmethod
    def of(kind: DeviceKind, cores: int) -> Pace:
        flops = _CORE_FLOPS[kind] * cores
        return Pace(flops, flops if kind == "software" else _MATRIX_GAIN * flops)

    def seconds(self, work: Work, on_matrices: bool) -> float:
        arithmetic = work.flops / (self.matrix_flops if on_matrices else self.flops)
        return max(arithmetic, work.nbytes * _FLOPS_PER_BYTE / self.flops)

    def copying(self, view: View) -> float:
        return self.seconds(Work(0, 2 * view.storage.nbytes), on_matrices=False)

    def runs(self, seconds: Sequence[float]) -> Iterator[slice]:
        """Stretches that each stay within the budget, unless one item alone does not."""
        start, total = 0, 0.0
        for index, each in enumerate(seconds):
            if total and each and total + each > self.budget:
                yield slice(start, index)
                start, total = index, 0.0
            total += each
        yield slice(start, len(seconds))


@dataclass
class RecordedPart:
    recording: Recording
    seconds: float  # as estimated, and then as it last ran


@dataclass
class PacedRecording(Recording):
    parts: Sequence[RecordedPart]
    launches: Sequence[Launch]  # what was recorded, and where
    places: Places


def execute_paced(
    commands: Sequence[Command], pace: Pace, submit: Callable[[Sequence[Command]], None]
) -> None:
    items = [
        item for each in commands for item in (each.parts if isinstance(each, PacedRecording) else [each])
    ]
    seconds = [item.seconds if isinstance(item, RecordedPart) else 0.0 for item in items]
    for run in pace.runs(seconds):
        start = time.perf_counter()
        submit([item.recording if isinstance(item, RecordedPart) else item for item in items[run]])
        elapsed, expected = time.perf_counter() - start, sum(seconds[run])
        for item in items[run]:
            if isinstance(item, RecordedPart):
                item.seconds = max(elapsed * item.seconds / expected, LEAST_SECONDS)
