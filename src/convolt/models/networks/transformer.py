"""The pre-norm transformer layer of SigLIP and Whisper, over `[1, tokens, width]`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.networks.layers import LayerNorm, Linear
from convolt.models.weights import Settings, Weights

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {  # by transformers' names
    "gelu": ops.gelu,
    "gelu_new": partial(ops.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate="tanh"),
}


class LayerNames(NamedTuple):
    """Where one family of files keeps each part of a layer."""

    attention_norm: str
    mlp_norm: str
    up: str
    down: str
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    output: str = "self_attn.out_proj"


class LayerSpec(NamedTuple):
    width: int
    heads: int
    activation: Activation
    eps: float
    key_bias: bool = True


def activation_in(settings: Settings, key: str, default: str) -> Activation:
    if (activation := _ACTIVATIONS.get(settings.get(key, default))) is None:
        raise settings.unusable(key)
    return activation


def count_in(settings: Settings, key: str, default: int, dividing: int = 0) -> int:
    """Reads a setting that must be a positive whole number, and must divide `dividing` if that is given."""
    count: int = settings.get(key, default)
    if count < 1 or dividing % count:
        raise settings.unusable(key)
    return count


class EncoderLayer:
    def __init__(self, weights: Weights, names: LayerNames, spec: LayerSpec) -> None:
        width = spec.width
        self.heads, self.activation = spec.heads, spec.activation
        self.attention_norm = LayerNorm(weights[names.attention_norm], width, spec.eps)
        self.query = Linear(weights[names.query], width, width)
        self.key = Linear(weights[names.key], width, width, bias=spec.key_bias)
        self.value = Linear(weights[names.value], width, width)
        self.output = Linear(weights[names.output], width, width)
        self.mlp_norm = LayerNorm(weights[names.mlp_norm], width, spec.eps)
        self.up = Linear(weights[names.up], width)
        self.down = Linear(weights[names.down], self.up.outputs, width)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attend(self.attention_norm(x)) + x
        return self.down(self.activation(self.up(self.mlp_norm(x)))) + x

    def attend(self, x: Tensor) -> Tensor:
        query, key, value = (
            project(x).reshape(*x.shape[:2], self.heads, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = ops.scaled_dot_product_attention(query, key, value)
        return self.output(mixed.transpose(1, 2).reshape(x.shape))
