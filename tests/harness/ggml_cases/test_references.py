"""Each case's reference, from its stored bytes on, against PyTorch and gguf."""

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from convolt.harness.ggml_cases.accuracy import CaseProblem
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.kinds import KINDS
from convolt.harness.ggml_cases.references import FLOAT32_MAX


def problems(op):
    cases = [case for kind in KINDS if kind.op == op for case in kind.sweep()]
    assert cases
    return (CaseProblem(case, seed=1) for case in cases)


def doubles(problem):
    return [torch.from_numpy(operand.astype(np.float64)) for operand in problem.operands()]


def check(problem, oracle, tolerance=1e-11):
    oracle = np.asarray(oracle).reshape(problem.expected.shape)
    np.testing.assert_allclose(problem.expected, oracle, rtol=0, atol=tolerance, err_msg=str(problem.case))


def test_conv_2d():
    for problem in problems("CONV_2D"):
        c, (kernel, x) = problem.case, doubles(problem)
        geometry = (c.stride1, c.stride0), (c.padding1, c.padding0), (c.dilation1, c.dilation0)
        height, width = problem.expected.shape[2:]
        assert (
            width
            == int((c.ne_input[0] + 2 * c.padding0 - c.dilation0 * (c.ne_kernel[0] - 1) - 1) / c.stride0) + 1
        )
        assert (
            height
            == int((c.ne_input[1] + 2 * c.padding1 - c.dilation1 * (c.ne_kernel[1] - 1) - 1) / c.stride1) + 1
        )
        # Zeros after the input make room for a kernel that overhangs it, and change no other output.
        check(problem, F.conv2d(F.pad(x, (0, 5, 0, 5)), kernel, None, *geometry)[..., :height, :width])


def test_conv_2d_in_several_chunks():
    problem = CaseProblem(parse("CONV_2D(ne_input=[90,70,64,2],ne_kernel=[3,3,64,3],padding0=1)"), 0)
    kernel, x = doubles(problem)
    check(problem, F.conv2d(x, kernel, padding=(0, 1)))


def test_conv_2d_dw():
    for problem in problems("CONV_2D_DW"):
        c, (kernel, x) = problem.case, doubles(problem)
        check(problem, F.conv2d(x, kernel, None, c.stride, c.padding, c.dilation, x.shape[1]))


def test_conv_3d():
    for problem in problems("CONV_3D"):
        c, (kernel, x) = problem.case, doubles(problem)
        geometry = (c.s2, c.s1, c.s0), (c.p2, c.p1, c.p0), (c.d2, c.d1, c.d0)
        check(problem, F.conv3d(x.unflatten(0, (-1, c.IC)), kernel.unflatten(0, (-1, c.IC)), None, *geometry))


def test_conv_transpose():
    for problem in problems("CONV_TRANSPOSE_1D"):
        kernel, x = doubles(problem)
        check(problem, F.conv_transpose1d(x[0], kernel[0], stride=problem.case.s0))
    for problem in problems("CONV_TRANSPOSE_2D"):
        kernel, x = doubles(problem)
        check(problem, F.conv_transpose2d(x, kernel, stride=problem.case.stride))


def rounded(values, dtype):
    return (
        values.float()
        .to({"f32": torch.float32, "f16": torch.half, "bf16": torch.bfloat16}[dtype.name])
        .float()
    )


def test_im2col():
    for problem in problems("IM2COL"):
        c, (x,) = problem.case, doubles(problem)
        if c.is_2D:
            columns = F.unfold(x, c.ne_kernel[1::-1], (c.d1, c.d0), (c.p1, c.p0), (c.s1, c.s0))
        else:
            columns = F.unfold(x[0, :, :, None], (1, c.ne_kernel[0]), (1, c.d0), (0, c.p0), (1, c.s0))
        check(problem, rounded(columns.mT, c.dst_type), 0)


def test_im2col_3d():
    for problem in problems("IM2COL_3D"):
        c, (x,) = problem.case, doubles(problem)
        columns = problem.expected.shape[-1]
        one_hot = torch.eye(columns, dtype=x.dtype).reshape(columns, c.IC, *c.ne_kernel[2::-1])
        geometry = (c.s2, c.s1, c.s0), (c.p2, c.p1, c.p0), (c.d2, c.d1, c.d0)
        picked = F.conv3d(x.unflatten(0, (-1, c.IC)), one_hot, None, *geometry)
        check(problem, rounded(picked.movedim(1, -1), c.dst_type), 0)


def test_pool_2d():
    for problem in problems("POOL_2D"):
        c, (x,) = problem.case, doubles(problem)
        pool, fill = (F.max_pool2d, -FLOAT32_MAX) if c.pool_type == "max" else (F.avg_pool2d, 0)
        check(problem, pool(F.pad(x, (c.p0, c.p0, c.p1, c.p1), value=fill), (c.k1, c.k0), (c.s1, c.s0)))


