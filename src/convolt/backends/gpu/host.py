"""What a GPU interface such as Vulkan must provide. A host knows buffers and pipelines, and no op."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Buffer, Command, DeviceInfo, Recording, RoundTrip, Transfer
from convolt.backends.gpu.library import Kernel, Language

# Matrix kernels give each tile to a subgroup and reserve this many threads for it. With fewer lanes the
# spare threads only help to load.
MATRIX_LANES = 32

MAX_INDEX = 2**31 - 1  # kernels index from a 64-bit address with signed 32-bit numbers


@dataclass(frozen=True)
class Capabilities:
    language: Language
    features: frozenset[str]  # as `Kernel.features` names them
    matrix_sizes: frozenset[int]  # square f16 matrices with f32 sums
    lanes: int  # the subgroup size that matrix kernels run with
    shared_bytes: int
    max_threads: int
    max_buffer_bytes: int
    cores: int  # for the cost model; a guess where the driver does not say
    packing_rounds: bool = False  # to nearest even, from f32 to f16; Vulkan also lets a driver truncate
    max_index: int = MAX_INDEX

    @property
    def constants(self) -> dict[str, int]:
        """Specialisation constants that describe the device, for any kernel that reads them."""
        return {"LANES": self.lanes, "PACKING_ROUNDS": self.packing_rounds}

    def lacks(self, kernel: Kernel) -> str | None:
        """What keeps the kernel from running here, if anything."""
        if self.language not in kernel.languages:
            return f"a {self.language} version"
        if kernel.matrix_size and kernel.matrix_size not in self.matrix_sizes:
            return f"{kernel.matrix_size}x{kernel.matrix_size} matrix units"
        if kernel.matrix_size and MATRIX_LANES % self.lanes:
            return f"subgroups of {MATRIX_LANES} lanes or fewer"
        if missing := set(kernel.features) - self.features:
            return f"the features {', '.join(sorted(missing))}"
        if kernel.shared_bytes > self.shared_bytes:
            return f"{kernel.shared_bytes} bytes of shared memory"
        if kernel.threads > self.max_threads:
            return f"workgroups of {kernel.threads} threads"
        return None

    @property
    def matrix_size(self) -> int | None:
        usable = self.matrix_sizes & {8, 16} if MATRIX_LANES % self.lanes == 0 else frozenset()
        return max(usable, default=None)


class GpuBuffer(Buffer):
    address: int  # of its first byte, as kernels see it


class MappedBuffer(GpuBuffer):
    """Main memory that kernels can reach too."""

    bytes: NDArray[np.uint8]


class Pipeline:
    """A specialised kernel, freed when the last reference to it goes."""


class Dispatch(NamedTuple):
    pipeline: Pipeline
    arguments: bytes
    groups: tuple[int, int]
    waits: bool  # for everything before it


class Host(ABC):
    """Failures are raised as `DeviceError`. Any thread may call any method."""

    info: DeviceInfo
    capabilities: Capabilities
    is_lost = False  # for good: it has to be opened again

    @abstractmethod
    def allocate(self, nbytes: int) -> GpuBuffer: ...

    def allocate_mapped(self, nbytes: int) -> MappedBuffer | None:
        """Memory for the arrays of a small call, on a host whose other buffers take a copy to reach."""
        return None

    def free_bytes(self) -> int | None:
        """What is left of the driver's budget for this process, if it keeps one."""
        return None

    @abstractmethod
    def create_pipeline(self, kernel: Kernel, constants: Mapping[int, int]) -> Pipeline:
        """`constants` has a value for each of the kernel's constant ids."""

    @abstractmethod
    def record(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> Recording:
        """`buffers` are all that the dispatches touch. The first dispatch always waits."""

    def record_each(
        self, runs: Sequence[Sequence[Dispatch]], buffers: Sequence[GpuBuffer]
    ) -> Sequence[Recording]:
        """Makes several recordings that live as long as each other, and so may share memory."""
        return [self.record(dispatches, buffers) for dispatches in runs]

    @abstractmethod
    def execute(self, commands: Sequence[Command]) -> None: ...

    def round_trip(
        self, inputs: Sequence[Transfer], recordings: Sequence[Recording], outputs: Sequence[Transfer]
    ) -> RoundTrip | None:
        """A call as one prepared submission, where that is quicker than `execute`."""
        return None

    @abstractmethod
    def profile(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> list[float]:
        """Runs the dispatches one after the other, and returns each one's seconds by the GPU's clock."""


class Adapter(NamedTuple):
    """A GPU that has been found but not opened."""

    info: DeviceInfo
    open: Callable[[], Host]
