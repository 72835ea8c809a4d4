"""Describes a GPU as a section wants it, in objects that a worker process can call to open the device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import twin

from convolt.backends.gpu.device import GpuDevice
from convolt.errors import UsageError
from convolt.runtime.devices import open_device


@dataclass(frozen=True)
class Gpu:
    name: str

    def __call__(self) -> GpuDevice:
        device = open_device(self.name)
        if not isinstance(device, GpuDevice):
            raise UsageError(f"{self.name} is no GPU")
        return device


class GpuWithoutMatrices(Gpu):
    def __call__(self) -> GpuDevice:
        host = super().__call__().host
        return GpuDevice(host, capabilities=replace(host.capabilities, matrix_sizes=frozenset()))


@dataclass(frozen=True)
class TwinGpu(Gpu):
    library: Path = twin.FOLDER

    def __call__(self) -> GpuDevice:
        return twin.TwinDevice(super().__call__().host, self.library)
