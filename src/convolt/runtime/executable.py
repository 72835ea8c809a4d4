"""A placed graph with its memory allocated and its launches recorded."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import (
    Buffer,
    Command,
    Device,
    DeviceCopy,
    Download,
    Launch,
    Place,
    Recording,
    RoundTrip,
    Transfer,
    Upload,
)
from convolt.errors import UsageError
from convolt.graph.view import Role, Storage, View
from convolt.runtime.constants import Constants
from convolt.runtime.device_array import ArrayPool, DeviceArray, empty_data, host_result, resident_bytes
from convolt.runtime.placement import Placement
from convolt.runtime.schedule import Schedule, Segment, schedule

# A host array holds exactly its input's type: for types that NumPy lacks, `Quantized.data`.
Argument = NDArray[Any] | DeviceArray


class _IndexCheck(NamedTuple):
    op: str
    indices: View
    limit: int

    def verify(self, memory: NDArray[Any]) -> None:
        values = self.indices.array(np.ascontiguousarray(memory).reshape(-1).view(np.uint8))
        outside = values[(values < 0) | (values >= self.limit)]
        if outside.size:
            raise UsageError(f"{self.op}: index {outside[0]} is outside a table of {self.limit} rows")


class Executable:
    """Runs one call at a time. With a workspace's `pool`, it has no arenas until `attach` lends it some.

    Packing its constants takes as much memory as the arenas will, or `scratch_bytes` if that is more.
    """

    def __init__(
        self,
        placement: Placement,
        scheduled: Schedule | None = None,
        pool: ArrayPool | None = None,
        constants: Constants | None = None,
        scratch_bytes: int = 0,
    ) -> None:
        self.placement = placement
        self._pool = pool or ArrayPool(placement.device)
        self.schedule = scheduled or schedule(placement)
        self._index_checks = list(_checks_on_inputs(placement))
        self._are_results_plain = all(view.dtype.numpy for view in placement.outputs)
        self._result_types = (
            [view.shape for view in placement.outputs],
            [view.dtype.numpy for view in placement.outputs],
        )
        # Constants come first: packing them borrows the memory that the arenas then take.
        self._constants: dict[Device, dict[Storage, Place]] = {}
        for device, plan in self.schedule.memory.items():
            known = constants if device is placement.device else None
            own = known or constants_on(device, self.schedule)
            self._constants[device] = own.load(max(plan.nbytes, scratch_bytes if known else 0))
        self.constant_buffers = {place.buffer for place in self._constants.get(placement.device, {}).values()}
        self.detach()
        if pool is None:
            self.attach(self._allocate(placement.device))

    def attach(self, arenas: Sequence[Buffer]) -> None:
        """Records the launches in these arenas of the chosen device, if that has not been done."""
        if self._recordings:
            return
        home = self.placement.device
        self.arenas = {
            device: arenas if device is home else self._allocate(device) for device in self._constants
        }
        self.places = {device: dict(constants) for device, constants in self._constants.items()}
        for device, plan in self.schedule.memory.items():
            for storage, slot in plan.slots.items():
                self.places[device][storage] = Place(self.arenas[device][slot.arena], slot.offset)
        recordings = [
            each.device.record(each.launches, self.places[each.device]) for each in self.schedule.segments
        ]
        self._round_trip = self._whole_call(recordings)
        self._recordings: list[Recording] = recordings

    def _whole_call(self, recordings: Sequence[Recording]) -> RoundTrip | None:
        """A call from arrays to arrays, if it takes one device and no array is empty or strided."""
        outputs = self.placement.outputs
        if len(recordings) != 1 or not all(view.size and view.is_dense for view in outputs):
            return None
        (segment,) = self.schedule.segments
        if not all(storage.nbytes for storage in segment.inputs):
            return None
        positions = {view.storage: position for position, view in enumerate(self.placement.inputs)}
        sent = [positions[storage] for storage in segment.inputs]
        self._sent = None if sent == list(range(len(positions))) else sent  # None: all, in order
        places = self.places[segment.device]
        inputs = [Transfer(storage, places[storage]) for storage in segment.inputs]
        results = [Transfer(view.storage, places[view.storage]) for view in outputs]
        return segment.device.round_trip(inputs, recordings[0], results)

    def detach(self) -> None:
        """Lets go of all memory but the constants."""
        self._recordings, self._round_trip, self.arenas, self.places = [], None, {}, {}

    def _allocate(self, device: Device) -> list[Buffer]:
        return [device.allocate(size) for size in self.schedule.arena_sizes(device)]

    def run(
        self, arguments: Sequence[Argument], keep: bool = False, into: Sequence[NDArray[Any] | None] = ()
    ) -> list[Any]:
        """Returns fresh results: `DeviceArray`s with `keep`, else arrays and `Quantized`s.

        A result that has an array at its position in `into` is written there. That array is dense, has the
        result's bytes, and may share memory with an argument if every node is on one device.
        """
        if not self._round_trip or keep or DeviceArray in map(type, arguments):
            return self._run_in_segments(self.checked_inputs(arguments), keep, into)
        if self._index_checks:
            self.checked_inputs(arguments)
        outputs = self.placement.outputs
        if into or not self._are_results_plain:
            targets = list(itertools.starmap(_memory_for, itertools.zip_longest(outputs, into)))
        else:
            targets = list(map(np.empty, *self._result_types))
        sources: Sequence[Any] = arguments if self._sent is None else [arguments[at] for at in self._sent]
        self._round_trip(sources, targets)
        if self._are_results_plain:
            return targets
        return [
            host_result(data, view.shape, view.dtype) for data, view in zip(targets, outputs, strict=True)
        ]

    def _run_in_segments(
        self, given: dict[Storage, Argument], keep: bool, into: Sequence[NDArray[Any] | None]
    ) -> list[Any]:
        home = self.placement.device
        results: list[Any] = []
        collect: dict[Device, list[Command]] = defaultdict(list)
        send_home: list[Command] = []  # results to keep that a fallback wrote
        arrays = iter(self._pool.take(self.placement.outputs if keep else (), resident_bytes(given.values())))
        for view, target in itertools.zip_longest(self.placement.outputs, into):
            writer = self.schedule.writer.get(view.storage)  # none for an empty result
            kept = next(arrays, None)
            if kept and writer is home:
                results.append(kept)
                nbytes = view.dtype.nbytes(view.size)
                collect[home].append(DeviceCopy(self.places[home][view.storage], kept._place, nbytes))
                continue
            data = _memory_for(view, target)
            results.append(kept or host_result(data, view.shape, view.dtype))
            if writer is None:
                continue
            collect[writer].append(Download(self.places[writer][view.storage], data))
            send_home += [Upload(data, kept._place)] if kept else []

        for segment, recording in zip(self.schedule.segments, self._recordings, strict=True):
            # The last segment's results leave with it, so that a program on one device is one submit.
            leaving = collect.pop(segment.device, []) if segment is self.schedule.segments[-1] else []
            segment.device.execute([*self.arrivals(segment, given), recording, *leaving])
        for device, commands in collect.items():
            device.execute(commands)
        if send_home:
            home.execute(send_home)
        return results

    def profile(self, arguments: Sequence[Argument]) -> dict[Launch, float]:
        """Runs once, launch by launch, and returns the seconds that each took."""
        given = self.checked_inputs(arguments)
        seconds: dict[Launch, float] = {}
        for segment in self.schedule.segments:
            segment.device.execute(self.arrivals(segment, given))
            times = segment.device.profile(segment.launches, self.places[segment.device])
            seconds.update(zip(segment.launches, times, strict=True))
        return seconds

    def checked_inputs(self, arguments: Sequence[Argument]) -> dict[Storage, Argument]:
        given = {view.storage: value for view, value in zip(self.placement.inputs, arguments, strict=True)}
        for check in self._index_checks:
            indices = given[check.indices.storage]
            if not isinstance(indices, DeviceArray):
                check.verify(indices)
        return given

    def arrivals(self, segment: Segment, given: dict[Storage, Argument]) -> list[Command]:
        places = self.places[segment.device]
        commands: list[Command] = []
        for storage in segment.inputs:
            value = given[storage]
            if not isinstance(value, DeviceArray):
                commands.append(Upload(value, places[storage]))
            elif value._device is segment.device:
                commands.append(DeviceCopy(value._place, places[storage], storage.nbytes))
            else:
                commands.append(Upload(value._download(), places[storage]))
        for storage in segment.imports:
            data, source = np.empty(storage.nbytes, np.uint8), self.schedule.writer[storage]
            source.execute([Download(self.places[source][storage], data)])
            commands.append(Upload(data, places[storage]))
        return commands


def _memory_for(result: View, given: NDArray[Any] | None) -> NDArray[Any]:
    return empty_data(result.shape, result.dtype) if given is None else given


def constants_on(device: Device, scheduled: Schedule) -> Constants:
    own = [segment for segment in scheduled.segments if segment.device is device]
    setup = [launch for segment in own for launch in segment.setup]
    return Constants(device, setup, [launch for segment in own for launch in segment.launches])


def _checks_on_inputs(placement: Placement) -> Iterator[_IndexCheck]:
    """The index checks that wait for a call. Constant indices are checked here and now."""
    for step in (placed.step for placed in placement.steps):
        for position, limit in step.op.index_limits(*(view.shape for view in step.inputs)).items():
            check = _IndexCheck(step.op.name, step.inputs[position], limit)
            storage = check.indices.storage
            if storage.role is Role.INPUT:
                yield check
            elif storage.data is not None:
                check.verify(storage.data.read())
