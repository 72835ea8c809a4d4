"""The causal 3D VAEs of Wan 2.1 and 2.2.

One step handles one latent frame: the first stands for one video frame, and each later one for four.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.wan_vae.layers import (
    AttentionBlock,
    CausalConv,
    Conv,
    Layer,
    ResidualBlock,
    RmsNorm,
    Stage,
    channels_last,
)
from convolt.models.networks.wan_vae.names import Names, layers_of, names_of
from convolt.models.tasks.autoencoder import Autoencoder, FrameCache, LatentSpace, autoencoder_in
from convolt.models.weights import Weights

NAME = "Wan VAE"


def recognises(weights: Weights) -> bool:
    return names_of(autoencoder_in(weights)) is not None


def build(weights: Weights, target: ModelTarget) -> Model:
    weights = autoencoder_in(weights)
    names = names_of(weights)
    assert names is not None
    (channels,) = weights[names.post_quant_conv].shape("bias", [None])
    is_2_2 = len(layers_of(weights["encoder", names.down, 0])) > 1
    encoder, decoder = Encoder(weights, names, channels, is_2_2), Decoder(weights, names, channels, is_2_2)
    weights.require_all_used(NAME)
    if encoder.space != decoder.space:
        raise weights.error(f"the encoder and the decoder of this {NAME} resample by different factors")
    return Autoencoder(f"Wan {'2.2' if is_2_2 else '2.1'} VAE", encoder, decoder, encoder.space, target)


def _stages(weights: Weights, names: Names, channels: int, is_down: bool, is_2_2: bool) -> Iterator[Stage]:
    listed = weights[names.down if is_down else names.up]
    for child in listed.numbered() or [listed[0]]:  # with none, the first reports what it lacks
        yield (stage := Stage(child, names, channels, is_down, is_2_2))
        channels = stage.outputs


def _middle(weights: Weights, names: Names, channels: int) -> list[Layer]:
    first, attention, second = (weights[name] for name in names.middle)
    before = ResidualBlock(first, names, channels)
    return [before, AttentionBlock(attention, before.outputs), ResidualBlock(second, names, before.outputs)]


def _space(channels: int, patch: int, stages: Sequence[Stage]) -> LatentSpace:
    pixels = patch * math.prod(stage.in_space for stage in stages)
    return LatentSpace(channels, pixels, math.prod(stage.in_time for stage in stages))


class Encoder:
    def __init__(self, root: Weights, names: Names, channels: int, is_2_2: bool) -> None:
        weights, self._patch = root["encoder"], 2 if is_2_2 else 1
        self._conv_in = CausalConv(weights[names.conv_in], 3 * self._patch**2)
        stages = list(_stages(weights, names, self._conv_in.outputs, True, is_2_2))
        self._layers = [*stages, *_middle(weights, names, stages[-1].outputs)]
        self._norm_out = RmsNorm(weights[names.head[0]], self._layers[-1].outputs)
        self._conv_out = CausalConv(weights[names.head[1]], self._layers[-1].outputs, 2 * channels)
        self._quant_conv = Conv(root[names.quant_conv], 2 * channels, 2 * channels, (1, 1, 1))
        self.space = _space(channels, self._patch, stages)

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        patch, (frames, height, width, _) = self._patch, x.shape
        x = x * 2 - 1
        patches = x.reshape(frames, height // patch, patch, width // patch, patch, 3).permute(
            0, 1, 3, 5, 4, 2
        )
        x = self._conv_in(patches.reshape(1, frames, height // patch, width // patch, -1), cache)
        for layer in self._layers:
            x = layer(x, cache)
        mean_and_variance = self._quant_conv(self._conv_out(ops.silu(self._norm_out(x)), cache))
        return mean_and_variance[:, : self.space.channels]


class Decoder:
    def __init__(self, root: Weights, names: Names, channels: int, is_2_2: bool) -> None:
        weights, self._patch = root["decoder"], 2 if is_2_2 else 1
        self._post_quant_conv = Conv(root[names.post_quant_conv], channels, channels, (1, 1, 1))
        self._conv_in = CausalConv(weights[names.conv_in], channels)
        middle = _middle(weights, names, self._conv_in.outputs)
        stages = list(_stages(weights, names, middle[-1].outputs, False, is_2_2))
        self._layers = [*middle, *stages]
        self._norm_out = RmsNorm(weights[names.head[0]], stages[-1].outputs)
        self._conv_out = CausalConv(weights[names.head[1]], stages[-1].outputs, 3 * self._patch**2)
        self.space = _space(channels, self._patch, stages)

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        x = self._conv_in(channels_last(self._post_quant_conv(x)), cache)
        for layer in self._layers:
            x = layer(x, cache)
        x = self._conv_out(ops.silu(self._norm_out(x)), cache) * 0.5 + 0.5
        patch, (_, _, frames, height, width) = self._patch, x.shape
        patches = x.reshape(3, patch, patch, frames, height, width).permute(3, 4, 2, 5, 1, 0)
        return patches.reshape(frames, height * patch, width * patch, 3)
