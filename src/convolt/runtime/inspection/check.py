"""Finds the first node at which a device departs from the CPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Device, Download, Launch, Place, Places, Precision, Refusal, Upload
from convolt.errors import Error, UsageError
from convolt.formats.quantized import Quantized
from convolt.graph.host_bytes import HostBytes
from convolt.graph.view import Storage, View
from convolt.runtime.device_array import empty_data, host_result
from convolt.runtime.devices import open_device
from convolt.runtime.executable import Argument, Executable
from convolt.runtime.placement import PlacedStep

# Of the normalised mean squared error. Rounding gives about 1e-12 at f32 and 1e-6 at f16.
LIMITS: dict[Precision, float] = {"f32": 1e-7, "f16": 1e-4}
# A mean hides one wrong element among millions, so none may be off by this much of the largest.
OUTLIERS: dict[Precision, float] = {"f32": 0.01, "f16": 0.1}

Memory = Mapping[Storage, NDArray[np.uint8]]
HostConstants = Mapping[Storage, HostBytes]

current_check: ContextVar[Check | None] = ContextVar("current_check", default=None)


def require_gpu(device: str) -> None:
    if device == "cpu":
        raise UsageError("--check compares a GPU with the CPU, but this runs on the CPU")


class Check:
    """Compares each step's result on a device with the CPU's.

    The CPU gets the operands that the device had, so that errors do not add up from step to step.
    """

    def __init__(self, device: str) -> None:
        require_gpu(device)
        self._device = device
        self._shapes: set[Hashable] = set()
        self._agreed = self._passed_over = 0
        self._largest = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Checks this thread's programs inside the context, at their first call with each input shape."""
        token = current_check.set(self)
        try:
            yield
        finally:
            current_check.reset(token)

    def wants(self, shape: Hashable) -> bool:
        is_new = shape not in self._shapes
        self._shapes.add(shape)
        return is_new

    def run(self, executable: Executable, arguments: Sequence[Argument], constants: HostConstants) -> None:
        """Raises at the first node that departs. The device may hold the `constants` only in packed form."""
        placement = executable.placement
        for number, placed in enumerate(_in_turn(executable, arguments), 1):
            places = executable.places[placed.device]
            reference = _reference(placed, places, constants, placement.precision)
            launches = [launch for launch in placed.launches if not launch.is_setup]
            placed.device.execute([placed.device.record(launches, places)])
            if reference is None:
                self._passed_over += 1
                continue
            output = placed.step.output
            result = _values(output, _download(placed.device, places, output.storage))
            # A narrow result is rounded as at f16, whatever the program's precision.
            precision = "f16" if output.dtype.nbytes(256) < 4 * 256 else placement.precision
            error, problem = _compare(result, reference, precision)
            if problem:
                raise Error(
                    f"node {number} of {len(placement.steps)}, {placed.step.label} {output!r}, departs from "
                    f"the CPU on {self._device} at {placement.precision} "
                    f"(kernel {', '.join(placed.kernels)}): {problem}"
                )
            self._agreed, self._largest = self._agreed + 1, max(self._largest, error)

    def verdict(self) -> str:
        if not self._agreed:
            raise UsageError(f"nothing was checked: no node ran on both {self._device} and the CPU")
        others = f"; {self._passed_over} more were not compared" if self._passed_over else ""
        return (
            f"all {self._agreed} nodes on {self._device} agree with the CPU "
            f"(largest NMSE {self._largest:.1e}){others}"
        )


def _in_turn(executable: Executable, arguments: Sequence[Argument]) -> Iterator[PlacedStep]:
    """Yields each step once its inputs have reached its device. The caller runs it before the next."""
    given = executable.checked_inputs(arguments)
    stretches = itertools.groupby(executable.placement.steps, lambda placed: placed.device)
    for segment, (device, steps) in zip(executable.schedule.segments, stretches, strict=True):
        device.execute(executable.arrivals(segment, given))
        yield from steps


def _reference(
    placed: PlacedStep, places: Places, constants: HostConstants, precision: Precision
) -> NDArray[Any] | None:
    """Returns the CPU's result for a step, or None if only one of the two devices takes it."""
    if placed.reason:
        return None
    cpu, step = open_device("cpu"), placed.step
    try:
        launches = cpu.select(step, precision)
    except Refusal:
        return None
    operands = {
        storage: constants[storage].read()
        if storage in constants
        else _download(placed.device, places, storage)
        for storage in {view.storage for view in step.sources if view.size}
    }
    return _values(step.output, _run(cpu, launches, operands, step.output.storage))


def _run(device: Device, launches: Sequence[Launch], operands: Memory, result: Storage) -> NDArray[np.uint8]:
    storages = {view.storage for launch in launches for view in launch.reads + launch.writes}
    places = {storage: Place(device.allocate(storage.nbytes)) for storage in storages}
    contents = {storage: storage.data.read() for storage in storages if storage.data} | dict(operands)
    device.execute(
        [Upload(contents[storage], place) for storage, place in places.items() if storage in contents]
    )
    device.execute([device.record(launches, places)])
    return _download(device, places, result)


def _download(device: Device, places: Places, storage: Storage) -> NDArray[np.uint8]:
    data = np.empty(storage.nbytes, np.uint8)
    device.execute([Download(places[storage], data)])
    return data


def _values(view: View, memory: NDArray[np.uint8]) -> NDArray[np.float64]:
    elements, data = view.array(memory), empty_data(view.shape, view.dtype)
    data.reshape(elements.shape)[...] = elements
    values = host_result(data, view.shape, view.dtype)
    return np.array(values.dequantize() if isinstance(values, Quantized) else values, np.float64, ndmin=1)


def _compare(result: NDArray[Any], expected: NDArray[Any], precision: Precision) -> tuple[float, str]:
    """Returns a result's normalised mean squared error, and what is wrong with it if anything is.

    Where the CPU has no finite value there is nothing to hold the device to: Winograd's algorithm spreads
    an operand's infinity over a whole tile.
    """
    result, expected = (np.where(np.isfinite(expected), each, 0) for each in (result, expected))
    difference = np.abs(result - expected)
    at = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))  # a NaN, if there is one
    worst = f"at {list(at)}: {result[at]:.6g}, where the CPU has {expected[at]:.6g}"
    if not np.isfinite(difference[at]):
        return math.inf, worst
    squares, energy = float(np.square(difference).sum()), float(np.square(expected).sum())
    error = squares / energy if energy else math.inf if squares else 0.0
    if error > LIMITS[precision]:
        return error, f"NMSE {error:.1e} is over {LIMITS[precision]:.0e}; worst {worst}"
    is_outlier = difference[at] > OUTLIERS[precision] * np.abs(expected).max()
    return error, f"outlier {worst}" if is_outlier else ""
