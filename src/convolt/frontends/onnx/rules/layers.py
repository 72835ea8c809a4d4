"""Rules for convolutions, pooling, products and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt import ops
from convolt.frontends.composites.exact import round_to_even
from convolt.frontends.composites.pooling import PoolAxis, pooled
from convolt.frontends.composites.sampling import Mode, grid_sample
from convolt.frontends.onnx.rules.table import NodeCall, rule
from convolt.frontends.onnx.values import refuse_unless
from convolt.graph.tensor import Tensor, axis_index


def _axes(call: NodeCall, taps: Sequence[int]) -> list[PoolAxis]:
    """Reads a window's settings, and works out its padding."""
    count, lengths = len(taps), call.tensor().shape[2:]
    refuse_unless(count == len(lengths) and 1 <= count <= 3, f"over {len(lengths)} axes")
    strides, dilations = (call[name] or [1] * count for name in ("strides", "dilations"))
    pads = (call["pads"] if call["auto_pad"] in (None, "NOTSET") else None) or [0] * (2 * count)
    axes = list(map(PoolAxis, taps, strides, dilations, pads[:count], pads[count:]))
    if call["auto_pad"] not in ("SAME_UPPER", "SAME_LOWER") or call.op == "ConvTranspose":
        return axes
    totals = ((-(-n // a.stride) - 1) * a.stride + _span(a) - n for a, n in zip(axes, lengths, strict=True))
    return [_sharing(max(total, 0), axis, call) for axis, total in zip(axes, totals, strict=True)]


def _span(axis: PoolAxis) -> int:
    return (axis.taps - 1) * axis.dilation + 1


def _sharing(total: int, axis: PoolAxis, call: NodeCall) -> PoolAxis:
    before = total // 2 if call["auto_pad"] == "SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


@rule("Conv")
def _conv(call: NodeCall) -> Tensor:
    axes = _axes(call, call.tensor(1).shape[2:])
    _, strides, dilations, _, _ = zip(*axes, strict=True)
    even = [min(axis.before, axis.after) for axis in axes]
    rest = [side - both for axis, both in zip(axes[::-1], even[::-1], strict=True) for side in axis[3:]]
    convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[len(axes) - 1]
    return convolve(
        ops.pad(call.tensor(), rest),
        call.tensor(1),
        call.optional(2),
        strides,
        even,
        dilations,
        call["group"],
    )


@rule("ConvTranspose")
def _conv_transpose(call: NodeCall) -> Tensor:
    x, axes = call.tensor(), _axes(call, call.tensor(1).shape[2:])
    extras = call["output_padding"] or [0] * len(axes)
    wanted = (call["output_shape"] or [])[-len(axes) :]
    if not wanted and call["auto_pad"].startswith("SAME"):
        wanted = [length * axis.stride for length, axis in zip(x.shape[2:], axes, strict=True)]
    for at, size in enumerate(wanted):
        total = (x.shape[2 + at] - 1) * axes[at].stride + extras[at] + _span(axes[at]) - size
        axes[at] = _sharing(total, axes[at], call) if total >= 0 else axes[at]._replace(before=0, after=total)
    _, strides, dilations, _, _ = zip(*axes, strict=True)
    even = [max(min(axis.before, axis.after - extra), 0) for axis, extra in zip(axes, extras, strict=True)]
    convolve = (ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d)[len(axes) - 1]
    y = convolve(x, call.tensor(1), None, strides, even, 0, call["group"], dilations)
    ends = [
        (both - a.before, both - a.after + extra) for a, both, extra in zip(axes, even, extras, strict=True)
    ]
    y = ops.pad(y, [amount for pair in reversed(ends) for amount in pair])
    return y + _by_channel(call.tensor(2), y) if call.has(2) else y


@rule("MaxPool", "AveragePool", "LpPool")
def _pool(call: NodeCall) -> Tensor:
    x, axes, ceil_mode = call.tensor(), _axes(call, call["kernel_shape"]), bool(call["ceil_mode"])
    is_open = ceil_mode and call["count_include_pad"] and max(axis.dilation for axis in axes) > 1
    refuse_unless(not is_open, "with dilation, ceil_mode and count_include_pad, on which runtimes differ")
    if call.op == "LpPool":
        return ops.pow(pooled(ops.abs(x) ** call["p"], "sum", axes, ceil_mode), 1 / call["p"])
    if call.op == "MaxPool" and x.dtype == "i32":  # of 8 bits, which f32 holds
        return ops.cast(pooled(ops.cast(x, "f32"), "max", axes, ceil_mode), "i32")
    return pooled(
        x, "max" if call.op == "MaxPool" else "avg", axes, ceil_mode, bool(call["count_include_pad"])
    )


@rule("GridSample")
def _grid_sample(call: NodeCall) -> Tensor:
    mode: Mode = call["mode"].removeprefix("bi")
    return grid_sample(call.tensor(), call.tensor(1), mode, call["padding_mode"], bool(call["align_corners"]))


@rule("MatMul")
def _matmul(call: NodeCall) -> Tensor:
    return call.tensor() @ call.tensor(1)


@rule("Gemm")
def _gemm(call: NodeCall) -> Tensor:
    left, right = (call.tensor(at).transpose(0, call[name]) for at, name in enumerate(("transA", "transB")))
    product = left @ right if call["alpha"] == 1 else left @ right * call["alpha"]
    return product + call.tensor(2) * call["beta"] if call.has(2) and call["beta"] else product


@rule("BatchNormalization")
def _batch_norm(call: NodeCall) -> Tensor:
    refuse_unless(call.results == 1 and not call["training_mode"], "in training")
    x, weight, bias, mean, variance = call.tensors()
    scale = weight * ops.rsqrt(variance + call["epsilon"])
    return x * _by_channel(scale, x) + _by_channel(bias - mean * scale, x)


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(call: NodeCall) -> Tensor:
    x, weight, bias = call.tensors()
    return ops.group_norm(x, call["num_groups"] or x.shape[1], weight, bias, call["epsilon"])


@rule("LayerNormalization", "RMSNormalization")
def _row_norm(call: NodeCall) -> Tensor | list[Tensor]:
    x, eps = call.tensor(), call["epsilon"]
    first = axis_index(call.op, call["axis"], x.ndim)
    if call.op == "RMSNormalization":
        return ops.rms_norm(x, x.shape[first:], eps=eps) * call.tensor(1)
    y, axes = ops.layer_norm(x, x.shape[first:], eps=eps) * call.tensor(1), range(first, x.ndim)
    spread = ops.var(x, axes, correction=0, keepdim=True)
    return [y + call.tensor(2) if call.has(2) else y, ops.mean(x, axes, True), ops.rsqrt(spread + eps)]


@rule("LRN")
def _local_response_norm(call: NodeCall) -> Tensor:
    x, size = call.tensor(), call["size"]
    columns = (x * x).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    window = [PoolAxis(size, 1, 1, (size - 1) // 2, size // 2)]
    squares = pooled(columns, "avg", window, counts_padding=True).reshape(x.shape)
    result: Tensor = x * (squares * call["alpha"] + call["bias"]) ** -call["beta"]
    return result


@rule("QuantizeLinear", "DequantizeLinear")
def _quantised(call: NodeCall) -> Tensor:
    refuse_unless(not call["block_size"], "in blocks")
    x, scale, zero = call.tensor(), call.tensor(1), call.tensor(2) if call.has(2) else 0
    if math.prod(scale.shape) > 1:
        shape = (-1, *[1] * (x.ndim - 1 - axis_index(call.op, call["axis"], x.ndim)))
        scale, zero = scale.reshape(shape), zero.reshape(shape) if isinstance(zero, Tensor) else zero
    if call.op == "DequantizeLinear":
        return (x - zero) * scale
    refuse_unless(call.has(2) or not call["output_dtype"], "without a zero point")
    ends = np.iinfo(call.dtype(2) if call.has(2) else np.uint8)
    return ops.cast(ops.clamp(round_to_even(x / scale) + zero, ends.min, ends.max), "i32")
