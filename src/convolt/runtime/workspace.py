"""The device memory of a program, or of one model's programs, and the shapes that are recorded in it.

Nothing in an arena outlives a call, so all the shapes take turns in one set of arenas, as large as the
largest needs. Shapes also share the constants that they have in common.
"""

from __future__ import annotations

import gc
import itertools
import threading
from collections.abc import Callable, Hashable, Set
from typing import NamedTuple

from convolt.backends.base import FRUGAL, Buffer, Device
from convolt.errors import OutOfMemoryError
from convolt.forks import unlocked_after_fork
from convolt.recent import Recent
from convolt.runtime.device_array import ArrayPool
from convolt.runtime.executable import Executable
from convolt.runtime.plan import Footprint, Plan, collector_paused
from convolt.runtime.sizes import size_text

MAX_RECORDED_SHAPES = 32
_ROOMY_SHARE = 0.75  # of the memory that there is, which leaves some for a call's arrays
_PACKING_BYTES = 2**28  # of a GPU's own memory, if it has them to spare: each round of packing allocates


class _Recorded(NamedTuple):
    executable: Executable
    footprint: Footprint


class Call(NamedTuple):
    """A call that was ready to run. `form` tells its function and the types of its arguments."""

    form: Hashable
    executable: Executable
    returns_tuple: bool


