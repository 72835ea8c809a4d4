"""Puts each node on a device that accepts it, and selects its launches. Touches no device memory."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from convolt.backends.base import Device, Launch, Precision, Refusal, TooLarge
from convolt.errors import UnsupportedError
from convolt.graph.host_bytes import HostBytes
from convolt.graph.layout import choose_layouts
from convolt.graph.lowering import lower
from convolt.graph.narrowing import narrowable
from convolt.graph.node import Graph, Node, Op
from convolt.graph.passes import fold_attention_scales, fold_upsampling, optimise
from convolt.graph.step import Step
from convolt.graph.view import Storage, View
from convolt.runtime.selection import Selections


class Declined(UnsupportedError):
    """`reasons` says why, for each declined node that was in the graph as it was given."""

    def __init__(self, message: str, reasons: Mapping[Node, str]) -> None:
        super().__init__(message)
        self.reasons = reasons

    def __reduce__(self) -> tuple[type[UnsupportedError], tuple[object, ...]]:
        return UnsupportedError, self.args  # nodes cannot go to another process


class PlacedStep(NamedTuple):
    """A step with the device that runs it, and the launches that it takes there."""

    step: Step[Op]
    device: Device
    launches: Sequence[Launch]
    reason: str = ""  # why the chosen device declined it, if this is a fallback
    is_oversized: bool = False  # and whether for its size alone

    @property
    def kernels(self) -> list[str]:
        """The kernels that run on every call, each named once."""
        return list(dict.fromkeys(launch.kernel for launch in self.launches if not launch.is_setup))


@dataclass(frozen=True)
class Placement:
    device: Device
    precision: Precision
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    steps: tuple[PlacedStep, ...]

    @functools.cached_property
    def result_bytes(self) -> int:
        return sum(view.storage.nbytes for view in self.outputs)

    @functools.cached_property
    def choices(self) -> frozenset[str]:
        """The choices of kernel that its launches stand for."""
        return frozenset(map(attrgetter("choice"), self._launches()))

    def _launches(self) -> Iterator[Launch]:
        return itertools.chain.from_iterable(map(attrgetter("launches"), self.steps))

    @property
    def is_lavish(self) -> bool:
        return any(map(attrgetter("is_lavish"), self._launches()))

    def constant_data(self) -> dict[Storage, HostBytes]:
        """The steps' constant operands, as long as the host has not let go of them."""
        storages = {view.storage for placed in self.steps for view in placed.step.sources}
        return {storage: storage.data for storage in storages if storage.data is not None}


def place(
    graph: Graph,
    device: Device,
    precision: Precision,
    fallback: Device | None = None,
    familiar: Set[str] = frozenset(),
) -> Placement:
    """Raises `Declined` for the nodes that `device` declines, unless `fallback` takes them."""
    given = graph
    graph = fold_upsampling(optimise(graph)) if device.folds_upsampling else optimise(graph)
    if precision == "f16" and device.folds_attention_scales:
        graph = fold_attention_scales(graph)
    narrow = narrowable(graph) if precision == "f16" and device.narrows_activations else set()
    selections = Selections(precision, familiar)
    declined: dict[Node, Refusal] = {}

    def device_of(node: Node) -> Device:
        return fallback if fallback and node in declined else device

    # Moving a node changes its neighbours' layouts, so they are asked again until all accept.
    while True:
        lowered = lower(graph, choose_layouts(graph, narrow), device_of)
        steps, refused = [], {}
        for node, step in lowered.steps:
            target, why = device_of(node), declined.get(node)
            answer = selections.launches(target, step)
            if isinstance(answer, Refusal):
                refused[node] = step, answer
            else:
                steps.append(PlacedStep(step, target, answer, str(why or ""), isinstance(why, TooLarge)))
        if not refused:
            return Placement(device, precision, lowered.inputs, lowered.outputs, _with_few_splits(steps))
        for node, (step, refusal) in refused.items():
            if fallback is None or device_of(node) is fallback:
                before = f" ({device.info.name}: {declined[node]})" if node in declined else ""
                message = f"{device_of(node).info.name} declines {step.label}: {refusal}{before}"
                reasons = {each.lineage: str(reason) for each, (_, reason) in refused.items()}
                raise Declined(
                    message, {n: reasons[n.lineage] for n in given.nodes() if n.lineage in reasons}
                )
            declined[node] = refusal
            narrow.discard(node)


def _with_few_splits(steps: list[PlacedStep]) -> tuple[PlacedStep, ...]:
    """Reorders steps so that a device does all it can before the other takes over."""
    if len({placed.device for placed in steps}) <= 1:
        return tuple(steps)
    writers: dict[Storage, list[int]] = defaultdict(list)
    dependents: dict[int, list[int]] = defaultdict(list)
    waiting = []
    for index, placed in enumerate(steps):
        needed = {writer for view in placed.step.sources for writer in writers[view.storage]}
        for writer in needed:
            dependents[writer].append(index)
        waiting.append(len(needed))
        writers[placed.step.output.storage].append(index)

    ready: dict[Device, list[int]] = defaultdict(list)
    for index, placed in enumerate(steps):
        if not waiting[index]:
            ready[placed.device].append(index)
    ordered: list[PlacedStep] = []
    while len(ordered) < len(steps):
        queue = min(filter(None, ready.values()))
        while queue:
            index = heapq.heappop(queue)
            ordered.append(steps[index])
            for dependent in dependents[index]:
                waiting[dependent] -= 1
                if not waiting[dependent]:
                    heapq.heappush(ready[steps[dependent].device], dependent)
    return tuple(ordered)
