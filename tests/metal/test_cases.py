"""The harness's cases and whole networks, through the Metal host and the emitted source."""

import numpy as np
import pytest
from harness.ggml_cases.test_cases_on_devices import (  # noqa: F401  (collected here too, with this file's `device`)
    check,
    may_decline,
    test_built_in_cases,
    test_the_im2col_cases_that_ggmls_metal_backend_declined,
)
from metal.kernels import METAL_KERNELS
from models.test_resnet import MAX_RELATIVE_ERROR, save_seeded
from support import nmse
from support.gpu import run_watched
from support.upscalers import CAT, cat_eye, psnr, run_ncnn, seeded_rrdb

import convolt
from convolt import ops
from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.jobs import CaseJob
from convolt.harness.ggml_cases.kinds import KINDS, Cpy


@pytest.fixture(scope="module")
def device(gpu):
    """As the harness takes an open device."""
    return lambda: gpu


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_built_in_case_is_selected(device, kind):
    job = CaseJob(EngineTarget("convolt", device), ["f32", "f16"])
    results = {case: job.support(case) for case in kind.sweep() if not may_decline(device, case)}
    assert results
    assert {str(case): result.reason for case, result in results.items() if result.status != "ok"} == {}


def test_conv_2d_runs_on_matrices(device):
    case = parse(
        "CONV_2D(ne_input=[19,17,64,2],ne_kernel=[3,3,64,64],type_kernel=f16,"
        "stride0=1,stride1=1,padding0=1,padding1=1,dilation0=1,dilation1=1,cwhn=0)"
    )
    result = CaseJob(EngineTarget("convolt", device), ["f16"]).test(case)
    assert result.status == "ok", result.reason
    assert any(kernel.matrix_size for kernel in METAL_KERNELS if kernel.name in result.kernel.split("+"))


@pytest.mark.parametrize("side", ["type_src", "type_dst"])
def test_ptq1_0_is_copied_both_ways(device, side):
    cases = [case for case in Cpy.sweep() if getattr(case, side).name == "ptq1_0"]
    assert not any(may_decline(device, case) for case in cases)
    check(device, cases)


def test_ties_round_to_even_halves(gpu):
    """Metal's `round` takes ties away from zero, unlike SPIR-V's. Here they lie among f16's subnormals."""
    x = (np.arange(-64, 64, dtype=np.float32) + 0.5) * np.float32(2**-24)
    (result,), _ = run_watched(gpu, lambda x: ops.cast(x, "f16"), x)
    assert result.tobytes() == x.astype(np.float16).tobytes()


@pytest.mark.parametrize(("precision", "min_psnr"), [("f32", 60), ("f16", 45)])
def test_a_tiny_esrgan_matches_ncnn(use_mac, tmp_path, precision, min_psnr):
    param, pixels = tmp_path / "tiny.param", cat_eye(10, 13)
    seeded_rrdb(param, features=32, growth=16)
    reference = run_ncnn(param, pixels)
    use_mac()
    model = convolt.load(param, "metal", precision)
    assert model.device == "metal:0"
    assert reference.std() > 0.03
    assert psnr(model.upscale(pixels), reference) > min_psnr
    assert " 0 fallbacks" in model.explain(pixels)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_tiny_resnet_matches_transformers(use_mac, tmp_path, precision):
    reference = save_seeded(tmp_path)
    use_mac()
    model = convolt.load(tmp_path, "metal", precision)
    assert nmse(model.logits(CAT), reference) ** 0.5 < MAX_RELATIVE_ERROR[precision]
    assert " 0 fallbacks" in model.explain(CAT)
