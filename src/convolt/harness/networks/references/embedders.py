"""Builds the references for the encoders of Gemma-3 4B, SigLIP and Whisper, from transformers."""

# mypy: allow-subclassing-any

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from convolt.harness.networks.references import Reference, uniform


class Gemma3Vision(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vision_tower = transformers.SiglipVisionModel(config.vision_config)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.multi_modal_projector(self.vision_tower(pixels).last_hidden_state)


class Siglip(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vision_model = transformers.SiglipVisionModel(config)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.vision_model(pixels).last_hidden_state


class Whisper(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.encoder = WhisperEncoder(config)

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features).last_hidden_state


def gemma_3(folder: Path, small: bool) -> Reference:
    side, layers = (112, 1) if small else (896, 27)
    tower = {"hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304, "patch_size": 14}
    tower |= {"image_size": side, "num_hidden_layers": layers, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config={"hidden_size": 2560}, vision_config=tower, mm_tokens_per_image=(side // 56) ** 2
    )
    return _on_pictures(_seeded(Gemma3Vision, config, folder), side, folder)


def siglip_base(folder: Path, small: bool) -> Reference:
    side, layers = (64, 1) if small else (224, 12)
    config = transformers.SiglipVisionConfig(image_size=side, num_hidden_layers=layers, vision_use_head=False)
    return _on_pictures(_seeded(Siglip, config, folder), side, folder)


def _on_pictures(network: nn.Module, side: int, folder: Path) -> Reference:
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"height": side, "width": side}}))
    return Reference(f"{side}x{side}", network, folder, uniform(1, 3, side, side) * 2 - 1)


def whisper_tiny(folder: Path, small: bool) -> Reference:
    return _whisper(folder, small, width=384, layers=4)


def whisper_small(folder: Path, small: bool) -> Reference:
    return _whisper(folder, small, width=768, layers=12)


def _whisper(folder: Path, small: bool, width: int, layers: int) -> Reference:
    seconds = 1 if small else 30
    config = transformers.WhisperConfig(
        d_model=width,
        encoder_attention_heads=width // 64,
        decoder_attention_heads=width // 64,
        encoder_ffn_dim=4 * width,
        encoder_layers=1 if small else layers,
        max_source_positions=50 * seconds,
    )
    features = uniform(1, config.num_mel_bins, 100 * seconds) * 2 - 1
    return Reference(f"{seconds} s", _seeded(Whisper, config, folder), folder, features)


def _seeded(kind: type[nn.Module], config: Any, folder: Path) -> nn.Module:
    with torch.device("meta"):  # the default initialisation is slow, and hides mistakes
        network = kind(config)
    network.to_empty(device="cpu").requires_grad_(False)
    for key, tensor in network.named_parameters():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if key.endswith("weight") else (-0.1, 0.1)))
        else:
            tensor.normal_(0, 1 if "position" in key else tensor[0].numel() ** -0.5)
        tensor.copy_(tensor.half())  # as published files are 16-bit
    for _, position_ids in network.named_buffers():
        position_ids.copy_(torch.arange(position_ids.numel()))
    config.save_pretrained(folder)
    save_file({key: t.half() for key, t in network.named_parameters()}, folder / "model.safetensors")
    return network
