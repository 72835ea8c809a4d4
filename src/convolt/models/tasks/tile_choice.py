"""Chooses tiles that fit in a device's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress

from convolt.errors import OutOfMemoryError
from convolt.media.tiling import Tiling


def first_fitting(tilings: Iterable[Tiling], prepare: Callable[[Tiling, bool], object]) -> Tiling:
    """Returns the first tiling that fits in the device's memory.

    `prepare(tiling, whole)` records the network as `CompiledFunction.prepare` does, and runs nothing.

    Only the last tiling may leave a tensor to the CPU for its size, and its error is the one raised.
    """
    *larger, smallest = {tiling.window_size: tiling for tiling in tilings}.values()
    for tiling in larger:
        with suppress(OutOfMemoryError):
            prepare(tiling, True)
            return tiling
    prepare(smallest, False)
    return smallest
