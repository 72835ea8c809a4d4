"""Turns a Python function over tensors into a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convolt.errors import UsageError
from convolt.formats.dtypes import BF16, F16, F32, DType
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.leaves import Input
from convolt.graph.definitions.movement import Concat, ViewOp
from convolt.graph.node import Graph, Node, Shape
from convolt.graph.tensor import Tensor, node_of


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType


class Trace(NamedTuple):
    graph: Graph
    returns_tuple: bool


def trace(function: Callable[..., Any], arguments: Sequence[object]) -> Trace:
    """Calls `function` with a tensor for each `TensorType`; other arguments are passed as they are."""
    passed = [Tensor(Node(Input(), (), *a)) if isinstance(a, TensorType) else a for a in arguments]
    inputs = tuple(node_of(argument) for argument in passed if isinstance(argument, Tensor))
    returned = function(*passed)
    returns_tuple = isinstance(returned, tuple | list)
    results = returned if returns_tuple else (returned,)
    if len(results) == 0 or any(result is None or isinstance(result, dict | tuple) for result in results):
        raise UsageError(f"a compiled function must return a tensor or a tuple of them, not {returned!r}")
    graph = Graph(inputs, tuple(_as_result(node_of(result)) for result in results))
    if not {node for node in graph.nodes() if isinstance(node.op, Input)} <= set(inputs):
        raise UsageError("the function used a tensor left over from another trace; pass it as an argument")
    return Trace(graph, returns_tuple)


def _as_result(node: Node) -> Node:
    """Results are f32 unless cast, even where they only pass a half-precision input on."""
    origin = node
    while isinstance(origin.op, ViewOp | Concat):
        origin = origin.inputs[0]
    if node.dtype in (F16, BF16) and not origin.op.names_its_type:
        return Node.apply(Copy(F32), node)
    return node
