"""A traced graph as a list of nodes. No computed shape is stored: reading runs every shape rule again."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from convolt.formats.dtypes import DType
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.elementwise import BINARY, UNARY, Copy, elementwise
from convolt.graph.definitions.leaves import Constant, Input, constant
from convolt.graph.host_array import HostArray
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Graph, Node, Shape, Stage
from convolt.graph.stored.checks import check_attributes
from convolt.graph.stored.names import NAMES, OPS
from convolt.graph.stored.values import Unknown, decode, encode

Json = dict[str, Any]

_GGML_AXES = 4
_MAX_ELEMENTS = 1 << 56  # so that sizes in bytes fit 64 bits


class ConstantTable:
    """Collects the constants of several graphs, equal ones once."""

    def __init__(self) -> None:
        self.tensors: dict[str, HostArray] = {}
        self.nodes: dict[str, Node] = {}  # the same, as `decode_graph` takes them
        self._names: dict[tuple[DType, Hashable], str] = {}

    def add(self, data: HostBytes, shape: Shape, dtype: DType) -> str:
        """Returns the name of its tensor."""
        name = self._names.setdefault((dtype, data.key), f"w{len(self._names)}")
        if name not in self.tensors:
            if len(shape) > _GGML_AXES:
                shape = (math.prod(shape[: 1 - _GGML_AXES]), *shape[1 - _GGML_AXES :])
            shape, raw = shape or (1,), data.read()
            array = (
                raw.view(dtype.numpy).reshape(shape) if dtype.numpy else raw.reshape(dtype.byte_shape(shape))
            )
            self.tensors[name], self.nodes[name] = (
                HostArray(array, shape, dtype),
                constant(data, shape, dtype),
            )
        return name


def encode_graph(graph: Graph, weights: ConstantTable) -> Json:
    """The inputs come first, in order, and every other node follows its sources."""
    order = dict.fromkeys([*graph.inputs, *graph.nodes()])
    position = {node: index for index, node in enumerate(order)}
    nodes = [_encode_node(node, [position[source] for source in node.sources], weights) for node in order]
    return {"nodes": nodes, "outputs": [position[node] for node in graph.outputs]}


def decode_graph(stored: Json, tensors: Mapping[str, Node]) -> Graph:
    nodes: list[Node] = []
    for entry in stored["nodes"]:
        node = _decode_node(entry, _earlier(nodes, entry.get("inputs", [])), tensors)
        sane = min(node.shape, default=0) >= 0 and math.prod(n or 1 for n in node.shape) < _MAX_ELEMENTS
        require(sane, node.op.name, f"{list(node.shape)} is not a possible shape")
        node.dtype.require_whole_blocks(node.shape)
        nodes.append(node)
    outputs = _earlier(nodes, stored["outputs"])
    require(len(outputs) > 0, "graph", "it has no results")
    return Graph(tuple(node for node in nodes if isinstance(node.op, Input)), tuple(outputs))


def _encode_node(node: Node, inputs: list[int], weights: ConstantTable) -> Json:
    op = node.op
    if isinstance(op, Input):
        return {"op": "input", "shape": encode(node.shape, Shape), "dtype": node.dtype.name}
    if isinstance(op, Constant):
        name = weights.add(op.data, node.shape, node.dtype)
        return {"op": "constant", "shape": encode(node.shape, Shape), "tensor": name}
    if not node.epilogue:
        return {"op": NAMES[type(op)], "inputs": inputs, "fields": encode(op, type(op))}
    assert op == Copy() and len(node.epilogue) == 1, "only the passes fuse"
    (stage,) = node.epilogue
    scalar = {"scalar": encode(stage.operand, float)} if isinstance(stage.operand, float) else {}
    return {"op": "elementwise", "inputs": inputs, "function": stage.function, **scalar}


def _decode_node(entry: Json, inputs: list[Node], tensors: Mapping[str, Node]) -> Node:
    match entry["op"]:
        case "input":
            return Node(Input(), (), decode(entry["shape"], Shape), decode(entry["dtype"], DType))
        case "constant":
            return _decode_constant(tensors[entry["tensor"]], decode(entry["shape"], Shape))
        case "elementwise":
            return _decode_elementwise(entry, inputs)
        case name if name in OPS:
            op = decode(entry["fields"], OPS[name])
            check_attributes(op, inputs)
            return Node.apply(op, *inputs)
    raise Unknown("op", entry["op"])


def _decode_constant(tensor: Node, shape: Shape) -> Node:
    fits = math.prod(shape) == tensor.size
    require(fits, "constant", f"a tensor of {list(tensor.shape)} cannot have the shape {list(shape)}")
    return Node(tensor.op, (), shape, tensor.dtype)


def _decode_elementwise(entry: Json, inputs: list[Node]) -> Node:
    function = entry["function"]
    if function not in (*UNARY, *BINARY):
        raise Unknown("function", function)
    operands: list[Any] = inputs[1:] + ([decode(entry["scalar"], float)] if "scalar" in entry else [])
    require(len(operands) == (function in BINARY), function, f"cannot take {len(operands) + 1} operands")
    return elementwise(inputs[0], Stage(function, *operands))


def _earlier(nodes: Sequence[Node], positions: Any) -> list[Node]:
    for position in decode(positions, tuple[int, ...]):
        require(0 <= position < len(nodes), "graph", f"node {position} is read but not defined before")
    return [nodes[position] for position in positions]
