"""Small tests on nodes, from which the patterns are built. They expect a graph that is not yet fused."""

from __future__ import annotations

from collections.abc import Iterator

from convolt.formats.dtypes import F32
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.node import Node


def is_stage(node: Node, function: str) -> bool:
    """Says whether the node is this elementwise function alone."""
    return stage_function(node) == function


def stage_function(node: Node) -> str | None:
    """Names the node's function, if it is one elementwise stage and nothing else."""
    is_one = len(node.epilogue) == 1 and isinstance(node.op, Copy) and node.dtype == F32
    return node.epilogue[0].function if is_one else None


def operands(node: Node, function: str) -> Iterator[tuple[Node, Node]]:
    """Yields the two tensors in either order, if the node is their sum or product."""
    if len(node.sources) == 2 and is_stage(node, function):
        first, second = node.sources
        yield from ((first, second), (second, first))


def scalar(node: Node, function: str) -> float | None:
    """Returns the number, if the node is this function of a tensor and a number."""
    operand = node.epilogue[0].operand if is_stage(node, function) else None
    return operand if isinstance(operand, float) else None


def factor(node: Node) -> float | None:
    """Returns what the node multiplies its input by, if it only multiplies or divides by a number."""
    return 1 / divisor if (divisor := scalar(node, "div")) else scalar(node, "mul")


def unscaled(node: Node) -> tuple[Node, float]:
    """Returns the node of which this one is a multiple, and that multiple."""
    total = 1.0
    while (own := factor(node)) is not None:
        node, total = node.inputs[0], total * own
    return node, total
