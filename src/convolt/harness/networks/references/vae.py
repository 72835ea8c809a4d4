"""Builds the references for the VAEs of Wan 2.1, Wan 2.2 and Stable Diffusion, from diffusers."""

# mypy: allow-subclassing-any

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from safetensors.torch import save_file
from torch import Tensor, nn

from convolt.harness.networks.references import Reference, normal, uniform

_FILE = "vae.safetensors"


class Decode(nn.Module):
    """Gives frames as convolt does: `[frames, height, width, 3]`, from 0 to 1."""

    def __init__(self, vae: nn.Module) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: Tensor) -> Tensor:
        frames = self.vae.decode(latents).sample.clamp(-1, 1) / 2 + 0.5
        return frames[0].permute(1, 2, 3, 0) if latents.ndim == 5 else frames.permute(0, 2, 3, 1)


class Encode(nn.Module):
    def __init__(self, vae: nn.Module) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, frames: Tensor) -> Tensor:
        is_video = isinstance(self.vae, AutoencoderKLWan)
        x = frames.permute(3, 0, 1, 2)[None] if is_video else frames.permute(0, 3, 1, 2)
        return self.vae.encode(x * 2 - 1).latent_dist.mode()


def sd_decode(folder: Path, small: bool) -> Reference:
    side = 32 if small else 512
    latents = normal(1, 4, side // 8, side // 8)
    return Reference(f"{side}x{side}", Decode(_sd(folder, small)), folder / _FILE, latents)


def sd_encode(folder: Path, small: bool) -> Reference:
    side = 32 if small else 512
    return Reference(f"{side}x{side}", Encode(_sd(folder, small)), folder / _FILE, uniform(1, side, side, 3))


def wan_2_1_decode(folder: Path, small: bool) -> Reference:
    size, height, width = _video(small)
    latents = normal(1, 16, 3, height // 8, width // 8)
    return Reference(size, Decode(_wan_2_1(folder, small)), folder / _FILE, latents)


def wan_2_1_encode(folder: Path, small: bool) -> Reference:
    size, height, width = _video(small)
    return Reference(size, Encode(_wan_2_1(folder, small)), folder / _FILE, uniform(9, height, width, 3))


def wan_2_2_decode(folder: Path, small: bool) -> Reference:
    size, height, width = _video(small)
    latents = normal(1, 48, 3, height // 16, width // 16)
    return Reference(size, Decode(_wan_2_2(folder, small)), folder / _FILE, latents)


def wan_2_2_encode(folder: Path, small: bool) -> Reference:
    size, height, width = _video(small)
    return Reference(size, Encode(_wan_2_2(folder, small)), folder / _FILE, uniform(9, height, width, 3))


def _video(small: bool) -> tuple[str, int, int]:
    height, width = (16, 32) if small else (480, 832)
    return f"9 frames of {width}x{height}", height, width


def _sd(folder: Path, small: bool) -> nn.Module:
    return _seeded(
        AutoencoderKL,
        folder,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32, 32, 64, 64] if small else [128, 256, 512, 512],
        layers_per_block=2,
    )


def _wan_2_1(folder: Path, small: bool) -> nn.Module:
    return _seeded(AutoencoderKLWan, folder, base_dim=8 if small else 96)


def _wan_2_2(folder: Path, small: bool) -> nn.Module:
    return _seeded(
        AutoencoderKLWan,
        folder,
        base_dim=8 if small else 160,
        decoder_base_dim=16 if small else 256,
        z_dim=48,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
    )


def _seeded(kind: Any, folder: Path, **config: Any) -> nn.Module:
    """Builds a VAE with seeded weights, and saves them as f16, which the reference then holds exactly."""
    with torch.device("meta"):
        vae = kind(**config)
    random = torch.Generator().manual_seed(0)
    # Drawing all 700 million of Wan 2.2's takes long, so each tensor is a stretch of the same noise.
    largest = max(parameter.numel() for parameter in vae.parameters())
    noise, state = torch.randn(2 * largest, generator=random), {}
    for name, parameter in vae.named_parameters():
        start = int(torch.randint(largest, (), generator=random))
        values = noise[start : start + parameter.numel()].view(parameter.shape)
        if name.endswith("bias"):
            state[name] = (0.1 * values).half()
        elif "norm" in name:
            state[name] = (1 + 0.2 * values).half()
        else:
            state[name] = (values / values[0].numel() ** 0.5).half()
    save_file(state, folder / _FILE)
    vae.load_state_dict(state, assign=True)
    return vae.float()
