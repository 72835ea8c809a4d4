"""Rules for padding, pooling and resizing."""

from __future__ import annotations

from convolt import ops
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.rules import Call, rule
from convolt.graph.definitions.resize import AxisResize, Filter, Resize
from convolt.graph.definitions.spatial import Pool
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, apply

_FILTERS: dict[int, Filter] = {0: "nearest-ggml", 1: "linear", 2: "cubic"}
_ALIGN_CORNERS, _ANTIALIAS = 1 << 8, 1 << 9


@rule("PAD", parameters="9i")
def _pad(call: Call, *parameters: int) -> Tensor:
    *amounts, is_circular = parameters
    decline_unless(min(amounts) >= 0, "its padding is negative")
    return ops.pad(call.floats(0).tensor(), amounts, "circular" if is_circular else "constant")


@rule("PAD_REFLECT_1D", parameters="ii")
def _reflect(call: Call, before: int, after: int) -> Tensor:
    return ops.pad(call.floats(0).tensor(), (before, after), "reflect")


@rule("POOL_2D", parameters="7i")
def _pool_2d(call: Call, kind: int, k0: int, k1: int, s0: int, s1: int, p0: int, p1: int) -> Tensor:
    return apply(_pool(kind, (k1, k0), (s1, s0), (p1, p0), count_padding=True), call.floats(0).image())


@rule("POOL_1D", parameters="4i")
def _pool_1d(call: Call, kind: int, k0: int, s0: int, p0: int) -> Tensor:
    return apply(_pool(kind, (1, k0), (1, s0), (0, p0), count_padding=False), call.floats(0).tensor())


def _pool(kind: int, kernel: Shape, stride: Shape, padding: Shape, count_padding: bool) -> Pool:
    decline_unless(kind in (0, 1), f"pooling of kind {kind} is unknown")
    has_empty_windows = any(pad >= size for pad, size in zip(padding, kernel, strict=True))
    decline_unless(count_padding or not has_empty_windows, "a window holds only padding")
    return Pool("avg" if kind else "max", kernel, stride, padding, count_padding=count_padding)


@rule("UPSCALE", parameters="i")
def _upscale(call: Call, mode: int) -> Tensor:
    kind, aligned, antialias = mode & ~(_ALIGN_CORNERS | _ANTIALIAS), mode & _ALIGN_CORNERS, mode & _ANTIALIAS
    is_known = kind in _FILTERS and (kind or not aligned) and (not antialias or (kind == 1 and not aligned))
    decline_unless(is_known, f"mode {mode} is unknown")
    x = call.floats(0).image()
    axes = [AxisResize(size, _FILTERS[kind], bool(aligned), bool(antialias)) for size in call.shape[2:]]
    if call.shape[:2] != x.shape[:2]:
        axes[:0] = [AxisResize(size, "nearest-ggml") for size in call.shape[:2]]
    return apply(Resize(tuple(axes)), x)
