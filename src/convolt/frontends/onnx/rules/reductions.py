"""Rules for reductions, running sums and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from convolt import ops
from convolt.frontends.composites import exact, indexing
from convolt.frontends.composites.functions import log_sum_exp
from convolt.frontends.onnx.rules.movement import axes_of
from convolt.frontends.onnx.rules.table import NodeCall, rule
from convolt.frontends.onnx.values import refuse_unless
from convolt.graph.tensor import Tensor, as_tensor, axis_index

Reduction = Callable[[Tensor, list[int]], Tensor]  # which keeps the axes


def _either(on_floats: Callable[..., Tensor], combine: exact.Pairwise) -> Reduction:
    return lambda x, axes: (
        exact.reduced(x, axes, combine) if x.dtype == "i32" or not axes else on_floats(x, axes, True)
    )


_sum, _largest = _either(ops.sum, exact.add), _either(ops.amax, exact.maximum)


# Each with its result for no values.
_REDUCTIONS: dict[str, tuple[Reduction, float]] = {
    "ReduceL1": (lambda x, axes: _sum(exact.absolute(x), axes), 0),
    "ReduceL2": (lambda x, axes: ops.sqrt(_sum(x * x, axes)), 0),
    "ReduceLogSum": (lambda x, axes: ops.log(_sum(x, axes)), -math.inf),
    "ReduceLogSumExp": (log_sum_exp, -math.inf),
    "ReduceMax": (_largest, -math.inf),
    "ReduceMean": (lambda x, axes: ops.mean(x, axes, True) if axes else x, math.nan),
    "ReduceMin": (_either(ops.amin, exact.minimum), math.inf),
    "ReduceProd": (lambda x, axes: exact.reduced(x, axes, exact.multiply), 1),
    "ReduceSum": (_sum, 0),
    "ReduceSumSquare": (lambda x, axes: _sum(exact.multiply(x, x), axes), 0),
}


@rule(*_REDUCTIONS)
def _reduce(call: NodeCall) -> Tensor:
    x, (reduce, of_nothing) = call.tensor(), _REDUCTIONS[call.op]
    axes = axes_of(call, call.setting(1, "axes") or ([] if call["noop_with_empty_axes"] else None), x.ndim)
    shape = [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if call["keepdims"] or axis not in axes
    ]
    return as_tensor(float(of_nothing)).expand(shape) if 0 in x.shape else reduce(x, axes).reshape(shape)


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: NodeCall) -> Tensor:
    x = call.tensor()
    return (ops.amax if call.op == "GlobalMaxPool" else ops.mean)(x, range(2, x.ndim), True)


@rule("ArgMax", "ArgMin")
def _arg_extreme(call: NodeCall) -> Tensor:
    x, find = call.tensor(), ops.argmax if call.op == "ArgMax" else ops.argmin
    axis = axis_index(call.op, call["axis"], x.ndim)
    if not call["select_last_index"]:
        return find(x, axis, bool(call["keepdims"]))
    backwards = indexing.sliced(x, axis, range(x.shape[axis])[::-1])
    return exact.subtract(x.shape[axis] - 1, find(backwards, axis, bool(call["keepdims"])))


@rule("CumSum", "CumProd")
def _running(call: NodeCall) -> Tensor:
    x, is_sum = call.tensor(), call.op == "CumSum"
    (axis,) = axes_of(call, call.array(1).tolist(), x.ndim)
    order = range(x.shape[axis])[:: -1 if call["reverse"] else 1]
    x = indexing.sliced(x, axis, order)
    if call["exclusive"]:
        neutral = as_tensor(int(not is_sum)).expand(indexing.sliced(x, axis, range(1)).shape)
        x = ops.cat([neutral, indexing.sliced(x, axis, range(len(order) - 1))], axis)
    return indexing.sliced(exact.running(x, axis, exact.add if is_sum else exact.multiply), axis, order)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - ops.amax(x, axis, True)
    return shifted - log_sum_exp(shifted, [axis])


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: NodeCall) -> Tensor:
    """Before version 13, these take all the axes from `axis` on as one."""
    x = call.tensor()
    axis = axis_index(call.op, call["axis"], x.ndim)
    rows = x if call.opset >= 13 else ops.flatten(x, axis)
    if call.op != "Hardmax":
        return (ops.softmax if call.op == "Softmax" else _log_softmax)(rows, axis).reshape(x.shape)
    positions = np.arange(rows.shape[axis]).reshape(-1, *[1] * (rows.ndim - axis - 1))
    return ops.cast(exact.equal(ops.argmax(rows, axis, True), positions), "f32").reshape(x.shape)


@rule("LpNormalization")
def _lp_normalisation(call: NodeCall) -> Tensor:
    refuse_unless(call["p"] in (1, 2), f"with p of {call['p']}")
    x = call.tensor()
    norm = _REDUCTIONS[f"ReduceL{call['p']}"][0](x, [call["axis"]])
    return exact.where(exact.equal(norm, 0), 0, x / norm)
