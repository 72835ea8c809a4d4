"""Packed weights lie lane by lane on NVIDIA and lavapipe. Other drivers load whole fragments."""

import numpy as np
import pytest
from support import nmse, uniform
from support.gpu import run_watched
from support.rewritten import RewritingHost

from convolt import ops
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.library import library
from convolt.backends.gpu.selectors.matmul import FAMILIES
from convolt.runtime.devices import open_device

LANES_HOLD_OCTETS = "LANES == FRAGMENT_VECTORS && Right.GetLength() == 8"


def without_octets(stem, text):
    assert (LANES_HOLD_OCTETS in text) == (stem == "fragments")
    return text.replace(LANES_HOLD_OCTETS, "false")


def test_the_layout_that_the_driver_loads(gpu, tmp_path):
    host = open_device(gpu).host
    if host.capabilities.language != "spv" or not host.capabilities.matrix_size:
        pytest.skip("this needs Vulkan with matrix units")
    kernels = [each for each in library() if each.family == "matmul_streamed" or each.family not in FAMILIES]
    device = GpuDevice(RewritingHost(host, tmp_path, without_octets), kernels)
    x, weight = uniform(67, 200, dtype=np.float16), uniform(75, 200, dtype=np.float16, seed=1)
    (result,), _ = run_watched(device, lambda x: ops.linear(x, weight), x, precision="f16")
    assert nmse(result, np.float64(x) @ weight.T) < 1e-11
