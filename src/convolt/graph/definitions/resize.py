"""Defines resizing by a table of taps for each axis, so that every backend samples the same positions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.checks import require, require_floats
from convolt.graph.node import Node, Op, Shape

# `nearest` multiplies by in/out as PyTorch does; `nearest-ggml` divides by out/in. In f32 they can differ.
Filter = Literal["nearest", "nearest-exact", "nearest-ggml", "linear", "cubic"]


class Taps(NamedTuple):
    """How one axis is resampled: output `i` sums `weights[i, t] * input[indices[i, t]]` over `t`.

    The indices are always in range.
    """

    indices: NDArray[np.int32]
    weights: NDArray[np.float32]


@dataclass(frozen=True)
class AxisResize:
    size: int
    filter: Filter = "nearest"
    align_corners: bool = False
    antialias: bool = False
    scale: float | None = None  # output pixels per input pixel, where that is not the ratio of the sizes

    def taps(self, source: int) -> Taps:
        position = np.arange(self.size, dtype=np.float32)
        step = np.float32(1 / self.scale if self.scale else source / self.size)
        if self.filter.startswith("nearest"):
            if self.filter == "nearest-ggml":
                nearest = position / np.float32(self.size / source)
            else:
                nearest = (position + (0.5 if self.filter == "nearest-exact" else 0)) * step
            indices = np.minimum(nearest.astype(np.int32), source - 1)[:, None]
            return Taps(indices, np.ones(indices.shape, np.float32))

        exact_step = 1 / self.scale if self.scale else source / self.size
        outputs = np.arange(self.size, dtype=np.float64)
        centres = (outputs + 0.5) * exact_step - 0.5
        if self.align_corners and not self.antialias:
            centres = outputs * ((source - 1) / max(self.size - 1, 1))
        stretch = max(exact_step, 1.0) if self.antialias else 1.0
        reach = int(np.ceil((2 if self.filter == "cubic" else 1) * stretch))
        neighbours = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
        weights = self._kernel(np.abs(neighbours - centres[:, None]) / stretch)
        if self.antialias:
            weights *= (neighbours >= 0) & (neighbours < source)
            weights /= weights.sum(axis=1, keepdims=True)
        return Taps(np.clip(neighbours, 0, source - 1).astype(np.int32), weights.astype(np.float32))

    def _kernel(self, distance: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.filter == "linear":
            return np.maximum(1 - distance, 0)
        # PyTorch follows Pillow's parameter when it antialiases, and OpenCV's when not.
        return self.keys_cubic(distance, -0.5 if self.antialias else -0.75)

    @staticmethod
    def keys_cubic(distance: NDArray[np.float64], a: float) -> NDArray[np.float64]:
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * a
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@dataclass(frozen=True)
class Resize(Op):
    """Resizes the last `len(axes)` axes, one independently of the other."""

    name = "interpolate"
    follows_input_layout = True
    axes: tuple[AxisResize, ...]

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        kept = len(x.shape) - len(self.axes)
        require(kept >= 0, self.name, f"{list(x.shape)} has fewer than {len(self.axes)} axes")
        sizes = tuple(axis.size for axis in self.axes)
        positive = min(*sizes, *x.shape[kept:]) > 0
        require(positive, self.name, f"cannot resize {list(x.shape[kept:])} to {list(sizes)}")
        return x.shape[:kept] + sizes, F32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis < len(result) - len(self.axes))
