"""Measures the most that a device computes and copies in a second, once in each process."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from convolt.backends.base import Device, Download, Launch, Place, Precision, Refusal, Upload
from convolt.backends.cpu.threads import all_cores, for_each
from convolt.cores import thread_count
from convolt.errors import DeviceError
from convolt.formats.dtypes import I32
from convolt.graph.view import Storage, View
from convolt.graph.work import Work
from convolt.runtime.devices import open_device

if TYPE_CHECKING:
    from convolt.backends.gpu.library import Kernel

WARM_UP_SECONDS = 0.4  # a GPU runs several times slower straight from idle
_TRIAL_SECONDS = 0.01  # hides a submit, and at twice that is still far from any watchdog
_SAMPLES = 5
_LEAST_COPY, _MOST_COPY = 2**16, 2**30
_GROUPS_PER_CORE = 32
_SGEMM_SIDE = 1024


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float  # read plus written

    def floor(self, work: Work) -> float:
        """Returns the fewest seconds that this work can take, by the roofline model."""
        return max(work.flops / self.flops_per_second, work.nbytes / self.bytes_per_second)


class _Trial(NamedTuple):
    amount: int  # of FLOPs or bytes
    run: Callable[[], object]
    is_right: Callable[[], bool]


def ceilings(device: str | Device, precision: Precision) -> Ceilings:
    """Measures a device's ceilings, or raises `DeviceError`. At f16 it uses any matrix units."""
    device = open_device(device)
    if device.info.kind == "cpu":
        return _cpu_ceilings(device)
    # Imported late, like the GPU device itself.
    from convolt.backends.gpu.device import GpuDevice
    from convolt.backends.gpu.launch import KernelTarget
    from convolt.backends.gpu.selectors.peaks import arithmetic_kernel

    assert isinstance(device, GpuDevice)
    target = KernelTarget(device.kernels, device.capabilities, precision)
    try:
        arithmetic, copy = arithmetic_kernel(target), target.kernel("peak_copy")
    except Refusal as refusal:
        raise DeviceError(f"cannot measure {device.info.name}: {refusal}") from None
    return Ceilings(_gpu_flops(device, arithmetic, device.capabilities.cores), _gpu_bandwidth(device, copy))


def warm_up(device: Device, run: Callable[[], object]) -> None:
    """Runs once, and on a real GPU for as long as its clocks take to rise."""
    start = time.perf_counter()
    run()
    while device.info.kind not in ("cpu", "software") and time.perf_counter() - start < WARM_UP_SECONDS:
        run()


@functools.cache
def _cpu_ceilings(device: Device) -> Ceilings:
    with all_cores():
        copies = map(_cpu_copy, _copy_sizes(device))
        return Ceilings(_best_rate(device, "sgemm", [_sgemm()]), _best_rate(device, "copy", copies))


@functools.cache
def _gpu_flops(device: Device, kernel: Kernel, cores: int) -> float:
    from convolt.backends.gpu.selectors.peaks import MAX_ROUNDS, arithmetic

    def trial(groups: int, rounds: int) -> _Trial:
        launch, flops, total = arithmetic(kernel, groups, rounds)
        (operands,), (totals,) = launch.reads, launch.writes
        places, results = _allocated(device, launch), np.zeros(totals.shape, np.float32)
        assert operands.storage.data is not None
        device.execute([Upload(operands.storage.data.read(), places[operands.storage])])
        device.execute([Upload(results, places[totals.storage])])  # over what an earlier trial left

        def is_right() -> bool:
            device.execute([Download(places[totals.storage], results)])
            return bool(np.allclose(results.sum(1, np.float64), total, rtol=1e-4, atol=0))

        return _Trial(flops, functools.partial(device.execute, [device.record([launch], places)]), is_right)

    # First enough rounds to outweigh a workgroup's start, then enough workgroups to fill the device.
    enough, full = 64, _GROUPS_PER_CORE * cores
    sizes = [(1, rounds) for rounds in _doublings(1, enough)]
    sizes += [(groups, enough) for groups in _doublings(2, full)]
    sizes += [(full, rounds) for rounds in _doublings(2 * enough, MAX_ROUNDS)]
    return _best_rate(device, kernel.name, (trial(*size) for size in sizes))


