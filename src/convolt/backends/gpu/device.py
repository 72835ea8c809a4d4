"""A GPU as the runtime sees it: the kernel library on top of a host."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import (
    Buffer,
    Command,
    Device,
    Launch,
    Place,
    Places,
    Precision,
    Recording,
    RegisterUse,
    RoundTrip,
    Transfer,
)
from convolt.backends.gpu.hazards import waits
from convolt.backends.gpu.host import Capabilities, Dispatch, GpuBuffer, Host
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, PipelineKey
from convolt.backends.gpu.library import Kernel, library
from convolt.backends.gpu.pacing import LEAST_SECONDS, Pace, PacedRecording, RecordedPart, execute_paced
from convolt.backends.gpu.pipeline_store import PipelineStore
from convolt.backends.gpu.selectors.choosing import Choice
from convolt.backends.gpu.spills import Spills
from convolt.backends.gpu.splitting import select_in_parts
from convolt.backends.gpu.tuning_file import winners_for
from convolt.backends.ledger import Ledger
from convolt.graph.memory import aligned
from convolt.graph.node import Op
from convolt.graph.step import Step

_MAPPED_BYTES, _MAPPED_LAUNCHES = 2**16, 64  # past these, the time of two copies does not show
_ADDRESS = struct.Struct("<Q")


class GpuDevice(Device):
    """A GPU. Given `kernels`, `capabilities` or `pace`, it forces a variant or acts as a lesser one."""

    narrows_activations = True
    folds_upsampling = True

    def __init__(
        self,
        host: Host,
        kernels: Sequence[Kernel] | None = None,
        capabilities: Capabilities | None = None,
        pace: Pace | None = None,
    ) -> None:
        self.host = host
        self.kernels = library() if kernels is None else kernels
        self.capabilities = capabilities or host.capabilities
        self.info = replace(host.info, matrix_size=self.capabilities.matrix_size)
        self.max_buffer_bytes = self.capabilities.max_buffer_bytes
        self.pace = pace or Pace.of(self.info.kind, self.capabilities.cores)
        self.folds_attention_scales = any(
            "IS_BASE_2" in kernel.constants and not self.capabilities.lacks(kernel) for kernel in self.kernels
        )
        self.winners = winners_for(self.info)
        self.observer: Callable[[Choice], object] | None = None  # told of each choice of kernel
        self._pipelines = PipelineStore(host)
        self._spills = Spills(self.info)
        self._ledger = Ledger()

    @property
    def is_lost(self) -> bool:
        return self.host.is_lost

    def select(
        self, step: Step[Op], precision: Precision, familiar: Set[str] = frozenset()
    ) -> Sequence[Launch]:
        target = KernelTarget(
            self.kernels,
            self.capabilities,
            precision,
            self.winners,
            familiar,
            self.observer,
            self._known_spills,
        )
        return select_in_parts(step, target, self.pace)

    def compile(self, launches: Sequence[Launch]) -> None:
        """Builds their pipelines ahead of recording, and in parallel."""
        self._pipelines.get([self.pipeline_key(cast(GpuLaunch, launch)) for launch in launches])

    def approves(self, launches: Iterable[Launch]) -> bool:
        """A pipeline that spills registers is remembered, so that selection passes over it from then on."""
        if not self.capabilities.reports_spills:
            return True
        kinds = {id(launch.fields): launch for launch in cast(Iterable[GpuLaunch], launches)}
        keys = list(map(self.pipeline_key, kinds.values()))
        uses = (pipeline.register_use for pipeline in self._pipelines.get(keys))
        news = [self._spills.learn(key, use.spills or 0) for key, use in zip(keys, uses, strict=True) if use]
        return not any(news)

    def register_use(self, launch: Launch) -> RegisterUse | None:
        kernel, constants = key = self.pipeline_key(cast(GpuLaunch, launch))
        (pipeline,) = self._pipelines.get([key])
        pipeline.register_use = pipeline.register_use or self.host.register_use(kernel, dict(constants))
        return pipeline.register_use

    def allocate(self, nbytes: int) -> Buffer:
        return self._ledger.add(self.host.allocate(nbytes))

    def free_bytes(self) -> int:
        told = self.host.free_bytes()
        return self.info.memory - self._ledger.nbytes if told is None else told

    def record(self, launches: Sequence[Launch], places: Places, repeats: int = 1) -> Recording:
        dispatches, seconds = self._dispatches(launches, places) * repeats, _seconds(launches) * repeats
        runs = list(self.pace.runs(seconds))
        recordings = self.host.record_each([dispatches[run] for run in runs], _buffers(places))
        estimates = (sum(seconds[run], LEAST_SECONDS) for run in runs)
        return PacedRecording(list(map(RecordedPart, recordings, estimates)), launches, places)

    def execute(self, commands: Sequence[Command]) -> None:
        execute_paced(commands, self.pace, self.host.execute)

    def round_trip(
        self, inputs: Sequence[Transfer], recording: Recording, outputs: Sequence[Transfer]
    ) -> RoundTrip:
        """Goes part by part until a run has shown that the whole is short enough for one submission."""
        general, paced = super().round_trip(inputs, recording, outputs), cast(PacedRecording, recording)
        chosen: RoundTrip | None = None
        has_run = False

        def run(sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]) -> None:
            nonlocal chosen, has_run
            if (
                chosen is None
                and has_run
                and sum(part.seconds for part in paced.parts) <= self.pace.budget / 2
            ):
                chosen = (
                    self._without_copies(inputs, paced, outputs)
                    or self.host.round_trip(inputs, [part.recording for part in paced.parts], outputs)
                    or general
                )
            (chosen or general)(sources, targets)
            has_run = True

        return run

    def _without_copies(
        self, inputs: Sequence[Transfer], paced: PacedRecording, outputs: Sequence[Transfer]
    ) -> RoundTrip | None:
        """Has a brief call's kernels use small arrays in main memory, as starting a copy takes longer."""
        storages = [each.storage for each in (*inputs, *outputs)]
        *starts, nbytes = itertools.accumulate((aligned(each.nbytes) for each in storages), initial=0)
        is_small = nbytes <= _MAPPED_BYTES and len(paced.launches) <= _MAPPED_LAUNCHES
        if not is_small or (buffer := self.host.allocate_mapped(nbytes)) is None:
            return None
        moved = {each: Place(buffer, start) for each, start in zip(storages, starts, strict=True)}
        places = {**paced.places, **moved}
        submit = self.host.mapped_call(self._dispatches(paced.launches, places), _buffers(places))
        memory = [buffer.bytes[place.offset :][: each.nbytes] for each, place in moved.items()]
        incoming, outgoing = list(enumerate(memory[: len(inputs)])), list(enumerate(memory[len(inputs) :]))

        def run(sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]) -> None:
            for at, mapped in incoming:
                source = sources[at]
                np.ndarray(source.shape, source.dtype, mapped)[...] = source
            submit()
            for at, mapped in outgoing:
                target = targets[at]
                target[...] = np.ndarray(target.shape, target.dtype, mapped)

        return run

    def profile(self, launches: Sequence[Launch], places: Places) -> list[float]:
        dispatches, buffers = self._dispatches(launches, places), _buffers(places)
        runs = self.pace.runs(_seconds(launches))
        return [seconds for run in runs for seconds in self.host.profile(dispatches[run], buffers)]

    def _dispatches(self, launches: Sequence[Launch], places: Places) -> list[Dispatch]:
        own = cast(Sequence[GpuLaunch], launches)
        # The launches of equal steps share their fields, so all but their addresses is worked out once.
        kinds = {id(launch.fields): launch for launch in own}
        pipelines = dict(
            zip(kinds, self._pipelines.get(list(map(self.pipeline_key, kinds.values()))), strict=True)
        )
        numbers = {kind: _packed_numbers(launch) for kind, launch in kinds.items()}
        return [
            Dispatch(
                pipelines[id(launch.fields)],
                _with_addresses(numbers[id(launch.fields)], launch, places),
                launch.groups,
                must_wait,
            )
            for launch, must_wait in zip(own, waits(own, places), strict=True)
        ]

    def pipeline_key(self, launch: GpuLaunch) -> PipelineKey:
        """Launches with equal keys share a pipeline. A constant that the selector leaves out is 0."""
        values, ids = {**self.capabilities.constants, **launch.constants}, launch.variant.constants
        return launch.variant, tuple((id_, int(values.get(name, 0))) for name, id_ in ids.items())

    def _known_spills(self, launch: GpuLaunch) -> int:
        return self._spills.of(self.pipeline_key(launch)) if self.capabilities.reports_spills else 0


def _packed_numbers(launch: GpuLaunch) -> bytes:
    packed = bytearray(launch.variant.argument_bytes)
    for path, value in launch.fields.items():
        offset, layout = launch.variant.arguments[path]
        struct.pack_into(f"<{layout}", packed, offset, *(value if isinstance(value, tuple) else (value,)))
    return bytes(packed)


def _with_addresses(numbers: bytes, launch: GpuLaunch, places: Places) -> bytes:
    packed, views = bytearray(numbers), launch.reads + launch.writes
    for path, position in launch.addresses.items():
        view = views[position]
        place = places[view.storage]
        address = place.buffer.address + place.offset + (view.offset and view.byte_offset)  # type: ignore[attr-defined]
        _ADDRESS.pack_into(packed, launch.variant.arguments[path][0], address)
    return bytes(packed)


def _seconds(launches: Sequence[Launch]) -> list[float]:
    return [launch.seconds + LEAST_SECONDS for launch in cast(Sequence[GpuLaunch], launches)]


def _buffers(places: Places) -> list[GpuBuffer]:
    return cast(list[GpuBuffer], list({place.buffer for place in places.values()}))
