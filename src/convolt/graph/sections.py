"""Cuts a graph into sections, each of which can be computed a window at a time with the same result.

A section ends at every convolution, so a window needs a halo for one filter only, and the work stays linear
in the depth of the network. What looks at a whole picture, attention and the statistics of a group norm, is
a section by itself.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.statistics import GroupNorm
from convolt.graph.node import Graph, Node, Op, Shape
from convolt.graph.passes import optimise
from convolt.graph.tensor import Tensor, node_of


@dataclass(frozen=True)
class GroupStatistics(Op):
    """Gives `[2, N, C, 1, ...]`: what a group norm takes from each channel, and what it then multiplies by.

    No device has a kernel for it. It is only ever the one node of a section.
    """

    name = "group_statistics"
    groups: int
    eps: float

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        batch, channels, *image = inputs[0].shape
        return (2, batch, channels, *[1] * len(image)), F32


class Section(NamedTuple):
    """Computes `outputs` from constants and `inputs`, which are the graph's or earlier sections' outputs."""

    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]  # each after its sources; without the inputs, and work on constants alone
    outputs: tuple[Node, ...]


def with_separate_statistics(graph: Graph) -> Graph:
    """Fuses a graph, and makes each group norm its statistics followed by elementwise work."""

    def separate(node: Node, _: Node) -> Node:
        if not isinstance(node.op, GroupNorm):
            return node
        mean, scale = Tensor(Node.apply(GroupStatistics(node.op.groups, node.op.eps), *node.inputs))
        normalised = (Tensor(node.inputs[0]) - mean) * scale
        return node.changed(op=Copy(node.dtype), inputs=(node_of(normalised),))

    return optimise(graph).rewritten(separate)


def sections(graph: Graph) -> list[Section]:
    """Returns the sections of a graph from `with_separate_statistics`, in an order in which they can run."""
    varying, ends = set(graph.inputs), {*graph.inputs, *graph.outputs}
    for node in graph.nodes():
        if not varying.isdisjoint(node.sources):
            varying.add(node)
            if isinstance(node.op, Attention | GroupStatistics):
                ends.update(node.inputs, [node])
            elif node.op.is_contraction:
                ends.add(node)

    found: list[Section] = []
    for node in graph.nodes():
        if node in ends and node not in graph.inputs:
            section = _ending_at(node, ends, varying)
            if found and _can_share_work(found[-1], section):
                pairs = zip(found.pop(), section, strict=True)
                section = Section(*(tuple(dict.fromkeys(first + second)) for first, second in pairs))
            found.append(section)
    return found


def _ending_at(output: Node, ends: Set[Node], varying: Set[Node]) -> Section:
    inputs: dict[Node, None] = {}
    nodes: dict[Node, None] = {}

    def add(node: Node) -> None:
        for source in node.sources:
            if source in ends:
                inputs[source] = None
            elif source in varying and source not in nodes:
                add(source)
        nodes[node] = None

    add(output)
    return Section(tuple(inputs), tuple(nodes), (output,))


def _can_share_work(first: Section, second: Section) -> bool:
    """Whether both compute some node, and the second can do without the first's outputs."""
    return not set(first.nodes).isdisjoint(second.nodes) and set(first.outputs).isdisjoint(second.inputs)
