"""Defines the cases of POOL_2D, PAD and UPSCALE."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, Self, get_args

import numpy as np

from convolt.formats.dtypes import F16, F32, DType
from convolt.graph.definitions.resize import AxisResize, Filter, Resize
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, apply
from convolt.harness.ggml_cases import references
from convolt.harness.ggml_cases.case import Case, GgmlCall, require
from convolt.harness.ggml_cases.operand import Ne, Operand, tensor
from convolt.harness.ggml_cases.references import Array, Window

Mode = Literal[
    "nearest", "bilinear", "bicubic", "bilinear|antialias", "bilinear|align_corners", "bicubic|align_corners"
]
_FILTERS: dict[str, Filter] = {"nearest": "nearest-ggml", "bilinear": "linear", "bicubic": "cubic"}
_GGML_MODES = {"nearest": 0, "bilinear": 1, "bicubic": 2, "align_corners": 256, "antialias": 512}


@dataclass(frozen=True)
class Pool2d(Case):
    op = "POOL_2D"
    same_in_torch = True
    pool_type: Literal["max", "avg"]
    type_input: DType
    ne_input: Ne
    k0: int
    k1: int
    s0: int
    s1: int
    p0: int = 0
    p1: int = 0

    @property
    def window(self) -> Window:
        return Window((self.k1, self.k0), (self.s1, self.s0), (self.p1, self.p0), (1, 1))

    def operands(self) -> tuple[Operand, ...]:
        return (tensor("input", self.type_input, self.ne_input),)

    def result(self) -> Operand:
        return tensor("result", F32, (*self.window.counts(self.ne_input[1::-1])[::-1], *self.ne_input[2:]))

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        return (ops.max_pool2d if self.pool_type == "max" else ops.avg_pool2d)(*operands, *self.window[:3])

    def reference(self, operands: list[Array]) -> Array:
        return references.pool(operands[0], self.pool_type, self.window)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        geometry = (self.k0, self.k1, self.s0, self.s1, float(self.p0), float(self.p1))
        return call("pool_2d", *operands, int(self.pool_type == "avg"), *geometry)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        geometries = [(2, 2, 2, 2, 0, 0), (3, 3, 2, 2, 1, 1), (5, 2, 1, 3, 2, 0), (1, 2, 1, 1, 1, 2)]
        for dtype, geometry in product((F32, F16), geometries):
            yield cls("max", dtype, (19, 14, 5, 2), *geometry)
            yield cls("avg", dtype, (19, 14, 5, 2), *geometry)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        yield cls("max", F32, (112, 112, 64, 32), 3, 3, 2, 2, 1, 1)  # ResNet's stem
        yield cls("avg", F32, (64, 64, 1152, 4), 4, 4, 4, 4)  # Gemma 3's projector


@dataclass(frozen=True)
class Padding(Case):
    op = "PAD"
    same_in_torch = True
    type: DType
    ne_a: Ne

    @property
    def amounts(self) -> Shape:
        """The padding before and after each axis, fastest axis first."""
        raise NotImplementedError

    @property
    def wraps(self) -> bool:
        raise NotImplementedError

    def operands(self) -> tuple[Operand, ...]:
        require(min(self.amounts) >= 0, "padding must not be negative")
        return (tensor("a", self.type, self.ne_a),)

    def result(self) -> Operand:
        ne = zip(self.operands()[0].ne, self.amounts[::2], self.amounts[1::2], strict=True)
        return tensor("result", F32, tuple(map(sum, ne)))

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        return ops.pad(*operands, self.amounts, "circular" if self.wraps else "constant")

    def reference(self, operands: list[Array]) -> Array:
        pairs = np.reshape(self.amounts, (4, 2))[::-1]
        return np.pad(operands[0], pairs, "wrap") if self.wraps else np.pad(operands[0], pairs)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        return call("pad_ext_circular" if self.wraps else "pad_ext", *operands, *self.amounts)


@dataclass(frozen=True)
class PadAfter(Padding):
    pad_0: int
    pad_1: int
    circular: bool = False

    @property
    def amounts(self) -> Shape:
        return 0, self.pad_0, 0, self.pad_1, 0, 0, 0, 0

    @property
    def wraps(self) -> bool:
        return self.circular

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        for ne, circular in product([(31, 9, 3, 2), (1027, 4, 1, 1)], (False, True)):
            yield cls(F32, ne, 5, 4, circular)


@dataclass(frozen=True)
class PadAround(Padding):
    former_names = {"v": "tfrm"}  # noqa: RUF012
    lp0: int
    rp0: int
    lp1: int
    rp1: int
    lp2: int
    rp2: int
    lp3: int
    rp3: int
    tfrm: int = 0
    circular: bool = False

    @property
    def amounts(self) -> Shape:
        return self.lp0, self.rp0, self.lp1, self.rp1, self.lp2, self.rp2, self.lp3, self.rp3

    @property
    def wraps(self) -> bool:
        return self.circular

    def operands(self) -> tuple[Operand, ...]:
        require(self.tfrm in (0, 1, 2), "tfrm is 0 (dense), 1 (a view) or 2 (permuted)")
        (a,) = super().operands()
        if self.tfrm == 1:
            return (a.viewed(tuple((size + 1) // 2 for size in a.ne)),)
        return (a.permuted((2, 1, 0, 3)) if self.tfrm else a,)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        amounts = [(1, 1, 1, 1, 0, 0, 0, 0), (0, 0, 0, 0, 2, 0, 0, 0), (3, 1, 0, 4, 2, 3, 1, 2)]
        for amount, transform, circular in product(amounts, range(3), (False, True)):
            yield cls(F32, (13, 10, 7, 4), *amount, transform, circular)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        yield cls(F32, (208, 120, 4, 192), 1, 1, 1, 1, 2, 0, 0, 0)  # before Wan's causal layers
        yield cls(F32, (512, 512, 64, 1), 1, 1, 1, 1, 0, 0, 0, 0, 0, True)  # seamless textures


@dataclass(frozen=True)
class Upscaling(Case):
    op = "UPSCALE"
    type: DType
    ne: Ne

    @property
    def method(self) -> Mode:
        raise NotImplementedError

    def operands(self) -> tuple[Operand, ...]:
        return (tensor("a", self.type, self.ne),)

    def build(self, ops: Any, operands: list[Tensor]) -> Any:
        (x,) = operands
        kind, _, flag = self.method.partition("|")
        shape = self.result().shape
        # Where a size is 1, ggml aligns corners by another scale, which samples the same values.
        axes = [
            AxisResize(n, _FILTERS[kind], flag == "align_corners", flag == "antialias") for n in shape[2:]
        ]
        if shape[:2] != x.shape[:2]:
            axes[:0] = [AxisResize(size, "nearest-ggml") for size in shape[:2]]
        return apply(Resize(tuple(axes)), x)

    def reference(self, operands: list[Array]) -> Array:
        return references.upscale(operands[0], self.result().shape, self.method)

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        mode = sum(_GGML_MODES[part] for part in self.method.split("|"))
        return call("interpolate", *operands, *map(ctypes.c_int64, self.result().ne), mode)

    def torch(self, functional: Any, operands: list[Any]) -> Any:
        kind, _, flag = self.method.partition("|")
        shape = self.result().shape
        if shape[:2] != operands[0].shape[:2]:
            return super().torch(functional, operands)
        return functional.interpolate(*operands, shape[2:], mode=kind, **({flag: True} if flag else {}))


@dataclass(frozen=True)
class UpscaleBy(Upscaling):
    scale_factor: int
    mode: Mode = "nearest"
    transpose: bool = False

    @property
    def method(self) -> Mode:
        return self.mode

    def operands(self) -> tuple[Operand, ...]:
        (a,) = super().operands()
        return (a.permuted((1, 0, 2, 3)) if self.transpose else a,)

    def result(self) -> Operand:
        width, height, *rest = self.operands()[0].ne
        return tensor("result", F32, (width * self.scale_factor, height * self.scale_factor, *rest))

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        for mode, (factor, transpose) in product(get_args(Mode)[:4], [(2, False), (3, True)]):
            yield cls(F32, (21, 14, 3, 2), factor, mode, transpose)

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        yield cls(F32, (256, 256, 128, 1), 2, "nearest")  # a VAE decoder
        yield cls(F32, (148, 148, 256, 1), 2, "bilinear")  # a DPT head
        yield cls(F32, (512, 512, 3, 2), 4, "bicubic")


@dataclass(frozen=True)
class UpscaleTo(Upscaling):
    ne_tgt: Ne
    mode: Mode = "nearest"

    @property
    def method(self) -> Mode:
        return self.mode

    def result(self) -> Operand:
        return tensor("result", F32, self.ne_tgt)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        pairs = [((9, 20, 3, 2), (23, 7, 3, 2)), ((5, 1, 2, 3), (1, 6, 7, 2)), ((31, 17, 5, 1), (8, 9, 2, 3))]
        for mode, (ne, target) in product(get_args(Mode), pairs):
            yield cls(F32, ne, target, mode)
