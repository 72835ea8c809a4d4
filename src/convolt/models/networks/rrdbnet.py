"""RRDBNet, the network of ESRGAN and Real-ESRGAN (Wang et al., 2018 and 2021)."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count, takewhile
from typing import NamedTuple

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import Conv2d
from convolt.models.tasks.upscaler import Upscaler, for_colour, geometry_for
from convolt.models.weights import Weights

NAME = "RRDBNet"

_SLOPE = 0.2
_RESIDUAL_SCALE = 0.2
# Real-ESRGAN's x2 and x1 models are x4 networks that take 2×2 or 4×4 pixels as the channels of one.
_COLOURS_AND_UNSHUFFLE = {colours * side**2: (colours, side) for colours in (1, 3) for side in (1, 2, 4)}


class Names(NamedTuple):
    """Where one family of files keeps each layer."""

    first: str
    blocks: str
    dense_conv: str
    trunk: Callable[[int], str]  # given the number of blocks
    upsampler: Callable[[int], str]  # counted from 1
    head: Callable[[int], tuple[str, str]]  # given the number of upsamplers


_NAMINGS = (
    Names(  # BasicSR and Real-ESRGAN
        "conv_first",
        "body",
        "rdb{}.conv{}",
        lambda _: "conv_body",
        lambda index: f"conv_up{index}",
        lambda _: ("conv_hr", "conv_last"),
    ),
    Names(  # ESRGAN's "new architecture"
        "conv_first",
        "RRDB_trunk",
        "RDB{}.conv{}",
        lambda _: "trunk_conv",
        lambda index: f"upconv{index}",
        lambda _: ("HRconv", "conv_last"),
    ),
    Names(  # ESRGAN's "old architecture": positions in one Sequential
        "model.0",
        "model.1.sub",
        "RDB{}.conv{}.0",
        lambda blocks: f"model.1.sub.{blocks}",
        lambda index: f"model.{3 * index}",
        lambda upsamplers: (f"model.{3 * upsamplers + 2}", f"model.{3 * upsamplers + 4}"),
    ),
)


def _naming(weights: Weights) -> Names | None:
    return next((names for names in _NAMINGS if _is_block(weights[names.blocks, 0], names)), None)


def _is_block(weights: Weights, names: Names) -> bool:
    return "weight" in weights[names.dense_conv.format(1, 1)]


def recognises(weights: Weights) -> bool:
    return _naming(weights) is not None


def build(weights: Weights, target: ModelTarget) -> Model:
    names = _naming(weights)
    assert names is not None
    network = RRDBNet(weights.with_pytorch_kernels(), names)
    weights.require_all_used(NAME)
    geometry = geometry_for(network.scale, network.reach, network.unshuffle)
    on_rgb = for_colour(network) if network.colours == 1 else network
    return Upscaler(f"{len(network.blocks)}-block {NAME}", on_rgb, geometry, target)


class DenseBlock:
    """A run of convolutions, each of which reads the input and the results of all those before it."""

    def __init__(self, convs: list[Weights], features: int) -> None:
        self.growing: list[Conv2d] = []
        channels = features
        for weights in convs[:-1]:
            self.growing.append(Conv2d(weights, channels))
            channels += self.growing[-1].outputs
        self.last = Conv2d(convs[-1], channels, features)

    def __call__(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.growing:
            parts.append(ops.leaky_relu(conv(ops.cat(parts, 1)), _SLOPE))
        return self.last(ops.cat(parts, 1)) * _RESIDUAL_SCALE + x


class ResidualInResidual:
    def __init__(self, weights: Weights, names: Names, features: int) -> None:
        self.dense = [
            DenseBlock([weights[names.dense_conv.format(block, conv)] for conv in range(1, 6)], features)
            for block in (1, 2, 3)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        first, second, third = self.dense
        return third(second(first(x))) * _RESIDUAL_SCALE + x


class RRDBNet:
    def __init__(self, weights: Weights, names: Names) -> None:
        inputs = weights[names.first].shape("weight", [None, None, 3, 3])[1]
        self.colours, self.unshuffle = _COLOURS_AND_UNSHUFFLE.get(inputs, (3, 1))
        self.first = Conv2d(weights[names.first], self.colours * self.unshuffle**2)
        features = self.first.outputs

        blocks = [block for block in weights[names.blocks].numbered() if "weight" not in block]
        self.blocks = [ResidualInResidual(block, names, features) for block in blocks]
        self.trunk = Conv2d(weights[names.trunk(len(blocks))], features, features)

        upsamplers = takewhile(lambda conv: "weight" in conv, (weights[names.upsampler(n)] for n in count(1)))
        self.upsamplers = [Conv2d(conv, features, features) for conv in upsamplers]
        refine, last = names.head(len(self.upsamplers))
        self.refine = Conv2d(weights[refine], features, features)
        self.last = Conv2d(weights[last], features, self.colours)

        self.scale, shrinks = divmod(2 ** len(self.upsamplers), self.unshuffle)
        if shrinks:
            raise weights.error(
                f"tensor {names.upsampler(len(self.upsamplers) + 1) + '.weight'!r} is missing"
            )
        # One pixel for each convolution in a row; those after the trunk add up to two at the most.
        self.reach = (2 + 15 * len(blocks) + 2) * self.unshuffle

    def __call__(self, x: Tensor) -> Tensor:
        features = deep = self.first(ops.pixel_unshuffle(x, self.unshuffle) if self.unshuffle > 1 else x)
        for block in self.blocks:
            deep = block(deep)
        x = self.trunk(deep) + features
        for conv in self.upsamplers:
            x = ops.leaky_relu(conv(ops.interpolate(x, scale_factor=2)), _SLOPE)
        return self.last(ops.leaky_relu(self.refine(x), _SLOPE))
