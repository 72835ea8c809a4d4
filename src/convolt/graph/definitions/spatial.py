"""Defines pooling and padding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.checks import require, require_floats, window_counts
from convolt.graph.node import Node, Op, Shape


@dataclass(frozen=True)
class Pool(Op):
    """Takes the maximum or the average of each window over the last two axes of `[N, C, H, W]`.

    `max` skips padding, and a window with nothing else gives the lowest finite f32, as in ggml. `avg`
    divides by the taps inside the padded input, or inside the input itself without `count_padding`.
    """

    follows_input_layout = True
    kind: Literal["max", "avg"]
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape = (1, 1)
    ceil_mode: bool = False
    count_padding: bool = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_pool2d"

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        require(len(x.shape) == 4, self.name, f"the input needs 4 axes, not {list(x.shape)}")
        slack = [max(step - 1, 0) if self.ceil_mode else 0 for step in self.stride]
        padding = [(pad, pad + extra) for pad, extra in zip(self.padding, slack, strict=True)]
        counts = list(window_counts(self.name, x.shape[2:], self.kernel, self.stride, padding, self.dilation))
        for axis, size in enumerate(x.shape[2:]):
            starts_past_input = (counts[axis] - 1) * self.stride[axis] >= size + self.padding[axis]
            if self.ceil_mode and starts_past_input:
                counts[axis] -= 1
        return (*x.shape[:2], *counts), F32

    def flops(self, result: Shape, *inputs: Shape) -> int:
        return math.prod(result) * math.prod(self.kernel)

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(axis < 2)


PadMode = Literal["constant", "reflect", "replicate", "circular"]


@dataclass(frozen=True)
class Pad(Op):
    name = "pad"
    follows_input_layout = True
    padding: tuple[tuple[int, int], ...]  # before and after, for every axis; never negative
    mode: PadMode = "constant"
    value: float = 0.0

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require_floats(self.name, x)
        for size, pair in zip(x.shape, self.padding, strict=True):
            most = {"reflect": size - 1, "circular": size, "replicate": max(pair) if size else 0}.get(
                self.mode
            )
            fits = most is None or max(pair) <= max(most, 0)
            require(fits, self.name, f"{self.mode} padding of {max(pair)} is too much for an axis of {size}")
        return tuple(size + sum(pair) for size, pair in zip(x.shape, self.padding, strict=True)), F32

    def cut_unit(self, axis: int, result: Shape) -> int:
        return int(not any(self.padding[axis]))
