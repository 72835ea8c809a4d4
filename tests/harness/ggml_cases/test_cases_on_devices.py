"""A seeded sample of every op's cases, at both precisions. Only the documented refusals are let pass."""

import math
import random

import pytest
from support import shared_data

from convolt.formats import codecs
from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.jobs import CaseJob
from convolt.harness.ggml_cases.kinds import KINDS, OPS

GPU_ENCODES = {"f32", "f16", "bf16", "i32", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "pq2_0", "ptq1_0"}
GPU_DECODES = GPU_ENCODES | {"q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4"}
GPU_DECODES |= {"tq1_0", "tq2_0", "q1_0", "q2_0"}


def may_decline(device, case):
    sources, target = {operand.dtype for operand in case.operands()}, case.result().dtype
    if sources == {target}:
        return False
    if device == "cpu":
        return not codecs.can_encode(target)
    return target.name not in GPU_ENCODES or any(dtype.name not in GPU_DECODES for dtype in sources)


def check(device, cases):
    job = CaseJob(EngineTarget("convolt", device), ["f32", "f16"])
    results = {case: job.test(case) for case in cases}
    problems = [
        f"{case}: {result.status}: {result.reason}"
        for case, result in results.items()
        if result.status != "ok" and not (result.status == "unsupported" and may_decline(device, case))
    ]
    assert not problems, "\n".join(problems)
    assert any(result.nmse is not None for result in results.values())


def sample(cases, count):
    return random.Random(0).sample(cases, min(len(cases), count))


@pytest.mark.slow("gpu-(CONV_2D|CONV_3D|MUL_MAT)$")
@pytest.mark.parametrize("op", OPS)
def test_built_in_cases(device, op):
    cases = [case for kind in KINDS if kind.op == op for case in kind.sweep()]
    many_types = op in ("CPY", "GET_ROWS", "MUL_MAT")
    check(device, cases if device == "cpu" else sample(cases, 12 if many_types else 5))


@pytest.mark.slow("gpu-CONV_TRANSPOSE_2D")
@pytest.mark.parametrize("op", OPS)
def test_ggmls_cases(device, op):
    cases = map(parse, sample(shared_data(f"ggml-cases/{op}.txt").read_text().split(), 200))
    small = [case for case in cases if sum(math.prod(each.shape) for each in case.allocations()) < 2e6]
    check(device, small[: 25 if device == "cpu" else 5])


def test_the_im2col_cases_that_ggmls_metal_backend_declined(device):
    cases = [parse(line) for line in shared_data("im2col-metal-report.txt").read_text().split()]
    assert len(cases) == 87
    assert not any(may_decline(device, case) for case in cases)
    check(device, cases)


@pytest.mark.parametrize("result", ["f32", "f16"])
@pytest.mark.parametrize("kernel", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (
            "ne_input=[896,896,3,1],ne_kernel=[14,14,3,1152],s0=14,s1=14,p0=0,p1=0,d0=1,d1=1,is_2D=1",
            (588, 64, 64, 1),
        ),
        (
            "ne_input=[3000,128,1,1],ne_kernel=[3,128,1280,1],s0=1,s1=0,p0=1,p1=0,d0=1,d1=0,is_2D=0",
            (384, 3000, 1, 1),
        ),
    ],
    ids=["Gemma-3", "Whisper"],
)
def test_patch_layers_run_on_the_gpu_whatever_the_kernels_type(gpu, layer, sizes, kernel, result):
    case = parse(f"IM2COL(type_input=f32,type_kernel={kernel},dst_type={result},{layer})")
    assert case.result().shape[::-1] == sizes
    assert CaseJob(EngineTarget("convolt", gpu), ["f32"]).test(case).status == "ok"
