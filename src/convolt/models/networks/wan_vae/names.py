"""Lists what Wan's own files and those of diffusers call each part."""

from __future__ import annotations

from typing import NamedTuple

from convolt.models.weights import Weights


class Names(NamedTuple):
    quant_conv: str
    post_quant_conv: str
    conv_in: str
    down: str
    up: str
    middle: tuple[str, str, str]
    head: tuple[str, str]
    residual: tuple[str, str, str, str]
    shortcut: str


ORIGINAL = Names(
    quant_conv="conv1",
    post_quant_conv="conv2",
    conv_in="conv1",
    down="downsamples",
    up="upsamples",
    middle=("middle.0", "middle.1", "middle.2"),
    head=("head.0", "head.2"),
    residual=("residual.0", "residual.2", "residual.3", "residual.6"),
    shortcut="shortcut",
)
DIFFUSERS = Names(
    quant_conv="quant_conv",
    post_quant_conv="post_quant_conv",
    conv_in="conv_in",
    down="down_blocks",
    up="up_blocks",
    middle=("mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"),
    head=("norm_out", "conv_out"),
    residual=("norm1", "conv1", "norm2", "conv2"),
    shortcut="conv_shortcut",
)


def names_of(weights: Weights) -> Names | None:
    for names in ORIGINAL, DIFFUSERS:
        if any(f"{half}.{names.middle[1]}.to_qkv.weight" in weights for half in ("encoder", "decoder")):
            return names
    return None


def layers_of(stage: Weights) -> list[Weights]:
    """Lists a stage's residual blocks and resampler. In a file without stages, `stage` is one such layer."""
    lists = ("resnets", "upsamplers", "downsamples", "upsamples")
    listed = [layer for name in lists for layer in stage[name].numbered()]
    return listed + [stage[name] for name in ("downsampler", "upsampler") if stage[name].names()] or [stage]
