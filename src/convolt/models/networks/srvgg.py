"""SRVGGNetCompact, Real-ESRGAN's small network: convolutions and PReLUs in a row, then a pixel shuffle."""

from __future__ import annotations

import math

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import Conv2d
from convolt.models.tasks.upscaler import Upscaler, for_colour, geometry_for
from convolt.models.weights import Weights

NAME = "SRVGG"


def recognises(weights: Weights) -> bool:
    return "body.0.weight" in weights and "body.2.weight" in weights


def build(weights: Weights, target: ModelTarget) -> Model:
    network = SRVGG(weights["body"])
    weights.require_all_used(NAME)
    on_rgb = for_colour(network) if network.colours == 1 else network
    return Upscaler(NAME, on_rgb, geometry_for(network.scale, reach=len(network.hidden) + 1), target)


class SRVGG:
    """The compact network. In `body`, convolutions have the even numbers and PReLU slopes the odd ones."""

    def __init__(self, body: Weights) -> None:
        self.hidden = []
        self.colours = 1 if body[0].shape("weight", [None, None, 3, 3])[1] == 1 else 3
        channels, last = self.colours, max(len(body.numbered()) // 2 * 2, 2)
        for index in range(0, last, 2):
            conv = Conv2d(body[index], channels)
            channels = conv.outputs
            self.hidden.append((conv, body[index + 1].tensor("weight", [channels])))
        outputs = body[last].shape("weight", [None, channels, 3, 3])[0]
        self.scale = max(math.isqrt(outputs // self.colours), 1)
        self.last = Conv2d(body[last], channels, self.colours * self.scale**2)

    def __call__(self, x: Tensor) -> Tensor:
        features = x
        for conv, slopes in self.hidden:
            features = ops.prelu(conv(features), slopes)
        return ops.pixel_shuffle(self.last(features), self.scale) + ops.interpolate(
            x, scale_factor=self.scale
        )
