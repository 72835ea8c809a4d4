"""The Metal host: its failures, its limits, and the order of its work."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from metal.kernels import METAL_KERNELS, open_on, tamper
from metal.stand_in.commands import MTLComputeCommandEncoder
from metal.stand_in.mac import Mac
from support import nmse, uniform
from support.products import assert_quantised_product_repeats

import convolt
from convolt import DeviceError, ops

X = uniform(1, 3, 90, 90)


def chain(x):
    """More launches than one command buffer takes, each reading the one before."""
    for _ in range(40):
        x = ops.avg_pool2d(x, 3, 1)
    return x


def compiled(function, device):
    return convolt.compile(function, device, fallback=False)


@pytest.fixture(scope="module")
def expected():
    return compiled(chain, "cpu")(X)


def pipeline_of(device, kernel):
    return device.host.create_pipeline(kernel, dict.fromkeys(kernel.constants.values(), 1))


def test_a_recording_spans_command_buffers_and_is_replayed(gpu, expected):
    run = compiled(chain, gpu)
    assert nmse(run(X), expected) < 1e-10
    assert nmse(run(-2 * X), -2 * expected) < 1e-10


def test_strided_empty_and_resident_arrays(gpu):
    double = compiled(lambda x: x * 2, gpu)
    strided = X[0].transpose(2, 0, 1)[::-3]
    np.testing.assert_array_equal(np.asarray(double(double(strided, keep=True), keep=True)), strided * 4)
    assert np.asarray(double(X[:0], keep=True)).shape == (0, 3, 90, 90)


def test_threads_share_the_device(gpu):
    def scaled(factor):
        return compiled(lambda x: x * factor, gpu)(X)

    with ThreadPoolExecutor(4) as pool:
        for factor, result in enumerate(pool.map(scaled, range(8))):
            np.testing.assert_array_equal(result, X * factor)


def test_a_profile_times_each_launch_by_the_command_buffers_clock(gpu, monkeypatch):
    measured, original = [], gpu.host.profile
    monkeypatch.setattr(gpu.host, "profile", lambda *call: measured.append(original(*call)) or measured[-1])
    compiled(chain, gpu).profile(X)
    assert len(measured[0]) == 40
    assert min(measured[0]) > 0


def test_an_interrupt_leaves_nothing_running_or_open(gpu, expected, monkeypatch):
    run, encoders = compiled(chain, gpu), []
    original = MTLComputeCommandEncoder.setComputePipelineState_

    def interrupt_the_second(encoder, state):
        encoders.append(encoder)
        if encoder is not encoders[0]:
            raise KeyboardInterrupt
        original(encoder, state)

    with monkeypatch.context() as patch:
        patch.setattr(MTLComputeCommandEncoder, "setComputePipelineState_", interrupt_the_second)
        with pytest.raises(KeyboardInterrupt):
            run(X)
    assert not any(encoder._is_open for encoder in encoders)
    assert not gpu.host._queue._pending
    assert nmse(run(X), expected) < 1e-10


def test_a_failed_compile_is_one_line_with_the_compilers_error(monkeypatch):
    tamper(monkeypatch, "using namespace metal;", "using namespace metal; quaternion q;")
    with pytest.raises(DeviceError, match=r"^Metal failed to compile \w+: .*error: .*'quaternion'$"):
        compiled(ops.relu, open_on(Mac()))(X)


def test_a_chain_needs_no_call_for_its_barriers(gpu, expected, monkeypatch):
    monkeypatch.setattr(
        MTLComputeCommandEncoder, "memoryBarrierWithScope_", lambda *_: pytest.fail("a barrier")
    )
    assert nmse(compiled(chain, gpu)(X), expected) < 1e-10


@pytest.mark.parametrize(("macos", "wired"), [(14, 0), (15, 1)])
def test_a_large_buffer_is_wired_while_it_lives(macos, wired):
    device = open_on(mac := Mac(macos=macos))
    buffers = device.allocate(2**20), device.allocate(100)
    assert len(mac.wired) == wired
    del buffers
    assert not mac.wired


def test_a_failed_allocation():
    with pytest.raises(DeviceError, match="failed to allocate 2000 bytes"):
        open_on(Mac(max_buffer_bytes=1000)).allocate(2000)


def test_a_tensor_over_the_buffer_limit_is_declined():
    with pytest.raises(convolt.UnsupportedError, match="over the allocation limit"):
        compiled(ops.relu, open_on(Mac(max_buffer_bytes=1000)))(X)


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"pipeline_threads": 16}, r"fits 16 threads of \w+, which needs"),
        ({"lanes": 64}, "on 64 lanes, not 32"),
        ({"threadgroup_bytes": 64}, "failed to make a pipeline .* over the limit"),
    ],
)
def test_a_pipeline_that_cannot_run_is_never_dispatched(traits, message):
    kernel = next(kernel for kernel in METAL_KERNELS if kernel.matrix_size)
    with pytest.raises(DeviceError, match=message):
        pipeline_of(open_on(Mac(**traits)), kernel)


@pytest.mark.slow("-1500")
@pytest.mark.parametrize("rows", [1, 7, 1500])
@pytest.mark.parametrize("dtype", ["q8_0", "q5_0"])
def test_quantised_products_on_32_lanes(gpu, dtype, rows):
    assert_quantised_product_repeats(gpu, dtype, rows, "f16", runs=2)
