"""Turns nodes into steps over views. Reshapes, slices and concatenations cost nothing where they can."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.leaves import Constant, Input
from convolt.graph.definitions.movement import Concat, ViewOp
from convolt.graph.layout import Layout
from convolt.graph.node import Graph, Node, Op, Stage
from convolt.graph.step import Step
from convolt.graph.view import Role, Storage, View, dense_strides


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]  # each alone in its storage
    steps: tuple[tuple[Node, Step[Op]], ...]  # in order, with the node that each one serves


def lower(graph: Graph, layouts: dict[Node, Layout], device_of: Callable[[Node], Hashable]) -> Lowered:
    """Every storage is written on one device only, as told apart by `device_of`."""
    return _Lowering(graph, layouts, device_of).run()


class _Lowering:
    def __init__(
        self, graph: Graph, layouts: dict[Node, Layout], device_of: Callable[[Node], Hashable]
    ) -> None:
        self.graph = graph
        self.nodes = graph.nodes()
        self.layouts = layouts
        self.device_of = device_of
        self.views = {node: View.fresh(node.dtype, node.shape, role=Role.INPUT) for node in graph.inputs}
        self.homes: dict[Node, View] = {}  # where a reader wants a node to be written
        self.copy_targets: dict[Node, View] = {}  # likewise for the input of a reshape that must copy
        self.aliases: set[Node] = set()  # concatenations that are a stretch of a larger one
        self.constants: dict[Hashable, Storage] = {}  # by key, so that equal ones are one
        self.steps: list[tuple[Node, Step[Op]]] = []

    def run(self) -> Lowered:
        outputs = [
            View.fresh(node.dtype, node.shape, self.graph.output_strides.get(position), Role.OUTPUT)
            for position, node in enumerate(self.graph.outputs)
        ]
        for node, view in zip(self.graph.outputs, outputs, strict=True):
            self._offer_home(node, view, self.device_of(node))
        for node in reversed(self.nodes):
            if isinstance(node.op, Concat):
                self._house_concat(node, node.op.axis)
        for node in self.nodes:
            if node not in self.views:
                self.views[node] = self._emit(node)
        for node, view in zip(self.graph.outputs, outputs, strict=True):
            self._copy(node, self.views[node], view)
        inputs = tuple(self.views[node] for node in self.graph.inputs)
        return Lowered(inputs, tuple(outputs), tuple(self.steps))

    def _offer_home(self, node: Node, view: View, device: Hashable) -> None:
        while isinstance(node.op, ViewOp):
            source_view = node.op.backward(view, node.inputs[0].shape)
            if source_view is None:
                return
            if self.device_of(node) == device and self.layouts[node].dtype == view.dtype:
                self.copy_targets.setdefault(node, source_view)
            node, view = node.inputs[0], source_view
        computed_here = not isinstance(node.op, Input | Constant) and self.device_of(node) == device
        if computed_here and node not in self.homes and self.layouts[node].dtype == view.dtype:
            self.homes[node] = view

    def _house_concat(self, node: Node, axis: int) -> None:
        first = self.homes.get(node.inputs[0])
        if node not in self.homes and first is not None:
            # A dense block joins ever longer runs of the same tensors; the longest holds them all.
            joined = first.sliced(axis, 0, node.shape[axis])
            if all(self.homes.get(part) == view for part, view in _parts(node, axis, joined)):
                self.homes[node] = joined
                self.aliases.add(node)
                return
        whole = self.homes.setdefault(node, self._fresh(node))
        for part, view in _parts(node, axis, whole):
            self._offer_home(part, view, self.device_of(node))

    def _fresh(self, node: Node) -> View:
        dtype, order = self.layouts[node]
        return View(Storage(dtype.nbytes(node.size)), dtype, node.shape, dense_strides(node.shape, order))

    def _emit(self, node: Node) -> View:
        op = node.op
        if isinstance(op, Constant):
            if (storage := self.constants.get(op.data.key)) is None:
                storage = self.constants[op.data.key] = Storage.holding(op.data)
            return View(storage, node.dtype, node.shape, dense_strides(node.shape))
        inputs = tuple(map(self.views.__getitem__, node.inputs))
        if isinstance(op, ViewOp):
            return op.forward(inputs[0]) or self._through_copy(node, op, inputs[0])
        output = self.homes.get(node) or self._fresh(node)
        if isinstance(op, Concat):
            if node not in self.aliases:
                for part, view in _parts(node, op.axis, output):
                    self._copy(node, self.views[part], view)
        elif output.size:
            if isinstance(op, Copy):
                inputs = (inputs[0].broadcast(node.shape),)
            stages: list[Stage[Any]] = list(node.epilogue)
            for at, stage in enumerate(stages):
                if stage.tensor is not None:
                    stages[at] = Stage(stage.function, self.views[stage.tensor].broadcast(node.shape))
            self.steps.append((node, Step(op, inputs, output, tuple(stages))))
        return output

    def _through_copy(self, node: Node, op: ViewOp, source: View) -> View:
        target = self.copy_targets.get(node) or View.fresh(source.dtype, source.shape)
        self._copy(node, source, target)
        view = op.forward(target)
        assert view is not None
        return view

    def _copy(self, node: Node, source: View, target: View) -> None:
        if target.size and not _same_elements(source, target):
            self.steps.append((node, Step(Copy(target.dtype), (source,), target)))


def _parts(node: Node, axis: int, whole: View) -> list[tuple[Node, View]]:
    parts, start = [], 0
    for part in node.inputs:
        parts.append((part, whole.sliced(axis, start, part.shape[axis])))
        start += part.shape[axis]
    return parts


def _same_elements(a: View, b: View) -> bool:
    same_steps = all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=True))
    return a.storage is b.storage and a.offset == b.offset and same_steps
