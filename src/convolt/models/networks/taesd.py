"""Builds TAESD, the autoencoder for previews, under its own names or diffusers' AutoencoderTiny's.

Each half is a numbered list of layers. Those without weights, such as an upsampling, are gaps in the numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

from convolt import ops
from convolt.errors import UsageError
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import Conv2d
from convolt.models.tasks.autoencoder import Autoencoder, FrameCache, LatentSpace, autoencoder_in
from convolt.models.weights import Weights

NAME = "TAESD"

Layer = Callable[[Tensor], Tensor]

_SETTINGS = {"act_fn": "relu", "upsample_fn": "nearest", "upsampling_scaling_factor": 2}


class Half(NamedTuple):
    """Says where a file has the layers of the encoder or the decoder."""

    layers: Weights
    first: int  # the number of the first convolution


def recognises(weights: Weights) -> bool:
    return any(_halves(autoencoder_in(weights)))


def build(weights: Weights, target: ModelTarget) -> Model:
    config = weights.settings("config.json")
    for key, value in _SETTINGS.items():
        if config.get(key, value) != value:
            raise config.unusable(key)
    encoding, decoding = _halves(autoencoder_in(weights))
    encoder, decoder = Encoder(encoding) if encoding else None, Decoder(decoding) if decoding else None
    space, *others = {half.space for half in (encoder, decoder) if half}
    if others:
        raise weights.error(f"the encoder and the decoder of this {NAME} have different latents")
    if encoder and decoder:
        return Autoencoder(NAME, encoder, decoder, space, target)
    held, lacking = ("encoder", "decoder") if encoder else ("decoder", "encoder")
    problem = f"{weights.checkpoint.path} holds only {NAME}'s {held}; its {lacking} is a file of its own"

    def absent(x: Tensor, cache: FrameCache) -> NoReturn:
        raise UsageError(problem)

    return Autoencoder(f"{NAME} {held}", encoder or absent, decoder or absent, space, target)


def _halves(weights: Weights) -> tuple[Half | None, Half | None]:
    """Finds the encoder and the decoder. The original has a file for each, with bare numbers as names."""

    def find(name: str, first: int, first_block: int) -> Half | None:
        # Only the original counts the decoder's clamp as a layer.
        diffusers = Half(weights[name, "layers"], 0)
        for half in diffusers, *(Half(weights[prefix], first) for prefix in (name, f"taesd_{name}", ())):
            block = half.layers[half.first + first_block]
            if "conv.4.weight" in block and f"{half.first}.weight" in half.layers:
                return half
        return None

    return find("encoder", 0, 1), find("decoder", 1, 2)


class Block:
    def __init__(self, weights: Weights, channels: int) -> None:
        self._convs = [Conv2d(weights["conv", index], channels, channels) for index in (0, 2, 4)]

    def __call__(self, x: Tensor) -> Tensor:
        first, second, third = self._convs
        return ops.relu(third(ops.relu(second(ops.relu(first(x))))) + x)


class Levels:
    """Reads a first convolution and then levels of blocks, each of which ends in a convolution.

    That has no bias where it resamples, and has one where it is the last layer.
    """

    def __init__(self, half: Half, inputs: int, is_encoder: bool) -> None:
        weights, conv = half.layers, Conv2d(half.layers[half.first], inputs)
        self._layers: list[Layer] = [conv] if is_encoder else [conv, ops.relu]
        self.scale, is_last = 1, False
        while not is_last:
            while (layer := weights[half.first + len(self._layers)])["conv"].names():
                self._layers.append(Block(layer, conv.outputs))
            if not is_encoder and not layer.names():
                self._layers.append(partial(ops.interpolate, scale_factor=2))
                layer = weights[half.first + len(self._layers)]
            else:
                is_last = not is_encoder or "bias" in layer
            stride = 2 if is_encoder and not is_last else 1
            outputs = 3 if is_last and not is_encoder else None
            self._layers.append(conv := Conv2d(layer, conv.outputs, outputs, stride=stride, bias=is_last))
            self.scale *= 1 if is_last else 2
        self.outputs = conv.outputs
        weights.require_all_used(NAME)

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self._layers:
            x = layer(x)
        return x


class Encoder:
    def __init__(self, half: Half) -> None:
        self._levels = Levels(half, 3, is_encoder=True)
        self.space = LatentSpace(self._levels.outputs, self._levels.scale)

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        return self._levels(x.permute(0, 3, 1, 2))


class Decoder:
    def __init__(self, half: Half) -> None:
        channels = half.layers[half.first].shape("weight", [None, None, 3, 3])[1]
        self._levels = Levels(half, channels, is_encoder=False)
        self.space = LatentSpace(channels, self._levels.scale)

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        return self._levels(ops.tanh(x / 3) * 3).permute(0, 2, 3, 1)
