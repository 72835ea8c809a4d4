"""Defines the cases of IM2COL and IM2COL_3D."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from convolt.formats.dtypes import BF16, F16, F32, DType
from convolt.graph.definitions import convolution
from convolt.graph.tensor import Tensor, apply
from convolt.harness.ggml_cases import references
from convolt.harness.ggml_cases.case import Case, GgmlCall, require
from convolt.harness.ggml_cases.kinds.convolution import ggml_geometry
from convolt.harness.ggml_cases.operand import Ne, Operand, tensor
from convolt.harness.ggml_cases.references import Array, Window

# Input, kernel and result.
_TYPES = [
    (F32, F32, F32),
    (F32, F16, F32),
    (F32, F32, F16),
    (F32, F16, F16),
    (F32, BF16, F32),
    (F16, F16, F16),
    (F16, F32, F32),
    (BF16, BF16, BF16),
]


@dataclass(frozen=True)
class Unfolding(Case):
    type_input: DType
    type_kernel: DType
    dst_type: DType
    ne_input: Ne
    ne_kernel: Ne

    @property
    def window(self) -> Window:
        raise NotImplementedError

    def images(self, x: Any) -> Any:
        """Returns the input in the shape `[N, C, *spatial]`."""
        raise NotImplementedError

    def operands(self) -> tuple[Operand, ...]:
        kernel = tensor("kernel", self.type_kernel, self.ne_kernel, "shape")
        return kernel, tensor("input", self.type_input, self.ne_input)

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        x, window = self.images(operands[-1]), self.window
        sides = window.sides(x.shape[2:])
        return apply(
            convolution.Im2Col(window.kernel, window.stride, sides, window.dilation, self.dst_type), x
        )

    def reference(self, operands: list[Array]) -> Array:
        return references.im2col(self.images(operands[-1]), self.window)


@dataclass(frozen=True)
class Im2Col(Unfolding):
    op = "IM2COL"
    s0: int = 1
    s1: int = 1
    p0: int = 0
    p1: int = 0
    d0: int = 1
    d1: int = 1
    is_2D: bool = True

    @property
    def window(self) -> Window:
        if not self.is_2D:
            return Window(self.ne_kernel[:1], (self.s0,), (self.p0,), (self.d0,))
        return Window(self.ne_kernel[1::-1], (self.s1, self.s0), (self.p1, self.p0), (self.d1, self.d0))

    def images(self, x: Any) -> Any:
        return x if self.is_2D else x[0]

    def result(self) -> Operand:
        axes = len(self.window.kernel)
        require(self.ne_kernel[axes] == self.ne_input[axes], "the kernel and the input differ in channels")
        require(self.is_2D or self.ne_input[3] == 1, "a 1D input has three axes")
        positions = self.window.counts(self.ne_input[:axes][::-1])[::-1]
        ne = (math.prod(self.ne_kernel[: axes + 1]), *positions, *self.ne_input[axes + 1 :])
        return tensor("result", self.dst_type, ne)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        geometry = (self.s0, self.s1, self.p0, self.p1, self.d0, self.d1)
        return call("im2col", *operands, *geometry, self.is_2D, self.dst_type)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        for types in _TYPES:
            for stride, padding, dilation in (1, 1, 1), (2, 0, 1), (3, 4, 2):
                yield cls(*types, (50, 6, 2, 1), (3, 6, 4, 1), stride, 0, padding, 0, dilation, 0, False)
                yield cls(*types, (17, 12, 5, 2), (3, 2, 5, 4), stride, 2, padding, 1, dilation, 3)
            yield cls(*types, (56, 42, 3, 1), (14, 14, 3, 8), 14, 14)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        yield cls(F32, F16, F16, (256, 256, 64, 1), (3, 3, 64, 32), 1, 1, 1, 1)  # ESRGAN
        yield cls(F32, F16, F16, (64, 64, 320, 2), (3, 3, 320, 320), 1, 1, 1, 1)  # Stable Diffusion
        yield cls(F32, F32, F32, (896, 896, 3, 4), (14, 14, 3, 1152), 14, 14)  # Gemma 3's patches
        yield cls(F32, F16, F16, (3000, 1280, 4, 1), (3, 1280, 1280, 1), 2, 0, 1, 0, 1, 0, False)  # Whisper


@dataclass(frozen=True)
class Im2Col3d(Unfolding):
    op = "IM2COL_3D"
    IC: int
    s0: int = 1
    s1: int = 1
    s2: int = 1
    p0: int = 0
    p1: int = 0
    p2: int = 0
    d0: int = 1
    d1: int = 1
    d2: int = 1
    v: bool = False

    @property
    def window(self) -> Window:
        return Window(
            self.ne_kernel[2::-1],
            (self.s2, self.s1, self.s0),
            (self.p2, self.p1, self.p0),
            (self.d2, self.d1, self.d0),
        )

    def images(self, x: Any) -> Any:
        batch = x.shape[0] // self.IC
        return x[: batch * self.IC].reshape(batch, self.IC, *x.shape[1:])

    def operands(self) -> tuple[Operand, ...]:
        require(self.IC > 0, "IC must be positive")
        kernel, x = super().operands()
        return kernel, x.viewed(tuple(size - 2 for size in x.ne)) if self.v else x

    def result(self) -> Operand:
        planes, *sizes = self.operands()[1].shape
        depth, height, width = self.window.counts(tuple(sizes))
        columns = self.IC * math.prod(self.window.kernel)
        return tensor("result", self.dst_type, (columns, width, height, depth * (planes // self.IC)))

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        channels = ctypes.c_int64(self.IC)
        return call("im2col_3d", *operands, channels, *ggml_geometry(self.window), self.dst_type)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        geometries = [(1, 1, 1, 1, 1, 0, 1, 1, 1), (2, 1, 3, 0, 2, 1, 1, 2, 1), (1, 2, 1, 3, 0, 2, 2, 1, 3)]
        for types, geometry, view in product(_TYPES, geometries, (False, True)):
            yield cls(*types, (13, 10, 9, 8), (3, 2, 3, 4), 2, *geometry, view)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        # Wan's video decoder, and its transformer's patches.
        yield cls(F32, F16, F16, (104, 60, 3, 384), (3, 3, 3, 384 * 384), 384, p0=1, p1=1)
        yield cls(F32, F16, F16, (104, 60, 4, 96), (3, 3, 3, 96 * 96), 96, p0=1, p1=1)
        yield cls(F32, F32, F32, (160, 90, 21, 16), (2, 2, 1, 16 * 1536), 16, s0=2, s1=2)
