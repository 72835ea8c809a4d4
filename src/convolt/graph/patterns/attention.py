"""Joins two products and the softmax between them into attention. A fully masked query then gives zeros."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.checks import FLOATS
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.matrix import MatMul, Softmax
from convolt.graph.definitions.movement import Reshape
from convolt.graph.node import Node, Shape
from convolt.graph.patterns.matching import factor, operands, unscaled
from convolt.graph.tensor import Tensor, node_of

_MOST_MASKS = 2  # a position bias and a mask, as in shifted windows
_LEAST_MULTIPLE = 1 / 64  # a smaller one may be what keeps the queries within f16


class _Mask(NamedTuple):
    node: Node
    batch: Shape  # the scores' leading axes where it is added


class _Scores(NamedTuple):
    chain: tuple[Node, ...]  # from the softmax back to the product of queries and keys
    scale: float
    masks: tuple[_Mask, ...]


def is_private_attention(product: Node, readers: dict[Node, int]) -> bool:
    """Says whether the product's first operand is a softmax of scores that nothing else reads."""
    scores = _scores(product)
    return scores is not None and all(readers[node] == 1 for node in scores.chain)


def attention(product: Node) -> Node | None:
    if (scores := _scores(product)) is None:
        return None
    (query, key), scale = map(Tensor, scores.chain[-1].inputs), scores.scale
    bare, multiple = unscaled(node_of(query))
    if _LEAST_MULTIPLE <= multiple <= 1 and bare.dtype in FLOATS:  # as where the queries are scaled first
        query, scale = Tensor(bare), scale * multiple
    value, batch = Tensor(product.inputs[1]).transpose(-1, -2), product.inputs[0].shape[:-2]
    # Shifted windows add their mask with the batch split into pictures and windows, so all is split so.
    split = max([batch, *(mask.batch for mask in scores.masks)], key=len)
    if not all(_carries_over(mask, split) for mask in scores.masks):
        return None
    regroups = split != batch or scores.chain[-1].shape[:-2] != batch
    if regroups:
        if not query.shape[:-2] == key.shape[:-2] == scores.chain[-1].shape[:-2] or value.shape[:-2] != batch:
            return None
        query, key, value = (x.reshape(*split, *x.shape[-2:]) for x in (query, key, value))
    masks = (
        [functools.reduce(operator.add, (Tensor(mask.node) for mask in scores.masks))] if scores.masks else []
    )
    op, inputs = Attention(scale), tuple(map(node_of, (query, key, value, *masks)))
    joined = Node(op, inputs, *op.infer(*inputs), lineage=product.lineage)
    return node_of(Tensor(joined).reshape(product.shape)) if regroups else joined


def _carries_over(mask: _Mask, batch: Shape) -> bool:
    """Says whether a mask meets the same scores if their leading axes are `batch`."""
    own = mask.node.shape[:-2]
    varying = len(own) - next((axis for axis, size in enumerate(own) if size > 1), len(own))
    return not varying or mask.batch[-varying:] == batch[-varying:]


def _scores(product: Node) -> _Scores | None:
    softmax, values = product.inputs
    chain: tuple[Node, ...] = ()
    while _changes_nothing(softmax):  # as dropout does in inference
        chain, softmax = (*chain, softmax), softmax.inputs[0]
    if softmax.op != Softmax(len(softmax.shape) - 1) or product.epilogue or values.dtype not in FLOATS:
        return None
    return next(_traced_back(softmax.inputs[0], _Scores((*chain, softmax), 1.0, ())), None)


def _changes_nothing(node: Node) -> bool:
    return node.op == Copy() and not node.epilogue and node.inputs[0].dtype == node.dtype


def _traced_back(node: Node, after: _Scores) -> Iterator[_Scores]:
    """Yields each way in which the node leads back to a product, through masks and then factors."""
    found = after._replace(chain=(*after.chain, node))
    if isinstance(node.op, MatMul):
        if not node.epilogue and node.inputs[1].dtype in FLOATS and 0 < found.scale < math.inf:
            yield found
    elif (own := factor(node)) is not None:
        yield from _traced_back(node.inputs[0], found._replace(scale=found.scale * own))
    elif isinstance(node.op, Reshape) and node.inputs[0].shape[-2:] == node.shape[-2:]:
        yield from _traced_back(node.inputs[0], found)
    elif found.scale == 1 and len(found.masks) < _MOST_MASKS:
        for scores, mask in operands(node, "add"):
            if scores.shape == node.shape:
                yield from _traced_back(
                    scores, found._replace(masks=(*found.masks, _Mask(mask, node.shape[:-2])))
                )
