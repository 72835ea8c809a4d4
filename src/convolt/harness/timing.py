"""Times convolt and every peer in the same way."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

WARM_UP_SECONDS = 0.4  # a GPU runs several times slower straight from idle
SAMPLING_SECONDS = 0.3
BATCH_SECONDS = 0.03  # long enough to hide the cost of a submit
MAX_REPEATS = 2000
MIN_SAMPLES = 3

# Given a count, prepares a function that runs the op that often, each run after the one before, and waits.
Repeater = Callable[[int], Callable[[], object]]


class Timing(NamedTuple):
    microseconds: float  # the median for one run
    spread: float  # the interquartile range, in microseconds
    runs: int


def measure(repeated: Repeater, clock: Callable[[], float] = time.perf_counter) -> Timing:
    def seconds(batch: Callable[[], object]) -> float:
        start = clock()
        batch()
        return max(clock() - start, 1e-9)

    repeats, batch, warm = 1, repeated(1), 0.0
    while warm < WARM_UP_SECONDS:
        taken = seconds(batch)
        warm += taken
        if taken < BATCH_SECONDS / 2 and repeats < MAX_REPEATS:
            repeats = min(math.ceil(repeats * BATCH_SECONDS / taken), MAX_REPEATS)
            batch, warm = repeated(repeats), 0.0  # the device idles while a batch is recorded
    samples: list[float] = []
    while sum(samples) < SAMPLING_SECONDS or len(samples) < MIN_SAMPLES:
        samples.append(seconds(batch))
    low, median, high = (1e6 * q / repeats for q in statistics.quantiles(samples, method="inclusive"))
    return Timing(median, high - low, repeats * len(samples))
