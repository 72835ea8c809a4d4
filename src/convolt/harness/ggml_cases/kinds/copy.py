"""Defines the cases of CPY."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from convolt.formats.dtypes import ALL, BF16, F16, F32, I32, DType, dtype_named
from convolt.graph.tensor import Tensor
from convolt.harness.ggml_cases.case import Case, ErrorLimits, GgmlCall, require
from convolt.harness.ggml_cases.operand import Ne, Operand, tensor
from convolt.harness.ggml_cases.references import Array

_UNPERMUTED: Ne = (0, 0, 0, 0)

# ggml lets about one code of a whole tensor round the other way: the limit is this over the element count.
_ONE_CODE = {
    "q4_0": 1 / 16,
    "q4_1": 1 / 16,
    "q5_0": 1 / 64,
    "q5_1": 1 / 64,
    "q8_0": 1 / 1024,
    "iq4_nl": 1 / 4,
}


@dataclass(frozen=True)
class Cpy(Case):
    op = "CPY"
    former_names = {"ne": "ne_src", "permute": "permute_src"}  # noqa: RUF012
    type_src: DType
    type_dst: DType
    ne_src: Ne
    ne_dst: Ne | None = None
    permute_src: Ne = _UNPERMUTED
    permute_dst: Ne = _UNPERMUTED
    _src_transpose: bool = False
    dst_alloc: Ne | None = None

    def operands(self) -> tuple[Operand, ...]:
        source = tensor("source", self.type_src, self.ne_src, values=(-150, 150))
        if self.permute_src != _UNPERMUTED:
            source = source.permuted(self.permute_src)
        return (source.permuted((1, 0, 2, 3)) if self._src_transpose else source,)

    def result(self) -> Operand:
        (source,) = self.operands()
        ne = source.ne if self.ne_dst in (None, (-1, -1, -1, -1)) else self.ne_dst
        target = tensor("result", self.type_dst, self.dst_alloc or ne).viewed(ne)
        require(target.size == source.size, "the source and the destination differ in their element counts")
        return target if self.permute_dst == _UNPERMUTED else target.permuted(self.permute_dst)

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        (source,) = operands
        target = self.result()
        # Reshaping is free on a dense side, and only possible between whole blocks.
        can_cast_first = source.shape[-1] % self.type_dst.block_size == 0
        can_reshape_first = target.shape[-1] % self.type_src.block_size == 0
        if can_reshape_first and not (can_cast_first and target.is_dense):
            source = source.reshape(target.shape)
        return ops.cast(source, self.type_dst.name)

    def reference(self, operands: list[Array]) -> Array:
        return operands[0]

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("cpy", *operands, self.result())

    @property
    def limits(self) -> ErrorLimits:
        limit = 1e-6
        if self.type_src == self.type_dst:
            limit = 0
        elif self.type_dst.name in _ONE_CODE:
            limit = _ONE_CODE[self.type_dst.name] / max(self.result().size, 1)
        return ErrorLimits(limit, limit, limit)

    @property
    def pipeline_key(self) -> Hashable:
        return self.op, self.type_src, self.type_dst

    @property
    def matrix_cells(self) -> list[tuple[str, DType]]:
        if self.type_src == self.type_dst:
            return [("CPY as is", self.type_src)]
        # A conversion is filed under its block type, so that a missing quantiser does not count against f32.
        cells = [("CPY from", self.type_src), ("CPY to", self.type_dst)]
        return [cell for cell in cells if cell[1].is_blocked] or cells

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        floats = (F32, F16, BF16)
        pairs = [*product(floats, floats), (F32, I32), (I32, F32), (I32, I32)]
        for dtype in ALL:
            if dtype.is_blocked:
                pairs += [(dtype, F32), (dtype, F16), (F32, dtype), (F16, dtype), (dtype, dtype)]
        for source, target in pairs:
            row = 3 * max(source.block_size, target.block_size, 7)
            yield cls(source, target, (row, 3, 1, 1))
            yield cls(source, target, (row, 2, 3, 5), None, (0, 3, 1, 2), (0, 2, 1, 3))
        for dtype in floats:
            yield cls(dtype, F32, (37, 70, 3, 1), _src_transpose=True)
            yield cls(F32, dtype, (6, 5, 4, 3), (3, 4, 5, 6))
            yield cls(F32, dtype, (9, 2, 3, 1), (9, 2, 3, 1), dst_alloc=(11, 4, 3, 2))

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        pairs = [("f32", "q4_0"), ("f32", "q8_0"), ("q4_0", "f32"), ("q8_0", "f32"), ("ptq1_0", "f32")]
        for source, target in pairs:
            yield cls(dtype_named(source), dtype_named(target), (8192, 4096, 1, 1))
