"""Counts the cores, and spreads work on a large array over them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_BAND_BYTES = 2**20  # worth a thread's while, and little enough to stay in its cache


@functools.cache
def thread_count() -> int:
    """Counts the cores that this process may run on, or fewer if OMP_NUM_THREADS says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def in_bands(work: Callable[[slice], Result], rows: int, row_bytes: int) -> list[Result]:
    """Calls `work` on bands of rows, on all cores, and returns the results in order.

    The bands do not depend on the number of cores, so neither does what is made of them.
    """
    step = max(_BAND_BYTES // row_bytes, 1)
    bands = [slice(top, min(top + step, rows)) for top in range(0, rows, step)]
    if len(bands) == 1:
        return [work(bands[0])]
    with ThreadPoolExecutor(thread_count(), "convolt-band") as pool:
        return list(pool.map(work, bands))