def test_pad():
    for problem in problems("PAD"):
        c, (x,) = problem.case, doubles(problem)
        if not c.wraps:
            check(problem, F.pad(x, c.amounts), 0)
            continue
        for axis, before, after in zip((3, 2, 1, 0), c.amounts[::2], c.amounts[1::2], strict=True):
            moved = x.movedim(axis, -1)
            wrapped = F.pad(moved.flatten(0, 1), (before, after), "circular")
            x = wrapped.unflatten(0, moved.shape[:2]).movedim(-1, axis)
        check(problem, x, 0)


def test_upscale():
    for problem in problems("UPSCALE"):
        (x,), shape = doubles(problem), problem.expected.shape
        mode, _, flag = problem.case.mode.partition("|")
        x = F.interpolate(x.permute(2, 3, 0, 1), shape[:2]).permute(2, 3, 0, 1).contiguous()
        check(problem, F.interpolate(x, shape[2:], mode=mode, **({flag: True} if flag else {})))


def test_mul_mat():
    for problem in problems("MUL_MAT"):
        c, (a, b) = problem.case, doubles(problem)
        a = a.repeat_interleave(c.nr[1], 0).repeat_interleave(c.nr[0], 1)
        check(problem, c.o * torch.einsum("xymk,xynk->xynm", a, b))


def gguf_type(dtype):
    """None for the types that gguf cannot decode; the codecs' own tests have vectors for those."""
    known = dtype.name not in ("i32", "q1_0", "q2_0", "pq2_0", "ptq1_0")
    return gguf.GGMLQuantizationType(dtype.gguf_id) if known else None


def test_get_rows():
    for problem in problems("GET_ROWS"):
        c, table = problem.case, problem.operands()[0]
        if gguf_type(c.type) is not None:
            table = gguf.dequantize(problem.data["table"], gguf_type(c.type))
        indices = torch.from_numpy(problem.data["indices"][0, ..., : c.r // 2 if c.v else c.r]).long()
        check(problem, torch.take_along_dim(torch.from_numpy(table), indices[..., None], 2), 0)


@pytest.mark.parametrize("source", ["f32", "f16", "bf16", "q5_1", "q6_K"])
@pytest.mark.parametrize("target", ["f32", "f16", "bf16", "q4_0", "q8_0", "tq1_0"])
def test_cpy_converts_as_gguf_does_and_pairs_elements_in_order(source, target):
    fields = "ne_src=[256,2,3,5],permute_src=[0,3,1,2],permute_dst=[0,2,1,3]"
    problem = CaseProblem(parse(f"CPY(type_src={source},type_dst={target},{fields})"), 0)
    values = gguf.dequantize(problem.data["source"], gguf_type(problem.case.type_src))
    moved = values.transpose(2, 0, 1, 3)  # ggml's axis 1 becomes its slowest
    assert moved.shape[::-1] == (256, 3, 5, 2)
    assert problem.expected.shape[::-1] == (256, 5, 3, 2)
    kind = gguf_type(problem.case.type_dst)
    check(problem, gguf.dequantize(gguf.quantize(moved.copy(), kind), kind), 0)


def test_cpy_truncates_to_i32():
    problem = CaseProblem(parse("CPY(type_src=f32,type_dst=i32,ne_src=[9,8,1,1],_src_transpose=1)"), 0)
    check(problem, torch.from_numpy(problem.data["source"]).mT.int(), 0)


@pytest.mark.parametrize(
    ("text", "strides"),
    [
        (
            "CONV_2D(ne_input=[5,4,3,2],ne_kernel=[2,3,3,7],cwhn=1)",
            [(21, 42, 7, 1), (3, 15, 1, 60), (1, 4, 8, 56)],
        ),
        (
            "CONV_2D_DW(ne_input=[5,4,3,2],ne_kernel=[2,2,1,3],cwhn=1)",
            [(3, 6, 3, 1), (3, 15, 1, 60), (3, 12, 1, 36)],
        ),
        (
            "CPY(type_src=f32,type_dst=f16,ne_src=[4,2,3,1],dst_alloc=[5,4,3,1])",
            [(1, 4, 8, 24), (1, 5, 20, 60)],
        ),
        ("MUL_MAT(type_a=f16,type_b=f32,m=2,n=3,k=4,k_v=9)", [(1, 9, 18, 18), (1, 9, 27, 27), (1, 2, 6, 6)]),
    ],
)
def test_operands_lie_in_memory_as_in_ggml(text, strides):
    case = parse(text)
    assert [each.strides[::-1] for each in (*case.operands(), case.result())] == strides


def test_data_depends_on_the_seed_and_the_case_alone():
    case = parse("CPY(type_src=f32,type_dst=f16,ne_src=[64,8,1,1])")
    first, again, other = (case.random_data(seed)["source"] for seed in (3, 3, 4))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert -150 <= first.min() < -140 < 140 < first.max() <= 150
