"""Runs convolt's side of a network in a worker, and never imports PyTorch."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from convolt.backends.base import Precision
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.launch import GpuLaunch
from convolt.graph.work import work_of
from convolt.harness.networks.results import Counts, Times
from convolt.harness.networks.subject import Subject, time_calls
from convolt.runtime.compiled_function import CompiledFunction, split_arguments
from convolt.runtime.device_array import DeviceArray, resident_bytes
from convolt.runtime.devices import open_device
from convolt.runtime.executable import Executable
from convolt.runtime.inspection.profile import Profile
from convolt.runtime.program import compile


class TimedCall(NamedTuple):
    """Checks and times one network on our device. A worker keeps its model between calls."""

    subject: Subject
    device: str
    precision: Precision

    def first_result(self) -> None:
        _loaded(self)

    def error(self) -> float:
        """Returns the larger error of the two ways to run: from NumPy arrays, and wholly on the device."""
        loaded = _loaded(self)
        kept = [np.asarray(result) for result in loaded.on_device()]
        return self.subject.error_of(loaded.first_result, loaded.runner.joined(kept))

    def times(self) -> Times:
        loaded = _loaded(self)
        return Times(time_calls(loaded.on_device), time_calls(loaded.runner.on_host))

    def counts(self) -> Counts:
        executables: list[Executable] = []
        passing = []  # the bytes of each call's arguments and results

        def watched(program: CompiledFunction, *arguments: Any) -> Any:
            results = program(*arguments, keep=True)
            executables.append(_executable(program, arguments))
            passing.append(
                resident_bytes([*arguments, *(results if isinstance(results, tuple) else [results])])
            )
            return results

        loaded, device = _loaded(self), open_device(self.device)
        loaded.runner.on_device(watched, loaded.arrays)
        steps = [placed for each in executables for placed in each.placement.steps]
        launches = [launch for placed in steps for launch in placed.launches]
        buffers = {place.buffer for each in executables for place in each.places[device].values()}
        pipelines = None
        if isinstance(device, GpuDevice):
            pipelines = len({device.pipeline_key(each) for each in launches if isinstance(each, GpuLaunch)})
        return Counts(
            pipelines,
            launches=sum(not launch.is_setup for launch in launches),
            flops=sum(work_of(placed.step).flops for placed in steps),
            peak_memory_bytes=sum(buffer.nbytes for buffer in buffers) + max(passing),
        )

    def profile(self) -> Profile:
        """Profiles one run. A program that runs several times at one shape is in the profile once."""
        profiles: dict[Executable, Profile] = {}

        def profiled(program: CompiledFunction, *arguments: Any) -> Any:
            if (executable := _executable(program, arguments)) not in profiles:
                profiles[executable] = program.profile(*arguments)
            return program(*arguments, keep=True)

        loaded = _loaded(self)
        loaded.runner.on_device(profiled, loaded.arrays)
        return functools.reduce(operator.add, profiles.values())


class _Loaded:
    def __init__(self, task: TimedCall) -> None:
        subject, self._device = task.subject, task.device
        self.runner = subject.network.runner(subject.weights, task.device, task.precision, subject.input())
        self.first_result = self.runner.on_host()

    @functools.cached_property
    def arrays(self) -> list[DeviceArray]:
        upload = compile(lambda x: x, self._device, fallback=False)
        return [upload(array, keep=True) for array in self.runner.arrays()]

    def on_device(self) -> list[DeviceArray]:
        return self.runner.on_device(lambda program, *given: program(*given, keep=True), self.arrays)


_loaded = functools.lru_cache(1)(_Loaded)


def _executable(program: CompiledFunction, arguments: tuple[Any, ...]) -> Executable:
    return program.executable(split_arguments(arguments)[0], keep=True)
