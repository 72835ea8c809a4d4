"""Runs a placed graph under watch for the harness: between guard regions, or against the clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Download, Place, Upload
from convolt.graph.view import Role, View
from convolt.runtime.device_array import empty_data, host_result
from convolt.runtime.executable import Executable
from convolt.runtime.placement import Placement
from convolt.runtime.schedule import schedule

GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float type, and in the scale of nearly every block type


class GuardedRun(NamedTuple):
    outputs: list[Any]  # arrays and `Quantized`s
    stray_writes: list[str]


def run_guarded(placement: Placement, arguments: Sequence[NDArray[Any]]) -> GuardedRun:
    """Runs once on poisoned memory, with a guard region on both sides of every tensor.

    An element that is never written comes back as NaN. A write to a guard, an input, or a gap of a
    strided output is reported. The placement must have no fallback.
    """
    device = placement.device
    executable = Executable(placement, schedule(placement, guard=GUARD_BYTES))
    if not placement.steps:
        return GuardedRun(executable.run(arguments), [])
    arenas, slots = executable.arenas[device], executable.schedule.memory[device].slots
    images = [np.full(arena.nbytes, POISON, np.uint8) for arena in arenas]
    device.execute([Upload(image, Place(arena)) for image, arena in zip(images, arenas, strict=True)])
    executable.run(arguments)
    device.execute([Download(Place(arena), image) for image, arena in zip(images, arenas, strict=True)])

    memory = {s: images[slot.arena][slot.offset : slot.offset + s.nbytes] for s, slot in slots.items()}
    stray = [
        f"input {position} was written to"
        for position, (view, given) in enumerate(zip(placement.inputs, arguments, strict=True))
        if view.storage in memory and memory[view.storage].tobytes() != given.tobytes()
    ]
    outputs = [_take(view, memory.get(view.storage, images[0])) for view in placement.outputs]
    for storage, slot in slots.items():
        if storage.role is not Role.OUTPUT:
            memory[storage][:] = POISON
        around = images[slot.arena][slot.offset - GUARD_BYTES : slot.offset + storage.nbytes + GUARD_BYTES]
        if around.min() != POISON:
            at = int(np.argmax(around != POISON)) - GUARD_BYTES
            stray.append(f"stray write at byte {at} of a {storage.nbytes}-byte {storage.role.value}")
    return GuardedRun(outputs, stray)


def _take(view: View, memory: NDArray[np.uint8]) -> Any:
    """Copies an output out and poisons it again, so that only stray writes are left to find."""
    elements, data = view.array(memory), empty_data(view.shape, view.dtype)
    data.reshape(elements.shape)[...] = elements
    elements[..., None].view(np.uint8)[...] = POISON
    return host_result(data, view.shape, view.dtype)


class Stopwatch:
    """Times a graph whose inputs are resident and whose weights are packed. It must have no fallback."""

    def __init__(self, placement: Placement, arguments: Sequence[NDArray[Any]]) -> None:
        self.executable = Executable(placement, schedule(placement, keep_inputs=True))
        self.outputs = self.executable.run(arguments)

    def repeated(self, repeats: int) -> Callable[[], float]:
        """Returns a function that runs the graph `repeats` times in one submit, and gives the seconds taken.

        Each run waits for the one before.
        """
        (segment,) = self.executable.schedule.segments
        device = segment.device
        recording = device.record(segment.launches, self.executable.places[device], repeats)

        def run() -> float:
            start = time.perf_counter()
            device.execute([recording])
            return time.perf_counter() - start

        return run
