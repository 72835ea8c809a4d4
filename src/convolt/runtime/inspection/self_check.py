"""Compares each family of kernels with the CPU when a GPU and its driver are first used."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from convolt.backends.base import Device
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.disk_cache import DiskCache
from convolt.backends.gpu.host import Host
from convolt.backends.gpu.library import library
from convolt.backends.gpu.selectors.choosing import Choice
from convolt.errors import DeviceError, OutOfMemoryError, UnsupportedError
from convolt.formats.dtypes import F32
from convolt.graph.trace import TensorType, trace
from convolt.notices import notices
from convolt.runtime.executable import Executable
from convolt.runtime.inspection.measure import run_guarded
from convolt.runtime.placement import Placement, place

if TYPE_CHECKING:
    from convolt.runtime.inspection.family_problems import FamilyProblem

_RIVALS = ("conv_", "matmul_", "attention_")  # families with one of these prefixes can do each other's work
_MOST_FAULTS = 12  # about half of the families. With more, the device is of no use.


def checked_device(open_host: Callable[[], Host], open_cpu: Callable[[], Device]) -> GpuDevice:
    """Opens a GPU without the families that fail, or raises `DeviceError` if most of them do."""
    host = open_host()
    if os.environ.get("CONVOLT_SELF_CHECK") == "0":
        return GpuDevice(host)
    disk, key = DiskCache(), _key(host)
    if (stored := disk.load(key)) is not None:
        faults = json.loads(stored)
    else:
        try:
            faults = dict(_faults(host, open_host, open_cpu()))
        except OutOfMemoryError:  # which is no verdict on the kernels
            return GpuDevice(host)
        if len(faults) > _MOST_FAULTS:
            raise DeviceError(f"{host.info.name} failed its self-check: {next(iter(faults.values()))}")
        disk.store(key, json.dumps(faults).encode())
    if faults:
        message = "convolt: %s (%s) runs without these kernels, which failed its self-check: %s"
        notices.warning(message, host.info.name, host.info.description, "; ".join(faults.values()))
    return _without(faults, open_host() if host.is_lost else host)


def _key(host: Host) -> bytes:
    digests = "".join(kernel.digest for kernel in library())
    info = host.info
    return f"self-check of {info.description}, {info.driver}, {info.matrix_size}: {digests}".encode()


def _without(faults: Mapping[str, str], host: Host) -> GpuDevice:
    kernels, capabilities = [each for each in library() if each.family not in faults], host.capabilities
    if {"conv_gemm", "conv_halo", "matmul_gemm"} <= faults.keys():  # so f16 is no longer its default
        capabilities = replace(capabilities, matrix_sizes=frozenset())
    return GpuDevice(host, kernels, capabilities)


def _faults(host: Host, open_host: Callable[[], Host], cpu: Device) -> Iterator[tuple[str, str]]:
    """Yields each family that fails, with the reason."""
    from convolt.runtime.inspection.family_problems import family_problems  # most starts do without

    problems, device = family_problems(), GpuDevice(host)
    with suppress(DeviceError):  # all at once is quickest, and the one at fault fails again below
        placements = filter(None, (_placed(device, family, problem) for family, problem in problems.items()))
        device.compile([launch for each in placements for step in each.steps for launch in step.launches])
    for family, problem in problems.items():
        if device.is_lost:
            device = GpuDevice(open_host())
        if (placement := _placed(device, family, problem)) and (fault := _fault(placement, problem, cpu)):
            yield family, f"{family} {fault}"


def _placed(device: GpuDevice, family: str, problem: FamilyProblem) -> Placement | None:
    """Places the problem with this family in place of its rivals. None says that the device lacks it."""
    rivals = tuple(prefix for prefix in _RIVALS if family.startswith(prefix))
    device.kernels = [
        each for each in library() if each.family == family or not each.family.startswith(rivals)
    ]
    try:
        if problem.way:
            device = taking_way(device, problem.way, lambda observed: _place(problem, observed))
        return _place(problem, device)
    except UnsupportedError:
        return None


def taking_way(device: GpuDevice, way: str, plan: Callable[[GpuDevice], object]) -> GpuDevice:
    """Returns a device that runs the layers of `plan` by the best candidate whose name ends in `way`."""
    forced, choices = GpuDevice(device.host, device.kernels, device.capabilities), list[Choice]()
    forced.observer = choices.append
    plan(forced)
    offered = (
        (choice.key, each) for choice in choices for each in choice.candidates if each.name.endswith(way)
    )
    forced.winners = {key: each.name for key, each in sorted(offered, key=lambda pair: -pair[1].cycles)}
    forced.observer = None
    return forced


def _place(problem: FamilyProblem, device: Device) -> Placement:
    graph = trace(problem.function, [TensorType(array.shape, F32) for array in problem.arrays]).graph
    return place(graph, device, problem.precision)


def _fault(placement: Placement, problem: FamilyProblem, cpu: Device) -> str | None:
    try:  # on poisoned memory, or a kernel that does nothing would pass with its rival's result
        (result,), stray_writes = run_guarded(placement, problem.arrays)
    except OutOfMemoryError:
        raise
    except DeviceError as error:
        return f"does not run ({error})"
    if stray_writes:
        return "writes outside its result"
    (expected,) = Executable(_place(problem, cpu)).run(problem.arrays)
    with np.errstate(all="ignore"):
        nmse = np.square(result - expected.astype(float)).sum() / np.square(expected.astype(float)).sum()
    return None if nmse < problem.limit else f"differs from the CPU (NMSE {nmse:.1e})"
