"""Stable Diffusion's VAE, under latent-diffusion's names or diffusers' AutoencoderKL's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import Conv2d
from convolt.models.tasks.autoencoder import Autoencoder, FrameCache, LatentSpace, autoencoder_in
from convolt.models.weights import Weights

NAME = "Stable Diffusion VAE"

Layer = Callable[[Tensor], Tensor]


class Names(NamedTuple):
    down: str
    up: str
    blocks: str
    downsample: str
    upsample: str
    middle: tuple[str, str, str]
    attention: tuple[str, str, str, str, str]
    shortcut: str
    norm_out: str


_ORIGINAL = Names(
    down="down",
    up="up",
    blocks="block",
    downsample="downsample.conv",
    upsample="upsample.conv",
    middle=("mid.block_1", "mid.attn_1", "mid.block_2"),
    attention=("norm", "q", "k", "v", "proj_out"),
    shortcut="nin_shortcut",
    norm_out="norm_out",
)
_DIFFUSERS = Names(
    down="down_blocks",
    up="up_blocks",
    blocks="resnets",
    downsample="downsamplers.0.conv",
    upsample="upsamplers.0.conv",
    middle=("mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"),
    attention=("group_norm", "to_q", "to_k", "to_v", "to_out.0"),
    shortcut="conv_shortcut",
    norm_out="conv_norm_out",
)
_EARLY_DIFFUSERS = _DIFFUSERS._replace(attention=("group_norm", "query", "key", "value", "proj_attn"))


def recognises(weights: Weights) -> bool:
    return _names_of(autoencoder_in(weights)) is not None


def build(weights: Weights, target: ModelTarget) -> Model:
    weights, config = autoencoder_in(weights), weights.settings("config.json")
    names, groups = _names_of(weights), config.get("norm_num_groups", 32)
    assert names is not None
    if config.get("act_fn", "silu") not in ("silu", "swish"):
        raise config.unusable("act_fn")
    if groups < 1:
        raise config.unusable("norm_num_groups")
    channels = weights.shape("decoder.conv_in.weight", [None, None, 3, 3])[1]
    # The VAEs of Stable Diffusion 3 and FLUX.1 do without these two.
    has_quant_convs = bool(weights["quant_conv"].names() or weights["post_quant_conv"].names())
    encoder = Encoder(weights, names, groups, channels, has_quant_convs)
    decoder = Decoder(weights, names, groups, channels, has_quant_convs)
    for half in "encoder", "decoder":  # training leaves its loss network and counters beside them
        weights[half].require_all_used(NAME)
    if encoder.scale != decoder.scale:
        raise weights.error(f"the encoder and the decoder of this {NAME} resample by different factors")
    return Autoencoder(NAME, encoder, decoder, LatentSpace(channels, encoder.scale), target)


def _names_of(weights: Weights) -> Names | None:
    for names in _ORIGINAL, _DIFFUSERS, _EARLY_DIFFUSERS:
        query = f"{names.middle[1]}.{names.attention[1]}.weight"
        if f"encoder.{query}" in weights or f"decoder.{query}" in weights:
            return names
    return None


class GroupNorm:
    def __init__(self, weights: Weights, groups: int, channels: int) -> None:
        self._weight, self._bias = weights.tensor("weight", [channels]), weights.tensor("bias", [channels])
        self._groups = groups
        if channels % groups:
            raise weights.error(f"the {channels} channels of {weights.prefix[:-1]!r} make no {groups} groups")

    def __call__(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self._groups, self._weight, self._bias, 1e-6)


class ResnetBlock:
    def __init__(self, weights: Weights, names: Names, groups: int, inputs: int) -> None:
        self._norm1, self._conv1 = (
            GroupNorm(weights["norm1"], groups, inputs),
            Conv2d(weights["conv1"], inputs),
        )
        self.outputs = outputs = self._conv1.outputs
        self._norm2 = GroupNorm(weights["norm2"], groups, outputs)
        self._conv2 = Conv2d(weights["conv2"], outputs, outputs)
        self._shortcut = None if inputs == outputs else Conv2d(weights[names.shortcut], inputs, outputs, 1)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._conv1(ops.silu(self._norm1(x)))
        y = self._conv2(ops.silu(self._norm2(y)))
        return y + (self._shortcut(x) if self._shortcut else x)


class Projection:
    """A 1x1 convolution, which diffusers stores as a matrix."""

    def __init__(self, weights: Weights, channels: int) -> None:
        stored = weights.checkpoint.tensors.get(weights.prefix + "weight")
        kernel = [channels, channels, 1, 1]
        is_matrix = stored is not None and len(stored.shape) == 2
        self._weight = weights.tensor("weight", kernel[:2] if is_matrix else kernel).reshape(kernel)
        self._bias = weights.tensor("bias", [channels])

    def __call__(self, x: Tensor) -> Tensor:
        return ops.conv2d(x, self._weight, self._bias)


class AttentionBlock:
    """Attends with one head over all the pixels of a feature map."""

    def __init__(self, weights: Weights, names: Names, groups: int, channels: int) -> None:
        norm, *projections = (weights[name] for name in names.attention)
        self._norm = GroupNorm(norm, groups, channels)
        *self._qkv, self._out = (Projection(projection, channels) for projection in projections)

    def __call__(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        normed = self._norm(x)
        q, k, v = (project(normed).permute(0, 2, 3, 1).reshape(1, -1, channels) for project in self._qkv)
        y = ops.scaled_dot_product_attention(q, k, v).reshape(1, height, width, channels)
        return self._out(y.permute(0, 3, 1, 2)) + x


class Downsample:
    def __init__(self, weights: Weights, channels: int) -> None:
        self._weight = weights.tensor("weight", [channels, channels, 3, 3])
        self._bias = weights.tensor("bias", [channels])

    def __call__(self, x: Tensor) -> Tensor:
        return ops.conv2d(ops.pad(x, (0, 1, 0, 1)), self._weight, self._bias, stride=2)


class Upsample:
    def __init__(self, weights: Weights, channels: int) -> None:
        self._conv = Conv2d(weights, channels, channels)

    def __call__(self, x: Tensor) -> Tensor:
        return self._conv(ops.interpolate(x, scale_factor=2))


class Half:
    """The base of the encoder and the decoder: a list of layers, which its methods append to."""

    def __init__(self, names: Names, groups: int, channels: int) -> None:
        self._names, self._groups, self._channels = names, groups, channels
        self._layers: list[Layer] = []
        self.scale = 1

    def _add_conv(self, weights: Weights, outputs: int | None = None, kernel: int = 3) -> None:
        self._layers.append(conv := Conv2d(weights, self._channels, outputs, kernel))
        self._channels = conv.outputs

    def _add_block(self, weights: Weights) -> None:
        self._layers.append(block := ResnetBlock(weights, self._names, self._groups, self._channels))
        self._channels = block.outputs

    def _add_levels(self, levels: Sequence[Weights], name: str, kind: type[Downsample | Upsample]) -> None:
        for level in levels:
            for block in level[self._names.blocks].numbered():
                self._add_block(block)
            if level is not levels[-1]:
                self._layers.append(kind(level[name], self._channels))
                self.scale *= 2

    def _add_middle(self, weights: Weights) -> None:
        first, attention, second = (weights[name] for name in self._names.middle)
        self._add_block(first)
        self._layers.append(AttentionBlock(attention, self._names, self._groups, self._channels))
        self._add_block(second)

    def _add_head(self, weights: Weights, outputs: int) -> None:
        self._layers += [GroupNorm(weights[self._names.norm_out], self._groups, self._channels), ops.silu]
        self._add_conv(weights["conv_out"], outputs)

    def _run(self, x: Tensor) -> Tensor:
        for layer in self._layers:
            x = layer(x)
        return x


class Encoder(Half):
    def __init__(self, root: Weights, names: Names, groups: int, latents: int, has_quant_conv: bool) -> None:
        super().__init__(names, groups, 3)
        weights = root["encoder"]
        self._add_conv(weights["conv_in"])
        self._add_levels(weights[names.down].numbered(), names.downsample, Downsample)
        self._add_middle(weights)
        self._add_head(weights, 2 * latents)
        if has_quant_conv:
            self._add_conv(root["quant_conv"], 2 * latents, kernel=1)

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        mean_and_variance = self._run((x * 2 - 1).permute(0, 3, 1, 2))
        return mean_and_variance[:, : self._channels // 2]


class Decoder(Half):
    def __init__(self, root: Weights, names: Names, groups: int, latents: int, has_quant_conv: bool) -> None:
        super().__init__(names, groups, latents)
        weights = root["decoder"]
        if has_quant_conv:
            self._add_conv(root["post_quant_conv"], latents, kernel=1)
        self._add_conv(weights["conv_in"])
        self._add_middle(weights)
        levels = weights[names.up].numbered()
        # The original numbers its levels by size, and diffusers by the order in which they run.
        self._add_levels(levels[::-1] if names is _ORIGINAL else levels, names.upsample, Upsample)
        self._add_head(weights, 3)

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        return (self._run(x) * 0.5 + 0.5).permute(0, 2, 3, 1)
