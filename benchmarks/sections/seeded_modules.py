"""Builds PyTorch networks with seeded weights, for the comparison with `torch.compile`."""

from __future__ import annotations

import os
import random
import sys
from typing import Any, NamedTuple

SEED = 2026


class Module(NamedTuple):
    name: str
    batch: int

    def __str__(self) -> str:
        return f"{self.name} ({self.batch})"


PROFILED = (
    Module("Real-ESRGAN x4plus", 1),
    Module("SD VAE decode", 1),
    Module("SD 1.5 UNet", 2),
    Module("resnet50", 1),
    Module("resnet50", 64),
    Module("convnext_tiny", 16),
    Module("efficientnet_b0", 16),
    Module("mobilenetv3_large_100", 1),
    Module("swin_tiny_patch4_window7_224", 16),
)
# One network from each of timm's better known families, other than those above.
_FAMILIES = """
    beit_base_patch16_224 cspdarknet53 deit_small_patch16_224 densenet121 dla34 dpn68 efficientnetv2_rw_s
    ghostnet_100 inception_v3 legacy_xception mixer_b16_224 mnasnet_100 mobilenetv2_100 mobilevit_s
    poolformer_s12 regnety_016 repvgg_a2 res2net50_26w_4s resnext50_32x4d rexnet_100 seresnet50 vgg16
    vit_base_patch16_224 wide_resnet50_2
"""
DRAWN = tuple(Module(name, 16) for name in sorted(random.Random(SEED).sample(_FAMILIES.split(), 6)))


def reach_oracles() -> None:
    """Lets timm, spandrel and torchvision be imported from `CONVOLT_ORACLES`, unless they are installed."""
    import torch

    sys.path.extend(filter(None, [os.environ.get("CONVOLT_ORACLES")]))
    if not torch.version.cuda:  # torchvision's compiled ops do not load there, and its import names these two
        for op in "nms", "qnms":
            torch.library.define(
                f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            )


def seeded(module: Module, small: bool) -> tuple[Any, list[Any]]:
    """Returns a network that gives one tensor, and its inputs. Gradients must be off."""
    import torch

    torch.manual_seed(0)
    if module.name.startswith("Real-ESRGAN"):
        from convolt.harness.networks.references.upscalers import RRDBNet

        return RRDBNet(1 if small else 23).eval(), [torch.rand(*[16 if small else 256] * 2, 3)]
    if module.name.startswith("SD"):
        return _diffusion(module, small)
    return _classifier(module.name, 1 if small else module.batch)


def _diffusion(module: Module, small: bool) -> tuple[Any, list[Any]]:
    import torch
    from diffusers import AutoencoderKL, UNet2DConditionModel

    class First(torch.nn.Module):
        def __init__(self, network: Any) -> None:
            super().__init__()
            self.network = network

        def forward(self, *inputs: Any) -> Any:
            return self.network(*inputs, return_dict=False)[0]

    latents = torch.randn(module.batch, 4, *[8 if small else 64] * 2)
    if "VAE" in module.name:
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[32] * 4 if small else [128, 256, 512, 512],
            layers_per_block=2,
        )
        return torch.nn.Sequential(vae.post_quant_conv, vae.decoder).eval(), [latents]
    widths = [64] * 4 if small else [320, 640, 1280, 1280]
    unet = UNet2DConditionModel(block_out_channels=widths, cross_attention_dim=768)
    return First(unet).eval(), [
        latents,
        torch.full([module.batch], 500.0),
        torch.randn(module.batch, 77, 768),
    ]


def _classifier(name: str, batch: int) -> tuple[Any, list[Any]]:
    import torch

    reach_oracles()
    import timm

    network = timm.create_model(name)
    shape = network.default_cfg["input_size"]
    # Training starts with some scales and weights at 0, where what comes before would not show in the result.
    for key, weight in network.named_parameters():
        if "bias" not in key and weight.abs().max() < 1e-3:
            weight.normal_(0.2 * (weight.ndim == 1), 0.02)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.bias.fill_(1)  # with half of all values cut off, a random network magnifies each rounding
    network.train()(torch.randn(4, *shape))
    return network.eval(), [torch.randn(batch, *shape)]
