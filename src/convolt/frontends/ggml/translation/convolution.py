"""Rules for convolutions, whether ggml has them as one op or as IM2COL and a product."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convolt import ops
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.operands import unrounded
from convolt.frontends.ggml.translation.rules import Call, rule
from convolt.frontends.ggml.translation.strided import Strided, reshaped
from convolt.graph.definitions.convolution import Conv, Im2Col, Padding, PreciseConvTranspose
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, apply, as_floats


def _geometry(parameters: Sequence[int]) -> tuple[Shape, Padding, Shape]:
    """ggml lists the strides, the paddings and the dilations, each from the width up."""
    axes = len(parameters) // 3
    stride, padding, dilation = (tuple(parameters[at : at + axes][::-1]) for at in range(0, 3 * axes, axes))
    return stride, tuple((pad, pad) for pad in padding), dilation


def _volumes(value: Strided, channels: int) -> Strided:
    """ggml has four axes, so a volume's channels share one with its batch."""
    planes, *volume = value.shape
    decline_unless(channels > 0 and planes % channels == 0, "its channels do not divide its last axis")
    return value.reshaped((planes // channels, channels, *volume))


@rule("IM2COL", operands=2, parameters="7i")
def _im2col(call: Call, *parameters: int) -> Tensor:
    *geometry, is_2d = parameters
    x, kernel = call.floats(1), call.source(0).ne
    if is_2d:
        return apply(Im2Col(kernel[1::-1], *_geometry(geometry), call.dtype), x.image())
    decline_unless(x.shape[0] == 1 and not geometry[3], "a 1-D input has a second axis")
    return apply(Im2Col(kernel[:1], *_geometry(geometry[::2]), call.dtype), x.reshaped(x.shape[1:]).image())


@rule("IM2COL_3D", operands=2, parameters="10i")
def _im2col_3d(call: Call, *parameters: int) -> Strided:
    *geometry, channels = parameters
    op = Im2Col(call.source(0).ne[2::-1], *_geometry(geometry), call.dtype)
    columns = apply(op, _volumes(call.floats(1), channels).image())
    return Strided.of(columns).reshaped((math.prod(columns.shape[:2]), *columns.shape[2:]))


def as_convolution(columns: Strided, kernels: Strided) -> Strided | None:
    """The product `[..., windows, filters]` as a convolution, if the first operand is all of an IM2COL.

    With a matrix of kernels for each image, as in ggml's depthwise layers, the images become groups.
    """
    op = columns.node.op
    if not isinstance(op, Im2Col) or not columns.is_in_order or columns.shape[-1] != columns.node.shape[-1]:
        return None
    (image,) = columns.node.inputs
    count, channels, *size = image.shape
    outer, groups, filters, _ = kernels.shape
    is_grouped = columns.shape[1] == groups and math.prod(columns.shape[:2]) == count
    if outer > 1 or not (groups == 1 or is_grouped):
        return None
    x = reshaped(Tensor(image), (count // groups, groups * channels, *size))
    weight = reshaped(as_floats(kernels.tensor()), (groups * filters, channels, *op.kernel))
    result = Strided.of(apply(Conv(op.stride, op.padding, op.dilation, groups), x, weight))
    by_filter = result.reshaped((count // groups, groups, filters, math.prod(result.shape[2:])))
    return by_filter.permuted((0, 1, 3, 2)).reshaped((*columns.shape[:3], filters))


@rule("CONV_2D", "CONV_2D_DW", operands=2, parameters="6i")
def _conv_2d(call: Call, *geometry: int) -> Tensor:
    x = unrounded(call.floats(1)).image()
    op = Conv(*_geometry(geometry), x.shape[1] if call.node.op == "CONV_2D_DW" else 1)
    return apply(op, x, unrounded(call.floats(0)).tensor())


@rule("CONV_3D", operands=2, parameters="12i")
def _conv_3d(call: Call, *parameters: int) -> Strided:
    *geometry, channels, _batch, _filters = parameters
    weight, x = (_volumes(unrounded(call.floats(slot)), channels) for slot in (0, 1))
    result = apply(Conv(*_geometry(geometry)), x.image(), weight.tensor())
    return Strided.of(result).reshaped((math.prod(result.shape[:2]), *result.shape[2:]))


@rule("CONV_TRANSPOSE_1D", operands=2, parameters="3i")
def _conv_transpose_1d(call: Call, stride: int, padding: int, dilation: int) -> Tensor:
    decline_unless((padding, dilation) == (0, 1), "ggml does not define it with padding or dilation")
    weight, x = (unrounded(call.floats(slot)).tensor() for slot in (0, 1))
    op = PreciseConvTranspose(stride=(stride,), padding=(0,), output_padding=(0,), dilation=(1,))
    return apply(op, *(as_floats(reshaped(each, each.shape[1:])) for each in (x, weight)))


@rule("CONV_TRANSPOSE_2D", operands=2, parameters="i")
def _conv_transpose_2d(call: Call, stride: int) -> Tensor:
    decline_unless(call.shape[0] == 1, "ggml's versions differ on a batch of several images")
    weight, x = (unrounded(call.floats(slot)) for slot in (0, 1))
    return ops.conv_transpose2d(x.image(), weight.tensor(), stride=stride)
