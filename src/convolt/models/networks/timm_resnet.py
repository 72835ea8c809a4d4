"""ResNet, ResNeXt and wide ResNet under the names that torchvision and timm give their tensors."""

from __future__ import annotations

import re

from convolt import ops
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import Linear
from convolt.models.networks.resnet import Block, ConvNorm, Layer, ResNet
from convolt.models.preprocessing import TimmPreprocessor
from convolt.models.tasks.classifier import Classifier
from convolt.models.weights import Settings, Weights
from convolt.notices import notices

NAME = "ResNet from timm or torchvision"

# Others, such as resnetblur50, have the same tensors and compute something else.
_ARCHITECTURES = re.compile(r"(tv_|gluon_|ssl_|swsl_|ig_)?(wide_)?resnex?t\d+[cdst]?(_2|_\d+x\d+d)?")
_HARMLESS_ARGUMENTS = {"in_chans", "num_classes", "global_pool", "drop_rate", "drop_path_rate"}


def recognises(weights: Weights) -> bool:
    return all(name in weights for name in ("bn1.running_mean", "layer1.0.conv1.weight", "fc.weight"))


def build(weights: Weights, target: ModelTarget) -> Model:
    config = weights.settings("config.json")
    if not _ARCHITECTURES.fullmatch(config.get("architecture", "resnet50")):
        raise config.unusable("architecture")
    arguments = config.get("model_args", {})
    if arguments.keys() - _HARMLESS_ARGUMENTS:
        raise config.unusable("model_args")
    for settings in config, Settings(config.path, arguments):
        if settings.get("global_pool", "avg") != "avg":
            raise settings.unusable("global_pool")
    network = _network(weights)
    weights.require_all_used(NAME)
    if not config.values:
        notices.warning("convolt: no config.json beside the weights; assuming torchvision's ImageNet set-up")
    preprocessor = TimmPreprocessor(Settings(config.path, config.get("pretrained_cfg", config.values, dict)))
    return Classifier(f"ResNet-{network.depth}", network, preprocessor, _labels(config), target)


def _network(weights: Weights) -> ResNet:
    stem: list[ConvNorm] = []
    if "conv1.weight" in weights:
        stem.append(ConvNorm(Layer(weights["conv1"], weights["bn1"]), 3, kernel=7, stride=2))
    else:  # the deep stem of the c, d, s and t forms
        for conv, norm in ("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1"):
            inputs, stride = (stem[-1].outputs, 1) if stem else (3, 2)
            stem.append(ConvNorm(Layer(weights[conv], weights[norm]), inputs, 3, stride))
    blocks: list[Block] = []
    channels = stem[-1].outputs
    for stage in range(1, 5):
        for index, block in enumerate(weights[f"layer{stage}"].numbered()):
            numbers = (1, 2, 3) if "conv3.weight" in block else (1, 2)
            layers = [Layer(block[f"conv{n}"], block[f"bn{n}"]) for n in numbers]
            pools = "downsample.2.weight" in block
            shortcut = Layer(block["downsample", int(pools)], block["downsample", pools + 1])
            stride = 2 if stage > 1 and not index else 1
            blocks.append(Block(layers, shortcut, channels, stride, ops.relu, shortcut_pools=pools))
            channels = blocks[-1].outputs
    return ResNet(stem, blocks, Linear(weights["fc"], channels), ops.relu)


def _labels(config: Settings) -> Settings:
    """Gives timm's names for the classes as transformers would list them."""
    names = config.get("label_names", [], (list, dict))
    described = config.get("label_descriptions", {})
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    labels = {str(index): described.get(str(name), name) for index, name in pairs}
    return Settings(config.path, {"id2label": labels})
