"""The pooling ops, with fixed or adaptive windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from convolt.graph.definitions.checks import require
from convolt.graph.definitions.spatial import Pool
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats, integers
from convolt.ops._arguments import Sizes, batched, per_axis
from convolt.ops._matrix import get_rows
from convolt.ops._reductions import amax, mean
from convolt.ops._spatial import pad

Kind = Literal["max", "avg"]
OutputSize = int | Sequence[int | None]


def max_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Returns the largest value in each window of `[N, C, L]`."""
    return _pool(1, "max", input, kernel_size, stride, padding, dilation, ceil_mode, True)


def avg_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Returns the mean of each window of `[N, C, L]`."""
    return _pool(1, "avg", input, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def max_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Returns the largest value in each window of `[N, C, H, W]`."""
    return _pool(2, "max", input, kernel_size, stride, padding, dilation, ceil_mode, True)


def avg_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Returns the mean of each window of `[N, C, H, W]`."""
    return _pool(2, "avg", input, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def adaptive_avg_pool1d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Returns the means of `output_size` windows that cover the last axis."""
    return _adaptive_pool(1, "avg", input, output_size)


def adaptive_avg_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Returns the means of `output_size` windows that cover the last two axes. `None` keeps a length."""
    return _adaptive_pool(2, "avg", input, output_size)


def adaptive_max_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Returns the largest values of the windows that `adaptive_avg_pool2d` averages."""
    return _adaptive_pool(2, "max", input, output_size)


def _pool(
    axes: int,
    kind: Kind,
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    count_padding: bool,
) -> Tensor:
    name, x = f"{kind}_pool{axes}d", as_floats(input)
    require(x.ndim - axes in (1, 2), name, f"the input needs {axes + 2} axes, not {list(x.shape)}")

    def pair(what: str, value: Sizes, for_one_row: int = 1) -> Shape:
        return (for_one_row,) * (2 - axes) + per_axis(name, what, value, axes)

    op = Pool(
        kind,
        pair("kernel_size", kernel_size),
        pair("stride", kernel_size if stride is None else stride),
        pair("padding", padding, 0),
        pair("dilation", dilation),
        bool(ceil_mode),
        bool(count_padding),
    )
    images = x[..., None, :] if axes == 1 else x
    result = batched(images, 2, lambda batch: apply(op, batch))
    return result[..., 0, :] if axes == 1 else result


def _adaptive_pool(axes: int, kind: Kind, input: TensorLike, output_size: OutputSize) -> Tensor:
    name, x = f"adaptive_{kind}_pool{axes}d", as_floats(input)
    require(x.ndim - axes in (1, 2), name, f"the input needs {axes + 2} axes, not {list(x.shape)}")
    lengths, spatial = x.shape[-axes:], range(x.ndim - axes, x.ndim)
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    require(len(wanted) == axes, name, f"output_size needs {axes} values, not {len(wanted)}")
    given = [old if new is None else new for old, new in zip(lengths, wanted, strict=True)]
    counts = integers(name, "output_size", given)
    require(min(*counts, *lengths) > 0, name, f"{list(x.shape)} cannot be pooled to {list(counts)}")
    if max(counts) == 1:
        return (amax if kind == "max" else mean)(x, spatial, keepdim=True)

    # One plain pooling serves the axes that divide evenly.
    window = [1 if old % new else old // new for old, new in zip(lengths, counts, strict=True)]
    if max(window) > 1:
        x = _pool(axes, kind, x, window, None, 0, 1, False, True)
    for axis, count in zip(spatial, counts, strict=True):
        if x.shape[axis] != count:
            x = _pool_unevenly(kind, x.transpose(0, axis), count).transpose(0, axis)
    return x


def _pool_unevenly(kind: Kind, x: Tensor, count: int) -> Tensor:
    """Gathers each window along axis 0, and fills up the short ones from an added row that has no effect."""
    length, *others = x.shape
    edges = np.arange(count + 1)[:, None] * length
    starts, stops = edges[:-1] // count, -(-edges[1:] // count)
    longest = (stops - starts).max()
    taps = starts + np.arange(longest)
    rows = pad(x.reshape(length, math.prod(others)), (0, 0, 0, 1), value=-math.inf if kind == "max" else 0)
    windows = get_rows(rows, np.where(taps < stops, taps, length).astype(np.int32))
    pooled = amax(windows, 1) if kind == "max" else mean(windows, 1) * (longest / (stops - starts))
    return pooled.reshape(count, *others)
