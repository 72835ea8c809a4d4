"""ResNet (He et al., 2015) as transformers saves it, with basic or bottleneck blocks."""

from __future__ import annotations

from collections.abc import Callable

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
    network = ResNet(weights, config)
    weights.require_all_used(NAME)
    preprocessing = weights.settings("preprocessor_config.json")
    if missing := [settings.path.name for settings in (config, preprocessing) if not settings.values]:
        notices.warning(
            "convolt: no %s beside the weights; assuming ResNet-50's set-up", " or ".join(missing)
        )
    return Classifier(f"{NAME}-{network.depth}", network, ConvNextPreprocessor(preprocessing), config, target)


class ConvNorm:
    def __init__(
        self, weights: Weights, inputs: int, kernel: int, stride: int, outputs: int | None = None
    ) -> None:
        self.conv = Conv2d(weights["convolution"], inputs, outputs, kernel, stride, bias=False)
        self.norm = BatchNorm(weights["normalization"], self.conv.outputs)
        self.outputs = self.conv.outputs

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Block:
    def __init__(
        self, weights: Weights, inputs: int, stride: int, strides_first: bool, activation: Activation
    ) -> None:
        is_bottleneck = len(weights["layer"].numbered()) == 3
        kernels = (1, 3, 1) if is_bottleneck else (3, 3)
        strided = 1 if is_bottleneck and not strides_first else 0
        self.layers: list[ConvNorm] = []
        self.outputs = inputs
        for index, kernel in enumerate(kernels):
            layer = ConvNorm(weights["layer", index], self.outputs, kernel, stride if index == strided else 1)
            self.layers.append(layer)
            self.outputs = layer.outputs
        changes_shape = stride != 1 or inputs != self.outputs
        self.shortcut = (
            ConvNorm(weights["shortcut"], inputs, 1, stride, self.outputs) if changes_shape else None
        )
        self.activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        residual = self.shortcut(x) if self.shortcut else x
        for layer in self.layers[:-1]:
            x = ops.relu(layer(x))  # whatever `hidden_act` says, as in transformers
        return self.activation(self.layers[-1](x) + residual)


class ResNet:
    def __init__(self, weights: Weights, config: Settings) -> None:
        if (activation := _ACTIVATIONS.get(config.get("hidden_act", "relu"))) is None:
            raise config.unusable("hidden_act")
        first_stride = 2 if config.get("downsample_in_first_stage", False) else 1
        strides_first = config.get("downsample_in_bottleneck", False)
        stages = weights["resnet.encoder.stages"]
        depths = config.get("depths", [len(stage["layers"].numbered()) for stage in stages.numbered()])
        if not all(isinstance(depth, int) and depth > 0 for depth in depths):
            raise config.unusable("depths")

        self.activation = activation
        self.stem = ConvNorm(weights["resnet.embedder.embedder"], 3, kernel=7, stride=2)
        self.blocks: list[Block] = []
        channels = self.stem.outputs
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 1 if index else 2 if stage else first_stride
                block = Block(stages[stage, "layers", index], channels, stride, strides_first, activation)
                self.blocks.append(block)
                channels = block.outputs
        self.head = Linear(weights["classifier.1"], channels)

    @property
    def depth(self) -> int:
        return 2 + sum(len(block.layers) for block in self.blocks)

    def __call__(self, x: Tensor) -> Tensor:
        x = ops.max_pool2d(self.activation(self.stem(x)), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return self.head(ops.avg_pool2d(x, x.shape[2:]).reshape(x.shape[:2]))
