"""Builds the references for Depth-Anything V2 Small, Base and Large, from transformers."""

# mypy: allow-subclassing-any

from __future__ import annotations

from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from convolt.harness.networks.references import Reference, normal


class Depth(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(pixels).predicted_depth


def small_model(folder: Path, small: bool) -> Reference:
    return _seeded(folder, small, 384, [3, 6, 9, 12], [48, 96, 192, 384], 64)


def base_model(folder: Path, small: bool) -> Reference:
    return _seeded(folder, small, 768, [3, 6, 9, 12], [96, 192, 384, 768], 128)


def large_model(folder: Path, small: bool) -> Reference:
    return _seeded(folder, small, 1024, [5, 12, 18, 24], [256, 512, 1024, 1024], 256)


def _seeded(folder: Path, small: bool, width: int, taps: list[int], neck: list[int], fused: int) -> Reference:
    """Builds one size from the backbone's width and tapped layers, and the neck's and fused channels."""
    side = 518
    if small:
        side, width, taps, neck = 70, width // 384 * 64, [1, 2, 3, 4], [channels // 6 for channels in neck]
    backbone = {"model_type": "dinov2", "hidden_size": width, "num_attention_heads": width // 64}
    backbone |= {"num_hidden_layers": taps[-1], "out_indices": taps, "reshape_hidden_states": False}
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone | {"image_size": 518, "patch_size": 14},
        reassemble_hidden_size=width,
        neck_hidden_sizes=neck,
        fusion_hidden_size=fused,
    )
    with torch.device("meta"):  # the default initialisation is slow, and hides mistakes
        network = transformers.DepthAnythingForDepthEstimation(config)
    network.to_empty(device="cpu").requires_grad_(False)
    for name, tensor in network.named_parameters():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith("weight") else (-0.3, 0.3)))
        else:
            tensor.normal_(0, tensor[0].numel() ** -0.5 if name.endswith("weight") else 1)
    network.head.conv3.weight.abs_()  # or the last ReLU could leave nothing but zeros
    network.save_pretrained(folder)
    return Reference(f"{side}x{side}", Depth(network), folder, normal(1, 3, side, side))
