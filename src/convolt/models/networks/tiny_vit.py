"""TinyViT (Wu et al., 2022) as MobileSAM's image encoder: a sixteenth of the size, and a neck."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.networks.layers import BatchNorm, Conv2d, LayerNorm, Linear, biases_by_pair
from convolt.models.weights import Weights

REDUCTION = 16

_MERGING_STRIDES = (2, 2, 1)


class LayerNorm2d(LayerNorm):
    """A layer norm over the channels of `[N, C, H, W]`."""

    def __init__(self, weights: Weights, channels: int) -> None:
        super().__init__(weights, channels, 1e-6)

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNorm:
    """A convolution and its batch norm. vision.cpp's files have the norm folded into a weight and a bias."""

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int | None = None,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        is_folded = "c.bias" in weights
        self.conv = Conv2d(weights["c"], inputs, outputs, kernel, stride, is_folded, groups=groups)
        self.outputs = self.conv.outputs
        self.norm = None if is_folded else BatchNorm(weights["bn"], self.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)) if self.norm else self.conv(x)


class Bottleneck:
    """A pointwise, a depthwise and a pointwise convolution, as in MBConv blocks and between resolutions."""

    def __init__(self, weights: Weights, inputs: int, outputs: int | None = None, stride: int = 1) -> None:
        self.conv1 = ConvNorm(weights["conv1"], inputs)
        hidden = self.conv1.outputs
        self.conv2 = ConvNorm(weights["conv2"], hidden, hidden, 3, stride, groups=hidden)
        self.conv3 = ConvNorm(weights["conv3"], hidden, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv3(ops.gelu(self.conv2(ops.gelu(self.conv1(x)))))


class MBConv:
    def __init__(self, weights: Weights, channels: int) -> None:
        self.body = Bottleneck(weights, channels, channels)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.gelu(self.body(x) + x)


def _attention_biases(weights: Weights) -> Tensor:
    """Returns the biases `[heads, tokens, tokens]`. PyTorch's files hold one for each distance."""
    if (name := "attention_biases_indexed") in weights:
        tokens = math.isqrt(weights.shape(name, [None, None, None])[1]) ** 2
        return weights.tensor(name, [None, tokens, tokens])
    window = math.isqrt(weights.shape("attention_biases", [None, None])[1])
    down, across = (abs(at[:, None] - at) for at in np.divmod(np.arange(window**2), window))
    return biases_by_pair(
        weights.tensor("attention_biases", [None, window**2]).transpose(0, 1), down * window + across
    )


class WindowAttention:
    """Attends within square windows. It takes and returns `[1, height, width, channels]`."""

    def __init__(self, weights: Weights, channels: int) -> None:
        self.biases = _attention_biases(weights)
        self.heads, self.window = self.biases.shape[0], math.isqrt(self.biases.shape[1])
        if channels % self.heads:
            raise weights.error(f"{weights.prefix}qkv cannot be shared among {self.heads} heads")
        self.norm = LayerNorm(weights["norm"], channels, 1e-5)
        self.qkv = Linear(weights["qkv"], channels, 3 * channels)
        self.projection = Linear(weights["proj"], channels, channels)

    def __call__(self, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        size = self.window
        # The padding is normalised and attended to like any token, as it was in training.
        padded = ops.pad(x, (0, 0, 0, -width % size, 0, -height % size))
        rows, columns = padded.shape[1] // size, padded.shape[2] // size
        windows = padded.reshape(rows, size, columns, size, channels).transpose(1, 2)
        together = self.qkv(self.norm(windows).reshape(-1, size * size, channels))
        query, key, value = together.reshape(-1, size * size, self.heads, 3, channels // self.heads).permute(
            3, 0, 2, 1, 4
        )
        mixed = ops.scaled_dot_product_attention(query, key, value, self.biases).transpose(1, 2)
        windows = self.projection(mixed.reshape(rows, columns, size, size, channels))
        return windows.transpose(1, 2).reshape(padded.shape)[:, :height, :width]


class TransformerBlock:
    def __init__(self, weights: Weights, channels: int) -> None:
        self.attention = WindowAttention(weights["attn"], channels)
        self.local = ConvNorm(weights["local_conv"], channels, channels, 3, groups=channels)
        self.norm = LayerNorm(weights["mlp.norm"], channels, 1e-5)
        self.fc1 = Linear(weights["mlp.fc1"], channels)
        self.fc2 = Linear(weights["mlp.fc2"], self.fc1.outputs, channels)

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.attention(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        tokens = self.local(x).permute(0, 2, 3, 1)
        return (self.fc2(ops.gelu(self.fc1(self.norm(tokens)))) + tokens).permute(0, 3, 1, 2)


class TinyViT:
    def __init__(self, weights: Weights) -> None:
        first = ConvNorm(weights["patch_embed.seq.0"], 3, kernel=3, stride=2)
        second = ConvNorm(weights["patch_embed.seq.2"], first.outputs, kernel=3, stride=2)
        self.layers: list[Callable[[Tensor], Tensor]] = [first, ops.gelu, second]
        channels = second.outputs
        for index in range(len(_MERGING_STRIDES) + 1):
            stage, kind = weights["layers", index], TransformerBlock if index else MBConv
            self.layers += [kind(block, channels) for block in stage["blocks"].numbered()]
            if index < len(_MERGING_STRIDES):
                merging = Bottleneck(stage["downsample"], channels, stride=_MERGING_STRIDES[index])
                self.layers.append(merging)
                channels = merging.conv3.outputs

        narrow = Conv2d(weights["neck.0"], channels, kernel=1, bias=False)
        self.outputs = narrow.outputs
        self.layers += [
            narrow,
            LayerNorm2d(weights["neck.1"], self.outputs),
            Conv2d(weights["neck.2"], self.outputs, self.outputs, bias=False),
            LayerNorm2d(weights["neck.3"], self.outputs),
        ]
        weights.ignore("norm_head.", "head.")  # the classifier that TinyViT was born with

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
