"""Dense 3x3 layers by Winograd's transforms, on devices that multiply in f32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import nmse, uniform
from support.gpu import planned, restricted, run_watched

from convolt import ops
from convolt.backends.gpu.selectors import scratch
from convolt.formats.dtypes import F32
from convolt.graph.trace import TensorType
from convolt.runtime.compiled_function import CompiledFunction
from convolt.runtime.inspection.self_check import taking_way
from convolt.runtime.workspace import Workspace

TRANSFORMS = {"winograd_weights", "winograd_input", "winograd_output"}


@pytest.fixture
def device(gpu):
    """Has few cores, so that small layers are worth the transforms."""
    return restricted(gpu, matrix_sizes=frozenset(), cores=1)


def doubles(*arrays):
    return (torch.from_numpy(np.float64(array)) for array in arrays)


@pytest.mark.parametrize(
    ("width", "padding"), [(18, (1, 1)), (18, (0, 2)), (24, (1, 1))], ids=["same", "uneven", "whole octets"]
)
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_planar_layer_with_an_epilogue(device, precision, width, padding):
    x, bias = uniform(2, 64, 23, width), uniform(72)
    weight = np.float32(uniform(72, 64, 3, 3, dtype=np.float16))  # exact at either precision
    expected = F.relu(F.conv2d(*doubles(x, weight, bias), padding=padding))
    residual = uniform(*expected.shape)

    def layer(x, residual):
        return ops.relu(ops.conv2d(x, weight, bias, padding=padding)) + residual

    (result,), kernels = run_watched(device, layer, x, residual, precision=precision)
    assert kernels >= TRANSFORMS
    assert nmse(result, expected.numpy() + residual) < 1e-11


def test_channels_last_and_variable_weights_in_several_runs_of_blocks(device, monkeypatch):
    monkeypatch.setattr(scratch, "SCRATCH_BYTES", 2**20)
    x, weight = uniform(3, 30, 27, 64), uniform(64, 64, 3, 3)

    def layer(x, weight):
        return ops.conv2d(x.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1)

    device = taking_way(device, "by Winograd", lambda each: planned(each, layer, x.shape, weight.shape))
    launches = [launch.kernel for launch in planned(device, layer, x.shape, weight.shape)]
    assert launches.count("winograd_input") > 1
    (result,), kernels = run_watched(device, layer, x, weight)
    assert kernels >= TRANSFORMS
    expected = F.conv2d(*doubles(x.transpose(0, 3, 1, 2), weight), padding=1)
    assert nmse(result, expected.permute(0, 2, 3, 1)) < 1e-11


def test_runs_of_blocks_do_not_part_an_octet(device, monkeypatch):
    monkeypatch.setattr(scratch, "SCRATCH_BYTES", 21 * 36 * 64 * 4)  # room for half of the 42 blocks
    x, weight = uniform(1, 64, 28, 24), uniform(64, 64, 3, 3)

    def layer(x):
        return ops.conv2d(x, weight, padding=1)

    device = taking_way(device, "by Winograd", lambda each: planned(each, layer, x.shape))
    assert [launch.kernel for launch in planned(device, layer, x.shape)].count("winograd_output") == 3
    (result,), _ = run_watched(device, layer, x)
    assert nmse(result, F.conv2d(*doubles(x, weight), padding=1)) < 1e-11


def test_a_program_that_is_short_of_memory_does_without_the_scratch_memory(device, monkeypatch):
    weight, x = uniform(64, 64, 3, 3), uniform(1, 64, 40, 40)

    def plan(limit=None):
        function = CompiledFunction(lambda x: ops.conv2d(x, weight), Workspace(device, limit), "f32", False)
        return function.plan([TensorType(x.shape, F32)])

    lavish, frugal = plan(), plan(limit=2**30)
    assert set(lavish.placement.steps[0].kernels) >= TRANSFORMS
    assert lavish.footprint().constants == frugal.footprint().constants == weight.nbytes
    assert frugal.footprint().working < 2 * x.nbytes < lavish.footprint().working
    monkeypatch.setattr(device, "free_bytes", lambda: frugal.footprint().nbytes)
    assert plan().footprint() == frugal.footprint()


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}], ids=str)
def test_other_layers_are_left_alone(device, options):
    weight = uniform(128, 128 // options.get("groups", 1), 3, 3)
    launches = planned(device, lambda x: ops.conv2d(x, weight, **options), (1, 128, 64, 64))
    assert not TRANSFORMS & {launch.kernel for launch in launches}
