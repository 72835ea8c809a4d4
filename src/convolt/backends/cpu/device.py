"""The CPU as a device: buffers are NumPy arrays, and a recording is a list of bound functions."""

from __future__ import annotations

import time
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import convolt.backends.cpu.kernels  # noqa: F401
from convolt.backends.base import (
    Buffer,
    Command,
    Device,
    DeviceCopy,
    Download,
    Launch,
    Place,
    Places,
    Precision,
    Recording,
    Upload,
)
from convolt.backends.cpu.launch import CpuLaunch, Run, selectors
from convolt.backends.cpu.machine import cpu_info
from convolt.backends.cpu.threads import all_cores
from convolt.backends.ledger import Ledger
from convolt.errors import OutOfMemoryError
from convolt.formats.dtypes import BF16
from convolt.graph.memory import ALIGNMENT
from convolt.graph.node import Op
from convolt.graph.step import Step
from convolt.graph.view import View


class CpuBuffer(Buffer):
    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.nbytes = memory.nbytes
        self.memory = memory


@dataclass
class CpuRecording(Recording):
    runs: list[Run]


class CpuDevice(Device):
    max_buffer_bytes = 2**62
    narrows_activations = False
    folds_upsampling = False  # Winograd on the enlarged image saves more
    shares_host_memory = True

    def __init__(self) -> None:
        self.info = cpu_info()
        self._ledger = Ledger()

    def select(
        self, step: Step[Op], precision: Precision, familiar: Set[str] = frozenset()
    ) -> Sequence[Launch]:
        return selectors.of(step.op)(step)

    def allocate(self, nbytes: int) -> Buffer:
        try:
            raw = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the CPU failed to allocate {nbytes} bytes") from None
        return self.adopt(raw[-raw.ctypes.data % ALIGNMENT :][:nbytes])

    def adopt(self, memory: NDArray[np.uint8]) -> Buffer:
        return self._ledger.add(CpuBuffer(memory))

    def free_bytes(self) -> int:
        """The memory of other processes counts as free, as they can be swapped out."""
        return (self.info.memory or self.max_buffer_bytes) - self._ledger.nbytes

    def record(self, launches: Sequence[Launch], places: Places, repeats: int = 1) -> Recording:
        return CpuRecording([_bind(launch, places) for launch in launches] * repeats)

    def execute(self, commands: Sequence[Command]) -> None:
        for command in commands:
            match command:
                case Upload(source, target):
                    _memory(target, source.nbytes).view(source.dtype).reshape(source.shape)[...] = source
                case Download(source, target):
                    target.reshape(-1).view(np.uint8)[:] = _memory(source, target.nbytes)
                case DeviceCopy(source, target, nbytes):
                    _memory(target, nbytes)[:] = _memory(source, nbytes)
                case CpuRecording(runs):
                    with all_cores():
                        for run in runs:
                            run()

    def profile(self, launches: Sequence[Launch], places: Places) -> list[float]:
        seconds = []
        for launch in launches:
            recording = self.record([launch], places)
            start = time.perf_counter()
            self.execute([recording])
            seconds.append(time.perf_counter() - start)
        return seconds


def _memory(place: Place, nbytes: int) -> NDArray[np.uint8]:
    assert isinstance(place.buffer, CpuBuffer)
    return place.buffer.memory[place.offset : place.offset + nbytes]


def _bind(launch: Launch, places: Places) -> Run:
    assert isinstance(launch, CpuLaunch)
    return launch.bind(*(_array(view, places[view.storage]) for view in launch.reads + launch.writes))


def _array(view: View, place: Place) -> NDArray[Any]:
    array = view.array(_memory(place, view.storage.nbytes))
    return array.view(np.uint16)[..., 0] if view.dtype == BF16 else array
