"""Translates a graph's nodes in order, until one is declined, and finds what the program must get back."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from convolt.errors import UsageError
from convolt.formats.dtypes import DType
from convolt.frontends.ggml.description import GgmlGraph, GgmlTensor
from convolt.frontends.ggml.translation.declining import Untranslatable
from convolt.frontends.ggml.translation.regions import Window
from convolt.frontends.ggml.translation.rules import Call, result_of
from convolt.frontends.ggml.translation.storages import Storages, owner_of
from convolt.graph.definitions.leaves import Constant
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Graph, Node, Shape
from convolt.graph.tensor import node_of

_VIEWS = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})


def computes(node: GgmlTensor) -> bool:
    """Whether running this node writes anything."""
    return node.op not in _VIEWS and 0 not in node.ne


class Translation(NamedTuple):
    nodes: range  # the positions that were translated
    reason: str  # why the next one was declined, if it was
    graph: Graph
    inputs: tuple[Window, ...]
    outputs: tuple[Window, ...]  # to be written in this order, as the program reuses addresses
    weights: tuple[int, ...]  # the tensors that became constants
    values: tuple[tuple[int, Node], ...]  # each position that computes, with the node that it gave

    def reasons_by_position(self, reasons: Mapping[Node, str]) -> dict[int, str]:
        """Traces refusals of the graph's nodes back to the positions that those were made for."""
        found = {}
        seen: set[Node] = set()
        for position, value in self.values:
            pending = [value]
            while pending:
                node = pending.pop()
                if node not in seen:
                    seen.add(node)
                    pending += node.sources
                    if node in reasons:
                        found[position] = reasons[node]
        return found


class Translator:
    """`weight` gives a weight's bytes, unread. Without it, weights are inputs like any other."""

    def __init__(self, graph: GgmlGraph, weight: Callable[[int], HostBytes] | None = None) -> None:
        self._graph = graph
        self._weight = weight
        self._constants: dict[int, Node] = {}
        tensors, never = graph.tensors, len(graph.nodes)
        self._written = {owner_of(tensors, index) for index in graph.nodes if computes(tensors[index])}

        # The position after which nothing needs a storage. What no node here owns outlives the graph.
        self._needed_until = dict.fromkeys(self._written.difference(graph.nodes), never)
        for position, index in enumerate(graph.nodes):
            node = tensors[index]
            for source in node.sources if computes(node) else ():
                if source is not None:
                    self._need(source, position)
            if node.is_visible:
                self._need(index, never)

    def translate(self, nodes: range, until: Container[int] = ()) -> Translation:
        """Translates as many of these positions as it can, from the first, and none that is in `until`."""
        tensors, weights = self._graph.tensors, set()

        def constant(index: int, shape: Shape, dtype: DType) -> Node | None:
            if self._weight is None or not tensors[index].is_weight or index in self._written:
                return None
            weights.add(index)
            if index not in self._constants:
                self._constants[index] = Node(Constant(self._weight(index)), (), shape, dtype)
            return self._constants[index]

        storages, values, reason = Storages(tensors, constant), [], ""
        for position in nodes:
            index = self._graph.nodes[position]
            if position in until:
                nodes = range(nodes.start, position)
                break
            if not computes(tensors[index]):
                continue
            try:
                value = result_of(Call(tensors[index], tensors, storages))
                storages.write(index, value, position)
            except (Untranslatable, UsageError) as error:
                nodes, reason = range(nodes.start, position), str(error)
                break
            values.append((position, value.node))

        needed = [each for each in storages.writes() if self._needed_until.get(each[0], -1) >= nodes.stop]
        needed.sort(key=lambda each: each[1].position)
        results = (write.value.permuted(write.region.axis_order).tensor() for _, write in needed)
        outputs = tuple(map(node_of, results))
        used = set(Graph((), outputs).nodes())
        inputs = {window: node for window, node in storages.inputs.items() if node in used}
        return Translation(
            nodes,
            reason,
            Graph(tuple(inputs.values()), outputs),
            tuple(inputs),
            tuple(Window(owner, write.region.in_memory_order()) for owner, write in needed),
            tuple(index for index in weights if self._constants[index] in used),
            tuple(values),
        )

    def _need(self, index: int, position: int) -> None:
        owner = owner_of(self._graph.tensors, index)
        self._needed_until[owner] = max(self._needed_until.get(owner, -1), position)
