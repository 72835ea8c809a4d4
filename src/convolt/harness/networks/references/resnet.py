"""Builds the reference for ResNet-50, from transformers."""

# mypy: allow-subclassing-any

from __future__ import annotations

import json
from pathlib import Path

from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification

from convolt.harness.networks.references import Reference, normal


class Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(pixels).logits


def resnet_50(folder: Path, small: bool) -> Reference:
    side, depths = (64, [1, 1, 1, 1]) if small else (224, [3, 4, 6, 3])
    network = ResNetForImageClassification(ResNetConfig(num_labels=1000, depths=depths))
    for name, tensor in network.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif tensor.ndim == 1:
            tensor.uniform_(*((0.7, 1.3) if name.endswith(("weight", "running_var")) else (-0.3, 0.3)))
    network.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": side}))
    return Reference(f"{side}x{side}", Logits(network), folder, normal(1, 3, side, side))
