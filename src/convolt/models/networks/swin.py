"""The Swin transformer (Liu et al., 2021) as a backbone, under the names of its authors' detection code."""

from __future__ import annotations

import math
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.networks.layers import LayerNorm, Linear, biases_by_pair
from convolt.models.weights import Weights

_PATCH = 4
_STAGES = 4
_MASKED = -100.0


class Windows:
    """Where each token of a grid goes when that is padded, rolled by `shift` and cut into windows.

    The roll brings far edges together in the last row and column of windows, so those need a mask. Sorted
    by it, windows fall into four groups at the most, and each group shares one small table of biases.
    """

    def __init__(self, height: int, width: int, size: int, shift: int) -> None:
        def cut(grid: NDArray[np.integer]) -> NDArray[np.integer]:
            rolled = np.roll(grid, (-shift, -shift), (0, 1))
            return rolled.reshape(-1, size, grid.shape[1] // size, size).swapaxes(1, 2).reshape(-1, size**2)

        tokens = height * width  # also the index of the row of zeros that stands for all padding
        padding = (0, -height % size), (0, -width % size)
        grid = np.pad(np.arange(tokens).reshape(height, width), padding, constant_values=tokens)
        wraps_down, wraps_across = np.indices(grid.shape) < shift
        kinds, kind_of, counts = np.unique(
            cut(2 * wraps_down + wraps_across), axis=0, return_inverse=True, return_counts=True
        )
        self._sources = cut(grid)[np.argsort(kind_of, kind="stable")].reshape(-1)
        self._places = np.argsort(self._sources)[:tokens]
        self.groups = [slice(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]
        self.masks = np.where(kinds[:, :, None] == kinds[:, None, :], 0, _MASKED).astype(np.float32)

    def partition(self, x: Tensor) -> Tensor:
        is_padded = len(self._sources) > len(self._places)
        return ops.get_rows(ops.pad(x, (0, 0, 0, 1)) if is_padded else x, self._sources)

    def reverse(self, x: Tensor) -> Tensor:
        return ops.get_rows(x, self._places)


class WindowAttention:
    def __init__(self, weights: Weights, width: int, window: int) -> None:
        span = 2 * window - 1
        table = weights.tensor("relative_position_bias_table", [span**2, None])
        if width % table.shape[1]:
            raise weights.error(f"{table.shape[1]} heads do not fit tensor {weights.prefix + 'qkv.weight'!r}")
        rows, columns = (a[:, None] - a + window - 1 for a in np.indices((window, window)).reshape(2, -1))
        self.bias = biases_by_pair(table, rows * span + columns)
        weights.ignore("relative_position_index")
        self.qkv = Linear(weights["qkv"], width, 3 * width)
        self.proj = Linear(weights["proj"], width, width)

    def __call__(self, x: Tensor, windows: Windows) -> Tensor:
        width, (heads, tokens, _) = x.shape[1], self.bias.shape
        qkv = self.qkv(windows.partition(x))
        qkv = qkv.reshape(-1, tokens, 3, heads, width // heads).permute(2, 0, 3, 1, 4)
        attended = [
            ops.scaled_dot_product_attention(qkv[0, group], qkv[1, group], qkv[2, group], self.bias + mask)
            for group, mask in zip(windows.groups, windows.masks, strict=True)
        ]
        joined = ops.cat([part.permute(0, 2, 1, 3) for part in attended], 0)
        return self.proj(windows.reverse(joined.reshape(-1, width)))


class Block:
    def __init__(self, weights: Weights, width: int, window: int) -> None:
        self.norm1, self.norm2 = LayerNorm(weights["norm1"], width), LayerNorm(weights["norm2"], width)
        self.attention = WindowAttention(weights["attn"], width, window)
        self.fc1 = Linear(weights["mlp.fc1"], width)
        self.fc2 = Linear(weights["mlp.fc2"], self.fc1.outputs, width)

    def __call__(self, x: Tensor, windows: Windows) -> Tensor:
        x = self.attention(self.norm1(x), windows) + x
        return self.fc2(ops.gelu(self.fc1(self.norm2(x)))) + x


class Stage:
    """The blocks that run at one resolution. They take and give `[height, width, channels]`."""

    def __init__(self, weights: Weights, width: int, window: int) -> None:
        blocks = weights["blocks"].numbered() or [weights["blocks", 0]]
        self.blocks = [Block(block, width, window) for block in blocks]
        self.window = window

    def __call__(self, grid: Tensor) -> Tensor:
        height, width, channels = grid.shape
        in_turn = [Windows(height, width, self.window, shift) for shift in (0, self.window // 2)]
        x = grid.reshape(-1, channels)
        for index, block in enumerate(self.blocks):
            x = block(x, in_turn[index % 2])
        return x.reshape(grid.shape)


class PatchMerging:
    def __init__(self, weights: Weights, width: int) -> None:
        self.norm = LayerNorm(weights["norm"], 4 * width)
        self.reduction = weights.matrix("reduction.weight", [2 * width, 4 * width])

    def __call__(self, grid: Tensor) -> Tensor:
        height, width, channels = grid.shape
        if height % 2 or width % 2:
            grid = ops.pad(grid, (0, 0, 0, width % 2, 0, height % 2))
        rows, columns = grid.shape[0] // 2, grid.shape[1] // 2
        squares = grid.reshape(rows, 2, columns, 2, channels).permute(0, 2, 3, 1, 4)
        return ops.linear(self.norm(squares.reshape(rows, columns, 4 * channels)), self.reduction)


class Swin:
    """Turns one image into features `[1, channels, height, width]` at 1/4, 1/8, 1/16 and 1/32 of its size."""

    def __init__(self, weights: Weights) -> None:
        self.patch_weight = weights.tensor("patch_embed.proj.weight", [None, 3, _PATCH, _PATCH])
        self.widths = [self.patch_weight.shape[0] << stage for stage in range(_STAGES)]
        self.patch_bias = weights.tensor("patch_embed.proj.bias", self.widths[:1])
        self.patch_norm = LayerNorm(weights["patch_embed.norm"], self.widths[0])
        offsets, _ = weights["layers.0.blocks.0.attn"].shape("relative_position_bias_table", [None, None])
        window = (math.isqrt(offsets) + 1) // 2
        numbered = list(enumerate(self.widths))
        self.stages = [Stage(weights["layers", n], width, window) for n, width in numbered]
        self.norms = [LayerNorm(weights[f"norm{n}"], width) for n, width in numbered]
        self.mergers = [PatchMerging(weights["layers", n, "downsample"], width) for n, width in numbered[:-1]]

    def __call__(self, image: Tensor) -> list[Tensor]:
        patches = ops.conv2d(image, self.patch_weight, self.patch_bias, _PATCH)
        grid, features = self.patch_norm(patches[0].permute(1, 2, 0)), []
        for index, (stage, norm) in enumerate(zip(self.stages, self.norms, strict=True)):
            grid = stage(self.mergers[index - 1](grid) if index else grid)
            features.append(norm(grid).permute(2, 0, 1)[None])
        return features
