"""Passes that find several nodes doing the work of one, as front ends with few ops have to write it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from convolt.formats.dtypes import F32
from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.checks import FLOATS
from convolt.graph.definitions.elementwise import Copy, MixPairs
from convolt.graph.definitions.matrix import MatMul, Softmax
from convolt.graph.definitions.movement import Reshape, Slice
from convolt.graph.definitions.spatial import Pad
from convolt.graph.node import Graph, Node, Stage
from convolt.graph.tensor import Tensor, apply, node_of
from convolt.graph.view import View, dense_strides

_LEAST_PAIRS = 4  # that fill the eight elements of a GPU thread


def join_patterns(graph: Graph) -> Graph:
    readers = graph.readers()

    def join(node: Node, original: Node) -> Node:
        found = None
        if isinstance(node.op, Slice):
            found = _unpadded(node, node.op)
        elif isinstance(node.op, MatMul) and _attention_chain(original, readers):
            found = _attention(node)
        elif isinstance(node.op, Copy) and _is_stage(node, "add"):
            found = _modulation(node) or _mixed_pairs(node)
        return found or node

    return graph.rewritten(join)


def share_repeats(graph: Graph) -> Graph:
    """Computes equal nodes once. Products are left alone, as ggml's benchmarks repeat them on purpose."""
    known: dict[Hashable, Node] = {}

    def share(node: Node, _: Node) -> Node:
        if not node.sources or node.op.is_contraction:
            return node
        first = known.setdefault((node.op, node.inputs, node.epilogue, node.dtype), node)
        # Unlike equality, text tells -0.0 from 0.0.
        return (
            first
            if first is node or repr((first.op, first.epilogue)) == repr((node.op, node.epilogue))
            else node
        )

    return graph.rewritten(share)


def _unpadded(node: Node, op: Slice) -> Node | None:
    """A slice that only takes the padding off again."""
    (padded,) = node.inputs
    if not isinstance(padded.op, Pad) or (x := padded.inputs[0]).dtype != node.dtype:
        return None
    inside = (
        range(before, before + size) for (before, _), size in zip(padded.op.padding, x.shape, strict=True)
    )
    return x if op.ranges == tuple(inside) else None


def _attention_chain(product: Node, readers: dict[Node, int]) -> bool:
    """Whether the product's first operand is a softmax of scores that nothing else reads."""
    parts = _attention_parts(product)
    return parts is not None and all(readers[node] == 1 for node in parts[0])


def _attention_parts(product: Node) -> tuple[list[Node], float, list[Node]] | None:
    """The nodes from the softmax back to the product of queries and keys, the scale, and any mask."""
    softmax, values = product.inputs
    if softmax.op != Softmax(len(softmax.shape) - 1) or product.epilogue or values.dtype not in FLOATS:
        return None
    options: list[tuple[Node, list[Node], list[Node]]] = [(softmax.inputs[0], [softmax], [])]
    options += [(x, [softmax, softmax.inputs[0]], [mask]) for x, mask in _operands(softmax.inputs[0], "add")]
    for scores, chain, masks in options:
        scale = 1.0
        while _is_stage(scores, "mul") and isinstance(factor := scores.epilogue[0].operand, float):
            scale, chain, scores = scale * factor, [*chain, scores], scores.inputs[0]
        is_product = isinstance(scores.op, MatMul) and not scores.epilogue and scores.shape == softmax.shape
        if is_product and scores.inputs[1].dtype in FLOATS and 0 < scale < math.inf:
            return [*chain, scores], scale, masks
    return None


def _attention(product: Node) -> Node | None:
    """Joins products and a softmax into attention. A fully masked query then gives zeros, not NaN."""
    if (parts := _attention_parts(product)) is None:
        return None
    chain, scale, masks = parts
    values = node_of(Tensor(product.inputs[1]).transpose(-1, -2))
    return product.changed(op=Attention(scale), inputs=(*chain[-1].inputs, values, *masks))


def _modulation(node: Node) -> Node | None:
    """`x + x * scale` reads x twice, so it cannot fuse into x's node, as `x * (scale + 1)` can."""
    for x, product in _operands(node, "add"):
        for same, scale in _operands(product, "mul"):
            if same is x and scale.size < x.size:
                return node.changed(inputs=(x,), epilogue=(Stage("mul", node_of(Tensor(scale) + 1)),))
    return None


def _mixed_pairs(node: Node) -> Node | None:
    """`pairs[..., :1] * a + pairs[..., 1:] * b`, which is how rotary embeddings are written."""
    if len(node.shape) < 2 or node.shape[-1] != 2 or node.shape[-2] < _LEAST_PAIRS:
        return None
    for one, other in _operands(node, "add"):
        for first, a in _operands(one, "mul"):
            for second, b in _operands(other, "mul"):
                x = _pairs_behind(first, 0, node)
                is_each_pairs_own = a.shape[-2:] == b.shape[-2:] == node.shape[-2:]
                if x is not None and x is _pairs_behind(second, 1, node) and is_each_pairs_own:
                    rows = Tensor(x).reshape(*node.shape[:-2], 2 * node.shape[-2])
                    inputs = node_of(rows), _dense_rows(a), _dense_rows(b)
                    mixed = Node(MixPairs(), inputs, *MixPairs().infer(*inputs), lineage=node.lineage)
                    return node_of(Tensor(mixed).reshape(node.shape))
    return None


def _pairs_behind(half: Node, position: int, result: Node) -> Node | None:
    """The node of which `half` has every second element, in order, from `position` on."""
    cut = _before_reshapes(half)
    if not isinstance(cut.op, Slice) or half.shape != (*result.shape[:-1], 1):
        return None
    (whole,) = cut.inputs
    flat = cut.op.forward(View.fresh(F32, whole.shape, dense_strides(whole.shape))).reshaped((half.size,))
    is_half = flat is not None and (flat.strides, flat.offset, whole.size) == ((2,), position, result.size)
    return _before_reshapes(whole) if is_half else None


def _dense_rows(factors: Node) -> Node:
    """Every head and layer reads the same factors, so they are worth one copy that loads quickly."""
    return node_of(apply(Copy(), Tensor(factors)).reshape(*factors.shape[:-2], math.prod(factors.shape[-2:])))


def _before_reshapes(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        (node,) = node.inputs
    return node


def _is_stage(node: Node, function: str) -> bool:
    """Whether the node is this elementwise function alone."""
    return (
        isinstance(node.op, Copy) and node.dtype == F32 and [s.function for s in node.epilogue] == [function]
    )


def _operands(node: Node, function: str) -> Iterator[tuple[Node, Node]]:
    """The two tensors in either order, if the node is their sum or product."""
    if _is_stage(node, function) and len(node.sources) == 2:
        first, second = node.sources
        yield from ((first, second), (second, first))
