"""Rules for norms and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable

from convolt import ops
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.regions import dtype_of
from convolt.frontends.ggml.translation.rules import Call, rule
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.definitions.statistics import RowNorm
from convolt.graph.tensor import Tensor, apply


def along_rows(function: Callable[[Tensor], Tensor], value: Strided) -> Strided:
    """Applies a function of rows to the node itself, with no view between, if that has the same rows."""
    has_same_rows = value.is_in_order and value.node.shape[-1:] == value.shape[-1:]
    return Strided.of(function(Tensor(value.node) if has_same_rows else value.tensor())).reshaped(value.shape)


@rule("NORM", "RMS_NORM", parameters="f")
def _row_norm(call: Call, eps: float) -> Strided:
    return along_rows(lambda x: apply(RowNorm(call.node.op == "NORM", eps), x), call.floats(0))


@rule("L2_NORM", parameters="f")
def _l2_norm(call: Call, eps: float) -> Strided:
    return along_rows(lambda x: x / ops.maximum(ops.sqrt(ops.sum(x * x, -1, True)), eps), call.floats(0))


@rule("GROUP_NORM", parameters="if")
def _group_norm(call: Call, groups: int, eps: float) -> Tensor:
    """ggml rounds the groups' size up, so the last group may be short."""
    decline_unless(groups > 0, "it has no groups")
    x = call.floats(0).image()
    size = math.ceil(x.shape[1] / groups)
    whole = x.shape[1] // size
    parts = (x[:, : whole * size], whole), (x[:, whole * size :], 1)
    return ops.cat([ops.group_norm(part, count, eps=eps) for part, count in parts if part.shape[1]], 1)


@rule("MEAN")
def _mean(call: Call) -> Tensor:
    return ops.mean(call.floats(0).tensor(), -1)


@rule("SUM", "SUM_ROWS")
def _sum(call: Call) -> Tensor:
    source = call.source(0)
    has_dense_rows = source.ne[0] == 1 or source.nb[0] == dtype_of(source).block_bytes
    decline_unless(has_dense_rows, "ggml defines it only for rows without gaps")
    return ops.sum(call.floats(0).tensor(), -1 if call.node.op == "SUM_ROWS" else None, keepdim=True)
