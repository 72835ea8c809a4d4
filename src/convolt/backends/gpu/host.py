"""What a GPU interface such as Vulkan must provide. A host knows buffers and pipelines, and no op."""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Buffer, Command, DeviceInfo, Recording, RegisterUse, RoundTrip, Transfer
from convolt.backends.gpu.library import Kernel, Language

# Matrix kernels give each tile to a subgroup and reserve this many threads for it. With fewer lanes the
# spare threads only help to load.
MATRIX_LANES = 32

MAX_INDEX = 2**31 - 1  # kernels index from a 64-bit address with signed 32-bit numbers


def matrices_are_allowed() -> bool:
    return os.environ.get("CONVOLT_MATRICES") != "0"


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
    has_stacked_matrices: bool = False  # its matrices have 8 rows, so that a 16x16 fragment takes two
    registers: int | None = None  # of a lane; None leaves them to the cost model, which knows NVIDIA's
    operand_copies: int = 1  # how often a subgroup holds each element of a matrix product's operands
    reports_spills: bool = False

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
        if kernel.matrix_size and kernel.is_stacked != self.has_stacked_matrices:
            return f"matrix units of {8 if kernel.is_stacked else kernel.matrix_size} rows"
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

    register_use: RegisterUse | None = None  # known at once on a device that reports spills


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

    def mapped_call(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> Callable[[], None]:
        """Prepares dispatches whose results the CPU reads straight from mapped memory."""
        return functools.partial(self.execute, [self.record(dispatches, buffers)])

    def free_bytes(self) -> int | None:
        """What is left of the driver's budget for this process, if it keeps one."""
        return None

    @abstractmethod
    def create_pipeline(self, kernel: Kernel, constants: Mapping[int, int]) -> Pipeline:
        """`constants` has a value for each of the kernel's constant ids."""

    def register_use(self, kernel: Kernel, constants: Mapping[int, int]) -> RegisterUse | None:
        """Compiles a pipeline for its figures alone."""
        return None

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
