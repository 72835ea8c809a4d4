"""A long run leaves nothing behind in the process's own memory."""

import gc
import sys
import tracemalloc

from support import uniform

import convolt
from convolt import ops

# Python's own cache of attribute names takes thousands of calls to fill.
clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def test_200_calls_over_20_sizes_keep_nothing_after_the_first_cycles(device):
    weight = uniform(2, 2, 3)
    program = convolt.compile(lambda x: ops.conv1d(x, weight), device)

    def held_after(cycles):
        for size in [*range(1000, 1020)] * cycles:
            program(uniform(1, 2, size))
        gc.collect()
        clear_caches()
        return tracemalloc.get_traced_memory()[0]

    held_after(3)  # by which a GPU has prepared each call
    tracemalloc.start()
    try:
        settled = held_after(1)
        assert held_after(8) - settled < 160 * 100  # a call's result alone is 8000 bytes
    finally:
        tracemalloc.stop()
