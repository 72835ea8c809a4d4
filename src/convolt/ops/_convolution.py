"""Convolutions of every kind, and unfolding."""

from __future__ import annotations

from convolt.errors import UsageError
from convolt.formats.dtypes import dtype_named
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.convolution import Conv, ConvTranspose, DeformConv, Im2Col, Padding
from convolt.graph.node import Op, Shape
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats
from convolt.ops._arguments import Sizes, batched, per_axis, per_channel


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves `[N, C, L]` with `[out, C / groups, K]`. `padding` may be "valid" or "same"."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves `[N, C, H, W]` with `[out, C / groups, KH, KW]`. `padding` may be "valid" or "same"."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves `[N, C, D, H, W]` with `[out, C / groups, KD, KH, KW]`, as `conv2d` does."""
    return _conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Computes the transposed convolution of `[N, C, L]` with `[C, out / groups, K]`."""
    return _conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Computes the transposed convolution of `[N, C, H, W]` with `[C, out / groups, KH, KW]`."""
    return _conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Computes the transposed convolution of `[N, C, D, H, W]` with `[C, out / groups, KD, KH, KW]`."""
    return _conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def deform_conv2d(
    input: TensorLike,
    offset: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    mask: TensorLike | None = None,
) -> Tensor:
    """torchvision's deformable convolution: `offset` moves each tap at each position; `mask` scales it."""
    name, moves = "deform_conv2d", as_floats(offset)
    require(moves.ndim == 4, name, f"the offset needs 4 axes, not {list(moves.shape)}")
    if mask is None:
        mask = as_floats(1.0).expand(moves[:, ::2].shape)
    op = DeformConv(
        per_axis(name, "stride", stride, 2),
        per_axis(name, "padding", padding, 2),
        per_axis(name, "dilation", dilation, 2),
    )
    result = apply(op, as_floats(input), as_floats(weight), moves, as_floats(mask))
    return result if bias is None else result + per_channel(name, "the bias", bias, result)


def im2col(
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    dtype: str = "f32",
) -> Tensor:
    """Returns the windows of `[N, C, *spatial]` as `[N, *out, C * prod(kernel_size)]`, for 1, 2 or 3 axes."""
    source = as_floats(x)
    axes = source.ndim - 2
    require(1 <= axes <= 3, "im2col", f"the input needs 3 to 5 axes, not {list(source.shape)}")
    op = Im2Col(
        per_axis("im2col", "kernel_size", kernel_size, axes),
        per_axis("im2col", "stride", stride, axes),
        tuple((pad, pad) for pad in per_axis("im2col", "padding", padding, axes)),
        per_axis("im2col", "dilation", dilation, axes),
        dtype_named(dtype),
    )
    return apply(op, source)


def _conv(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    name, kernel = f"conv{axes}d", as_floats(weight)
    if kernel.ndim != axes + 2:
        raise UsageError(f"{name}: the weight needs {axes + 2} axes, not {list(kernel.shape)}")
    strides, dilations = per_axis(name, "stride", stride, axes), per_axis(name, "dilation", dilation, axes)
    op = Conv(strides, _padding(name, padding, kernel.shape[2:], strides, dilations), dilations, groups)
    return _with_bias(op, axes, x, kernel, bias)


def _padding(name: str, padding: Sizes | str, kernel: Shape, stride: Shape, dilation: Shape) -> Padding:
    if not isinstance(padding, str):
        return tuple((pad, pad) for pad in per_axis(name, "padding", padding, len(kernel)))
    require(
        padding in ("valid", "same"), name, f'padding must be numbers, "valid" or "same", not {padding!r}'
    )
    if padding == "valid":
        return ((0, 0),) * len(kernel)
    require(max(stride) == 1, name, 'padding="same" needs stride 1')
    totals = (gap * (taps - 1) for taps, gap in zip(kernel, dilation, strict=True))
    return tuple((total // 2, total - total // 2) for total in totals)


def _conv_transpose(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    name = f"conv_transpose{axes}d"
    op = ConvTranspose(
        per_axis(name, "stride", stride, axes),
        per_axis(name, "padding", padding, axes),
        per_axis(name, "output_padding", output_padding, axes),
        per_axis(name, "dilation", dilation, axes),
        groups,
    )
    return _with_bias(op, axes, x, as_floats(weight), bias)


def _with_bias(op: Op, axes: int, x: TensorLike, weight: Tensor, bias: TensorLike | None) -> Tensor:
    def compute(batch: Tensor) -> Tensor:
        result = apply(op, batch, weight)
        return result if bias is None else result + per_channel(op.name, "the bias", bias, result)

    return batched(as_floats(x), axes, compute)