@functools.cache
def _gpu_bandwidth(device: Device, kernel: Kernel) -> float:
    from convolt.backends.gpu.selectors.peaks import dense_copy

    marks = np.random.default_rng(0).integers(0, 256, _LEAST_COPY, np.uint8)

    def trials() -> Iterator[_Trial]:
        for nbytes in _copy_sizes(device):
            here, there = (View.fresh(I32, (nbytes // 4,)) for _ in range(2))
            # There and back, so that both buffers are real memory and not untouched pages.
            launches = [dense_copy(kernel, here, there), dense_copy(kernel, there, here)]
            places = _allocated(device, launches[0])
            ends = [Place(places[view.storage].buffer, nbytes - marks.size) for view in (here, there)]
            device.execute([Upload(marks, ends[0]), Upload(~marks, ends[1])])
            yield trial(nbytes, launches, places, ends[1], 1)
        for repeats in _doublings(2, 64):
            yield trial(nbytes, launches, places, ends[1], repeats)

    def trial(
        nbytes: int, launches: Sequence[Launch], places: dict[Storage, Place], end: Place, repeats: int
    ) -> _Trial:
        def is_right() -> bool:
            device.execute([Download(end, copied := np.empty_like(marks))])
            return np.array_equal(copied, marks)

        recording = device.record(launches, places, repeats)
        return _Trial(4 * nbytes * repeats, functools.partial(device.execute, [recording]), is_right)

    return _best_rate(device, kernel.name, trials())


def _sgemm() -> _Trial:
    """Makes the CPU's arithmetic trial: a matrix product on each thread, as our kernels run them."""
    side = _SGEMM_SIDE
    ones, results = np.ones((side, side), np.float32), np.zeros((thread_count(), side, side), np.float32)
    left = ones.copy()  # NumPy has a shortcut for a product of one array with itself

    def multiply(result: np.ndarray) -> None:
        np.matmul(left, ones, out=result)

    run = functools.partial(for_each, multiply, list(results))
    return _Trial(2 * side * results.size, run, lambda: bool((results == side).all()))


def _cpu_copy(nbytes: int) -> _Trial:
    source, target = np.ones(nbytes, np.uint8), np.zeros(nbytes, np.uint8)
    pieces = list(zip(*(np.array_split(array, thread_count()) for array in (target, source)), strict=True))
    run = functools.partial(for_each, lambda piece: np.copyto(*piece), pieces)
    return _Trial(2 * nbytes, run, lambda: bool(target.all()))


def _best_rate(device: Device, name: str, trials: Iterable[_Trial]) -> float:
    """Returns the best rate of the first trial that takes long enough to time, or else of the last."""
    for trial in trials:
        # One slow run may be a page fault, a driver's late compile or another process.
        if all(_seconds(trial.run) >= _TRIAL_SECONDS for _ in range(3)):
            break
    warm_up(device, trial.run)
    seconds = min(_seconds(trial.run) for _ in range(_SAMPLES))
    if not trial.is_right():
        raise DeviceError(f"cannot measure {device.info.name}: {name} gave a wrong result")
    return trial.amount / seconds


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _copy_sizes(device: Device) -> list[int]:
    """Lists sizes to copy: powers of two, up to one far past a cache and still a small part of memory."""
    memory = device.info.memory or 2**33  # where the system does not tell
    most = max(min(_MOST_COPY, device.max_buffer_bytes, memory // 32), _LEAST_COPY)
    return _doublings(_LEAST_COPY, 2 ** int(math.log2(most)))


def _doublings(first: int, last: int) -> list[int]:
    return [min(first << step, last) for step in range(math.ceil(math.log2(last / first)) + 1)]


def _allocated(device: Device, launch: Launch) -> dict[Storage, Place]:
    return {
        view.storage: Place(device.allocate(view.storage.nbytes)) for view in launch.reads + launch.writes
    }
