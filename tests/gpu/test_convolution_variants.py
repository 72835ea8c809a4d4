"""Forces every convolution variant in the manifest, on ragged tiles, with groups and epilogues.

A device runs the variants for its own matrix size: 8 on lavapipe, 16 on NVIDIA and AMD.
"""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import nmse, uniform
from support.gpu import forcing, planned, restricted, run_watched, variants

from convolt import ops
from convolt.backends.gpu.library import library
from convolt.backends.gpu.selectors.convolution.families import FAMILIES

KERNELS = {kernel.name: kernel for kernel in library()}


class Case(NamedTuple):
    input: tuple
    weight: tuple
    options: dict
    channels_last: bool = False  # f16 in and out, as inside a network; else planar f32
    epilogue: bool = False


# Columns of taps that are taken together at strides of 2 and 1, and tap by tap.
DEPTHWISE_CASES = {
    "planar": Case(
        (2, 11, 37, 19), (11, 1, 5, 2), {"padding": (2, 0), "groups": 11, "stride": (2, 1)}, epilogue=True
    ),
    "channels_last": Case((2, 64, 14, 21), (64, 1, 3, 3), {"padding": 1, "groups": 64}, True, True),
    "3d": Case(
        (2, 9, 6, 19, 12),
        (9, 1, 3, 4, 5),
        {"stride": (2, 1, 2), "dilation": (1, 2, 1), "padding": (1, 0, 1), "groups": 9},
    ),
}

# Rows of whole octets, with the largest filter, stride and padding. Results are ragged, but for the last.
PLANES_CASES = {
    "planar": Case((2, 11, 37, 24), (11, 1, 7, 7), {"padding": (3, 8), "groups": 11}, epilogue=True),
    "strided": Case((2, 5, 21, 40), (5, 1, 4, 7), {"padding": (1, 0), "groups": 5, "stride": 2}),
    "3d": Case((2, 9, 5, 19, 16), (9, 1, 1, 3, 3), {"stride": (2, 2, 1), "padding": (0, 0, 1), "groups": 9}),
}


# Channels-last f16, with the variant's largest filter and stride, and part of a tile of channels left over.
def depthwise_halo_cases(taps, stride):
    def case(filter_size, **options):
        return Case((2, 40, 23, 18), (40, 1, *filter_size), {"groups": 40, **options}, True, True)

    return {
        "largest": case((taps, taps), padding=taps // 2, stride=stride),
        "uneven": case((2, 3), padding=(0, 4), stride=(stride, 1)),
    }


def cases_for(kernel):
    """Sizes that leave part of a tile over along every axis, and take several steps along the sum."""
    if kernel.family == "conv_depthwise":
        return DEPTHWISE_CASES
    if kernel.family == "conv_depthwise_halo":
        return depthwise_halo_cases(kernel.parameters["MAX_TAPS"], kernel.parameters["MAX_STRIDE"])
    if kernel.family == "conv_planes":
        return PLANES_CASES if kernel.parameters["MAX_STRIDE"] > 1 else {"planar": PLANES_CASES["planar"]}
    taps = kernel.parameters.get("MAX_TAPS", 3)
    unit_steps = kernel.family == "conv_halo"
    inputs = 3 if kernel.family == "conv_direct" else 19  # so few that its filter is staged
    uneven = {} if unit_steps else {"stride": (2, 1), "dilation": (1, 2)}
    return {
        "planar": Case(
            (2, 2 * inputs, 35, 19),
            (134, inputs, taps, 2),
            {"padding": (2, 0), "groups": 2, **uneven},
            epilogue=True,
        ),
        "channels_last": Case((1, 80, 34, 21), (144, 40, 3, taps), {"padding": 1, "groups": 2}, True, True),
        "3d": Case(
            (2, 16, 5, 9, 18),
            (40, 16, 2, 3, 3),
            {"stride": (2, 1, 1), "dilation": (2, 1, 1), "padding": (1, 0, 1)},
        ),
    }


def network(functions, case, x, residual, weight, bias, slopes):
    if case.channels_last:
        x, residual = x.permute(0, 3, 1, 2), residual.permute(0, 3, 1, 2)
    convolve = functions.conv3d if len(case.input) == 5 else functions.conv2d
    y = convolve(x, weight, bias, **case.options)
    if case.epilogue:
        y = functions.prelu(y, slopes) * 0.5 + residual
    if case.channels_last:
        y = (ops.cast(y, "f16") if functions is ops else y).permute(0, 2, 3, 1)
    return y


@pytest.mark.slow("m8_(64x64|16x8x32)-(planar|3d)")
@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name in variants(*FAMILIES) for kind in cases_for(KERNELS[name])]
)
def test_variant(gpu, name, kind):
    kernel = KERNELS[name]
    # Without `map`, no copy of the input can stand in for the variant's own loader.
    device = forcing(gpu, name, [*FAMILIES, "winograd", "map"])
    if device is None:
        pytest.skip(f"this device has no {kernel.matrix_size}x{kernel.matrix_size} matrix units")
    case = cases_for(kernel)[kind]
    dtype = np.float16 if case.channels_last else np.float32
    x = uniform(*case.input, dtype=np.float16).astype(dtype)  # exact in f16, so that all variants must agree
    weight = uniform(*case.weight, dtype=np.float16).astype(dtype)
    constants = weight, uniform(case.weight[0]), uniform(case.weight[0], seed=1)
    convolve = F.conv3d if len(case.input) == 5 else F.conv2d
    residual = uniform(
        *convolve(torch.zeros(case.input), torch.zeros(case.weight), **case.options).shape, dtype=dtype
    )
    if case.channels_last:
        x, residual = x.transpose(0, 2, 3, 1), residual.transpose(0, 2, 3, 1)

    def function(x, residual):
        return network(ops, case, x, residual, *constants)

    (result,), kernels = run_watched(device, function, x, residual, precision="f16")
    expected = network(F, case, *(torch.from_numpy(a.astype(np.float64)) for a in (x, residual, *constants)))
    assert kernels == {name}
    assert nmse(result, expected) < (1e-7 if case.channels_last else 1e-11)


@pytest.mark.parametrize("outputs", [24, 13])
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_few_long_sums_are_split_among_a_large_gpus_cores(gpu, precision, outputs):
    case = Case((1, 512, 5, 7), (outputs, 512, 3, 3), {"padding": 1}, epilogue=True)
    x, weight = (np.float32(uniform(*shape, dtype=np.float16)) for shape in (case.input, case.weight))
    residual, constants = uniform(1, outputs, 5, 7), (weight, uniform(outputs), uniform(outputs, seed=1))

    def function(x, residual):
        return network(ops, case, x, residual, *constants)

    device = restricted(gpu, cores=132)
    assert planned(device, function, x.shape, residual.shape, precision=precision)[-1].constants["MORE_TERMS"]
    (result,), _ = run_watched(device, function, x, residual, precision=precision)
    expected = network(F, case, *(torch.from_numpy(a.astype(np.float64)) for a in (x, residual, *constants)))
    assert nmse(result, expected) < 1e-11
