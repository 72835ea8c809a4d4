"""The twin of each family of convolution kernels computes right, with one pipeline for any geometry."""

import pytest
import torch
import torch.nn.functional as F
import twin
from sections import pipelines
from support import nmse, uniform
from support.gpu import run_watched

from convolt import Error, ops
from convolt.backends.gpu.library import library
from convolt.backends.gpu.selectors.convolution.families import FAMILIES
from convolt.graph.host_array import host_array
from convolt.graph.trace import TensorType, trace
from convolt.runtime.devices import open_device


def convolutions(family):
    """Two, that differ in all the geometry that the family allows: input, weight, options."""
    steps = {} if family == "conv_halo" else {"stride": (2, 1), "dilation": (1, 2)}
    if family == "conv_planes":
        steps = {"stride": (2, 1)}
    if family == "conv_depthwise_halo":
        return [
            ((2, 40, 23, 18), (40, 1, 5, 2), {"padding": (2, 0), "groups": 40, "stride": (2, 1)}),
            ((2, 16, 21, 19), (16, 1, 3, 3), {"padding": (1, 2), "groups": 16}),
        ]
    if family in ("conv_depthwise", "conv_planes"):
        return [
            ((2, 11, 37, 32), (11, 1, 5, 2), {"padding": (2, 0), "groups": 11, **steps}),
            ((2, 13, 37, 24), (13, 1, 3, 3), {"padding": (1, 2), "groups": 13}),
        ]
    return [
        ((2, 38, 21, 19), (38, 19, 3, 2), {"padding": (2, 0), "groups": 2, **steps}),
        ((1, 21, 21, 19), (35, 21, 2, 3), {"padding": 1}),
    ]


def twin_device(gpu, kernel, folder):
    device = twin.TwinDevice(open_device(gpu).host, folder)
    device.kernels = [each for each in library() if each is kernel or each.family not in (*FAMILIES, "map")]
    return device


@pytest.mark.slow("gemm|halo")
@pytest.mark.parametrize("family", FAMILIES)
def test_twin(gpu, family, tmp_path):
    capabilities = open_device(gpu).capabilities
    usable = [each for each in library() if each.family == family and not capabilities.lacks(each)]
    if not usable:
        pytest.skip("this device has no matrix units")
    kernel = usable[0 if family == "conv_direct" else -1]  # the quickest to compile
    assert twin.build(tmp_path, lambda each: each is kernel) == 1
    device, launches = twin_device(gpu, kernel, tmp_path), []
    is_packed = family == "conv_depthwise_halo"  # it reads only f16 channels-last data
    for input_shape, weight_shape, options in convolutions(family):
        x, weight = (
            uniform(*shape, dtype="float16").astype("float32") for shape in (input_shape, weight_shape)
        )

        def function(x, weight=weight, options=options):
            return ops.conv2d(x.permute(0, 3, 1, 2) if is_packed else x, weight, **options)

        given = x.transpose(0, 2, 3, 1).astype("float16", order="C") if is_packed else x
        (result,), kernels = run_watched(device, function, given, precision="f16")
        assert kernels == {f"{kernel.name}_twin"}
        assert (
            nmse(result, F.conv2d(torch.from_numpy(x).double(), torch.from_numpy(weight).double(), **options))
            < 1e-11
        )
        graph = trace(function, [TensorType(given.shape, host_array(given).dtype)]).graph
        launches += pipelines.launches_of(graph, device, "f16")
    assert pipelines.load(device, launches, twin.PREFIX).pipelines == 1


def test_a_twin_that_was_not_built_names_its_command(gpu, tmp_path):
    device, weight = twin.TwinDevice(open_device(gpu).host, tmp_path), uniform(4, 3, 3, 3)
    with pytest.raises(Error, match=r"run python benchmarks/twin\.py"):
        run_watched(device, lambda x: ops.conv2d(x, weight), uniform(1, 3, 9, 9))
