"""Runs chosen kernels on a GPU device, between guard regions."""

from dataclasses import replace

import numpy as np

from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.library import library
from convolt.formats.dtypes import F32
from convolt.graph.host_array import host_array
from convolt.graph.trace import TensorType, trace
from convolt.runtime.devices import open_device
from convolt.runtime.inspection.measure import run_guarded
from convolt.runtime.placement import place


def variants(*families):
    return [kernel.name for kernel in library() if kernel.family in families]


def restricted(gpu, keep=lambda kernel: True, **capabilities):
    """Returns the device with only some of the kernels, or with lesser capabilities."""
    host = open_device(gpu).host
    return GpuDevice(host, list(filter(keep, library())), replace(host.capabilities, **capabilities))


def forcing(gpu, name, rivals):
    """Returns the device with one variant in place of the families `rivals`, or None if it cannot run it."""
    device = restricted(gpu, lambda kernel: kernel.name == name or kernel.family not in rivals)
    (kernel,) = (kernel for kernel in device.kernels if kernel.name == name)
    return None if device.capabilities.lacks(kernel) else device


def planned(device, function, *shapes, dtype=F32, precision="f32"):
    """Returns the function's launches for inputs of these shapes, and runs nothing."""
    graph = trace(function, [TensorType(shape, dtype) for shape in shapes]).graph
    return [launch for placed in place(graph, device, precision).steps for launch in placed.launches]


def run_watched(device, function, *arrays, precision="f32"):
    """Returns the function's results and their kernels. It fails on a stray write, and never falls back."""
    given = [host_array(array) for array in arrays]
    graph = trace(function, [TensorType(each.shape, each.dtype) for each in given]).graph
    placement = place(graph, open_device(device), precision)
    outputs, stray = run_guarded(placement, [np.ascontiguousarray(each.data) for each in given])
    assert stray == []
    return outputs, {kernel for placed in placement.steps for kernel in placed.kernels}
