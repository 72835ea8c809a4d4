"""Rules for attention and its parts. A pass of the compiler joins the parts of the unfused form."""

from __future__ import annotations

import math

import numpy as np

from convolt import ops
from convolt.frontends.ggml.translation.alignment import elementwise
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.operands import grouped_batch, require_known_precision, unrounded
from convolt.frontends.ggml.translation.rules import Call, rule
from convolt.frontends.ggml.translation.statistics import along_rows
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.movement import Concat, ViewOp
from convolt.graph.node import Node, Shape
from convolt.graph.tensor import Tensor, apply, as_floats, as_tensor


@rule("SOFT_MAX", operands=3, parameters="ff")
def _softmax(call: Call, scale: float, max_bias: float) -> Strided:
    decline_unless(not call.has(2), "it has attention sinks")
    scores = call.floats(0)
    if scale != 1:
        scores = elementwise(lambda x: x * scale, scores)
    if call.has(1):
        scores = elementwise(Tensor.__add__, scores, _mask_for(call.shape, call.floats(1), max_bias))
    return along_rows(ops.softmax, scores)


@rule("DIAG_MASK_INF", parameters="i")
def _causal_mask(call: Call, past: int) -> Strided:
    rows, columns = call.shape[2:]
    mask = np.where(np.tri(rows, columns, past, bool), np.float16(0), np.float16(-np.inf))
    return elementwise(
        Tensor.__add__, call.floats(0), Strided.of(as_tensor(mask[None, None])).tiled(call.shape)
    )


@rule("FLASH_ATTN_EXT", operands=5, parameters="fffi")
def _flash_attention(call: Call, scale: float, max_bias: float, softcap: float, precision: int) -> Strided:
    require_known_precision(precision)
    decline_unless(not call.has(4), "it has attention sinks")
    decline_unless(not softcap, "it caps its scores")
    query, key, value = (unrounded(call.operand(slot)) for slot in range(3))
    decline_unless(key.shape[:3] == value.shape[:3], "its keys and values are grouped differently")
    mask, keys = _without_padding(call.floats(3)) if call.has(3) else (None, key.shape[2])

    batch, shared = grouped_batch(query.shape[:2], key.shape[:2])
    operands = [query.reshaped(batch + query.shape[2:])]
    operands += [each.sliced(2, 0, keys).reshaped((*shared, keys, each.shape[3])) for each in (key, value)]
    if mask is not None:
        scores = (*query.shape[:3], keys)
        operands.append(_mask_for(scores, mask, max_bias).reshaped(batch + scores[2:]).unrepeated())
    result = apply(Attention(scale), *(as_floats(operand.tensor()) for operand in operands))
    return Strided.of(result).reshaped((*query.shape[:3], value.shape[3])).permuted((0, 2, 1, 3))


def _mask_for(scores: Shape, mask: Strided, max_bias: float) -> Strided:
    """ggml's masks may have spare rows, and with ALiBi each head scales them by a slope of its own."""
    decline_unless(mask.shape[2] >= scores[2], "its mask has too few rows")
    mask = mask.sliced(2, 0, scores[2]).tiled(scores)
    decline_unless(mask.shape == scores, "its mask does not broadcast")
    if max_bias <= 0:
        return mask
    heads, regular = np.arange(scores[1]), 2 ** int(math.log2(scores[1]))
    powers = np.where(heads < regular, heads + 1, heads - regular + 0.5)
    slopes = as_tensor(2 ** (-max_bias / regular * powers.reshape(1, -1, 1, 1)))
    return elementwise(Tensor.__mul__, mask, Strided.of(slopes).tiled(scores))


def _without_padding(mask: Strided) -> tuple[Strided | None, int]:
    """What is left of a mask, and how many keys, without the keys at the end that it hides from every query.

    stable-diffusion.cpp pads its keys, and hides the padding by a tensor of ones times minus infinity.
    """
    node = unrounded(mask).node
    is_joined = isinstance(node.op, Concat) and node.op.axis == 3 and node.shape == mask.shape
    if not is_joined or not mask.is_in_order or len(node.inputs) != 2 or _factor(node.inputs[1]) != -math.inf:
        return mask, mask.shape[3]
    shown = node.inputs[0]
    return None if _factor(shown) == 0 else Strided.of(Tensor(shown)), shown.shape[3]


def _factor(node: Node) -> float | None:
    """The number that a single value was multiplied by, if the node only repeats that product."""
    while isinstance(node.op, ViewOp):
        node = node.inputs[0]
    if (
        not isinstance(node.op, Copy)
        or node.size > 1
        or [stage.function for stage in node.epilogue] != ["mul"]
    ):
        return None
    factor = node.epilogue[0].operand
    return factor if isinstance(factor, float) else None
