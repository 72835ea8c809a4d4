"""The stand-in must fail what Metal would: a wrong host, wrong source, and kernels that misbehave."""

from dataclasses import replace

import numpy as np
import pytest
from metal.kernels import METAL_KERNELS, open_on, tamper
from metal.stand_in.commands import MTLComputeCommandEncoder
from metal.stand_in.mac import Mac
from metal.stand_in.objects import Misuse
from support import uniform

import convolt
from convolt import DeviceError, ops
from convolt.backends.gpu.host import Dispatch
from convolt.backends.gpu.library import Kernel
from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.jobs import CaseJob
from convolt.harness.ggml_cases.kinds import Pool2d

X = uniform(1, 2, 8, 8)


def two_pools(device):
    return convolt.compile(lambda x: ops.max_pool2d(ops.max_pool2d(x, 2), 2), device, fallback=False)(X)


def test_a_wrong_buffer_index(gpu, monkeypatch):
    monkeypatch.setattr("convolt.backends.metal.commands.ARGUMENTS_INDEX", 1)
    with pytest.raises(Misuse, match="no buffer is bound at index 0"):
        two_pools(gpu)


def test_an_unset_function_constant(gpu):
    kernel = max(METAL_KERNELS, key=lambda kernel: len(kernel.constants))
    with pytest.raises(Misuse, match=r"function constant \d+ is not set"):
        gpu.host.create_pipeline(kernel, {})


def test_a_buffer_that_is_not_resident(gpu, monkeypatch):
    monkeypatch.setattr(MTLComputeCommandEncoder, "useResources_count_usage_", lambda *_: None)
    with pytest.raises(DeviceError, match="Metal failed to run: an address is not resident"):
        two_pools(gpu)
    monkeypatch.undo()
    np.testing.assert_array_equal(two_pools(gpu), two_pools("cpu"))


def test_a_missing_barrier_between_dispatches(gpu, monkeypatch):
    monkeypatch.setattr(MTLComputeCommandEncoder, "memoryBarrierWithScope_", lambda *_: None)
    monkeypatch.setattr("convolt.backends.metal.commands._SERIAL_SHARE", 2)  # a serial encoder needs none
    assert not np.array_equal(two_pools(gpu), two_pools("cpu"))


def test_a_pipeline_that_did_not_ask_for_its_threads(monkeypatch):
    selector = "metal.stand_in.shaders.MTLComputePipelineDescriptor.setMaxTotalThreadsPerThreadgroup_"
    monkeypatch.setattr(selector, lambda *_: None)
    with pytest.raises(DeviceError, match="fits 32 threads"):
        two_pools(open_on(Mac()))


def test_an_unknown_selector(gpu):
    with pytest.raises(AttributeError):
        gpu.allocate(16).handle.deviceAddress()


def test_a_call_outside_an_autorelease_pool(gpu):
    with pytest.raises(Misuse, match="outside an autorelease pool"):
        gpu.host._queue.commandBuffer()


def test_a_broken_kernel_fails_the_harness(monkeypatch):
    def status():
        job = CaseJob(EngineTarget("convolt", lambda: open_on(Mac())), ["f32"])
        return job.test(max(Pool2d.sweep(), key=lambda case: case.result().size)).status

    assert status() == "ok"
    tamper(monkeypatch, "(as_type<float4>(", "(float4(")
    assert status() == "fail"


