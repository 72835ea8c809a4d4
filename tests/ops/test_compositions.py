"""The ops that are built from others: reductions, adaptive pooling and changes of shape.

Most have a case on every device in test_against_torch.py, so the sweeps here keep to the CPU.
"""

import numpy as np
import pytest
import torch
from support import nmse, uniform
from support.oracle import TORCH, check, run

import convolt
from convolt import UsageError, ops


@pytest.mark.parametrize("name", ["sum", "var", "amax", "amin"])
@pytest.mark.parametrize(("dim", "keepdim"), [(1, False), (-1, True), ((2, 0), False), ((0, 1, 2), True)])
def test_reductions(name, dim, keepdim):
    check(lambda F, x: getattr(F, name)(x, dim, keepdim=keepdim), uniform(3, 9, 131))


def test_variance_about_a_large_mean(device):
    check(lambda F, x: F.var(x, correction=0), uniform(5, 40) + 100, device=device)


@pytest.mark.parametrize(
    ("dim", "keepdim"), [(0, False), (1, True), (-1, False), (None, False), (None, True)]
)
def test_argmax_is_the_first_of_equals_or_the_first_nan(device, dim, keepdim):
    x = np.round(uniform(3, 9, 131) * 4)
    x[0, 0], x[1, 2, 70], x[1, 2, 90], x[2, 3, 5] = -np.inf, np.nan, np.nan, np.inf
    result = run(lambda x: ops.argmax(x, dim, keepdim), x, device=device)
    np.testing.assert_array_equal(result, torch.argmax(torch.tensor(x), dim, keepdim).int(), strict=True)


def test_argmax_of_half_precision_has_exact_indices(device):
    x = uniform(2, 5000, dtype=np.float16)
    x[0, 1], x[1, 4097] = 2, 2
    assert convolt.compile(lambda x: ops.argmax(x, 1), device=device, precision="f16", fallback=False)(
        x
    ).tolist() == [1, 4097]


@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
@pytest.mark.parametrize("size", [1, (5, 3), (4, 5), (13, None), (1, 7), (2, 5)], ids=str)
def test_adaptive_pooling(name, size):
    check(lambda F, x: getattr(F, name)(x, size), uniform(2, 3, 10, 12) - 1)


def test_instance_norm_by_running_statistics(device):
    def function(F, x, mean, variance):
        return F.instance_norm(x, mean, variance, use_input_stats=False)

    check(function, uniform(2, 6, 4, 5), constants=[uniform(6), uniform(6) + 2], device=device)


@pytest.mark.parametrize(("name", "how"), [("split", 4), ("split", [3, 0, 6]), ("chunk", 2), ("chunk", 4)])
def test_cutting(device, name, how):
    x = uniform(2, 9, 3)
    results = run(lambda x: getattr(ops, name)(x, how, -2), x, device=device)
    for result, expected in zip(results, getattr(torch, name)(torch.tensor(x), how, -2), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_reductions_of_a_convolution_at_half_precision(device):
    def function(F, x, weight):
        y = F.conv2d(x, weight)
        pooled = F.adaptive_avg_pool2d(y, 3), F.adaptive_max_pool2d(y, 3)
        return *pooled, F.amin(y, 1), F.var(y, (2, 3)), F.log_softmax(y, 1)

    x, weight = uniform(2, 8, 9, 9), uniform(16, 8, 3, 3)
    program = convolt.compile(
        lambda x: function(ops, x, weight), device=device, precision="f16", fallback=False
    )
    for result, expected in zip(
        program(x), function(TORCH, torch.tensor(x), torch.tensor(weight)), strict=True
    ):
        assert nmse(result, expected) < 1e-6


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.split(x, [1, 2], 1), "split: the lengths .* do not make up an axis of 4"),
        (lambda x: ops.split(x, 0), "split: the length must be positive"),
        (lambda x: ops.chunk(x, 0), "chunk: chunks must be positive"),
        (lambda x: ops.stack([x, x[:1]]), "stack: needs tensors of one shape"),
        (lambda x: ops.flatten(x, 2, 1), "flatten: start_dim 2 comes after"),
        (lambda x: ops.roll(x, (1, 2), 0), "roll: 2 shifts do not suit 1 axes"),
        (lambda x: ops.amax(x[:0], 0), "amax: .* has no values along"),
        (lambda x: ops.sum(x, (1, -2)), "sum: .* names an axis twice"),
        (lambda x: ops.adaptive_avg_pool2d(x, 0), "adaptive_avg_pool2d: .* cannot be pooled"),
        (lambda x: ops.max_pool1d(x[None], 2), "max_pool1d: the input needs 3 axes"),
        (lambda x: ops.instance_norm(x, use_input_stats=False), "instance_norm: needs running_mean"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(UsageError, match=message):
        run(function, uniform(2, 4, 6))
