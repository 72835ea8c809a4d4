"""The ops at their edges, against PyTorch: negative pads, large integers and boolean indices."""

import itertools

import numpy as np
import pytest
import torch
from support import uniform
from support.oracle import run
from torch.nn import functional as F

from convolt import UsageError, ops


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_every_pad_of_a_short_axis_is_pytorchs_or_refused(mode):
    x, compared = uniform(1, 2, 4), 0
    for amounts in itertools.product(range(-5, 6), repeat=2):
        try:
            wanted = F.pad(torch.tensor(x), amounts, mode)
            result = run(lambda x, amounts=amounts: ops.pad(x, amounts, mode), x)
        except (RuntimeError, UsageError):
            continue
        np.testing.assert_array_equal(result, wanted, f"{amounts=}", strict=True)
        compared += min(amounts) < 0 < max(amounts)
    assert compared >= 12


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_the_index_of_an_extreme_integer_is_exact(name, dim, device):
    centres = np.array([-(2**31) + 300, -(2**24) - 200, 0, 2**24, 2**30, 2**31 - 301])[:, None]
    x = (centres + np.random.default_rng(0).integers(-300, 301, (6, 700))).astype(np.int32)
    result = run(lambda x: getattr(ops, name)(x.transpose(0, 1), dim), x, device=device)
    np.testing.assert_array_equal(result, getattr(torch, name)(torch.tensor(x).T, dim))


@pytest.mark.parametrize("key", [True, False, (0, True), (slice(1, 3), False, 1), (..., True, None)], ids=str)
def test_a_boolean_index_adds_an_axis(key):
    x = uniform(3, 4)
    np.testing.assert_array_equal(run(lambda x: x[key], x), torch.tensor(x)[key], strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[True, True], "True or False only once"),
        (lambda x: x * (x == 0), "no values to compare"),
        (lambda x: x * (np.zeros(3) != x), "no values to compare"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(function, message):
    with pytest.raises(UsageError, match=message):
        run(function, uniform(3))
