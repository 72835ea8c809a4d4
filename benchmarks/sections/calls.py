"""Times what a call from Python adds to the device's own replay, for the smallest program."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
from stored import Row, Stored

import convolt
from convolt import ops
from convolt.runtime.compiled_function import split_arguments
from convolt.runtime.program import compiled_of
from sections.run import Run, in_new_process

_CALLS_A_TURN = 200


def smallest(run: Run, result: Stored) -> Iterator[Row]:
    yield in_new_process(_timed, run.device.name, 2 if run.small else 25)


def _timed(device_name: str, turns: int) -> Row:
    program, x = convolt.compile(ops.relu, device_name), np.linspace(-1, 1, 16, dtype=np.float32)
    executable = compiled_of(program).executable(split_arguments([x])[0])
    (segment,) = executable.schedule.segments
    replay = [segment.device.record(segment.launches, executable.places[segment.device])]
    times = [
        (_mean_us(lambda: program(x)), _mean_us(lambda: segment.device.execute(replay))) for _ in range(turns)
    ]
    row: Row = {"case": f"relu of {x.size} numbers"}
    if not np.array_equal(program(-x), np.maximum(-x, 0)):
        return row | {"status": "fail", "reason": "the result is wrong"}
    call, bare = map(statistics.median, zip(*times, strict=True))
    return row | {
        "status": "ok",
        "time_us": call,
        "peers": {"replay": bare},
        "ratios": {"replay": bare / call},
    }


def _mean_us(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS_A_TURN):
        work()
    return 1e6 * (time.perf_counter() - start) / _CALLS_A_TURN
