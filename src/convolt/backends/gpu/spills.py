"""Remembers, on disk too, the pipelines that a driver could not fit in a GPU's registers."""

from __future__ import annotations

from convolt.backends.base import DeviceInfo
from convolt.backends.gpu.disk_cache import DiskCache
from convolt.backends.gpu.launch import PipelineKey


class Spills:
    def __init__(self, info: DeviceInfo) -> None:
        self._device = f"spills on {info.description}, {info.driver}"
        self._disk = DiskCache()
        self._known: dict[PipelineKey, int] = {}

    def of(self, key: PipelineKey) -> int:
        """The driver's count of spills, or 0 if it has not compiled the pipeline yet."""
        if key not in self._known:
            self._known[key] = int(self._disk.load(self._name(key)) or 0)
        return self._known[key]

    def learn(self, key: PipelineKey, spills: int) -> bool:
        """Notes the driver's count, and says whether a spill is news."""
        if not spills or self.of(key):
            return False
        self._known[key] = spills
        self._disk.store(self._name(key), str(spills).encode())
        return True

    def _name(self, key: PipelineKey) -> bytes:
        kernel, constants = key
        return f"{self._device}: {kernel.digest} {constants}".encode()
