"""ResNet (He et al., 2015) as transformers saves it, with basic or bottleneck blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import BatchNorm, Conv2d, Linear
from convolt.models.preprocessing import ConvNextPreprocessor
from convolt.models.tasks.classifier import Classifier
from convolt.models.weights import Settings, Weights
from convolt.notices import notices

NAME = "ResNet"

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Activation] = {
    "relu": ops.relu,
    "gelu": ops.gelu,
    "silu": ops.silu,
    "swish": ops.silu,
    "leaky_relu": ops.leaky_relu,
}


def recognises(weights: Weights) -> bool:
    return "resnet.embedder.embedder.convolution.weight" in weights


def build(weights: Weights, target: ModelTarget) -> Model:
    config = weights.settings("config.json")
    if config.get("model_type", "resnet") != "resnet":
        raise config.unusable("model_type")
    network = _network(weights, config)
    weights.require_all_used(NAME)
    preprocessing = weights.settings("preprocessor_config.json")
    if missing := [settings.path.name for settings in (config, preprocessing) if not settings.values]:
        notices.warning(
            "convolt: no %s beside the weights; assuming ResNet-50's set-up", " or ".join(missing)
        )
    return Classifier(f"{NAME}-{network.depth}", network, ConvNextPreprocessor(preprocessing), config, target)


class Layer(NamedTuple):
    """Where a convolution's tensors are, and those of the batch norm after it."""

    conv: Weights
    norm: Weights


class ConvNorm:
    def __init__(
        self, layer: Layer, inputs: int, kernel: int, stride: int, outputs: int | None = None
    ) -> None:
        read = layer.conv.shape("weight", [outputs, None if kernel == 3 else inputs, kernel, kernel])[1]
        groups = inputs // read if inputs % read == 0 else 1  # a ResNeXt's 3×3 layers have groups
        self.conv = Conv2d(layer.conv, inputs, outputs, kernel, stride, bias=False, groups=groups)
        self.norm = BatchNorm(layer.norm, self.conv.outputs)
        self.outputs = self.conv.outputs

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Block:
    """A basic block of two layers, or a bottleneck of three. It has a shortcut only if the shape changes."""

    def __init__(
        self,
        layers: Sequence[Layer],
        shortcut: Layer,
        inputs: int,
        stride: int,
        activation: Activation,
        strides_first: bool = False,
        shortcut_pools: bool = False,
    ) -> None:
        is_bottleneck = len(layers) == 3
        kernels = (1, 3, 1) if is_bottleneck else (3, 3)
        strided = 1 if is_bottleneck and not strides_first else 0
        self.layers: list[ConvNorm] = []
        self.outputs = inputs
        for index, (layer, kernel) in enumerate(zip(layers, kernels, strict=True)):
            self.layers.append(ConvNorm(layer, self.outputs, kernel, stride if index == strided else 1))
            self.outputs = self.layers[-1].outputs
        self.pool = stride if shortcut_pools else 1
        changes_shape = stride != 1 or inputs != self.outputs
        self.shortcut = (
            ConvNorm(shortcut, inputs, 1, stride // self.pool, self.outputs) if changes_shape else None
        )
        self.activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        residual = (
            ops.avg_pool2d(x, self.pool, ceil_mode=True, count_include_pad=False) if self.pool > 1 else x
        )
        residual = self.shortcut(residual) if self.shortcut else residual
        for layer in self.layers[:-1]:
            x = ops.relu(layer(x))  # whatever `hidden_act` says, as in transformers
        return self.activation(self.layers[-1](x) + residual)


@dataclass(frozen=True)
class ResNet:
    stem: Sequence[ConvNorm]
    blocks: Sequence[Block]
    head: Linear
    activation: Activation

    @property
    def depth(self) -> int:
        return 2 + sum(len(block.layers) for block in self.blocks)

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.stem:
            x = self.activation(layer(x))
        x = ops.max_pool2d(x, 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return self.head(ops.avg_pool2d(x, x.shape[2:]).reshape(x.shape[:2]))


def _network(weights: Weights, config: Settings) -> ResNet:
    def layer(module: Weights) -> Layer:
        return Layer(module["convolution"], module["normalization"])

    if (activation := _ACTIVATIONS.get(config.get("hidden_act", "relu"))) is None:
        raise config.unusable("hidden_act")
    first_stride = 2 if config.get("downsample_in_first_stage", False) else 1
    strides_first = config.get("downsample_in_bottleneck", False)
    stages = weights["resnet.encoder.stages"]
    depths = config.get("depths", [len(stage["layers"].numbered()) for stage in stages.numbered()])
    if not all(isinstance(depth, int) and depth > 0 for depth in depths):
        raise config.unusable("depths")

    stem = ConvNorm(layer(weights["resnet.embedder.embedder"]), 3, kernel=7, stride=2)
    blocks, channels = [], stem.outputs
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block, stride = stages[stage, "layers", index], 1 if index else 2 if stage else first_stride
            layers = [
                layer(block["layer", n]) for n in range(3 if len(block["layer"].numbered()) == 3 else 2)
            ]
            blocks.append(
                Block(layers, layer(block["shortcut"]), channels, stride, activation, strides_first)
            )
            channels = blocks[-1].outputs
    return ResNet([stem], blocks, Linear(weights["classifier.1"], channels), activation)
