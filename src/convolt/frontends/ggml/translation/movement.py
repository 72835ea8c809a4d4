"""Rules for ops that copy, join, repeat and look up elements."""

from __future__ import annotations

import operator

import numpy as np

from convolt import ops
from convolt.frontends.ggml.translation.alignment import elementwise
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.regions import region_at
from convolt.frontends.ggml.translation.rules import Call, converted, rule
from convolt.frontends.ggml.translation.storages import overwritten
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.tensor import Tensor, as_tensor


@rule("CONT", "DUP")
@rule("CPY", operands=2)  # the second is the target, which the node itself is a view of
def _copy(call: Call) -> Strided:
    source = call.operand(0)
    if call.dtype.is_blocked:
        has_ties = call.source(0).type in ("f16", "bf16")
        decline_unless(not has_ties, "ggml's builds round 16-bit floats to blocks in different ways")
        return source.reshaped(call.shape)
    return converted(source, call.dtype).reshaped(call.shape)


@rule("REPEAT")
def _repeat(call: Call) -> Strided:
    return call.operand(0).tiled(call.shape)


@rule("FILL", parameters="f")
def _fill(call: Call, value: float) -> Strided:
    return Strided.of(as_tensor(np.full((1, 1, 1, 1), value, np.float32))).tiled(call.shape)


@rule("CONCAT", operands=2, parameters="i")
def _concat(call: Call, ggml_axis: int) -> Strided:
    """Joins with the axes in the order of the later operand's node, which can then write into the result."""
    decline_unless(0 <= ggml_axis < 4, f"there is no axis {ggml_axis}")
    parts = [call.operand(0), call.operand(1)]
    latest = parts[max((0, 1), key=call.written_at)]
    strides = [axis[0][1] if axis else latest.node.size for axis in latest.axes]
    moving = [stride for stride, axis in zip(strides, latest.axes, strict=True) if axis]
    order = [0, 1, 2, 3]
    if all(moving) and moving != sorted(moving, reverse=True):
        order.sort(key=lambda axis: -strides[axis])
    joined = ops.cat([part.permuted(order).tensor() for part in parts], order.index(3 - ggml_axis))
    return Strided.of(joined).permuted(order.index(axis) for axis in range(4))


@rule("ROLL", parameters="4i")
def _roll(call: Call, *shifts: int) -> Tensor:
    return ops.roll(call.operand(0).tensor(), shifts, (3, 2, 1, 0))


@rule("SET", "ACC", operands=2, parameters="5i")
def _set(call: Call, nb1: int, nb2: int, nb3: int, byte_offset: int, _in_place: int) -> Strided:
    """Writes or adds the second operand to a view of the first."""
    contents, value = call.operand(0), call.operand(1)
    decline_unless(value.node.dtype is call.dtype, "its operands differ in type")
    region = region_at(call.dtype, call.source(1).ne, (call.dtype.block_bytes, nb1, nb2, nb3), byte_offset)
    if call.node.op == "ACC":
        old = contents.window(region.shape, region.strides, region.offset)
        value = converted(elementwise(operator.add, value, old), call.dtype)
    return overwritten(contents, region, value)


@rule("GET_ROWS", operands=2)
def _get_rows(call: Call) -> Tensor:
    table, indices = call.operand(0), call.operand(1)
    return ops.get_rows(table.tensor(), indices.reshaped(call.shape[:3]).tensor())
