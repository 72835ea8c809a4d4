"""Convolutions of few channels, with a filter's rows in place of the channels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import nmse, uniform
from support.gpu import planned, restricted, run_watched

from convolt import ops
from convolt.runtime.inspection.self_check import taking_way

WAY = "by filter rows"

# The input's shape, the weight's, and the options.
LAYERS = {
    "ragged patches": ((2, 3, 45, 59), (24, 3, 14, 14), {"stride": 14}),
    "aligned patches": ((2, 3, 32, 64), (40, 3, 16, 16), {"stride": 16}),
    "overlapping": ((2, 2, 17, 41), (13, 2, 3, 7), {"stride": (1, 3), "dilation": 2, "padding": (2, 0)}),
    "audio": ((3, 1, 997), (32, 1, 10), {"stride": 5}),
}


def convolved(functions, x, weight, bias, options):
    convolve = functions.conv2d if len(weight.shape) == 4 else functions.conv1d
    return functions.relu(convolve(x, weight, bias, **options))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("name", LAYERS)
def test_it_agrees_with_pytorch(gpu, name, precision, channels_last):
    *shapes, options = LAYERS[name]
    x, weight = (np.float32(uniform(*shape, dtype=np.float16)) for shape in shapes)  # exact in f16
    bias, given = uniform(len(weight)), np.moveaxis(x, 1, -1) if channels_last else x

    def layer(x):
        planar = x.permute(0, len(x.shape) - 1, *range(1, len(x.shape) - 1)) if channels_last else x
        return convolved(ops, planar, weight, bias, options)

    def plan(device):
        return planned(device, layer, given.shape, precision=precision)

    device = taking_way(restricted(gpu), WAY, plan)
    assert plan(device)[-1].choice.endswith(WAY)
    (result,), _ = run_watched(device, layer, given, precision=precision)
    doubles = (torch.from_numpy(np.float64(a)) for a in (x, weight, bias))
    assert nmse(result, convolved(F, *doubles, options)) < 1e-11


def test_a_vision_transformers_patches_go_this_way_unasked(gpu):
    weight = uniform(384, 3, 16, 16)
    launches = planned(restricted(gpu), lambda x: ops.conv2d(x, weight, stride=16), (1, 3, 224, 224))
    assert launches[-1].choice.endswith(WAY)


@pytest.mark.parametrize(
    ("channels", "options"), [(3, {"padding": (0, 1)}), (6, {"groups": 2}), (8, {})], ids=str
)
def test_other_layers_are_left_alone(gpu, channels, options):
    device, choices = restricted(gpu), []
    device.observer = choices.append
    weight = uniform(16, channels // options.get("groups", 1), 7, 7)
    planned(device, lambda x: ops.conv2d(x, weight, **options), (1, channels, 32, 32))
    assert not any(WAY in each.name for each in choices[0].candidates)
