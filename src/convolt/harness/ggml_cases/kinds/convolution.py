"""Defines the cases of CONV_2D, CONV_2D_DW and CONV_3D."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from convolt.formats.dtypes import BF16, F16, F32, DType
from convolt.graph.tensor import Tensor
from convolt.harness.ggml_cases import references
from convolt.harness.ggml_cases.case import Case, ErrorLimits, GgmlCall, require
from convolt.harness.ggml_cases.operand import IDENTITY, Ne, Operand, tensor
from convolt.harness.ggml_cases.references import Array, Window

# The memory orders that `cwhn=1` asks for.
_CHANNELS_FIRST = (2, 0, 1, 3)
_FILTERS_FIRST = (3, 2, 0, 1)


class Convolution(Case):
    multiplies = True
    same_in_torch = True

    @property
    def limits(self) -> ErrorLimits:
        return ErrorLimits(1e-9, 1e-6, 5e-4)


@dataclass(frozen=True)
class Conv2d(Convolution):
    op = "CONV_2D"
    ne_input: Ne
    ne_kernel: Ne
    type_kernel: DType = F32
    stride0: int = 1
    stride1: int = 1
    padding0: int = 0
    padding1: int = 0
    dilation0: int = 1
    dilation1: int = 1
    cwhn: bool = False

    @property
    def window(self) -> Window:
        return Window(
            self.ne_kernel[1::-1],
            (self.stride1, self.stride0),
            (self.padding1, self.padding0),
            (self.dilation1, self.dilation0),
        )

    def operands(self) -> tuple[Operand, ...]:
        return _kernel_and_input(self.type_kernel, self.ne_kernel, self.ne_input, self.cwhn)

    def result(self) -> Operand:
        height, width = self.window.counts(self.ne_input[1::-1])
        return tensor("result", F32, (width, height, self.ne_kernel[3], self.ne_input[3]))

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        kernel, x = operands
        return ops.conv2d(_extended(ops, x, self.window), kernel, None, *self.window[1:])

    def reference(self, operands: list[Array]) -> Array:
        kernel, x = operands
        return references.conv(x, kernel, self.window)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("conv_2d_direct", *operands, *ggml_geometry(self.window))

    @property
    def flops(self) -> int:
        return self.result().size * (2 * math.prod(self.ne_kernel[:3]) - 1)

    @property
    def pipeline_key(self) -> Hashable:
        return self.op, self.window, self.ne_kernel

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        kernels = [(1, 1), (3, 3), (2, 5), (7, 1)]
        geometries = [(1, 1, 0, 0, 1, 1), (1, 1, 1, 1, 1, 1), (2, 2, 1, 1, 1, 1), (3, 1, 4, 2, 2, 3)]
        channels = [(1, 1), (3, 8), (17, 5), (32, 48)]
        forms = [(F32, False), (F16, False), (F16, True)]
        for kernel, geometry, (ins, outs), (dtype, cwhn) in product(kernels, geometries, channels, forms):
            yield cls((23, 18, ins, 2), (*kernel, ins, outs), dtype, *geometry, cwhn)
        for dtype in F32, F16, BF16:
            yield cls((1, 1, 1, 1), (3, 3, 1, 1), dtype, 1, 1, 1, 1)
            yield cls((2, 1, 3, 2), (3, 3, 3, 4), dtype, 3, 5, 0, 2, 1, 4)  # the kernel overhangs
            yield cls((28, 28, 3, 1), (14, 14, 3, 2), dtype, 14, 14)
            yield cls((67, 45, 64, 1), (3, 3, 64, 32), dtype, 1, 1, 1, 1)
            yield cls((19, 19, 72, 3), (4, 4, 72, 136), dtype)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        layers = [  # image edge, kernel edge, channels in, channels out, batch
            (19, 4, 256, 4096, 16),
            (19, 4, 8, 128, 16),
            (19, 4, 8, 130, 16),
            (19, 2, 4, 4, 16),
            (224, 3, 3, 8, 1),
            (224, 2, 1, 8, 1),
            (224, 2, 1, 8, 8),
            (58, 3, 32, 64, 1),
            (58, 3, 32, 64, 8),
            (16, 3, 128, 512, 8),
        ]
        for dtype, (edge, taps, ins, outs, batch) in product((F32, F16), layers):
            yield cls((edge, edge, ins, batch), (taps, taps, ins, outs), dtype)


@dataclass(frozen=True)
class Conv2dDepthwise(Convolution):
    op = "CONV_2D_DW"
    ne_input: Ne
    ne_kernel: Ne
    type_kernel: DType = F32
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    cwhn: bool = False

    @property
    def window(self) -> Window:
        return Window(self.ne_kernel[1::-1], (self.stride,) * 2, (self.padding,) * 2, (self.dilation,) * 2)

    def operands(self) -> tuple[Operand, ...]:
        require(self.ne_kernel[2:] == (1, self.ne_input[2]), "the kernel must be [width,height,1,channels]")
        return _kernel_and_input(self.type_kernel, self.ne_kernel, self.ne_input, self.cwhn)

    def result(self) -> Operand:
        ne = (*self.window.counts(self.ne_input[1::-1])[::-1], *self.ne_input[2:])
        return tensor("result", F32, ne, order=_CHANNELS_FIRST if self.cwhn else IDENTITY)

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        kernel, x = operands
        return ops.conv2d(_extended(ops, x, self.window), kernel, None, *self.window[1:], self.ne_input[2])

    def reference(self, operands: list[Array]) -> Array:
        kernel, x = operands
        return references.depthwise_conv(x, kernel, self.window)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("conv_2d_dw_direct", *operands, *ggml_geometry(self.window))

    @property
    def limits(self) -> ErrorLimits:
        return ErrorLimits(1e-9, 1e-7, 1e-7)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        geometries = [((3, 3), 1, 1, 1), ((3, 3), 2, 0, 1), ((7, 7), 1, 3, 1), ((2, 5), 3, 2, 2)]
        for (kernel, *geometry), channels, dtype, cwhn in product(geometries, (5, 32), (F32, F16), (0, 1)):
            stride, padding, dilation = geometry
            yield cls(
                (21, 16, channels, 2), (*kernel, 1, channels), dtype, stride, padding, dilation, bool(cwhn)
            )

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        for cwhn in False, True:
            yield cls((512, 512, 128, 1), (3, 3, 1, 128), F32, 1, 1, 1, cwhn)
        yield cls((112, 112, 96, 16), (3, 3, 1, 96), F32, 2, 1)  # MobileNet
        yield cls((56, 56, 128, 16), (7, 7, 1, 128), F32, 1, 3)  # ConvNeXt


@dataclass(frozen=True)
class Conv3d(Convolution):
    op = "CONV_3D"
    N: int
    IC: int
    ID: int
    IH: int
    IW: int
    OC: int
    KD: int
    KH: int
    KW: int
    s0: int = 1
    s1: int = 1
    s2: int = 1
    p0: int = 0
    p1: int = 0
    p2: int = 0
    d0: int = 1
    d1: int = 1
    d2: int = 1
    type_kernel: DType = F32

    @property
    def window(self) -> Window:
        return Window(
            (self.KD, self.KH, self.KW),
            (self.s2, self.s1, self.s0),
            (self.p2, self.p1, self.p0),
            (self.d2, self.d1, self.d0),
        )

    def operands(self) -> tuple[Operand, ...]:
        ne_kernel = (self.KW, self.KH, self.KD, self.IC * self.OC)
        return _kernel_and_input(self.type_kernel, ne_kernel, (self.IW, self.IH, self.ID, self.IC * self.N))

    def result(self) -> Operand:
        positions = self.window.counts((self.ID, self.IH, self.IW))
        return tensor("result", F32, (*positions[::-1], self.OC * self.N))

    def _five_axes(self, operands: list[Any]) -> tuple[Any, Any]:
        kernel, x = operands
        return x.reshape(self.N, self.IC, *x.shape[1:]), kernel.reshape(self.OC, self.IC, *kernel.shape[1:])

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        x, kernel = self._five_axes(operands)
        return ops.conv3d(_extended(ops, x, self.window), kernel, None, *self.window[1:])

    def reference(self, operands: list[Array]) -> Array:
        return references.conv(*self._five_axes(operands), self.window)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("conv_3d_direct", *operands, *ggml_geometry(self.window), self.IC, self.N, self.OC)

    def ggml_composed(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("conv_3d", *operands, ctypes.c_int64(self.IC), *ggml_geometry(self.window))

    @property
    def flops(self) -> int:
        return self.result().size * (2 * self.IC * math.prod(self.window.kernel) - 1)

    @property
    def pipeline_key(self) -> Hashable:
        return self.op, self.window, self.IC, self.OC

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        kernels = [(1, 1, 1), (3, 3, 3), (3, 1, 2)]
        geometries = [(1, 1, 1, 1, 1, 0, 1, 1, 1), (2, 1, 3, 0, 2, 1, 1, 2, 1), (1, 2, 1, 3, 0, 2, 2, 1, 3)]
        for kernel, geometry, (ins, outs), dtype in product(
            kernels, geometries, [(3, 5), (16, 32)], (F32, F16)
        ):
            yield cls(2, ins, 7, 10, 13, outs, *kernel, *geometry, dtype)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        # Wan's video decoder: causal 3x3x3 layers, whose input starts with two cached frames.
        for channels, frames, height, width in (384, 1, 60, 104), (192, 2, 120, 208), (96, 4, 120, 208):
            yield cls(1, channels, frames + 2, height, width, channels, 3, 3, 3, p0=1, p1=1, type_kernel=F16)
        yield cls(1, 384, 4, 60, 104, 768, 3, 1, 1, type_kernel=F16)
        # Wan 2.2's patch embedding, for 81 frames of 480x832.
        yield cls(1, 48, 21, 30, 52, 3072, 1, 2, 2, s0=2, s1=2, type_kernel=F16)


def ggml_geometry(window: Window) -> list[int]:
    """Lists a window's strides, paddings and dilations in the order of ggml's arguments."""
    return [value for values in window[1:] for value in reversed(values)]


def _extended(ops: Any, x: Tensor, window: Window) -> Any:
    """Pads `x` with zeros under the kernel's overhang. The compiler folds them into the convolution."""
    overhang = window.overhang(x.shape[2:])
    return ops.pad(x, [n for extra in reversed(overhang) for n in (0, extra)]) if any(overhang) else x


def _kernel_and_input(dtype: DType, ne_kernel: Ne, ne_input: Ne, cwhn: bool = False) -> tuple[Operand, ...]:
    require(dtype in (F32, F16, BF16), f"the kernel must be f32, f16 or bf16, not {dtype}")
    return (
        tensor("kernel", dtype, ne_kernel, "weight", order=_FILTERS_FIRST if cwhn else IDENTITY),
        tensor("input", F32, ne_input, order=_CHANNELS_FIRST if cwhn else IDENTITY),
    )
