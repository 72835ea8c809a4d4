"""Passes that find several nodes doing the work of one, as front ends with few ops have to write it."""

from __future__ import annotations

import math
from collections.abc import Hashable

from convolt.formats.dtypes import F32
from convolt.graph.definitions.elementwise import Copy, MixPairs
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.definitions.movement import Reshape, Slice
from convolt.graph.definitions.spatial import Pad
from convolt.graph.node import Graph, Node, Stage
from convolt.graph.patterns.attention import attention, is_private_attention
from convolt.graph.patterns.matching import operands, stage_function
from convolt.graph.patterns.spelled_out import cancelled_factor, gated_activation, norm
from convolt.graph.tensor import Tensor, apply, node_of
from convolt.graph.view import View, dense_strides

_LEAST_PAIRS = 4  # that fill the eight elements of a GPU thread


def join_patterns(graph: Graph) -> Graph:
    readers = graph.readers()

    def join(node: Node, original: Node) -> Node:
        found = None
        if isinstance(node.op, Slice):
            found = _unpadded(node, node.op)
        elif isinstance(node.op, MatMul) and is_private_attention(original, readers):
            found = attention(node)
        elif (function := stage_function(node)) == "add":
            if _has_two_tensors(node.sources[0]) or _has_two_tensors(node.sources[-1]):
                found = _modulation(node) or _mixed_pairs(node)
        elif function in ("mul", "div"):
            if len(node.sources) == 1:
                found = cancelled_factor(node)
            elif node.sources[0].epilogue or node.sources[1].epilogue:  # a gate or a root
                found = gated_activation(node) or norm(node)
        return found or node

    return graph.rewritten(join, of=(Copy, MatMul, Slice))


def _has_two_tensors(node: Node) -> bool:
    return len(node.sources) == 2 and len(node.inputs) == 1


def share_repeats(graph: Graph) -> Graph:
    """Computes equal nodes once. Products are left alone, as ggml's benchmarks repeat them on purpose."""
    by_sources: dict[tuple[Node, ...], Node] = {}
    known: dict[Hashable, Node] = {}

    def share(node: Node, _: Node) -> Node:
        if not node.sources or node.op.is_contraction:
            return node
        if (sibling := by_sources.setdefault(node.sources, node)) is node:  # as most are, and quick to tell
            return node
        known.setdefault(_computation(sibling), sibling)
        first = known.setdefault(_computation(node), node)
        # Unlike equality, text tells -0.0 from 0.0.
        is_same = first is node or repr((first.op, first.epilogue)) == repr((node.op, node.epilogue))
        return first if is_same else node

    return graph.rewritten(share)


def _computation(node: Node) -> Hashable:
    return node.op, node.inputs, node.epilogue, node.dtype


def _unpadded(node: Node, op: Slice) -> Node | None:
    """A slice that only takes the padding off again."""
    (padded,) = node.inputs
    if not isinstance(padded.op, Pad) or (x := padded.inputs[0]).dtype != node.dtype:
        return None
    inside = (
        range(before, before + size) for (before, _), size in zip(padded.op.padding, x.shape, strict=True)
    )
    return x if op.ranges == tuple(inside) else None


def _modulation(node: Node) -> Node | None:
    """`x + x * scale` reads x twice, so it cannot fuse into x's node, as `x * (scale + 1)` can."""
    for x, product in operands(node, "add"):
        for same, scale in operands(product, "mul"):
            if same is x and scale.size < x.size:
                return node.changed(inputs=(x,), epilogue=(Stage("mul", node_of(Tensor(scale) + 1)),))
    return None


def _mixed_pairs(node: Node) -> Node | None:
    """`pairs[..., :1] * a + pairs[..., 1:] * b`, which is how rotary embeddings are written."""
    if len(node.shape) < 2 or node.shape[-1] != 2 or node.shape[-2] < _LEAST_PAIRS:
        return None
    for one, other in operands(node, "add"):
        for first, a in operands(one, "mul"):
            for second, b in operands(other, "mul"):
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
