"""Several nodes that do the work of one are joined, and near misses are not. Both match PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import nmse, uniform

import convolt
from convolt import ops
from convolt.formats.dtypes import F32
from convolt.graph.passes import optimise
from convolt.graph.trace import TensorType, trace

HEADS = [(2, 5, 8), (2, 7, 8), (2, 7, 4)]
WINDOWS, LAYER = [(6, 2, 5, 8)] * 3, [(5, 8), (8, 8)]
PAIRS = [(3, 5, 12), (5, 6, 2), (5, 6, 2)]


def scores(q, k):
    return q @ k.transpose(-1, -2)


def mixed(x, a, b, first=0, second=1):
    pairs = x.reshape(3, 5, -1, 2)
    return pairs[..., first : first + 1] * a + b * pairs[..., second : second + 1]


def causal(o, x, weight):
    return o.conv3d(o.pad(x, (1, 1, 1, 1, 2, 0))[None], weight)


def windows(o, q, k, v, bias, mask):
    masked = (scores(q, k) + bias).reshape(2, 3, 2, 5, 5) + mask
    return o.softmax(masked.reshape(6, 2, 5, 5), -1) @ v


def erf(o, x):
    return ops.erf(x) if o is ops else x.erf()


def clamped(o, x, top):
    return o.hardtanh(x, 0.0, top)


def normed(o, x, centring_axis, axis):
    mean, sqrt = (ops.mean, ops.sqrt) if o is ops else (torch.mean, torch.sqrt)
    centred = x - mean(x, centring_axis, True)
    return centred / sqrt(mean(centred**2, axis, True) + 0.01)


# Each has a function, its inputs' shapes, and the ops other than views that are left.
CASES = {
    "attention": (lambda o, q, k, v: o.softmax(scores(q, k) * 0.3, -1) @ v, HEADS, "attention"),
    "masked attention": (
        lambda o, q, k, v, mask: o.softmax(mask + scores(q, k) * 0.3 * 2, -1) @ v,
        [*HEADS, (5, 7)],
        "attention",
    ),
    "a scaled mask": (
        lambda o, q, k, v, mask: o.softmax((scores(q, k) + mask) * 0.3, -1) @ v,
        [*HEADS, (5, 7)],
        "matmul softmax matmul",
    ),
    "a mask that adds a batch": (
        lambda o, q, k, v, mask: o.softmax(scores(q, k) + mask, -1) @ v,
        [*HEADS, (3, 1, 5, 7)],
        "matmul copy softmax matmul",
    ),
    "a softmax down the queries": (
        lambda o, q, k, v: o.softmax(scores(q, k), -2) @ v,
        HEADS,
        "matmul softmax matmul",
    ),
    "weights that are read again": (
        lambda o, q, k, v: (weights := o.softmax(scores(q, k), -1)) @ v + weights[..., :4],
        HEADS,
        "matmul softmax matmul",
    ),
    "scaled queries": (lambda o, q, k, v: o.softmax(scores(q * 0.3, k), -1) @ v, HEADS, "attention"),
    "tiny queries": (lambda o, q, k, v: o.softmax(scores(q * 1e-3, k), -1) @ v, HEADS, "copy attention"),
    "a scale and a residual behind a permutation": (
        lambda o, x, w: (x @ w).permute(2, 0, 1) * w[:, :1, None] + x.permute(2, 0, 1),
        [(2, 5, 8), (8, 8)],
        "matmul",
    ),
    "a permutation that is widened": (
        lambda o, x, w: (x[:1] @ w).permute(1, 0) + w,
        LAYER,
        "matmul copy",
    ),
    "divided scores": (lambda o, q, k, v: o.softmax(scores(q, k) / 3, -1) @ v, HEADS, "attention"),
    "shifted windows": (windows, [*WINDOWS, (1, 2, 5, 5), (1, 3, 1, 5, 5)], "copy attention"),
    "windows with a bias for each": (
        windows,
        [*WINDOWS, (6, 1, 5, 5), (1, 3, 1, 5, 5)],
        "matmul copy softmax matmul",
    ),
    "SiLU": (lambda o, x, w: (y := x @ w) * o.sigmoid(y), LAYER, "matmul"),
    "a gate from elsewhere": (lambda o, x, w: (x @ w) * o.sigmoid(x), LAYER, "copy matmul"),
    "GELU": (lambda o, x, w: (y := x @ w) * (erf(o, y / 2**0.5) + 1) * 0.5, LAYER, "matmul"),
    "GELU from half": (lambda o, x, w: 0.5 * (y := x @ w) * (erf(o, y * 0.5**0.5) + 1), LAYER, "matmul"),
    "nearly GELU": (lambda o, x, w: (y := x @ w) * (erf(o, y * 0.707) + 1), LAYER, "matmul copy"),
    "hardswish": (lambda o, x, w: (y := x @ w) * clamped(o, y + 3, 6) / 6, LAYER, "matmul"),
    "hardswish by its gate": (lambda o, x, w: clamped(o, (y := x @ w) / 6 + 0.5, 1) * y, LAYER, "matmul"),
    "a steeper gate": (lambda o, x, w: (y := x @ w) * clamped(o, y * 0.2 + 0.5, 1), LAYER, "matmul copy"),
    "layer norm": (lambda o, x, w: normed(o, x, -1, -1) * w[0], LAYER, "layer_norm"),
    "layer norm of channels": (lambda o, x: normed(o, x, 1, 1), [(2, 9, 3, 4)], "layer_norm"),
    "RMS norm of what was centred otherwise": (
        lambda o, x: normed(o, x, 0, 1),
        [(5, 8)],
        "mean copy rms_norm",
    ),
    "modulation": (lambda o, x, s: (y := o.layer_norm(x, [8])) * s + y, [(5, 8), (8,)], "copy layer_norm"),
    "pairs": (lambda o, *given: mixed(*given), PAIRS, "copy copy mix_pairs"),
    "pairs the other way round": (lambda o, *given: mixed(*given, 1, 0), PAIRS, "copy copy mix_pairs"),
    "one half of the pairs twice": (lambda o, *given: mixed(*given, 1, 1), PAIRS, "copy copy"),
    "a factor for both of a pair": (
        lambda o, *given: mixed(*given),
        [(3, 5, 12), (5, 6, 2), (5, 6, 1)],
        "copy copy",
    ),
    "padding taken off": (lambda o, x: o.relu(o.pad(x, (1, 2))[:, 1:9]), [(5, 8)], "copy"),
    "padding partly taken off": (lambda o, x: o.relu(o.pad(x, (1, 2))[:, :8]), [(5, 8)], "pad copy"),
    "padding behind a reshape": (causal, [(4, 3, 5, 6), (8, 4, 3, 3, 3)], "conv3d"),
    "a first frame": (causal, [(4, 1, 5, 6), (8, 4, 3, 3, 3)], "conv3d"),
    "a repeat": (lambda o, x: o.silu(x) @ o.silu(x), [(8, 8)], "copy matmul"),
    "zeros of either sign": (
        lambda o, x: o.sigmoid(1 / (x * 0.0)) - o.sigmoid(1 / (x * -0.0)),
        [(8,)],
        "copy copy",
    ),
}


def optimised(name):
    function, shapes, _ = CASES[name]
    return optimise(
        trace(lambda *x: function(ops, *x), [TensorType(shape, F32) for shape in shapes]).graph
    ).nodes()


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    free = ("input", "reshape", "permute", "slice")
    assert [node.op.name for node in optimised(name) if node.op.name not in free] == CASES[name][2].split()


@pytest.mark.parametrize("name", CASES)
def test_it_matches_pytorch(device, name):
    function, shapes, _ = CASES[name]
    arrays = [uniform(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    result = convolt.compile(lambda *x: function(ops, *x), device, fallback=False)(*arrays)
    assert nmse(result, np.asarray(function(F, *map(torch.from_numpy, arrays)))) < 1e-12


def test_a_first_frame_meets_one_plane_of_the_kernel():
    assert optimised("a first frame")[-1].inputs[1].shape == (8, 4, 1, 3, 3)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_query_that_is_masked_by_the_lowest_float_attends_to_all_keys_alike(device, precision):
    q, k, v = (uniform(*shape, seed=seed) for seed, shape in enumerate(HEADS))
    mask = np.full((5, 7), np.finfo(np.float32).min)
    program = convolt.compile(lambda q, k, v, m: ops.softmax(scores(q, k) / 3 + m, -1) @ v, device, precision)
    np.testing.assert_allclose(program(q, k, v, mask), v.mean(1, keepdims=True).repeat(5, 1), atol=2e-3)


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("batch", [1, 20])
def test_a_convolution_of_single_pixels_is_a_product(gpu, batch, precision):
    x, weight, bias = uniform(batch, 72, 1, 1), uniform(18, 72, 1, 1, seed=1), uniform(18)
    program = convolt.compile(lambda x: ops.silu(ops.conv2d(x, weight, bias)), gpu, precision, fallback=False)
    assert "matmul_" in program.explain(x)
    expected = F.silu(F.conv2d(*map(torch.from_numpy, (x, weight, bias))))
    assert nmse(program(x), expected) < {"f32": 1e-12, "f16": 1e-6}[precision]
