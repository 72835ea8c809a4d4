"""Computes the ops in plain NumPy, with float64 arithmetic, and shares no code with any backend."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from convolt.graph.node import Shape
from convolt.harness.ggml_cases.case import require, require_holdable

Array = NDArray[Any]

FLOAT32_MAX = float(np.finfo(np.float32).max)
_CHUNK_ELEMENTS = 2**21


class Window(NamedTuple):
    """How a kernel slides over the last axes of `[N, C, *spatial]`."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def spans(self) -> Shape:
        return tuple(gap * (taps - 1) + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    def overhang(self, sizes: Shape) -> Shape:
        """Returns how far the kernel reaches past the padded input, along each axis.

        ggml's size rule truncates towards zero, so it gives one output where that is less than a stride, and
        the taps beyond read zeros.
        """
        axes = zip(sizes, self.spans, self.padding, strict=True)
        return tuple(max(span - size - 2 * pad, 0) for size, span, pad in axes)

    def sides(self, sizes: Shape) -> tuple[tuple[int, int], ...]:
        """Returns the padding before and after each axis, overhang included."""
        return tuple(
            (pad, pad + extra) for pad, extra in zip(self.padding, self.overhang(sizes), strict=True)
        )

    def counts(self, sizes: Shape) -> Shape:
        positive = min(*self.kernel, *self.stride, *self.dilation) > 0
        require(positive, "kernel sizes, strides and dilations must be positive")
        require(min(self.padding) >= 0, "padding must not be negative")
        fits = all(extra < step for extra, step in zip(self.overhang(sizes), self.stride, strict=True))
        require(fits, "the kernel is larger than the padded input")
        axes = zip(sizes, self.sides(sizes), self.spans, self.stride, strict=True)
        return tuple((size + sum(sides) - span) // step + 1 for size, sides, span, step in axes)

    def over(self, x: Array, fill: float = 0) -> Array:
        """Returns the taps of every position, as an array `[N, C, *positions, *kernel]`."""
        pairs = [(0, 0), (0, 0), *self.sides(x.shape[2:])]
        require_holdable(math.prod(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)))
        padded = np.pad(x, pairs, constant_values=fill)
        windows: Any = sliding_window_view(padded, self.spans, tuple(range(2, x.ndim)))
        steps = (slice(None, None, step) for step in self.stride + self.dilation)
        return np.asarray(windows[:, :, *steps])


def im2col(x: Array, window: Window) -> Array:
    """Unfolds the windows of `x` into `[N, *positions, C, *kernel]`."""
    return np.moveaxis(window.over(x), 1, x.ndim - 1)


def conv(x: Array, weight: Array, window: Window) -> Array:
    axes = x.ndim - 2
    positions = window.counts(x.shape[2:])
    filters = weight.astype(np.float64).reshape(len(weight), -1)
    taps = np.moveaxis(window.over(x), range(2, 2 + axes), range(-axes, 0))  # [N, C, *kernel, *positions]
    result = np.empty((len(x), len(weight), *positions))
    rows = max(_CHUNK_ELEMENTS // (filters.shape[1] * positions[-1]), 1)
    for image, *depth in np.ndindex(len(x), *positions[:-2]):
        for first in range(0, positions[-2], rows):
            part = (image, ..., *depth, slice(first, first + rows), slice(None))
            columns = taps[part].astype(np.float64, order="C").reshape(filters.shape[1], -1)
            result[part] = (filters @ columns).reshape(result[part].shape)
    return result


def depthwise_conv(x: Array, weight: Array, window: Window) -> Array:
    taps, filters = window.over(x), weight[:, 0].astype(np.float64)
    result = np.zeros(taps.shape[:4])
    for channel, row, column in np.ndindex(filters.shape):
        result[:, channel] += taps[:, channel, :, :, row, column] * filters[channel, row, column]
    return result


def conv_transpose(x: Array, weight: Array, stride: int) -> Array:
    """Scatters each input element, times the kernel `[in, out, *taps]`, to `position * stride + tap`."""
    spans = [(size - 1) * stride + 1 for size in x.shape[2:]]
    sizes = [span + taps - 1 for span, taps in zip(spans, weight.shape[2:], strict=True)]
    result = np.zeros((len(x), weight.shape[1], *sizes))
    pixels = x.astype(np.float64).reshape(*x.shape[:2], -1)
    for tap in np.ndindex(weight.shape[2:]):
        targets = (slice(first, first + span, stride) for first, span in zip(tap, spans, strict=True))
        products = weight[:, :, *tap].astype(np.float64).T @ pixels
        result[:, :, *targets] += products.reshape(*products.shape[:2], *x.shape[2:])
    return result


def pool(x: Array, kind: str, window: Window) -> Array:
    taps = window.over(x, fill=-FLOAT32_MAX if kind == "max" else 0)
    combine = np.maximum if kind == "max" else np.add
    result = np.full(taps.shape[:4], -FLOAT32_MAX if kind == "max" else 0.0)
    for tap in np.ndindex(window.kernel):
        combine(result, taps[..., *tap], out=result)
    return result if kind == "max" else result / math.prod(window.kernel)


def upscale(x: Array, shape: Shape, mode: str) -> Array:
    """Resizes `x` to `shape`. `mode` applies to the last two axes; the others take the nearest element."""
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if axis < 2 or mode == "nearest":
            sources = np.arange(new, dtype=np.float32) / (np.float32(new) / np.float32(old))
            x = np.take(x, np.minimum(sources.astype(int), old - 1), axis)
        else:
            require_holdable(old * new)
            x = np.moveaxis(np.tensordot(x, _interpolation_matrix(old, new, mode), (axis, 1)), -1, axis)
    return x


def _interpolation_matrix(old: int, new: int, mode: str) -> Array:
    kind, _, flag = mode.partition("|")
    half, factor = 0.5, new / old
    if flag == "align_corners":
        half, factor = 0.0, (new - 1) / (old - 1) if min(old, new) > 1 else factor
    matrix = np.zeros((new, old))
    for output, row in enumerate(matrix):
        centre = (output + half) / factor - half
        if flag == "antialias":
            row[:] = np.maximum(1 - np.abs(np.arange(old) - centre) / max(1, 1 / factor), 0)
            row /= row.sum()
            continue
        reach, weight = (1, _triangle) if kind == "bilinear" else (2, _keys)
        for source in range(math.floor(centre) + 1 - reach, math.floor(centre) + 1 + reach):
            row[min(max(source, 0), old - 1)] += weight(abs(source - centre))
    return matrix


def _triangle(distance: float) -> float:
    return 1 - distance


def _keys(distance: float, a: float = -0.75) -> float:
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def mul_mat(a: Array, b: Array) -> Array:
    """Computes `b @ a.T`, where each batch of `a` serves a run of consecutive batches of `b`."""
    for axis in 0, 1:
        a = np.repeat(a, b.shape[axis] // a.shape[axis], axis)
    return b.astype(np.float64) @ a.astype(np.float64).swapaxes(2, 3)


def get_rows(table: Array, indices: Array) -> Array:
    outer, inner = np.ogrid[: table.shape[0], : table.shape[1]]
    return np.asarray(table[outer[..., None], inner[..., None], indices])
