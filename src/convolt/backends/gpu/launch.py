"""What GPU selectors work with: the kernels that a device can run, and launches of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from convolt.backends.base import Launch, Precision, Refusal, Selectors, TooLarge
from convolt.backends.gpu.host import MAX_INDEX, Capabilities
from convolt.backends.gpu.library import Kernel
from convolt.graph.step import Step
from convolt.graph.view import View

# Mirrors a kernel's argument struct: dicts for structs, lists for arrays, tuples for vectors, and a view
# for the address of its first element. Fields that are left out are zero.
Arguments = Mapping[str, Any]

PipelineKey = tuple[Kernel, tuple[tuple[int, int], ...]]  # with each constant's id and value

# Every device takes 65535 groups an axis. More are laid out in rows, as `groupIndex` in grid.slang expects.
MAX_GROUPS_PER_AXIS = 65535
GRID_ROW = 1024


@dataclass(frozen=True, eq=False)
class GpuLaunch(Launch):
    variant: Kernel
    constants: Mapping[str, int]
    fields: Mapping[str, Any]  # the arguments that are numbers, by dotted path
    addresses: Mapping[str, int]  # and the others, each with its view's position in `reads + writes`
    groups: tuple[int, int]
    seconds: float = 0.0  # a pessimistic estimate


@dataclass(frozen=True)
class KernelTarget:
    """The device and precision that launches are selected for."""

    kernels: Sequence[Kernel]
    capabilities: Capabilities
    precision: Precision
    # For `choosing`:
    winners: Mapping[str, str] = field(default_factory=dict)
    familiar: Set[str] = frozenset()
    observer: Callable[[Any], object] | None = None
    known_spills: Callable[[GpuLaunch], int] = lambda launch: 0
    _usable: dict[str, list[Kernel]] = field(default_factory=dict, init=False)

    @property
    def uses_matrices(self) -> bool:
        return self.precision == "f16" and self.capabilities.matrix_size is not None

    @property
    def narrows_weights(self) -> bool:
        """Says whether the f32 kernels get f16 weights: without matrix units, less traffic is f16's gain."""
        return self.precision == "f16" and not self.uses_matrices

    def usable(self, family: str) -> list[Kernel]:
        """The variants that this device can run. Matrix units round operands, so they need f16 precision."""
        if family not in self._usable:
            self._usable[family] = [
                kernel
                for kernel in self.kernels
                if kernel.family == family
                and not self.capabilities.lacks(kernel)
                and (self.precision == "f16" or not kernel.matrix_size)
            ]
        return self._usable[family]

    def kernel(self, family: str) -> Kernel:
        """The first usable variant of a family."""
        for kernel in self.usable(family):
            return kernel
        raise self.refusal(family)

    def refusal(self, *families: str) -> Refusal:
        for kernel in self.kernels:
            if (
                kernel.family in families
                and not kernel.matrix_size
                and (need := self.capabilities.lacks(kernel))
            ):
                return Refusal(f"the kernel {kernel.name} needs {need}")
        return Refusal(f"the library has no fitting {' or '.join(families)} kernel")


selectors: Selectors[Callable[[Step[Any], KernelTarget], Sequence[GpuLaunch]]] = Selectors("GPU")


def launch(
    kernel: Kernel, groups: int, constants: Mapping[str, int], arguments: Arguments, output: View
) -> GpuLaunch:
    """A launch that writes `output` and reads every other view among the arguments.

    Nothing checks limits at run time, so this refuses whatever a grid or a 32-bit index cannot hold.
    """
    fields = dict(_flatten(arguments))
    views: dict[str, View] = {
        path: fields.pop(path) for path in list(fields) if isinstance(fields[path], View)
    }
    for view in views.values():
        # NVIDIA reads a negative index as a huge one, and lavapipe does not, so no test run would show it.
        assert view.byte_range[0] == view.byte_offset or not view.size, (
            "a kernel's address must be its operand's lowest"
        )
        if reach(view) > MAX_INDEX:
            raise TooLarge(f"{view!r} is too large for 32-bit indices")
    for path, value in fields.items():
        if kernel.arguments[path][1][0] == "i" and max(map(abs, _as_tuple(value))) > MAX_INDEX:
            raise TooLarge(f"{path} of {value} is too large for 32-bit indices")
    if any(abs(value) > MAX_INDEX for value in constants.values()):
        raise TooLarge("a size or stride is too large for 32-bit indices")
    if groups > GRID_ROW * MAX_GROUPS_PER_AXIS:
        raise TooLarge(f"{groups} workgroups are more than a grid holds")
    grid = (groups, 1) if groups <= MAX_GROUPS_PER_AXIS else (GRID_ROW, ceil_div(groups, GRID_ROW))
    read = [path for path, view in views.items() if view is not output]
    addresses = {path: read.index(path) if path in read else len(read) for path in views}
    reads = tuple(views[path] for path in read)
    return GpuLaunch(kernel.name, reads, (output,), kernel, constants, fields, addresses, grid)


def launch_threads(
    kernel: Kernel, threads: int, constants: Mapping[str, int], arguments: Arguments, output: View
) -> GpuLaunch:
    """Launches a kernel whose threads work alone, each on the item that `threadIndex` gives it."""
    if threads > MAX_INDEX - GRID_ROW * kernel.threads:
        raise TooLarge(f"{threads} threads are too many for 32-bit indices")
    return launch(kernel, ceil_div(threads, kernel.threads), constants, arguments, output)


def reach(view: View) -> int:
    """The largest index that a kernel needs for it: of an element, or of a pair of bytes."""
    start, end = view.byte_range
    return max(view.size, (end - start) // view.dtype.block_bytes * view.dtype.block_size, (end - start) // 2)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path[1:], value
        return
    for name, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flatten(member, f"{path}.{name}")
