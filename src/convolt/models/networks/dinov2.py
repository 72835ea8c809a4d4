"""DINOv2 (Oquab et al., 2023) as transformers saves it: the vision transformer inside Depth-Anything."""

from __future__ import annotations

import math
from collections.abc import Iterator

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.networks.layers import LayerNorm, Linear
from convolt.models.weights import Weights

HEAD_SIZE = 64  # in every published size
EPSILON = 1e-6


class Embeddings:
    def __init__(self, weights: Weights) -> None:
        projection = weights["patch_embeddings.projection"]
        self.width, _, self.patch, _ = projection.shape("weight", [None, 3, None, None])
        self.kernel = projection.tensor("weight", [self.width, 3, self.patch, self.patch])
        self.bias = projection.tensor("bias", [self.width])

        side = max(math.isqrt(weights.shape("position_embeddings", [1, None, self.width])[1] - 1), 1)
        positions = weights.tensor("position_embeddings", [1, 1 + side * side, self.width])
        self.class_token = weights.tensor("cls_token", [1, 1, self.width]) + positions[:, :1]
        self.positions = positions[:, 1:].reshape(1, side, side, self.width).permute(0, 3, 1, 2)
        weights.ignore("mask_token")  # for training

    def __call__(self, x: Tensor) -> Tensor:
        patches = ops.conv2d(x, self.kernel, self.bias, stride=self.patch)
        positions = ops.interpolate(self.positions, patches.shape[2:], mode="bicubic").permute(0, 2, 3, 1)
        # The cast makes the positions dense when they are folded.
        tokens = (patches.permute(0, 2, 3, 1) + ops.cast(positions, "f32")).reshape(1, -1, self.width)
        return ops.cat([self.class_token, tokens], 1)


class Attention:
    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        parts = [weights["attention", name] for name in ("query", "key", "value")]
        self.weight = ops.cat([part.tensor("weight", [width, width]) for part in parts])
        self.bias = ops.cat([part.tensor("bias", [width]) for part in parts])
        self.output = Linear(weights["output.dense"], width, width)
        self.heads = heads

    def __call__(self, x: Tensor) -> Tensor:
        together = ops.linear(x, self.weight, self.bias).reshape(*x.shape[:2], 3, self.heads, -1)
        query, key, value = together.permute(2, 0, 3, 1, 4)
        mixed = ops.scaled_dot_product_attention(query, key, value)
        return self.output(mixed.transpose(1, 2).reshape(x.shape))


class Layer:
    def __init__(self, weights: Weights, width: int, heads: int, eps: float) -> None:
        self.norm1, self.norm2 = (LayerNorm(weights[name], width, eps) for name in ("norm1", "norm2"))
        self.scale1, self.scale2 = (weights[f"layer_scale{n}"].tensor("lambda1", [width]) for n in (1, 2))
        self.attention = Attention(weights["attention"], width, heads)
        self.fc1 = Linear(weights["mlp.fc1"], width)
        self.fc2 = Linear(weights["mlp.fc2"], self.fc1.outputs, width)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attention(self.norm1(x)) * self.scale1 + x
        return self.fc2(ops.gelu(self.fc1(self.norm2(x)))) * self.scale2 + x


class Dinov2:
    def __init__(self, weights: Weights, heads: int | None = None, eps: float = EPSILON) -> None:
        self.embeddings = Embeddings(weights["embeddings"])
        self.width, self.patch = self.embeddings.width, self.embeddings.patch
        heads = self.width // HEAD_SIZE if heads is None else heads
        if heads < 1 or self.width % heads:
            raise weights.error(f"DINOv2's {self.width} channels cannot be shared among {heads} heads")
        self.layers = [Layer(layer, self.width, heads, eps) for layer in weights["encoder.layer"].numbered()]
        self.norm = LayerNorm(weights["layernorm"], self.width, eps)

    def features(self, x: Tensor, taps: list[int]) -> Iterator[Tensor]:
        """Yields the patches' tokens after each of the layers `taps`, as `[1, width, rows, columns]`."""
        rows, columns = (side // self.patch for side in x.shape[2:])
        x = self.embeddings(x)
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index in taps:
                yield self.norm(x[:, 1:]).reshape(1, rows, columns, self.width).permute(0, 3, 1, 2)
