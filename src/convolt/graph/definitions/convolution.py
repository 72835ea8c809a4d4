"""Defines convolutions of `[N, C, *spatial]` over one to three axes. A bias is an epilogue stage."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.checks import FLOATS, require, require_floats, window_counts
from convolt.graph.node import Cut, Node, Op, OpPart, Shape

Item = TypeVar("Item")
Padding = tuple[tuple[int, int], ...]  # before and after, for each spatial axis


def _require_rank(op: str, what: str, node: Node, axes: int) -> None:
    require(len(node.shape) == axes + 2, op, f"the {what} needs {axes + 2} axes, not {list(node.shape)}")


def _check_operands(op: str, x: Node, weight: Node, axes: int, groups: int) -> None:
    require_floats(op, x, weight)
    _require_rank(op, "input", x, axes)
    _require_rank(op, "weight", weight, axes)
    require(weight.size > 0, op, f"the weight {list(weight.shape)} is empty")
    divides = groups > 0 and weight.shape[0] % groups == 0
    require(divides, op, f"{groups} groups do not divide the first axis of the weight {list(weight.shape)}")


def _windows(op: Conv | Im2Col, axis: int, span: range, size: int, taps: int) -> tuple[Padding, Cut]:
    """Returns the padding and the stretch of the input that give the windows `span` on a spatial axis."""
    first = span.start * op.stride[axis] - op.padding[axis][0]
    length = (len(span) - 1) * op.stride[axis] + (taps - 1) * op.dilation[axis] + 1
    inside = range(size)[max(first, 0) : max(first + length, 0)]
    before = min(max(-first, 0), length)
    padding = _with(op.padding, axis, (before, length - before - len(inside)))
    return padding, Cut(axis + 2, inside)


def _with(values: tuple[Item, ...], index: int, value: Item) -> tuple[Item, ...]:
    return (*values[:index], value, *values[index + 1 :])


@dataclass(frozen=True)
class Conv(Op):
    """Cross-correlates a zero-padded input with a weight `[out channels, in channels / groups, *kernel]`."""

    takes_epilogue = True
    is_contraction = True
    prefers_channels_last = True
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int = 1

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"conv{len(self.stride)}d"

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        x, weight = inputs
        _check_operands(self.name, x, weight, len(self.stride), self.groups)
        expected = weight.shape[1] * self.groups
        require(
            x.shape[1] == expected,
            self.name,
            f"the input {list(x.shape)} has {x.shape[1]} channels, "
            f"but the weight {list(weight.shape)} expects {expected}",
        )
        sizes = window_counts(
            self.name, x.shape[2:], weight.shape[2:], self.stride, self.padding, self.dilation
        )
        return (x.shape[0], weight.shape[0], *sizes), F32

    def flops(self, result: Shape, *inputs: Shape) -> int:
        return 2 * math.prod(result) * math.prod(inputs[1][1:])

    def cut_unit(self, axis: int, result: Shape) -> int:
        return result[1] // self.groups if axis == 1 and self.groups > 1 else 1

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        x, weight = inputs
        if axis == 0:
            return OpPart(self, (Cut(0, span), None))
        if axis > 1:
            padding, cut = _windows(self, axis - 2, span, x[axis], weight[axis])
            return OpPart(replace(self, padding=padding), (cut, None))
        if self.groups == 1:
            return OpPart(self, (None, Cut(0, span)))
        start, stop = (end * self.groups // result[1] for end in (span.start, span.stop))
        channels = Cut(1, range(start * weight[1], stop * weight[1]))
        return OpPart(replace(self, groups=stop - start), (channels, Cut(0, span)))


@dataclass(frozen=True)
class ConvTranspose(Op):
    """A transposed convolution, with a weight `[in channels, out channels / groups, *kernel]`.

    Input `i` and tap `k` add to output `i * stride + k * dilation - padding`.
    """

    takes_epilogue = True
    is_contraction = True
    prefers_channels_last = True
    stride: Shape
    padding: Shape
    output_padding: Shape
    dilation: Shape
    groups: int = 1

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"conv_transpose{len(self.stride)}d"

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        x, weight = inputs
        _check_operands(self.name, x, weight, len(self.stride), self.groups)
        require(
            x.shape[1] == weight.shape[0],
            self.name,
            f"the input {list(x.shape)} has {x.shape[1]} channels, "
            f"but the weight {list(weight.shape)} expects {weight.shape[0]}",
        )
        require(min(*self.stride, *self.dilation) > 0, self.name, "stride and dilation must be positive")
        require(min(*self.padding, *self.output_padding) >= 0, self.name, "padding must not be negative")
        sizes = []
        for axis, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
            stride, dilation, extra = self.stride[axis], self.dilation[axis], self.output_padding[axis]
            require(
                extra < max(stride, dilation), self.name, "output_padding must be below stride or dilation"
            )
            sizes.append((size - 1) * stride + dilation * (taps - 1) + 1 + extra - 2 * self.padding[axis])
        require(min(*sizes, *x.shape[2:]) > 0, self.name, f"the input {list(x.shape)} leaves no output")
        return (x.shape[0], weight.shape[1] * self.groups, *sizes), F32

    def flops(self, result: Shape, *inputs: Shape) -> int:
        return 2 * math.prod(inputs[0]) * math.prod(inputs[1][1:])

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis != 1 or self.groups == 1)

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        """Returns the op and the cuts of its inputs that give `span` of the result along an axis.

        A part's padding only says where it starts, and may be negative. Its output says where it ends.
        """
        if axis < 2:
            return OpPart(self, (None, Cut(1, span)) if axis else (Cut(0, span), None))
        stride, shift = self.stride[axis - 2], self.padding[axis - 2]
        spread = (inputs[1][axis] - 1) * self.dilation[axis - 2]
        first = min(max((span.start + shift - spread) // stride, 0), inputs[0][axis] - 1)
        inside = range(inputs[0][axis])[first : max((span.stop - 1 + shift) // stride + 1, 0)]
        padding = _with(self.padding, axis - 2, span.start + shift - first * stride)
        return OpPart(replace(self, padding=padding), (Cut(axis, inside), None))


@dataclass(frozen=True)
class PreciseConvTranspose(ConvTranspose):
    """A transposed convolution whose operands are never rounded to f16, as ggml asks of its 1-D one."""

    needs_f32 = True


@dataclass(frozen=True)
class DeformConv(Op):
    """A 2D convolution whose taps are moved by offsets and read bilinearly, with zeros outside the image.

    The inputs are the image, the weight, the offsets `[N, offset groups * taps * 2, *positions]` with each
    tap's row before its column, and the taps' factors `[N, offset groups * taps, *positions]`.
    """

    name = "deform_conv2d"
    takes_epilogue = True
    is_contraction = True
    prefers_channels_last = True
    stride: Shape
    padding: Shape
    dilation: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        x, weight, offset, mask = inputs
        _check_operands(self.name, x, weight, 2, 1)
        require_floats(self.name, offset, mask)
        (batch, channels, *image), (outputs, width, *kernel) = x.shape, weight.shape
        require(
            min(x.shape[1:]) > 0 and channels % width == 0 and outputs % (channels // width) == 0,
            self.name,
            f"the weight {list(weight.shape)} does not suit the input {list(x.shape)}",
        )
        padding = [(pad, pad) for pad in self.padding]
        sizes = window_counts(self.name, tuple(image), tuple(kernel), self.stride, padding, self.dilation)
        taps = math.prod(kernel)
        _require_rank(self.name, "offset", offset, 2)
        groups = max(offset.shape[1] // (2 * taps), 1)
        for what, node, each in (("offset", offset, 2), ("mask", mask, 1)):
            shape = (batch, groups * taps * each, *sizes)
            require(node.shape == shape, self.name, f"the {what} needs {list(shape)}, not {list(node.shape)}")
        require(
            channels % groups == 0, self.name, f"{groups} offset groups do not divide {channels} channels"
        )
        return (batch, outputs, *sizes), F32

    def flops(self, result: Shape, *inputs: Shape) -> int:
        return 2 * math.prod(result) * math.prod(inputs[1][1:])

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis == 0)

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        return OpPart(self, (Cut(0, span), None, Cut(0, span), Cut(0, span)))


@dataclass(frozen=True)
class Im2Col(Op):
    """Writes each window as a row of `[N, *positions, C * prod(kernel)]`, with the channel slowest."""

    name = "im2col"
    names_its_type = True
    kernel: Shape
    stride: Shape
    padding: Padding
    dilation: Shape
    dtype: DType = F32

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        require(self.dtype in FLOATS, self.name, f"gives f32, f16 or bf16, not {self.dtype}")
        _require_rank(self.name, "input", x, len(self.kernel))
        sizes = window_counts(self.name, x.shape[2:], self.kernel, self.stride, self.padding, self.dilation)
        return (x.shape[0], *sizes, x.shape[1] * math.prod(self.kernel)), self.dtype

    def cut_unit(self, axis: int, result: Shape) -> int:
        return math.prod(self.kernel) if axis == len(result) - 1 else 1

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        if axis == 0:
            return OpPart(self, (Cut(0, span),))
        if axis == len(result) - 1:
            taps = math.prod(self.kernel)
            return OpPart(self, (Cut(1, range(span.start // taps, span.stop // taps)),))
        padding, cut = _windows(self, axis - 1, span, inputs[0][axis + 1], self.kernel[axis - 1])
        return OpPart(replace(self, padding=padding), (cut,))
