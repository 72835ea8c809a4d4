"""Rules for the ops that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from convolt import ops
from convolt.frontends.composites import exact, indexing, scattering
from convolt.frontends.onnx.rules.table import NodeCall, rule
from convolt.frontends.onnx.values import refuse_unless
from convolt.graph.tensor import Tensor, axis_index

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def axes_of(call: NodeCall, given: Sequence[int] | None, rank: int) -> list[int]:
    """Counts axes from the first. None stands for all."""
    return (
        list(range(rank)) if given is None else [axis_index(call.op, int(a), rank) for a in np.ravel(given)]
    )


@rule("Reshape")
def _reshape(call: NodeCall) -> Tensor:
    x, sizes = call.tensor(), call.setting(1, "shape")
    return x.reshape([size or (0 if call["allowzero"] else x.shape[at]) for at, size in enumerate(sizes)])


@rule("Flatten")
def _flatten(call: NodeCall) -> Tensor:
    x = call.tensor()
    return x.reshape(math.prod(x.shape[: call["axis"]]), math.prod(x.shape[call["axis"] :]))


@rule("Squeeze")
def _squeeze(call: NodeCall) -> Tensor:
    x = call.tensor()
    axes = axes_of(call, call.setting(1, "axes"), x.ndim)
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@rule("Unsqueeze")
def _unsqueeze(call: NodeCall) -> Tensor:
    x, given = call.tensor(), call.setting(1, "axes")
    rank, sizes = x.ndim + np.size(given), iter(x.shape)
    added = axes_of(call, given, rank)
    return x.reshape([1 if axis in added else next(sizes) for axis in range(rank)])


@rule("Transpose")
def _transpose(call: NodeCall) -> Tensor:
    return call.tensor().permute(call["perm"] or list(reversed(range(call.tensor().ndim))))


@rule("Expand")
def _expand(call: NodeCall) -> Tensor:
    return call.tensor().expand(np.broadcast_shapes(call.tensor().shape, tuple(call.array(1).tolist())))


@rule("Tile")
def _tile(call: NodeCall) -> Tensor:
    return indexing.tiled(call.tensor(), call.array(1).tolist())


@rule("Concat")
def _concat(call: NodeCall) -> Tensor:
    return ops.cat(call.tensors(), call["axis"])


@rule("Split")
def _split(call: NodeCall) -> Sequence[Tensor]:
    x, axis = call.tensor(), call["axis"]
    ends = np.minimum(np.arange(call.results + 1) * math.ceil(x.shape[axis] / call.results), x.shape[axis])
    return ops.split(x, call.setting(1, "split") or np.diff(ends).tolist(), axis)


@rule("Slice")
def _slice(call: NodeCall) -> Tensor:
    x, starts, ends = call.tensor(), call.setting(1, "starts"), call.setting(2, "ends")
    axes, steps = (
        axes_of(call, call.setting(3, "axes"), x.ndim),
        call.setting(4, "steps") or [1] * len(starts),
    )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        x = indexing.sliced(x, axis, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


@rule("Pad")
def _pad(call: NodeCall) -> Tensor:
    x, amounts, mode = call.tensor(), call.setting(1, "pads"), call["mode"]
    axes = axes_of(call, call.setting(3, "axes"), x.ndim)
    pairs = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    value = np.ravel(call.setting(2, "value") or 0)[0].item()
    if x.dtype != "i32":
        flat = [amount for axis in reversed(range(x.ndim)) for amount in pairs.get(axis, (0, 0))]
        return ops.pad(x, flat, _PAD_MODES[mode], value if mode == "constant" else None)
    refuse_unless(min(amounts) >= 0, "that crops integers")
    for axis, pair in pairs.items():  # by index, as `ops.pad` gives floats
        length = x.shape[axis]
        x = indexing.take(x, np.pad(np.arange(length), pair, mode), axis)
        if mode == "constant":
            is_inside = np.pad(np.ones(length, bool), pair).reshape(-1, *[1] * (x.ndim - axis - 1))
            x = exact.where(is_inside, x, value)
    return x


@rule("Gather")
def _gather(call: NodeCall) -> Tensor:
    return indexing.take(call.tensor(), call.operand(1), call["axis"])


@rule("GatherElements")
def _gather_elements(call: NodeCall) -> Tensor:
    return indexing.take_along(call.tensor(), call.operand(1), call["axis"])


@rule("GatherND")
def _gather_nd(call: NodeCall) -> Tensor:
    indices = call.operand(1)
    batches = np.indices(indices.shape[:-1], sparse=True)[: call["batch_dims"] or 0]
    return indexing.take_at(call.tensor(), [*batches, *(indices[..., at] for at in range(indices.shape[-1]))])


@rule("ScatterND", "ScatterElements", "Scatter")
def _scatter(call: NodeCall) -> Tensor:
    x, indices, updates = call.tensor(), call.operand(1), call.tensor(2)
    reduction = call["reduction"] or "none"
    combination = {"none": "replace", "mul": "multiply"}.get(reduction, reduction)
    if call.op == "ScatterND":
        return scattering.put_at(
            x, [indices[..., at] for at in range(indices.shape[-1])], updates, combination
        )
    return scattering.put_along(x, indices, updates, call["axis"], combination)


@rule("TopK")
def _top_k(call: NodeCall) -> Sequence[Tensor]:
    return indexing.sort(
        call.tensor(), call["axis"], call["largest"] != 0, np.ravel(call.setting(1, "k")).item()
    )


@rule("Col2Im")
def _col2im(call: NodeCall) -> Tensor:
    size, kernel = call.array(1).tolist(), call.array(2).tolist()
    ones, zeros = (1,) * len(size), (0, 0) * len(size)
    return scattering.fold(
        call.tensor(), size, kernel, call["dilations"] or ones, call["pads"] or zeros, call["strides"] or ones
    )


@rule("Trilu")
def _trilu(call: NodeCall) -> Tensor:
    x = call.tensor()
    rows, columns = np.indices(x.shape[-2:])
    pair = (call.tensor(1) if call.has(1) else 0, columns - rows)
    return exact.where(exact.less_equal(*(pair if call["upper"] else pair[::-1])), x, 0)


@rule("OneHot")
def _one_hot(call: NodeCall) -> Tensor:
    indices, depth, values = call.tensor(), int(call.array(1).item()), call.tensor(2)
    axis = axis_index(call.op, call["axis"], indices.ndim + 1)
    chosen = indexing.from_start(indices if indices.dtype == "i32" else ops.cast(indices, "i32"), depth)
    classes = np.arange(depth).reshape(-1, *[1] * (indices.ndim - axis))
    return exact.where(exact.equal(chosen[(slice(None),) * axis + (None,)], classes), values[1], values[0])


@rule("DepthToSpace")
def _depth_to_space(call: NodeCall) -> Tensor:
    x, side = call.tensor(), call["blocksize"]
    batch, channels, height, width = x.shape
    if call["mode"] != "CRD":
        x = x.reshape(batch, side * side, channels // side**2, height, width).transpose(1, 2).reshape(x.shape)
    return ops.pixel_shuffle(x, side)


@rule("SpaceToDepth")
def _space_to_depth(call: NodeCall) -> Tensor:
    x = ops.pixel_unshuffle(call.tensor(), call["blocksize"])
    if call["mode"] == "CRD":
        return x
    return x.reshape(x.shape[0], call.tensor().shape[1], -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)
