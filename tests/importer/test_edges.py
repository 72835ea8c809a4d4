"""Integers, empty tensors, zero factors and other edges give PyTorch's values, shapes and kinds of type."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from support import uniform
from support.oracle import Function
from torch.nn import functional as F

import convolt
from convolt.frontends.pytorch.exporting import ImportedModule

NAN, INF = math.nan, math.inf
MATRIX, PICTURES = torch.from_numpy(uniform(3, 3)), torch.from_numpy(uniform(2, 3, 5, 4))
SPOILT = torch.tensor([[NAN, 1, 2], [3, INF, 4], [-INF, -0.0, 0]])
BYTES, FLAGS = torch.tensor([200, 100, 7], dtype=torch.uint8), torch.tensor([True, False, True])
LARGE = torch.tensor([[2**24, 2**24 + 1, 0], [-(2**31) + 1, -(2**31), -300], [2**31 - 2, 33000, 2**31 - 1]])


def assigned(dtype, values):
    target = torch.zeros(4, 3, dtype=dtype)
    target[1:] = values
    return target


NARROW = torch.bool, torch.uint8, torch.int8, torch.int16
CASES = {
    "assignment": (lambda x: [
        *(assigned(dtype, x) for dtype in (*NARROW, torch.int32, torch.float32)),
        *(x.T.to(dtype) for dtype in NARROW),
        assigned(torch.int8, x.to(torch.uint8)), assigned(torch.uint8, x.bool()),
        (x.float() / 2**24).to(torch.int8)[:2], torch.slice_scatter(BYTES, x[1], 0),
        torch.select_scatter(FLAGS, x[0, 0], 0, 1), x[1, 2] * torch.ones(3, dtype=torch.uint8),
        torch.cat([x, torch.zeros(0)]), torch.cat([x[0], BYTES, FLAGS]), torch.cat([x.bool(), x.byte()], 1),
    ], LARGE),
    "extremes of integers": (lambda x: [
        *x.max(1), *x.min(1), *x.max(0, keepdim=True), x.max(), x.min(), x.amax(-1), x.amin((0, 1), True),
        x.argmax(1), x.argmin(1), x.argmax(), *x.bool().max(1), *x[0, 1].max(0), x.T[:0].amax(1),
    ], LARGE),
    "factors": (lambda x: [
        torch.addmm(x, MATRIX, MATRIX, beta=0), torch.addmm(SPOILT, x[:, 2:], MATRIX[:1], beta=0),
        torch.addmm(MATRIX[0], x, x, beta=2, alpha=0), torch.addmm(x, x, x, beta=0, alpha=0),
        torch.baddbmm(x, MATRIX[None], MATRIX[None], beta=0), torch.addr(x, MATRIX[0], MATRIX[1], beta=0),
        torch.add(MATRIX, x, alpha=0), torch.add(x, BYTES, alpha=2), torch.sub(x, BYTES, alpha=-1),
    ], SPOILT),
    "values that are not finite": (lambda x: [
        *x.max(1), *x.min(0), x.argmin(1), x.sum(1), x.softmax(1), x**-0.5, x**0.5, x**0, x.clamp(2, 1),
        1 / F.pad(x, (1, 1), value=-0.0), F.max_pool1d(x, 2), F.relu(x), F.elu(x), x.tanh(), x.erf(),
    ], SPOILT),
    "no axes": (lambda x: [
        x.flip(0), x.flip(-1), x[True], x.index_select(0, torch.tensor([0])), x.sum(0), x.softmax(0),
        x.log_softmax(-1), *x.max(0), x.argmax(), x.roll(1), x.repeat(3), x.squeeze(0),
    ], torch.tensor(2.5)),
    "indices": (lambda x: [
        x[True], x[False], x[0, True], x[:, True, 1], x[:, [2, -1]], x[..., torch.tensor([[0], [3]])],
        x[:, :0].flip(1), x[:, :0].flip(0), x[:, :0].sum(0), x[:, 3:1].roll(1, 1), x.repeat(1, 0, 1, 1),
    ], PICTURES),
    "space": (lambda x: [
        *(F.pad(x, (2, -1, -2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        F.interpolate(x, scale_factor=(1.15, 2.2), mode="bilinear"),
        F.interpolate(x, scale_factor=(1.15, 0.6), mode="bicubic", antialias=True),
        torch.ops.aten.upsample_nearest2d(x, [7, 6], 1.5, 1.7),
    ], PICTURES),
}  # fmt: skip


def assert_same(results, references):
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        wanted = reference.numpy().astype(np.float32 if reference.is_floating_point() else np.int32)
        slack = 1e-5 * reference.is_floating_point()
        np.testing.assert_allclose(result, wanted, slack, slack, err_msg=f"result {index}", strict=True)


@cache
def imported(case):
    """Exporting is slow, so the devices share it."""
    function, x = CASES[case]
    return ImportedModule(Function(function), [x])


@pytest.mark.parametrize("case", CASES)
def test_an_edge_matches_pytorch(case, device):
    function, x = CASES[case]
    assert_same(convolt.compile(imported(case), device, fallback=False)(x), function(x))


def beside_a_convolution(x, whole):
    joined = torch.cat([F.conv2d(x, torch.ones(8, 3, 1, 1)), whole], 1)
    return [(joined[:, 8:] - 2048).long(), joined.amax(1).long(), joined.argmax(1)]


def test_integers_beside_a_convolution_stay_exact_at_f16(gpu):
    inputs = PICTURES, 2049 + torch.arange(320).reshape(2, 8, 5, 4)
    program = convolt.from_torch(Function(beside_a_convolution), *inputs, device=gpu, precision="f16")
    assert_same(program(*inputs), beside_a_convolution(*inputs))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.slice_scatter(x, MATRIX, 0), r"slice_scatter \(from floats into integers\)"),
        (lambda x: assigned(torch.bool, x / 2), r"copy \(from floats into integers\)"),
        (lambda x: assigned(torch.uint32, x), r"copy \(to torch.uint32\)"),
        (lambda x: x[x > 0], r"index \(by booleans\)"),
        (lambda x: F.pad(x[None] / 2, (2, -2), "circular"), r"pad \(circular padding of 2 is too much"),
    ],
)
def test_an_edge_that_would_differ_is_refused(function, message):
    with pytest.raises(convolt.UnsupportedError, match=message):
        convolt.from_torch(Function(function), LARGE, device="cpu")
