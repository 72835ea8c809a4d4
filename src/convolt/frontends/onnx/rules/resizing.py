"""The rule for Resize. Its common forms are the graph's own op, and any other gathers its taps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.frontends.composites.indexing import take
from convolt.frontends.onnx.rules.movement import axes_of
from convolt.frontends.onnx.rules.table import NodeCall, rule
from convolt.frontends.onnx.values import Refused
from convolt.graph.definitions.resize import AxisResize, Filter, Resize, Taps
from convolt.graph.tensor import Tensor, apply

_FILTERS: dict[str, tuple[Filter, ...]] = {
    "nearest": ("nearest", "nearest-exact"),
    "linear": ("linear",),
    "cubic": ("cubic",),
}
_NEAREST: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@rule("Resize", "Upsample")
def _resize(call: NodeCall) -> Tensor:
    x = call.tensor()
    own: dict[int, AxisResize] = {}
    for axis, (size, scale) in _sizes(call, x).items():
        if (length := x.shape[axis]) == size and scale == 1:
            continue
        taps = _taps(call, length, size, scale)
        if axis >= max(x.ndim - 3, 2) and (found := _as_own(call, taps, length, scale)):
            own[axis] = found
        elif call["mode"] == "nearest":
            x = take(x, taps.indices[:, 0], axis)
        else:
            weights = taps.weights.reshape(*taps.weights.shape, *[1] * (x.ndim - axis - 1))
            x = ops.sum(take(x, taps.indices, axis) * weights, axis + 1)
    if not own:
        return x
    return apply(
        Resize(tuple(own.get(axis, AxisResize(x.shape[axis])) for axis in range(min(own), x.ndim))), x
    )


def _sizes(call: NodeCall, x: Tensor) -> dict[int, tuple[int, float]]:
    """Gives each resized axis its new length and its scale."""
    axes = axes_of(call, call["axes"], x.ndim)
    lengths = [x.shape[axis] for axis in axes]
    if call.has(3) and (sizes := call.array(3).tolist()):
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        if (policy := call["keep_aspect_ratio_policy"]) in ("not_larger", "not_smaller"):
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [int(scale * length + 0.5) for scale, length in zip(scales, lengths, strict=True)]
    else:
        scales = call.setting(2 if call.opset >= 11 else 1, "scales")
        sizes = [
            math.floor(np.float32(scale) * length) for scale, length in zip(scales, lengths, strict=True)
        ]
    return dict(zip(axes, zip(sizes, scales, strict=True), strict=True))


def _centres(mode: str, length: int, size: int, scale: float) -> NDArray[np.float64]:
    """Gives each output's position in the input."""
    outputs = np.arange(size, dtype=np.float64)
    centred = (outputs + 0.5) / scale - 0.5
    match mode:
        case "asymmetric":
            return outputs / scale
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred * (size > 1)
        case "half_pixel_symmetric":
            return centred + (length - size / scale) / 2
        case "align_corners":
            return outputs * (length - 1) / max(size - 1, 1)
    raise Refused(f"with {mode}")


def _taps(call: NodeCall, length: int, size: int, scale: float) -> Taps:
    centres = _centres(call["coordinate_transformation_mode"] or "asymmetric", length, size, scale)[:, None]
    if call["mode"] == "nearest":
        nearest = _NEAREST[call["nearest_mode"] or ("floor" if scale >= 1 else "ceil")](centres.round(9))
        return Taps(np.clip(nearest, 0, length - 1).astype(np.int32), np.ones((size, 1), np.float32))
    is_cubic, stretch = call["mode"] == "cubic", max(1 / scale, 1) if call["antialias"] else 1
    reach = math.ceil((1 + is_cubic) * stretch)
    indices = np.floor(centres) + np.arange(1 - reach, reach + 1)
    distance = np.abs(indices - centres) / stretch
    weights = (
        AxisResize.keys_cubic(distance, call["cubic_coeff_a"]) if is_cubic else np.maximum(1 - distance, 0)
    )
    if call["exclude_outside"]:
        weights *= (indices >= 0) & (indices < length)
    weights /= weights.sum(1, keepdims=True)
    return Taps(np.clip(indices, 0, length - 1).astype(np.int32), weights.astype(np.float32))


def _as_own(call: NodeCall, taps: Taps, length: int, scale: float) -> AxisResize | None:
    """Finds settings of the graph's op that resample a row of noise as these taps do."""
    noise = np.random.default_rng(0).random(length)

    def resampled(each: Taps) -> Any:
        return (noise[each.indices] * each.weights).sum(1)

    for name in _FILTERS[call["mode"]]:
        for corners in False, True:
            own = AxisResize(len(taps.indices), name, corners, bool(call["antialias"]), scale)
            if np.allclose(resampled(own.taps(length)), resampled(taps), rtol=0, atol=1e-6):
                return own
    return None
