"""Defines the cases of CONV_TRANSPOSE_1D and CONV_TRANSPOSE_2D."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from convolt.formats.dtypes import F16, F32, DType
from convolt.graph.tensor import Tensor
from convolt.harness.ggml_cases import references
from convolt.harness.ggml_cases.case import ErrorLimits, GgmlCall, require
from convolt.harness.ggml_cases.kinds.convolution import Convolution
from convolt.harness.ggml_cases.operand import Ne, Operand, tensor
from convolt.harness.ggml_cases.references import Array


@dataclass(frozen=True)
class ConvTranspose1d(Convolution):
    op = "CONV_TRANSPOSE_1D"
    ne_input: Ne
    ne_kernel: Ne
    s0: int = 1
    p0: int = 0
    d0: int = 1

    def operands(self) -> tuple[Operand, ...]:
        require((self.p0, self.d0) == (0, 1), "ggml defines it for p0=0 and d0=1 only")
        require(self.ne_input[2:] == (1, 1) and self.ne_kernel[3] == 1, "it takes no batch")
        return tensor("kernel", F32, self.ne_kernel, "weight"), tensor("input", F32, self.ne_input)

    def result(self) -> Operand:
        length = (self.ne_input[0] - 1) * self.s0 + self.ne_kernel[0]
        return tensor("result", F32, (length, self.ne_kernel[1], 1, 1))

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        kernel, x = operands
        return ops.conv_transpose1d(x[0], kernel[0], None, self.s0)

    def reference(self, operands: list[Array]) -> Array:
        kernel, x = operands
        return references.conv_transpose(x[0], kernel[0], self.s0)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("conv_transpose_1d", *operands, self.s0, self.p0, self.d0)

    @property
    def limits(self) -> ErrorLimits:
        return ErrorLimits(1e-9, 1e-7, 1e-7)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        for length, taps, (ins, outs), stride in product((1, 37), (1, 4, 16), [(3, 2), (24, 16)], (1, 2, 5)):
            yield cls((length, ins, 1, 1), (taps, outs, ins, 1), stride)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        yield cls((512, 512, 1, 1), (16, 256, 512, 1), 8)  # HiFi-GAN
        yield cls((16384, 128, 1, 1), (4, 64, 128, 1), 2)


@dataclass(frozen=True)
class ConvTranspose2d(Convolution):
    op = "CONV_TRANSPOSE_2D"
    kernel_type: DType = F16
    ne_input: Ne = (10, 10, 3, 1)
    ne_kernel: Ne = (3, 3, 3, 3)
    stride: int = 1

    def operands(self) -> tuple[Operand, ...]:
        kernel = tensor("kernel", self.kernel_type, self.ne_kernel, "weight")
        return kernel, tensor("input", F32, self.ne_input)

    def result(self) -> Operand:
        sizes = ((self.ne_input[axis] - 1) * self.stride + self.ne_kernel[axis] for axis in (0, 1))
        return tensor("result", F32, (*sizes, self.ne_kernel[2], self.ne_input[3]))

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        kernel, x = operands
        return ops.conv_transpose2d(x, kernel, None, self.stride)

    def reference(self, operands: list[Array]) -> Array:
        kernel, x = operands
        return references.conv_transpose(x, kernel, self.stride)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("conv_transpose_2d_p0", *operands, self.stride)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        kernels = [((1, 1), 2), ((2, 2), 2), ((3, 3), 1), ((4, 3), 3)]
        for dtype, (taps, stride), (ins, outs, batch) in product(
            (F32, F16), kernels, [(3, 5, 2), (32, 16, 1)]
        ):
            yield cls(dtype, (13, 9, ins, batch), (*taps, outs, ins), stride)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        yield cls(F16, (64, 64, 256, 1), (2, 2, 64, 256), 2)  # SAM's mask decoder
        yield cls(F16, (37, 37, 256, 1), (4, 4, 256, 256), 4)  # a DPT head
        yield cls(F16, (128, 128, 128, 1), (4, 4, 64, 128), 2)
