"""Cuts placed steps into runs on one device, finds the copies between them, and plans their memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from convolt.backends.base import Device, Launch
from convolt.graph.memory import Lifetime, MemoryPlan, aligned, plan_memory
from convolt.graph.view import Role, Storage
from convolt.runtime.placement import Placement


@dataclass(frozen=True)
class Segment:
    device: Device
    inputs: tuple[Storage, ...]  # program inputs that arrive on this device first
    imports: tuple[Storage, ...]  # results of another device that are copied over first
    setup: tuple[Launch, ...]
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Schedule:
    segments: tuple[Segment, ...]
    writer: Mapping[Storage, Device]
    memory: Mapping[Device, MemoryPlan]
    constant_bytes: Mapping[Device, int]

    def arena_sizes(self, device: Device) -> tuple[int, ...]:
        return self.memory[device].arena_sizes if device in self.memory else ()


def schedule(placement: Placement, guard: int = 0, keep_inputs: bool = False) -> Schedule:
    """`keep_inputs` stops an input's memory from being reused, so that a run can repeat on it."""
    segments = []
    writer: dict[Storage, Device] = {}
    current: dict[Storage, set[Device]] = defaultdict(set)  # who has a storage's latest bytes
    births: dict[Device, dict[Storage, int]] = defaultdict(dict)
    deaths: dict[Device, dict[Storage, int]] = defaultdict(dict)
    constants: dict[Device, dict[object, int]] = defaultdict(dict)
    clock = 0

    def use(device: Device, storage: Storage) -> None:
        births[device].setdefault(storage, clock)
        deaths[device][storage] = clock

    for device, steps in itertools.groupby(placement.steps, lambda placed: placed.device):
        setup: list[Launch] = []
        launches: list[Launch] = []
        for launch in [launch for placed in steps for launch in placed.launches]:
            (setup if launch.is_setup else launches).append(launch)
        inputs, imports = [], []
        for storage in dict.fromkeys([view.storage for launch in launches for view in launch.reads]):
            if storage.role is Role.CONSTANT:
                constants[device][storage.key] = aligned(storage.nbytes)
            elif storage.role is Role.INPUT and device not in current[storage]:
                inputs.append(storage)
            elif storage in writer and device not in current[storage]:
                imports.append(storage)
                use(writer[storage], storage)
        for storage in inputs + imports:
            current[storage].add(device)
            use(device, storage)
        born, dying = births[device], deaths[device]
        for launch in launches:
            clock += 1
            for view in launch.reads + launch.writes:
                if not view.is_constant:
                    born.setdefault(view.storage, clock)
                    dying[view.storage] = clock
            for view in launch.writes:
                writer[view.storage], current[view.storage] = device, {device}
        segments.append(Segment(device, tuple(inputs), tuple(imports), tuple(setup), tuple(launches)))
        clock += 1

    def lifetime(device: Device, storage: Storage) -> Lifetime:
        if guard or (keep_inputs and storage.role is Role.INPUT):
            return Lifetime(0, clock)
        is_result = storage.role is Role.OUTPUT and writer[storage] is device
        return Lifetime(births[device][storage], clock if is_result else deaths[device][storage])

    memory = {
        device: plan_memory({each: lifetime(device, each) for each in born}, device.max_buffer_bytes, guard)
        for device, born in births.items()
    }
    return Schedule(tuple(segments), writer, memory, {d: sum(constants[d].values()) for d in memory})
