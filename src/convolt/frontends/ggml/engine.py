"""Computes ggml's graphs: plans each when it is new, replays it afterwards, and counts what ran where."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from convolt.backends.base import Precision
from convolt.errors import UnsupportedError
from convolt.frontends.ggml.decoders import decodes_tokens
from convolt.frontends.ggml.description import GgmlGraph, ProgramMemory
from convolt.frontends.ggml.stretches import (
    DeviceStretch,
    HostStretch,
    Planner,
    Stretch,
    host_stretch,
    plan_of,
)
from convolt.frontends.ggml.transfers import run_in_place
from convolt.frontends.ggml.translation import Translator, computes
from convolt.notices import notices
from convolt.recent import Recent
from convolt.runtime.devices import open_device
from convolt.runtime.program import precision_named
from convolt.runtime.workspace import Workspace

_KEPT_GRAPHS = 32
_KEPT_STRETCHES = 1024  # a graph has one more for each run of nodes on the host
_KEPT_DECODER_GRAPHS = 1024  # a decoder has one for each length of its text
_KEPT_ANSWERS = 4096
_DECODER = "a token-by-token decoder, whose graphs do not repay planning"


class _Planned(NamedTuple):
    graph: GgmlGraph
    stretches: list[Stretch]


class GraphEngine:
    """Serves one program, one call at a time. The default precision is f16 if there are matrix units."""

    def __init__(self, device: str, precision: str | None, max_memory: int | None, fallback: bool) -> None:
        self._device = open_device(device)
        default = "f16" if self._device.info.matrix_size else "f32"
        self._precision = precision_named(precision or default)
        self._fallback = fallback
        self._workspace = Workspace(self._device, max_memory, _KEPT_STRETCHES)
        self._planned: dict[bytes, _Planned] = {}  # the latest last
        self._decoders: Recent[bytes, HostStretch] = Recent(_KEPT_DECODER_GRAPHS)
        self._answers: Recent[GgmlGraph, bool] = Recent(_KEPT_ANSWERS)
        self._counts: Counter[str] = Counter()
        self._declines: Counter[str] = Counter()
        self._seconds = dict.fromkeys(("planning_seconds", "device_seconds", "host_seconds"), 0.0)

    def supports(self, graph: GgmlGraph) -> bool:
        """Whether the device would run every node. This is the planning itself, and reads no data."""
        if graph not in self._answers:
            with self._timing("planning_seconds"):
                self._answers[graph] = self._can_plan(graph)
        return self._answers.use(graph)

    def compute(self, key: bytes, describe: Callable[[], GgmlGraph], memory: ProgramMemory) -> None:
        """`key` stands for the graph and its weights' versions. `describe` is called only if it is new."""
        if key not in self._planned and key not in self._decoders:
            with self._timing("planning_seconds"):
                self._learn(key, describe(), memory)
        if key in self._decoders:
            self._run_on_host(self._decoders.use(key), memory)
        else:
            self._planned[key] = planned = self._planned.pop(key)
            self._run(planned, memory)
        self._counts["graphs"] += 1

    def forget_weights(self) -> None:
        """Lets go of all device memory. Graphs that are still in use are planned again when they come."""
        self._workspace.clear()

    def report(self) -> dict[str, Any]:
        """Nodes are counted each time that they run, and views not at all."""
        names = "graphs", "graphs_planned", "nodes_on_device", "nodes_on_host", "repeats_at_f32"
        return {
            "device": self._device.info.name,
            "precision": self._precision,
            **{name: self._counts[name] for name in names},
            "declines": dict(self._declines.most_common()),
            **{name: round(seconds, 6) for name, seconds in self._seconds.items()},
        }

    def _can_plan(self, graph: GgmlGraph) -> bool:
        translation = Translator(graph).translate(range(len(graph.nodes)))
        if translation.reason:
            return False
        try:
            plan_of(translation, self._device, self._precision, will_run=False)
        except UnsupportedError:
            return False
        return True

    def _learn(self, key: bytes, graph: GgmlGraph, memory: ProgramMemory) -> None:
        nodes = range(len(graph.nodes))
        if self._fallback and decodes_tokens(graph):
            count = sum(computes(graph.tensors[index]) for index in graph.nodes)
            self._decoders[key] = host_stretch(graph, nodes, Counter({_DECODER: count}))
            return
        if len(self._planned) >= _KEPT_GRAPHS:
            for stretch in self._planned.pop(next(iter(self._planned))).stretches:
                self._workspace.forget(stretch)
        planner = Planner(graph, memory, self._workspace, self._fallback)
        self._planned[key] = _Planned(graph, planner.stretches(nodes, self._precision))
        self._counts["graphs_planned"] += 1

    def _run(self, planned: _Planned, memory: ProgramMemory) -> None:
        stretches, at = planned.stretches, 0
        planner = None
        while at < len(stretches):
            stretch = stretches[at]
            if isinstance(stretch, HostStretch):
                self._run_on_host(stretch, memory)
            elif precision := self._run_on_device(stretch, memory):
                with self._timing("planning_seconds"):
                    self._workspace.forget(stretch)
                    planner = planner or Planner(planned.graph, memory, self._workspace, self._fallback)
                    stretches[at : at + 1] = planner.stretches(stretch.nodes, precision)
                continue
            at += 1

    def _run_on_device(self, stretch: DeviceStretch, memory: ProgramMemory) -> Precision | None:
        """Runs the stretch, or returns the precision at which it has to be planned again."""
        with self._timing("device_seconds"):
            if (executable := self._workspace.find(stretch)) is None:
                return stretch.precision
            is_finite = run_in_place(executable, stretch.inputs, stretch.outputs, memory)
        if not is_finite:
            if not self._counts["repeats_at_f32"]:
                notices.warning("convolt: a graph's result is not finite at f16, so that graph runs at f32")
            self._counts["repeats_at_f32"] += 1
            return "f32"
        for weight in stretch.written_weights:
            memory.mark_written(weight)
        self._counts["nodes_on_device"] += stretch.computing_nodes
        return None

    def _run_on_host(self, stretch: HostStretch, memory: ProgramMemory) -> None:
        with self._timing("host_seconds"):
            memory.run_on_host(stretch.nodes)
        for weight in stretch.written_weights:
            memory.mark_written(weight)
        self._counts["nodes_on_host"] += stretch.reasons.total()
        self._declines += stretch.reasons

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += time.perf_counter() - start