PROBE = """#include <metal_stdlib>
using namespace metal;
struct Arguments { float device* data; };
[[kernel]] void run(uint i [[thread_index_in_threadgroup]], Arguments constant* args [[buffer(0)]])
{
    threadgroup array<float, 64> shared;
    float device* data = args->data;
    simdgroup_matrix<float, 8, 8> sums = make_filled_simdgroup_matrix<float, 8, 8>(0.0);
    simdgroup_matrix<half, 8, 8> a, b;
    BODY
}
"""
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@pytest.fixture
def probe(gpu, monkeypatch):
    """Runs some lines as one threadgroup, over 64 floats."""

    def run(body, threads=64, dispatched=None):
        monkeypatch.setattr(Kernel, "code", lambda *_: PROBE.replace("BODY", body).encode())
        kernel, buffer = replace(METAL_KERNELS[0], name="probe", threads=threads), gpu.allocate(256)
        buffer.bytes.view(np.float32)[:] = np.arange(64)
        pipeline = gpu.host.create_pipeline(kernel, {})
        pipeline.threads = pipeline.threads._replace(width=dispatched or threads)
        dispatch = Dispatch(pipeline, buffer.address.to_bytes(8, "little"), (1, 1), True)
        gpu.execute([gpu.host.record([dispatch], [buffer])])
        return buffer.bytes.view(np.float32).copy()

    return run


def test_threads_meet_at_barriers_and_find_poison_without(probe):
    reverse = "shared[i] = data[i]; {} data[i] = shared[63 - i];"
    np.testing.assert_array_equal(probe(reverse.format(BARRIER)), np.arange(64)[::-1])
    assert np.isnan(probe(reverse.format(""))).any()


def test_matrices_multiply_as_numpys_do(probe):
    result = probe(
        f"""threadgroup half* halves = (threadgroup half*)&shared[0];
        halves[i] = data[i]; halves[i + 32] = data[i + 32];
        halves[i + 64] = i % 5; halves[i + 96] = (i + 32) % 5;
        {BARRIER}
        simdgroup_load(a, halves); simdgroup_load(b, halves, 8, ulong2(0, 8), true);
        simdgroup_multiply_accumulate(sums, a, b, sums);
        simdgroup_store(sums, &shared[0]);
        {BARRIER}
        data[i] = shared[i]; data[i + 32] = shared[i + 32];""",
        threads=32,
    )
    a = np.arange(64).reshape(8, 8)
    np.testing.assert_array_equal(result.reshape(8, 8), a @ (a % 5).T)


def test_true_is_one_in_a_vector_too(probe):
    body = """bool2 small = float2(i, 40) < 32;
        data[i] = int2(small).x + 2 * int2(!small).x + 4 * int2(uint2(i) == 0).y;"""
    np.testing.assert_array_equal(probe(body), [5] + [1] * 31 + [2] * 32)


def test_more_threads_than_the_pipeline_takes(probe):
    with pytest.raises(Misuse, match="over the pipeline's limit"):
        probe("", dispatched=128)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("data[i + 1] = 0;", "an address is not resident"),
        ("data[i] = shared[i + 1];", "an array index is out of range"),
        ("*(float4 device*)(data + 1) = 0;", "an access is misaligned"),
        (f"if (i < 40) {BARRIER}", "only some threads reach a barrier"),
        ("if (i < 40) simdgroup_store(sums, &shared[0]);", "the lanes of a SIMD group diverge"),
        ("simdgroup_store(sums, &shared[i & 1], 7);", "the lanes of a SIMD group diverge"),
        ("simdgroup_store(sums, &shared[1]);", "a matrix lies outside threadgroup memory"),
    ],
)
def test_a_kernel_that_misbehaves_faults(probe, body, fault):
    with pytest.raises(DeviceError, match=f"failed to run: {fault}"):
        probe(body)


@pytest.mark.parametrize(
    "body",
    [
        "float thread* p = data;",
        "float threadgroup* p = (float threadgroup*)data;",
        "Arguments thread* p = args;",
        "args->data = data;",
        "sums = sums + sums;",
        "a = simdgroup_matrix<half, 8, 8>(sums);",
        "simdgroup_matrix<half, 16, 16> large;",
        "simdgroup_load(a, (uint4 threadgroup*)&shared[0]);",
        "float4 v = int4(1);",
        "float4 v = float4(1, 2, 3);",
        "data[i] = lerp(0.0, 1.0, 0.5);",
        "[[unroll]] for (;;) {}",
    ],
)
def test_what_is_not_metal_does_not_compile(probe, body):
    with pytest.raises(DeviceError, match=r"failed to compile probe: program_source:10:|static.assert"):
        probe(body)
