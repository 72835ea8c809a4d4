"""The self-check, on a real driver that is made to misbehave."""

import numpy as np
import pytest
from support import nmse, uniform
from support.oracle import reference

import convolt
from convolt import ops
from convolt.backends.gpu.library import library
from convolt.runtime.devices import open_device
from convolt.runtime.inspection.self_check import checked_device

MATRIX_FAMILIES = {"conv_gemm", "conv_halo", "matmul_gemm", "matmul_streamed"}
MATRIX_FAMILIES |= {"attention_gemm", "attention_registers"}
X, WEIGHT = uniform(1, 32, 20, 20), uniform(32, 32, 3, 3)


class Faulty:
    """A host on which some kernels do nothing, fail to compile, or lose the device."""

    def __init__(self, host, is_hit, fault, compiled):
        self._host, self._is_hit, self._fault, self._compiled = host, is_hit, fault, compiled
        self._hit, self.is_lost = set(), False

    def __getattr__(self, name):
        return getattr(self._host, name)

    def create_pipeline(self, kernel, constants):
        self._compiled.append(kernel.family)
        if self._is_hit(kernel) and self._fault == "no compile":
            raise convolt.DeviceError(f"Vulkan failed to compile {kernel.name}")
        pipeline = self._host.create_pipeline(kernel, constants)
        self._hit |= {pipeline} if self._is_hit(kernel) else set()
        return pipeline

    def record_each(self, runs, buffers):
        self.is_lost |= self._fault == "lost" and any(
            each.pipeline in self._hit for run in runs for each in run
        )
        if self.is_lost:
            raise convolt.DeviceError("the device was lost")
        idle = [
            [each._replace(groups=(0, 1)) if each.pipeline in self._hit else each for each in run]
            for run in runs
        ]
        return self._host.record_each(idle, buffers)


@pytest.fixture
def opened(gpu, monkeypatch, tmp_path):
    """Opens the GPU with a fault, and returns it with the families that were compiled for it."""
    host = open_device(gpu).host
    monkeypatch.setenv("CONVOLT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CONVOLT_SELF_CHECK")

    def opened(is_hit=lambda kernel: False, fault="idle"):
        compiled = []
        return checked_device(
            lambda: Faulty(host, is_hit, fault, compiled), lambda: open_device("cpu")
        ), compiled

    return opened


def missing(device):
    return {kernel.family for kernel in set(library()) - set(device.kernels)}


def assert_convolves(device):
    result = convolt.compile(lambda x: ops.conv2d(x, WEIGHT), device, "f16", fallback=False)(X)
    assert nmse(result, reference(lambda o, x, w: o.conv2d(x, w), X, WEIGHT)) < 1e-5


def test_a_sound_device_has_every_family_checked_once(opened, caplog):
    device, compiled = opened()
    usable = {kernel.family for kernel in library() if not device.capabilities.lacks(kernel)}
    assert set(compiled) == {family for family in usable if not family.startswith("peak_")}
    assert (missing(device), caplog.messages) == (set(), [])
    assert opened()[1] == []


@pytest.mark.parametrize("fault", ["idle", "no compile", "lost"])
def test_a_device_that_lies_about_its_matrices_runs_without_them(opened, caplog, gpu, fault):
    if not open_device(gpu).info.matrix_size:
        pytest.skip("this device claims no matrices")
    for _ in range(2):  # the second time from memory
        caplog.clear()
        device, _ = opened(lambda kernel: kernel.matrix_size, fault)
        assert missing(device) == MATRIX_FAMILIES and device.info.matrix_size is None
        assert "runs without these kernels" in caplog.text and "conv_halo" in caplog.text
        assert_convolves(device)


def test_a_family_without_a_rival_goes_to_the_cpu_visibly(opened, caplog):
    device, _ = opened(lambda kernel: kernel.family == "softmax", "no compile")
    assert missing(device) == {"softmax"}
    np.testing.assert_allclose(convolt.compile(lambda x: ops.softmax(x, -1), device)(X).sum(-1), 1, 1e-5)
    assert "softmax runs on the CPU" in caplog.text


def test_a_device_on_which_nothing_works_does_not_open(opened):
    with pytest.raises(convolt.DeviceError, match="failed its self-check: map does not run"):
        opened(lambda kernel: True, "no compile")


def test_the_check_can_be_skipped(opened, monkeypatch):
    monkeypatch.setenv("CONVOLT_SELF_CHECK", "0")
    device, compiled = opened(lambda kernel: True)
    assert (missing(device), compiled) == (set(), [])
