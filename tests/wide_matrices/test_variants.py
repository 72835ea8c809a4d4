"""A few of the tests that force each variant. Lavapipe takes ten seconds or more to compile each of these."""

import pytest
from gpu import test_attention_variants as attention
from gpu import test_convolution_variants as convolution
from gpu import test_matmul_variants as matmul
from gpu.test_attention_variants import check  # noqa: F401
from gpu.test_matmul_variants import forced  # noqa: F401
from support.gpu import variants

from convolt.runtime.inspection.ceilings import ceilings


def wide(*families):
    return [name for name in variants(*families) if "_m16" in name or "_s16" in name]


@pytest.mark.slow(but="m16_64x32|_4x16x32")
@pytest.mark.parametrize("name", wide("conv_gemm", "conv_halo"))
def test_convolution(gpu, name):
    convolution.test_variant(gpu, name, "channels_last")


@pytest.mark.slow(but="_32x32|_32x64|streamed_s16")
@pytest.mark.parametrize("forced", wide("matmul_gemm", "matmul_streamed"), indirect=True)
def test_matmul(forced):  # noqa: F811
    matmul.test_layer_with_an_epilogue(forced)


@pytest.mark.slow(but="4x16$")
@pytest.mark.parametrize("check", wide("attention_gemm"), indirect=True)
def test_attention(check):  # noqa: F811
    attention.test_masks_that_move_the_highest_score(check, 3)
    attention.test_keys_that_move_the_highest_score(check, 0.1)


@pytest.mark.slow(but="4x16")
@pytest.mark.parametrize("check", wide("attention_registers"), indirect=True)
def test_attention_in_registers(check):  # noqa: F811
    attention.test_scores_to_base_2(check, 8)
    attention.test_keys_that_move_the_highest_score(check, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", wide("peak_matrix"))
def test_the_ceiling_kernel_passes_its_own_check(gpu, name):
    assert ceilings(gpu, "f16").flops_per_second > 0
    assert name in {kernel.name for kernel, _ in gpu._pipelines}
