"""The kernels that measure ceilings do all the work that they are credited with."""

import math
from dataclasses import replace

import pytest
from support.gpu import restricted

from convolt.backends.gpu.launch import KernelTarget
from convolt.backends.gpu.selectors import peaks
from convolt.errors import DeviceError
from convolt.runtime.inspection import ceilings as measuring
from convolt.runtime.inspection.ceilings import ceilings


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(measuring, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(measuring, "_SAMPLES", 1)


def test_each_precision_is_measured_once_with_its_own_units(gpu, monkeypatch):
    device, ran = restricted(gpu), set()
    record = device.record
    monkeypatch.setattr(device, "record", lambda *call: ran.add(call[0][0].kernel) or record(*call))
    plain = ceilings(device, "f32")
    assert ran == {"peak_scalar_f32", "peak_copy_wide"}
    ran.clear()
    matrix, size = ceilings(device, "f16"), device.info.matrix_size
    assert ran == ({f"peak_matrix_m{size}"} if size else set())
    assert all(0 < rate < math.inf for rate in (*plain, *matrix))
    assert ceilings(device, "f32") == plain


def test_without_matrix_units_f16_has_the_ceilings_of_f32(gpu):
    device = restricted(gpu, matrix_sizes=frozenset())
    assert ceilings(device, "f16") == ceilings(device, "f32")


@pytest.mark.parametrize("precision", ["f16", "f32"])
def test_a_kernel_that_skips_rounds_gives_no_ceiling(gpu, monkeypatch, precision):
    honest = peaks.arithmetic

    def lazy(kernel, groups, rounds):
        return honest(kernel, groups, rounds)._replace(launch=honest(kernel, groups, rounds // 2).launch)

    monkeypatch.setattr(peaks, "arithmetic", lazy)
    with pytest.raises(DeviceError, match=r"peak_\w+ gave a wrong result"):
        ceilings(restricted(gpu), precision)


def test_a_copy_that_stops_short_gives_no_ceiling(gpu, monkeypatch):
    honest = peaks.dense_copy
    monkeypatch.setattr(peaks, "dense_copy", lambda *call: replace(honest(*call), groups=(1, 1)))
    with pytest.raises(DeviceError, match="peak_copy_wide gave a wrong result"):
        ceilings(restricted(gpu), "f32")


@pytest.mark.parametrize("family", ["peak_scalar", "peak_copy"])
def test_a_removed_kernel_gives_no_ceiling(gpu, family):
    with pytest.raises(DeviceError, match=f"cannot measure .*{family}"):
        ceilings(restricted(gpu, lambda kernel: kernel.family != family), "f32")


def test_the_flops_are_those_of_the_instructions(gpu):
    device = restricted(gpu)
    scalar = peaks.arithmetic_kernel(KernelTarget(device.kernels, device.capabilities, "f32"))
    assert peaks.arithmetic(scalar, 3, 5).flops == 3 * 5 * 128 * 8 * 16 * 2
    for kernel in device.kernels:
        if kernel.family == "peak_matrix":
            fragments = 2 if kernel.name.endswith("s16") else 8
            assert peaks.arithmetic(kernel, 3, 5).flops == 3 * 5 * 4 * fragments * kernel.matrix_size**3 * 2
