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


def assigned(index, value):
    def assign(x, i):
        y = x.clone()
        y[index(x, i)] = value(x, i)
        return y

    return assign


def reduced(way, includes_self):
    return lambda x, i: x.scatter_reduce(3, i // 2, x.flip(2), way, include_self=includes_self)


def with_nans(x):
    return torch.where(x > 2.5, torch.nan, torch.where(x < -2.5, -torch.inf, x.round()))


FUNCTIONS = {
    "integer arithmetic": lambda x, i: (i * 100_000_001 - 7) // -3 + (i - 4) % 3 - (-i).abs() ** 3,
    "truncating": lambda x, i: torch.div(i - 4, 3, rounding_mode="trunc") * torch.fmod(i - 4, 3),
    "bytes wrap": lambda x, i: (i.to(torch.uint8) * 77 - 3).clamp(9, 200),
    "sums of booleans": lambda x, i: ((i > 3) + (x > 0)).sum((1, 3)) + (i > 2).cumsum(2).amax((1, 3)),
    "integer extremes": lambda x, i: torch.maximum(i + 2**29, torch.min(i.flip(3) + 2**30, i * 2**27)),
    "products": lambda x, i: (i + 1).prod(1) + (i % 2 + 1).cumprod(3)[:, 0] + x.round().prod(1),
    "padded integers": lambda x, i: functional.pad(i, (2, -1, 0, 1), value=-5),
    "remainders": lambda x, i: torch.stack([x % 0.7, x % -0.7, x.fmod(0.7), x // 0.7, x.round() % 2]),
    "arcs": lambda x, i: torch.stack([x.atan(), (x / 4).asin(), (x / 4).acos(), x.sinh(), (x / 4).expm1()]),
    "powers": lambda x, i: (x.abs() + 1) ** (x / 3) + 2**x + x.abs().log2(),
    "sort": lambda x, i: torch.cat(with_nans(x).sort(dim=2, stable=True)),
    "sort downwards": lambda x, i: with_nans(x).flatten().argsort(descending=True, stable=True),
    "sort of integers": lambda x, i: torch.cat((i + 2**30).sort(stable=True)),
    "topk": lambda x, i: torch.cat([*x.topk(3), *x.topk(3, largest=False)]),
    "extremes among NaNs": lambda x, i: torch.cat([with_nans(x).argmax(2), with_nans(x).argmin(2)]),
    "scatter": lambda x, i: x.scatter(2, i[:, :2, :1], x * 2) + x.scatter(3, i[..., :2], 9.0),
    "scatter_add": lambda x, i: i.scatter_add(3, i, i + 2**24),
    **{f"scatter to a {way}": reduced(way, False) for way in ("sum", "prod", "mean", "amax", "amin")},
    "scatter to a mean with itself": reduced("mean", True),
    "index_add": lambda x, i: x.index_add(2, i[0, 0, :, 0], x, alpha=0.5),
    "one_hot": lambda x, i: functional.one_hot(i, 8),
    "stepped assignment": assigned(lambda x, i: np.s_[:, :, 1::3, ::2], lambda x, i: x[:, :, :3, :4] + 9),
    "assignment by index": assigned(
        lambda x, i: np.s_[:, x[0, :, 0, 0].argsort(), :, -1], lambda x, i: x[0, 0, :, 0]
    ),
    "assignment by mask": assigned(lambda x, i: i[:, :, :, 0] > 3, lambda x, i: 7.0),
    "unfold": lambda x, i: functional.unfold(x, (3, 2), (1, 2), (1, 0), (2, 1)),
    "windows": lambda x, i: x.unfold(2, 4, 2).unfold(-2, 3, 3),
    "fold": lambda x, i: functional.fold(x.reshape(2, 12, 9), (5, 5), (3, 2), (1, 2), (1, 1), (2, 2)),
    "adaptive 3-D average": lambda x, i: functional.adaptive_avg_pool3d(x[None], (2, 4, 3)),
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
    assert np.nan_to_num(expected, neginf=0).std() > 0
    np.testing.assert_allclose(program(X, INDICES).astype(float), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_match_pytorch(device, kind):
    torch.manual_seed(0)
    layer, x = kind(8, 5, 2, batch_first=True, bidirectional=True).requires_grad_(False), X[0, :, :3]
    results = convolt.from_torch(layer, x, device=device, fallback=False)(x)
    np.testing.assert_allclose(results[0], layer(x)[0], atol=1e-5)


def test_a_long_line_is_searched_in_parts(device):
    x = uniform(2, 150_000)
    x[0, [70_000, 140_000]], x[1, -1] = 2, 2
    found = convolt.compile(lambda x: convolt.ops.argmax(x, 1), device, fallback=False)(x)
    np.testing.assert_array_equal(found, [70_000, 149_999])


def test_argmax_is_one_launch(gpu):
    assert " 1 launch" in convolt.compile(lambda x: convolt.ops.argmax(x, 1), gpu).explain(uniform(4, 1000))


@pytest.mark.parametrize("function", [lambda i: i * i > 5, lambda i: (i * 2**14).sum(), lambda i: i**2])
def test_an_int64_that_outgrows_32_bits_is_an_error(device, function):
    small, large = torch.tensor([2, 3]), torch.tensor([2**16, 2**16 + 1])
    program = convolt.from_torch(Function(function), small, device=device)
    np.testing.assert_array_equal(program(small), function(small))
    with pytest.raises(convolt.UnsupportedError, match="int64 that does not fit"):
        program(large)


@pytest.mark.parametrize(
    "function", [lambda x, i: x[i, i * 3], lambda x, i: x.scatter(1, i[None] * 3, 1.0)], ids=["read", "write"]
)
def test_an_index_past_an_inner_axis_never_lands_in_the_next_row(device, function):
    x, i = torch.ones(3, 3), torch.tensor([1])
    assert np.isnan(convolt.from_torch(Function(function), x, i, device=device)(x, i)).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_module_is_refused_with_the_way_out():
    with pytest.raises(convolt.UsageError, match=r"ReLU is a TorchScript module.*torch.onnx.export"):
        convolt.from_torch(torch.nn.Sequential(torch.jit.script(torch.nn.ReLU())), X)


class Counting(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.weight = step, torch.nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.tensor(1))

    def forward(self, x):
        self.step(self)
        return x * self.weight * self.calls


@pytest.mark.parametrize(
    "step",
    [
        lambda module: setattr(module.weight, "data", module.weight * 2),
        lambda module: module.weight.data.mul_(2),
        lambda module: module.calls.add_(1),
        lambda module: setattr(module, "calls", module.calls + 1),
    ],
)
def test_state_that_carries_over_between_calls_is_refused(step):
    with pytest.raises(convolt.UnsupportedError, match=r"pass (it|that state) in and return it"):
        convolt.from_torch(Counting(step), X, device="cpu")
