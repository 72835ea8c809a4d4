"""Defines attention as one op, so that no backend has to hold all of its scores."""

from __future__ import annotations

import math
from dataclasses import dataclass

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.checks import broadcast_shapes, require, require_floats
from convolt.graph.node import Node, Op, OpPart, Shape

BASE_2_SCALE = math.log(2)  # with this scale, a weight is 2 to the power of its product


@dataclass(frozen=True)
class Attention(Op):
    """Computes `softmax(scale * query @ key.mT + mask) @ value`. The mask is an optional fourth input.

    The leading axes broadcast. A query whose every score is minus infinity gives zeros.
    """

    name = "attention"
    is_contraction = True
    scale: float

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        require_floats(self.name, *inputs)
        query, key, value, *masks = (node.shape for node in inputs)
        shapes = f"query {list(query)}, key {list(key)} and value {list(value)}"
        require(min(map(len, (query, key, value))) >= 2, self.name, f"{shapes} need 2 axes or more")
        require(query[-1] == key[-1] > 0, self.name, f"{shapes} need one head size for query and key")
        require(key[-2] == value[-2] > 0, self.name, f"{shapes} need a value for each of one or more keys")
        batch = broadcast_shapes(self.name, query[:-2], key[:-2], value[:-2])
        scores = (*batch, query[-2], key[-2])
        for mask in masks:
            fits = broadcast_shapes(self.name, mask, scores) == scores
            require(fits, self.name, f"the mask {list(mask)} is larger than the scores {list(scores)}")
        return (*batch, query[-2], value[-1]), F32

    def flops(self, result: Shape, *inputs: Shape) -> int:
        keys, head = inputs[1][-2:]
        return 2 * math.prod(result[:-1]) * keys * (head + result[-1])

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis < len(result) - 1)

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        query, key, value, *masks = super().part(axis, span, result, *inputs).cuts
        keeps_keys = axis == len(result) - 2
        return OpPart(self, (query, None, None, *masks) if keeps_keys else (query, key, value, *masks))


def operand_shapes(result: Shape, *inputs: Shape) -> list[Shape]:
    """Returns the shapes that an attention's inputs broadcast to."""
    batch, keys = result[:-2], inputs[1][-2]
    return [(*batch, *shape[-2:]) for shape in inputs[:3]] + [(*result[:-1], keys) for _ in inputs[3:]]