class Workspace:
    """Stays within `limit` and within what the driver has free. Hold `lock` to use it or its executables."""

    def __init__(self, device: Device, limit: int | None = None, shapes: int = MAX_RECORDED_SHAPES) -> None:
        self.device = device
        self._shapes = shapes
        self.limit = limit
        self.lock = unlocked_after_fork(threading.RLock())
        self._recorded: Recent[Hashable, _Recorded] = Recent(shapes)
        self._arenas: list[Buffer] | None = None
        self._pool = ArrayPool(device)
        self.last_call: Call | None = None  # which holds until anything else is asked of the workspace

    def fitting(self, plan: Callable[[Set[str]], Plan], familiar: Set[str] = frozenset()) -> Plan:
        """Plans from the familiar choices, and frugally under a limit or if the device would get crowded."""
        if self.limit is None:
            made = plan(familiar)
            if not made.placement.is_lavish or made.footprint().nbytes <= _ROOMY_SHARE * self._available():
                return made
        return plan(familiar | {FRUGAL})

    def _available(self) -> int:
        return self.device.free_bytes() + _nbytes(self._buffers())

    def find(self, key: Hashable, argument_bytes: int = 0, keep: bool = False) -> Executable | None:
        """A recorded shape, ready to run, unless it has to be bound anew for this call."""
        self.last_call = None
        if key not in self._recorded or self._arenas is None or not self._reserve(key, argument_bytes, keep):
            return None
        executable = self._recorded.use(key).executable
        executable.attach(self._arenas)
        return executable

    @collector_paused()
    def bind(self, key: Hashable, plan: Plan, argument_bytes: int = 0, keep: bool = False) -> Executable:
        """Loads and records a plan, after letting go of as many others as that takes. `find` gives it again.

        `argument_bytes` and `keep` reserve room for a call's `DeviceArray`s.
        """
        footprint = plan.footprint(argument_bytes, keep)
        self.require(footprint, _nbytes(_resident(plan) - self._buffers()))
        self._free_arenas()
        self._recorded.pop(key, None)
        while self._recorded and (len(self._recorded) >= self._shapes or not self._has_room(plan, footprint)):
            self._recorded.drop_oldest()
        # A driver may refuse what its budget promised, so a failure is tried again with all else freed.
        for _ in range(2):
            try:
                return self._load(key, plan, footprint)
            except OutOfMemoryError as error:
                cause = str(error)
            self.clear()
            gc.collect()
        raise self._shortage(footprint, cause)

    def require(self, footprint: Footprint, borrowed: int = 0) -> None:
        """Raises unless it would fit alone. Others hold `borrowed` bytes of its constants already."""
        if self.limit is not None and footprint.nbytes > self.limit:
            raise self._shortage(footprint, f"the memory limit is {size_text(self.limit)}")
        if footprint.nbytes > (available := self._available() + footprint.arguments + borrowed):
            raise self._shortage(footprint, f"only {size_text(available)} are free")

    def choices(self) -> frozenset[str]:
        """The choices of kernel that were made for the recorded shapes."""
        return frozenset().union(*(each.executable.placement.choices for each in self._recorded.values()))

    def forget(self, key: Hashable) -> None:
        """Lets go of a shape, and of the constants that no other has."""
        self.last_call = None
        self._recorded.pop(key, None)

    def clear(self) -> None:
        self._free_arenas()
        self._recorded.clear()

    def _reserve(self, key: Hashable, argument_bytes: int, keep: bool) -> bool:
        """Whether a call's `DeviceArray`s fit. The shape's earlier calls may have had none."""
        executable, before = self._recorded[key]
        results = executable.placement.result_bytes if keep else 0
        if argument_bytes <= before.arguments and results <= before.results:
            return True
        after = before._replace(
            arguments=max(argument_bytes, before.arguments), results=max(results, before.results)
        )
        self._pool.clear()
        needed = _nbytes(self._buffers()) + after.arguments + after.results
        if (self.limit is not None and needed > self.limit) or after.results > self.device.free_bytes():
            return False
        self._recorded[key] = _Recorded(executable, after)
        self._pool.allowance = self._array_bytes()
        return True

    def _load(self, key: Hashable, plan: Plan, footprint: Footprint) -> Executable:
        is_roomy = self.limit is None and self.device.free_bytes() > footprint.nbytes + 4 * _PACKING_BYTES
        scratch_bytes = _PACKING_BYTES if is_roomy and self.device.info.kind == "discrete" else 0
        executable = Executable(plan.placement, plan.schedule, self._pool, plan.constants, scratch_bytes)
        arenas = [self.device.allocate(size) for size in self._arena_sizes(plan)]
        executable.attach(arenas)
        self._recorded[key], self._arenas = _Recorded(executable, footprint), arenas
        self._pool.allowance = self._array_bytes()
        plan.release_host_bytes()
        return executable

    def _free_arenas(self) -> None:
        self._arenas, self._pool.allowance, self.last_call = None, 0, None
        self._pool.clear()
        for recorded in self._recorded.values():
            recorded.executable.detach()

    def _arena_sizes(self, plan: Plan) -> list[int]:
        schedules = [plan.schedule, *(each.executable.schedule for each in self._recorded.values())]
        sizes = (scheduled.arena_sizes(self.device) for scheduled in schedules)
        return [max(rivals) for rivals in itertools.zip_longest(*sizes, fillvalue=0)]

    def _has_room(self, plan: Plan, footprint: Footprint) -> bool:
        """Whether the plan fits beside the recorded shapes, once their arenas are freed."""
        arrays = max(self._array_bytes(), footprint.arguments + footprint.results)
        resident = plan.constants.resident()
        added = plan.constants.missing_bytes(resident) + max(sum(self._arena_sizes(plan)), footprint.working)
        held = _nbytes(self._buffers() | {place.buffer for place in resident.values()})
        within_limit = self.limit is None or held + added + arrays <= self.limit
        return within_limit and added + arrays - footprint.arguments <= self.device.free_bytes()

    def _array_bytes(self) -> int:
        """What is set aside for one call's `DeviceArray`s."""
        footprints = (each.footprint for each in self._recorded.values())
        return max((each.arguments + each.results for each in footprints), default=0)

    def _buffers(self) -> set[Buffer]:
        constants = (each.executable.constant_buffers for each in self._recorded.values())
        return set(self._arenas or ()).union(self._pool.spare(), *constants)

    def _shortage(self, footprint: Footprint, cause: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"this needs {footprint.nbytes} bytes on {self.device.info.name} "
            f"({size_text(footprint.nbytes)}, with {size_text(footprint.constants)} of weights), but {cause}"
        )


def _nbytes(buffers: set[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def _resident(plan: Plan) -> set[Buffer]:
    return {place.buffer for place in plan.constants.resident().values()}
