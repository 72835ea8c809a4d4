"""Times the candidates among which a GPU's selectors choose."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Launch, Refusal
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.selectors.choosing import Candidate, Choice
from convolt.harness.timing import WARM_UP_SECONDS
from convolt.harness.tuning.rivals import Bench

WORTH_TRYING = 3  # times the best estimate, which is seldom off by a fifth
WORTH_STORING = 0.97  # of the untuned time; a smaller gain may be noise
MAX_ERROR = 1e-4  # mean squared, relative to the untuned result's; f16 operands alone make 1e-6
_ROUNDS = 5


class KernelTime(NamedTuple):
    kernel: str
    estimated_cycles: float
    microseconds: float | None  # None if its result differs from the untuned kernel's


class RaceResult(NamedTuple):
    key: str
    trials: Sequence[KernelTime]  # the untuned choice first

    @property
    def untuned(self) -> KernelTime:
        return self.trials[0]

    @property
    def winner(self) -> KernelTime:
        bar = WORTH_STORING * (self.untuned.microseconds or 0)
        faster = [trial for trial in self.trials if trial.microseconds and trial.microseconds < bar]
        return min(faster, key=lambda trial: trial.microseconds or 0, default=self.untuned)


@contextmanager
def choices_made(device: GpuDevice) -> Iterator[dict[str, Choice]]:
    """Collects, by key, the choices that the device's selectors face while the context is open."""
    choices: dict[str, Choice] = {}
    device.observer = lambda choice: choices.setdefault(choice.key, choice)
    try:
        yield choices
    finally:
        device.observer = None


def tune(device: GpuDevice, choice: Choice) -> RaceResult:
    """Runs each candidate on the same random operands, in turns, so that drifting clocks favour none."""
    contenders = dict(_contenders(choice))
    bench = Bench(device, choice.output, list(contenders.values()))
    untuned = next(iter(contenders))
    expected = bench.result(contenders[untuned])  # the others are not kept, as each may take gigabytes
    batches = {
        candidate: bench.batch(launches)
        for candidate, launches in contenders.items()
        if candidate is untuned or _agrees(bench.result(launches), expected)
    }
    start, samples = time.perf_counter(), {candidate: list[float]() for candidate in batches}
    while time.perf_counter() - start < WARM_UP_SECONDS:
        bench.seconds(batches[untuned])
    for _ in range(_ROUNDS):
        for candidate, batch in batches.items():
            samples[candidate].append(bench.seconds(batch))
    times = {candidate: 1e6 * statistics.median(each) for candidate, each in samples.items()}
    return RaceResult(
        choice.key, [KernelTime(each.name, each.cycles, times.get(each)) for each in contenders]
    )


def _contenders(choice: Choice) -> Iterator[tuple[Candidate, Sequence[Launch]]]:
    """Yields the candidates that are worth timing and that the device accepts, the untuned choice first."""
    bar, untuned = math.inf, choice.estimated_best
    for candidate in sorted(choice.candidates, key=lambda each: (each is not untuned, each.cycles)):
        if candidate.cycles <= bar:
            with suppress(Refusal):
                yield candidate, candidate.launches()
                bar = min(bar, WORTH_TRYING * candidate.cycles)


def _agrees(result: NDArray[np.float64], expected: NDArray[np.float64]) -> bool:
    """Says whether a candidate's result matches the untuned kernel's.

    Random operands can make an epilogue give NaN, which must then be in the same places.
    """
    finite = np.isfinite(expected)
    error = np.square(result[finite] - expected[finite]).sum()
    return bool(
        error <= MAX_ERROR * np.square(expected[finite]).sum() and not np.isfinite(result[~finite]).any()
    )
