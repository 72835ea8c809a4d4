"""Builds diffusers' VAEs, published or cut down and seeded, and gives weights under the original names."""

import re
from functools import cache

import numpy as np
import torch
from diffusers import AutoencoderKL, AutoencoderKLWan, AutoencoderTiny

from convolt.formats.dtypes import F32
from convolt.graph.trace import TensorType
from convolt.models.model import network_of

_WAN_2_2 = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
_SD = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [32, 32, 64, 64],
}
_NETWORKS = {
    "wan2.1": lambda: AutoencoderKLWan(base_dim=8),
    "wan2.2": lambda: AutoencoderKLWan(base_dim=8, z_dim=48, num_res_blocks=1, **_WAN_2_2),
    # With few distinct layers, since a software driver takes seconds to compile each at f16.
    "wan-flat": lambda: AutoencoderKLWan(base_dim=16, dim_mult=[1], num_res_blocks=1, temperal_downsample=[]),
    "sd": lambda: AutoencoderKL(**_SD),
    "sd-flat": lambda: AutoencoderKL(block_out_channels=[16], norm_num_groups=4),
    "taesd": lambda: AutoencoderTiny(
        encoder_block_out_channels=[16] * 4, decoder_block_out_channels=[16] * 4
    ),
    "taef1": lambda: AutoencoderTiny(latent_channels=16),  # at its full size
    "flux": lambda: AutoencoderKL(
        **_SD, latent_channels=16, norm_num_groups=8, use_quant_conv=False, use_post_quant_conv=False
    ),
}


@cache
def published(name):
    return AutoencoderKL.from_pretrained(name).eval().requires_grad_(False)


def reference(kind):
    """Returns diffusers' network for a hub id, or for one of the seeded kinds."""
    return published(kind) if "/" in kind else seeded(kind)


@cache
def seeded(kind):
    network, random = _NETWORKS[kind]().eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for name, parameter in network.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if name.endswith("bias"):
            parameter.copy_(0.1 * noise)
        elif "norm" in name:
            parameter.copy_(1 + 0.2 * noise)
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
    if isinstance(network, AutoencoderTiny):  # with no norms, its last layer must bring it into range
        last = network.decoder.layers[-1]
        last.weight *= 0.25 / network.decode(torch.tensor(latents_for(kind, 1))).sample.std()
        last.bias += 0.5
    return network


def state_of(kind):
    return {name: tensor.numpy().copy() for name, tensor in seeded(kind).state_dict().items()}


def encoded(kind, frames):
    """Returns diffusers' latents for frames `[frames, height, width, 3]` with values from 0 to 1."""
    x = torch.tensor(frames * 2 - 1, dtype=torch.float32)
    x = x.permute(3, 0, 1, 2)[None] if kind.startswith("wan") else x.permute(0, 3, 1, 2)
    result = reference(kind).encode(x)
    return (result.latents if kind.startswith("tae") else result.latent_dist.mode()).numpy()


def decoded(kind, latents):
    y = reference(kind).decode(torch.tensor(latents)).sample.clamp(-1, 1) / 2 + 0.5
    return (y[0].permute(1, 2, 3, 0) if kind.startswith("wan") else y.permute(0, 2, 3, 1)).numpy()


def latents_for(kind, steps, height=2, width=3):
    channels = {"sd": 4, "sd-flat": 4, "taesd": 4, "wan2.2": 48}.get(kind, 16)
    shape = (1, channels, steps) if kind.startswith("wan") else (steps, channels)
    return np.random.default_rng(0).standard_normal((*shape, height, width), np.float32)


def _renamed(state, rules):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): values for name, values in state.items()}


def original_wan(kind):
    blocks = seeded(kind).config.num_res_blocks
    stages = [
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{int(m[1]) * (blocks + 2) + int(m[2])}"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{int(m[1]) * (blocks + 2) + blocks + 1}"),
        ("down_blocks", "downsamples"),
    ]
    if kind == "wan2.2":
        stages = [
            (r"(up|down)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
            (r"up_blocks\.(\d)\.upsampler", rf"upsamples.\1.upsamples.{blocks + 1}"),
            (r"down_blocks\.(\d)\.downsampler", rf"downsamples.\1.downsamples.{blocks}"),
        ]
    parts = {
        "norm1": "residual.0",
        "conv1": "residual.2",
        "norm2": "residual.3",
        "conv2": "residual.6",
        "conv_shortcut": "shortcut",
        "mid_block.resnets.0": "middle.0",
        "mid_block.attentions.0": "middle.1",
        "mid_block.resnets.1": "middle.2",
        "conv_in": "conv1",
        "norm_out": "head.0",
        "conv_out": "head.2",
        "post_quant_conv": "conv2",
        "quant_conv": "conv1",
    }
    return _renamed(state_of(kind), [*stages, *parts.items()])


def original_sd():
    rules = [
        (r"up_blocks\.(\d)", lambda m: f"up.{3 - int(m[1])}"),
        ("down_blocks", "down"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("resnets", "block"),
        ("samplers.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        ("to_([qkv])", r"\1"),
    ]
    state = _renamed(state_of("sd"), rules)
    return {name: values[..., None, None] if values.ndim == 2 else values for name, values in state.items()}


def original_tiny(kind, half):
    """Returns the tensors of one of TAESD's own two files, undoing what diffusers' converter does to them."""
    layers = getattr(seeded(kind), half).layers
    before = [torch.nn.Identity()] if half == "decoder" else []  # stands for the clamp
    return {name: each.numpy() for name, each in torch.nn.Sequential(*before, *layers).state_dict().items()}


def early_diffusers_sd():
    rules = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")]
    return _renamed(state_of("sd"), rules)


def untiled_footprint(model, latents):
    return network_of(model).plan([TensorType(latents.shape, F32), "decode"]).footprint()


def quarter_limit(model, latents):
    """Returns the bytes of a model's weights and a quarter of its working memory, for one untiled decode."""
    footprint = untiled_footprint(model, latents)
    return footprint.constants + footprint.working // 4
