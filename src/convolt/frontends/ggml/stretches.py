"""Divides a ggml graph into stretches of nodes for the device and for the program's own CPU backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import partial

from convolt.backends.base import Device, Precision
from convolt.errors import UnsupportedError
from convolt.frontends.ggml.description import GgmlGraph, ProgramMemory
from convolt.frontends.ggml.transfers import with_overflow_check
from convolt.frontends.ggml.translation import Translation, Translator, Window, computes, owner_of
from convolt.graph.host_bytes import HostBytes
from convolt.runtime.placement import Declined
from convolt.runtime.plan import Plan, collector_paused, plan_graph
from convolt.runtime.workspace import Workspace


@dataclass(eq=False)
class HostStretch:
    nodes: range
    written_weights: list[int]
    reasons: Counter[str]  # how many of its nodes were declined for each


@dataclass(eq=False)
class DeviceStretch:
    """It is also the key of its executable in the workspace."""

    nodes: range
    written_weights: list[int]
    computing_nodes: int
    precision: Precision
    inputs: tuple[Window, ...]
    outputs: tuple[Window, ...]


Stretch = HostStretch | DeviceStretch


def host_stretch(graph: GgmlGraph, nodes: range, reasons: Counter[str]) -> HostStretch:
    return HostStretch(nodes, _written_weights(graph, nodes), reasons)


def plan_of(
    translation: Translation,
    device: Device,
    precision: Precision,
    familiar: Set[str] = frozenset(),
    will_run: bool = True,
) -> Plan:
    """Plans a translation with all that running it takes, so that a claim of support covers that too."""
    can_overflow = precision == "f16" and device.narrows_activations
    graph = with_overflow_check(translation.graph) if can_overflow else translation.graph
    return plan_graph(graph, device, precision, familiar=familiar, will_run=will_run)


class Planner:
    """Translates, plans and binds parts of one graph. It lasts for one `graph_compute`, as `memory` does."""

    def __init__(self, graph: GgmlGraph, memory: ProgramMemory, workspace: Workspace, fallback: bool) -> None:
        self._graph = graph
        self._memory = memory
        self._workspace = workspace
        self._fallback = fallback
        self._translator = Translator(graph, self._weight)
        self._declined: dict[int, str] = {}  # by position

    @collector_paused()
    def stretches(self, nodes: range, precision: Precision) -> list[Stretch]:
        found: list[Stretch] = []
        start = nodes.start
        for stretch in self._on_device(nodes, precision):
            found += [*self._on_host(range(start, stretch.nodes.start)), stretch]
            start = stretch.nodes.stop
        return [*found, *self._on_host(range(start, nodes.stop))]

    def _on_device(self, nodes: range, precision: Precision) -> Iterator[DeviceStretch]:
        start = nodes.start
        while start < nodes.stop:
            translation = self._translator.translate(range(start, nodes.stop), until=self._declined)
            if translation.reason:
                self._decline({translation.nodes.stop: translation.reason})
            try:
                if translation.outputs:
                    yield self._bound(translation, precision)
                start = translation.nodes.stop + 1
            except Declined as error:
                everything = {position: str(error) for position, _ in translation.values}
                self._decline(translation.reasons_by_position(error.reasons) or everything)

    def _bound(self, translation: Translation, precision: Precision) -> DeviceStretch:
        nodes, workspace = translation.nodes, self._workspace
        plan = workspace.fitting(partial(plan_of, translation, workspace.device, precision))
        written = _written_weights(self._graph, nodes)
        stretch = DeviceStretch(
            nodes, written, len(translation.values), precision, translation.inputs, translation.outputs
        )
        workspace.bind(stretch, plan)
        for index in translation.weights:
            self._memory.mark_uploaded(index)
        return stretch

    def _on_host(self, nodes: range) -> Iterator[HostStretch]:
        if reasons := Counter(self._declined[position] for position in nodes if position in self._declined):
            yield host_stretch(self._graph, nodes, reasons)

    def _decline(self, reasons: dict[int, str]) -> None:
        for position, reason in reasons.items():
            self._declined[position] = f"{self._graph.tensors[self._graph.nodes[position]].op}: {reason}"
            if not self._fallback:
                raise UnsupportedError(f"fallback is off, and convolt declines {self._declined[position]}")

    def _weight(self, index: int) -> HostBytes:
        memory = self._memory
        data = memory.bytes_of(index)
        return HostBytes(("ggml", memory.version_of(index)), data.nbytes, lambda: memory.bytes_of(index))


def _written_weights(graph: GgmlGraph, nodes: range) -> list[int]:
    indices = graph.nodes[nodes.start : nodes.stop]
    owners = {owner_of(graph.tensors, index) for index in indices if computes(graph.tensors[index])}
    return [owner for owner in owners if graph.tensors[owner].is_weight]
