"""Defines the cases of MUL_MAT and GET_ROWS."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from convolt.formats.dtypes import ALL, BF16, F16, F32, I32, DType, dtype_named
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.tensor import Tensor, apply
from convolt.harness.ggml_cases import references
from convolt.harness.ggml_cases.case import Case, ErrorLimits, GgmlCall, require
from convolt.harness.ggml_cases.operand import IDENTITY, Ne, Operand, tensor
from convolt.harness.ggml_cases.references import Array

MAX_PRODUCTS = 64


@dataclass(frozen=True)
class MulMat(Case):
    op = "MUL_MAT"
    multiplies = True
    former_names = {"v": "k_v"}  # noqa: RUF012
    type_a: DType
    type_b: DType
    m: int
    n: int
    k: int
    bs: tuple[int, int] = (1, 1)
    nr: tuple[int, int] = (1, 1)
    per: Ne = IDENTITY
    k_v: int = 0
    o: int = 1
    src_overlap: bool = False

    @property
    def batches(self) -> tuple[int, int]:
        return self.bs[0] * self.nr[0], self.bs[1] * self.nr[1]

    def operands(self) -> tuple[Operand, ...]:
        require(min(self.m, self.n, self.k, *self.bs, *self.nr) > 0, "sizes must be positive")
        require(1 <= self.o <= MAX_PRODUCTS, f"o must be from 1 to {MAX_PRODUCTS}")
        require(self.type_b in (F32, F16, BF16), f"b must be f32, f16 or bf16, not {self.type_b}")
        ne_a, ne_b = (self.k, self.m, *self.bs), (self.k, self.n, *self.batches)
        if self.per != IDENTITY:
            a = tensor("a", self.type_a, ne_a, "weight", order=self.per)
            return a, tensor("b", self.type_b, ne_b, order=self.per)
        if self.src_overlap:
            require(self.type_a == self.type_b, "operands that overlap must have one type")
            both = tensor("ab", self.type_a, (2 * self.k, max(self.m, self.n), *self.batches))
            return both.viewed(ne_a), both.viewed(ne_b, self.k)
        # In older logs this field is a flag for rows of twice the length.
        row = {0: self.k, 1: 2 * self.k}.get(self.k_v, self.k_v)
        a = tensor("a", self.type_a, (row, *ne_a[1:]), "weight")
        return a.viewed(ne_a), tensor("b", self.type_b, (row, *ne_b[1:])).viewed(ne_b)

    def result(self) -> Operand:
        return tensor("result", F32, (self.m, self.n, *self.batches))

    def _broadcastable(self, operands: list[Any]) -> tuple[Any, Any]:
        a, b = operands
        if self.nr == (1, 1):
            return a, b
        return a[:, None, :, None], b.reshape(self.bs[1], self.nr[1], self.bs[0], self.nr[0], self.n, self.k)

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        a, b = self._broadcastable(operands)
        return functools.reduce(operator.add, [apply(MatMul(), b, a) for _ in range(self.o)])

    def reference(self, operands: list[Array]) -> Array:
        return references.mul_mat(*operands) * self.o

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        products = [call("mul_mat", *operands) for _ in range(self.o)]
        return functools.reduce(functools.partial(call, "add"), products)

    def torch(self, functional: Any, operands: list[Any]) -> Any:
        a, b = self._broadcastable(operands)
        return functools.reduce(operator.add, [b @ a.mT for _ in range(self.o)])

    @property
    def limits(self) -> ErrorLimits:
        return ErrorLimits(1e-7, 1e-5, 5e-4)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * math.prod(self.batches) * self.o

    @property
    def pipeline_key(self) -> Hashable:
        return self.op, self.type_a, self.type_b, self.k

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        for dtype in ALL:
            if dtype != I32:
                yield cls(dtype, F32, 33, 1, 1280)
                yield cls(dtype, F32, 33, 7, 256, (3, 1), (2, 2))
                yield cls(dtype, F32, 72, 150, 512)
        for dtype in F32, F16, BF16:
            yield cls(dtype, F16, 19, 35, 67)
            yield cls(dtype, F32, 19, 35, 67, (2, 3), per=(0, 2, 1, 3))
            yield cls(dtype, F32, 19, 5, 67, k_v=101)
        yield cls(F32, F32, 19, 5, 40, (2, 1), src_overlap=True)
        yield cls(F16, F32, 19, 5, 40, o=3)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        yield cls(F16, F32, 4096, 4096, 4096)
        yield cls(F16, F32, 4304, 4096, 1152)  # SigLIP's feed-forward layer
        for name, columns in ("q4_0", 512), ("q4_0", 1), ("ptq1_0", 1):
            yield cls(dtype_named(name), F32, 4096, columns, 4096)


@dataclass(frozen=True)
class GetRows(Case):
    op = "GET_ROWS"
    former_names = {"b": "be1"}  # noqa: RUF012
    type: DType
    n: int
    m: int
    r: int
    be1: int = 1
    be2: int = 1
    v: bool = False

    def operands(self) -> tuple[Operand, ...]:
        require(self.m > 0, "the table has no rows")
        values = (-(2**31), 2**31) if self.type == I32 else (-1, 1)
        table = tensor("table", self.type, (self.n, self.m, self.be1, self.be2), "weight", values=values)
        indices = tensor("indices", I32, (self.r, self.be1, self.be2, 1), values=(0, self.m))
        return table, indices.viewed((self.r // 2, *indices.ne[1:])) if self.v else indices

    def result(self) -> Operand:
        return tensor("result", I32 if self.type == I32 else F32, (self.n, *self.operands()[1].ne[:3]))

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        table, indices = operands
        return ops.get_rows(table, indices[0])

    def reference(self, operands: list[Array]) -> Array:
        table, indices = operands
        return references.get_rows(table, indices[0])

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("get_rows", *operands)

    @property
    def limits(self) -> ErrorLimits:
        return ErrorLimits(0, 0, 1e-7) if self.type == I32 else super().limits

    @property
    def pipeline_key(self) -> Hashable:
        return self.op, self.type

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        for dtype in ALL:
            yield cls(dtype, 3 * dtype.block_size, 9, 5)
            yield cls(dtype, 512, 7, 6, 3, 2, True)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        for name in "f16", "q4_0", "q6_K", "ptq1_0":
            yield cls(dtype_named(name), 2048, 8192, 8192)
