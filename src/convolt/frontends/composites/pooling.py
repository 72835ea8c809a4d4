"""Pooling over one to three axes, with padding that may differ from side to side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from convolt import ops
from convolt.graph.definitions.spatial import Pool
from convolt.graph.tensor import Tensor, apply


class PoolAxis(NamedTuple):
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def windows(self, length: int, ceil_mode: bool) -> int:
        room = length + self.before + self.after - (self.taps - 1) * self.dilation - 1
        count = (room + ceil_mode * (self.stride - 1)) // self.stride + 1
        return count - (ceil_mode and (count - 1) * self.stride >= length + self.before)


def pooled(
    x: Tensor,
    kind: Literal["max", "avg", "sum"],
    axes: Sequence[PoolAxis],
    ceil_mode: bool = False,
    counts_padding: bool = False,
) -> Tensor:
    """Pools the axes of `[N, C, *spatial]`. A sum counts padding as 0."""
    if kind != "sum" and len(axes) == 2 and all(axis.before == axis.after for axis in axes):
        taps, stride, dilation, padding, _ = zip(*axes, strict=True)
        return apply(Pool(kind, taps, stride, padding, dilation, ceil_mode, counts_padding), x)
    for at, axis in enumerate(axes, 2):
        before, (length, *after) = x.shape[:at], x.shape[at:]
        count = axis.windows(length, ceil_mode)
        taken = np.arange(count)[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation - axis.before
        amounts = (0, 0, axis.before, int(taken.max()) + 1 - length)
        columns = x.reshape(1, math.prod(before), length, math.prod(after))
        columns = ops.pad(columns, amounts, value=-math.inf if kind == "max" else 0)
        op = Pool(
            "max" if kind == "max" else "avg", (axis.taps, 1), (axis.stride, 1), (0, 0), (axis.dilation, 1)
        )
        columns = apply(op, columns)
        if kind != "max":
            first, end = (-axis.before, length + axis.after) if counts_padding else (0, length)
            inside = ((first <= taken) & (taken < end)).sum(1, keepdims=True)
            columns = columns * (axis.taps / inside if kind == "avg" else axis.taps)
        x = columns.reshape(*before, count, *after)
    return x
