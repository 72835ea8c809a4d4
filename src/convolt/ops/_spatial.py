"""Concatenation, padding, resizing and pixel shuffles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast, get_args

import numpy as np

from convolt.graph.definitions.checks import require
from convolt.graph.definitions.movement import Concat
from convolt.graph.definitions.resize import AxisResize, Filter, Resize
from convolt.graph.definitions.spatial import Pad, PadMode
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats, as_tensor, axis_index, integers
from convolt.ops._arguments import Sizes, per_axis

# Each mode's filter, and the number of spatial axes that it is for, if it says.
_MODES: dict[str, tuple[Filter, int | None]] = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest-exact", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


def cat(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Joins tensors along `dim`."""
    parts = [as_tensor(tensor) for tensor in tensors]
    require(len(parts) > 0, "cat", "needs at least one tensor")
    if len({part.dtype for part in parts}) > 1:
        parts = [as_floats(part) for part in parts]
    axis = axis_index("cat", dim, min(part.ndim for part in parts))
    return parts[0] if len(parts) == 1 else apply(Concat(axis), *parts)


def pad(input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads by `(before, after)` pairs that start at the last axis; a negative amount crops.

    The modes are "constant", "reflect", "replicate" and "circular", each for any axis.
    """
    x, amounts = as_floats(input), integers("pad", "the amounts", pad)
    require(mode in get_args(PadMode), "pad", f"mode is one of {', '.join(get_args(PadMode))}, not {mode!r}")
    require(mode == "constant" or not value, "pad", f"{mode} padding takes no value")
    fits = len(amounts) % 2 == 0 and len(amounts) <= 2 * x.ndim
    require(fits, "pad", f"needs a pair for each of up to {x.ndim} axes, not {len(amounts)} numbers")
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    added = tuple((max(before, 0), max(after, 0)) for before, after in pairs)

    def padded(x: Tensor) -> Tensor:
        op = Pad(added, cast(PadMode, mode), 0.0 if value is None else float(value))
        return apply(op, x) if any(map(any, added)) else x

    def cropped(x: Tensor) -> Tensor:
        ends = zip(x.shape, pairs, strict=True)
        kept = [slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in ends]
        is_left = all(cut.start <= cut.stop for cut in kept)
        require(is_left, "pad", f"{list(amounts)} crops more than there is")
        return x[tuple(kept)]

    # PyTorch wraps around what is left after cropping, but reflects and replicates the whole input.
    return padded(cropped(x)) if mode == "circular" else cropped(padded(x))


def interpolate(
    input: TensorLike,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the spatial axes of `[N, C, *spatial]`.

    The modes are "nearest", "nearest-exact", "linear", "bilinear", "trilinear" and "bicubic".
    """
    name, x = "interpolate", as_floats(input)
    axes = x.ndim - 2
    require(mode in _MODES, name, f"mode is one of {', '.join(_MODES)}, not {mode!r}")
    kind, mode_axes = _MODES[mode]
    require(1 <= axes <= 3 and mode_axes in (None, axes), name, f"{mode} does not take {list(x.shape)}")
    require((size is None) != (scale_factor is None), name, "needs either size or scale_factor")
    require(mode_axes is not None or not (align_corners or antialias), name, f"{mode} takes no such option")
    require(not (align_corners and antialias), name, "align_corners and antialias do not combine")

    scales: list[float | None] = [None] * axes
    if size is not None:
        sizes = per_axis(name, "size", size, axes)
    else:
        factors = np.atleast_1d(np.asarray(scale_factor, np.float64)).tolist()
        require(len(factors) in (1, axes), name, f"scale_factor needs 1 or {axes} values, not {len(factors)}")
        factors *= axes // len(factors)
        sizes = tuple(math.floor(old * factor) for old, factor in zip(x.shape[2:], factors, strict=True))
        if not recompute_scale_factor:
            scales = factors
        if kind == "linear" or antialias:  # PyTorch then leaves an axis that keeps its length as it is
            lengths = zip(x.shape[2:], sizes, scales, strict=True)
            scales = [None if old == new else scale for old, new, scale in lengths]
    resizes = (
        AxisResize(new, kind, bool(align_corners), antialias, scale)
        for new, scale in zip(sizes, scales, strict=True)
    )
    return apply(Resize(tuple(resizes)), x)


def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    """Rearranges `[..., C * r * r, H, W]` into `[..., C, H * r, W * r]`."""
    x, r = as_tensor(input), upscale_factor
    fits = x.ndim >= 3 and r > 0 and x.shape[-3] % (r * r) == 0
    require(fits, "pixel_shuffle", f"the channels of {list(x.shape)} are no multiple of {r}²")
    *batch, channels, height, width = x.shape
    cells = x.reshape(math.prod(batch), channels // (r * r), r, r, height, width)
    return cells.permute(0, 1, 4, 2, 5, 3).reshape(*batch, channels // (r * r), height * r, width * r)


def pixel_unshuffle(input: TensorLike, downscale_factor: int) -> Tensor:
    """Rearranges `[..., C, H * r, W * r]` into `[..., C * r * r, H, W]`."""
    x, r = as_tensor(input), downscale_factor
    fits = x.ndim >= 3 and r > 0 and x.shape[-2] % r == 0 and x.shape[-1] % r == 0
    require(fits, "pixel_unshuffle", f"the height and width of {list(x.shape)} are no multiples of {r}")
    *batch, channels, height, width = x.shape
    cells = x.reshape(math.prod(batch), channels, height // r, r, width // r, r)
    return cells.permute(0, 1, 3, 5, 2, 4).reshape(*batch, channels * r * r, height // r, width // r)
