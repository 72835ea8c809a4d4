"""Layers that several networks share. Each reads and checks its weights when it is made."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.weights import Weights


class Conv2d:
    """A square convolution, padded to keep the size. Without `outputs`, the weights say how many."""

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int | None = None,
        kernel: int = 3,
        stride: int = 1,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        self._weight = weights.tensor("weight", [outputs, inputs // groups, kernel, kernel])
        self.outputs = self._weight.shape[0]
        self._bias = weights.tensor("bias", [self.outputs]) if bias else None
        self._stride, self._padding, self._groups = stride, kernel // 2, groups

    def __call__(self, x: Tensor) -> Tensor:
        return ops.conv2d(x, self._weight, self._bias, self._stride, self._padding, groups=self._groups)


class ConvTranspose2d:
    """Enlarges by `factor`, which is both the kernel's size and its stride."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, factor: int) -> None:
        self._weight = weights.tensor("weight", [inputs, outputs, factor, factor])
        self._bias = weights.tensor("bias", [outputs])
        self._factor = factor

    def __call__(self, x: Tensor) -> Tensor:
        return ops.conv_transpose2d(x, self._weight, self._bias, self._factor)


class BatchNorm:
    def __init__(self, weights: Weights, channels: int) -> None:
        names = ("running_mean", "running_var", "weight", "bias")
        self._arrays = [weights.array(name, [channels]) for name in names]

    def __call__(self, x: Tensor) -> Tensor:
        mean, variance, weight, bias = self._arrays
        return ops.batch_norm(x, mean, variance, weight, bias)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float = 1e-5) -> None:
        self._weight, self._bias = weights.tensor("weight", [width]), weights.tensor("bias", [width])
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class Linear:
    def __init__(self, weights: Weights, inputs: int, outputs: int | None = None, bias: bool = True) -> None:
        self._weight = weights.matrix("weight", [outputs, inputs])
        self.outputs = self._weight.shape[0]
        self._bias = weights.tensor("bias", [self.outputs]) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self._weight, self._bias)


def biases_by_pair(table: Tensor, rows: NDArray[np.integer]) -> Tensor:
    """Returns biases `[heads, tokens, tokens]` from a table `[rows, heads]` and each token pair's row."""
    by_head = ops.get_rows(table, rows.reshape(-1)).transpose(0, 1).reshape(-1, *rows.shape)
    return ops.cast(by_head, "f32")  # makes it dense when it is folded
