"""Comparisons, choices, gathers, samplers and pools, against PyTorch."""

import numpy as np
import pytest
import torch
from support import uniform
from support.oracle import Function
from torch.nn import functional

import convolt

X = torch.from_numpy(uniform(1, 3, 9, 8) * 3)
INDICES = torch.from_numpy(np.random.default_rng(0).integers(0, 8, (1, 3, 9, 8)))


def sample(mode, padding, corners):
    return lambda x, i: functional.grid_sample(x, x[:, :, :, 2:4] / 2, mode, padding, corners)


FUNCTIONS = {
    "masked fill": lambda x, i: x.masked_fill(~(i > 2) | (x <= -1), -7.0),
    "large integers": lambda x, i: torch.where(i == 3, 2**30 + 1, 2**30) != 2**30,
    "rounding": lambda x, i: torch.stack([x.floor(), x.ceil(), x.trunc(), (i / 2).round(), x.sign()]),
    "truth": lambda x, i: torch.logical_xor(x.relu().bool(), i).any(2) & (x > -2.9).all(2),
    "not of bytes": lambda x, i: ~i.to(torch.uint8),
    "nan": lambda x, i: x.sqrt().isnan(),
    "gather": lambda x, i: x.gather(2, i[:, :2, :4]),
    "index of neighbours": lambda x, i: x[:, :, i[0, 0], i[0, 1, :1]],
    "index of axes apart": lambda x, i: x[:, torch.tensor([[2], [-1]]), :, i[0, 0, 0]],
    "cumsum": lambda x, i: x.cumsum(2),
    "divisor": lambda x, i: functional.avg_pool2d(x, 2, divisor_override=3),
    "divisor with ceil_mode": lambda x, i: functional.avg_pool2d(x, 3, 2, 1, True, False, 3),
    "divisor of the whole": lambda x, i: functional.avg_pool2d(x, (9, 8), divisor_override=3),
    "3-D average": lambda x, i: functional.avg_pool3d(x, (2, 3, 3), 2, 1, True, False),
    "3-D maximum": lambda x, i: functional.max_pool3d(x[None], 2, 1, (1, 0, 1), (1, 2, 1)),
    "bilinear samples": sample("bilinear", "zeros", False),
    "nearest samples": sample("nearest", "reflection", True),
    "cubic samples": sample("bicubic", "border", False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_matches_pytorch(device, name):
    program = convolt.from_torch(Function(FUNCTIONS[name]), X, INDICES, device=device, fallback=False)
    expected = FUNCTIONS[name](X, INDICES).double().numpy()
    assert expected.std() > 0
    np.testing.assert_allclose(program(X, INDICES).astype(float), expected, atol=1e-5, strict=True)
