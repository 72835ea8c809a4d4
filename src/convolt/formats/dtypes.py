"""ggml's element and block types, under ggml's names and GGUF ids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from convolt.errors import UsageError


@dataclass(frozen=True, eq=False)
class DType:
    """A type stores `block_size` consecutive elements of the last axis in `block_bytes` bytes.

    There is one object for each type, in every process, so types compare by identity.
    """

    name: str
    gguf_id: int
    block_size: int
    block_bytes: int
    numpy: type[np.generic] | None = None  # None: held as raw bytes, in a `Quantized`

    @functools.cached_property
    def is_blocked(self) -> bool:
        return self.block_size > 1

    def nbytes(self, elements: int) -> int:
        return -(-elements // self.block_size) * self.block_bytes

    def fills_blocks(self, shape: Sequence[int]) -> bool:
        return (shape[-1] if shape else 1) % self.block_size == 0

    def require_whole_blocks(self, shape: Sequence[int]) -> None:
        if not self.fills_blocks(shape):
            raise UsageError(
                f"{self} needs a last axis that is a multiple of {self.block_size}, not shape {tuple(shape)}"
            )

    def byte_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Gives the shape of an array's packed bytes, which is `[*shape[:-1], bytes per row]`."""
        self.require_whole_blocks(shape)
        return (*shape[:-1], self.nbytes(shape[-1] if shape else 1))

    def __reduce__(self) -> tuple[Callable[[str], DType], tuple[str]]:
        return dtype_named, (self.name,)

    def __repr__(self) -> str:
        return self.name


F32 = DType("f32", 0, 1, 4, np.float32)
F16 = DType("f16", 1, 1, 2, np.float16)
BF16 = DType("bf16", 30, 1, 2)
I32 = DType("i32", 26, 1, 4, np.int32)

ALL = (
    F32,
    F16,
    BF16,
    I32,
    DType("q4_0", 2, 32, 18),
    DType("q4_1", 3, 32, 20),
    DType("q5_0", 6, 32, 22),
    DType("q5_1", 7, 32, 24),
    DType("q8_0", 8, 32, 34),
    DType("q2_K", 10, 256, 84),
    DType("q3_K", 11, 256, 110),
    DType("q4_K", 12, 256, 144),
    DType("q5_K", 13, 256, 176),
    DType("q6_K", 14, 256, 210),
    DType("iq2_xxs", 16, 256, 66),
    DType("iq2_xs", 17, 256, 74),
    DType("iq3_xxs", 18, 256, 98),
    DType("iq1_s", 19, 256, 50),
    DType("iq4_nl", 20, 32, 18),
    DType("iq3_s", 21, 256, 110),
    DType("iq2_s", 22, 256, 82),
    DType("iq4_xs", 23, 256, 136),
    DType("iq1_m", 29, 256, 56),
    DType("tq1_0", 34, 256, 54),
    DType("tq2_0", 35, 256, 66),
    DType("mxfp4", 39, 32, 17),
    DType("nvfp4", 40, 64, 36),
    DType("q1_0", 41, 128, 18),
    DType("q2_0", 42, 64, 18),
    DType("pq2_0", 142, 128, 34),
    DType("ptq1_0", 143, 128, 28),
)

_BY_NAME = {dtype.name.lower(): dtype for dtype in ALL}


def dtype_named(name: str | DType) -> DType:
    """Finds the type with this ggml name, in any letter case."""
    if isinstance(name, DType):
        return name
    found = _BY_NAME.get(name.lower()) if isinstance(name, str) else None
    if found is None:
        raise UsageError(f"unknown type {name!r}; the types are {', '.join(dtype.name for dtype in ALL)}")
    return found
