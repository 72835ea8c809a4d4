"""Every op and operator, on every device. Wide sweeps are in test_cpu_sweeps.py."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.test_functions import FUNCTIONS
from support import nmse, uniform
from support.oracle import check, run

import convolt
from convolt import ops

IMAGE = (2, 4, 9, 10)

# name: (function, the shapes of its operands)
CASES = {
    "conv1d": (lambda o, x, w, b: o.conv1d(x, w, b, 2, 3, 2), (2, 3, 20), (5, 3, 4), (5,)),
    "conv2d": (lambda o, x, w, b: o.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), IMAGE, (6, 2, 3, 2), (6,)),
    "conv2d same": (lambda o, x, w: o.conv2d(x, w, padding="same"), (4, 9, 10), (8, 4, 3, 5)),
    "conv3d": (lambda o, x, w: o.conv3d(x, w, None, (1, 2, 1), 1), (1, 3, 4, 6, 5), (8, 3, 2, 3, 3)),
    "conv_transpose1d": (lambda o, x, w, b: o.conv_transpose1d(x, w, b, 3, 1, 2), (2, 3, 7), (3, 5, 2), (5,)),
    "conv_transpose2d": (lambda o, x, w: o.conv_transpose2d(x, w, None, 2, 1, 1, 2), IMAGE, (4, 3, 3, 4)),
    "conv_transpose3d": (
        lambda o, x, w, b: o.conv_transpose3d(x, w, b, (2, 1, 3), (1, 0, 2), (1, 0, 2), 2, (1, 2, 1)),
        *((2, 4, 3, 4, 5), (4, 3, 3, 2, 2), (6,)),
    ),
    "linear": (lambda o, x, w, b: o.linear(x, w, b), (2, 5, 12), (7, 12), (7,)),
    "linear vector": (lambda o, x, w: o.linear(x, w), (12,), (7, 12)),
    "matmul": (lambda o, x, y: o.matmul(x, y), (2, 1, 5, 6), (3, 6, 7)),
    "softmax": (lambda o, x: o.softmax(x, dim=1), IMAGE),
    "scaled_dot_product_attention": (
        lambda o, q, k, v, m: o.scaled_dot_product_attention(q * 4, k, v, m),
        *((2, 3, 5, 12), (2, 3, 7, 12), (2, 3, 7, 6), (3, 1, 7)),
    ),
    "deform_conv2d": (
        lambda o, x, d, w, b, m: o.deform_conv2d(x, d * 3, w, b, 2, 1, 1, m),
        *(IMAGE, (2, 18, 5, 5), (6, 4, 3, 3), (6,), (2, 9, 5, 5)),
    ),
    "layer_norm": (lambda o, x, w, b: o.layer_norm(x, (9, 10), w, b, 0.1), IMAGE, (9, 10), (9, 10)),
    "rms_norm": (lambda o, x, w: o.rms_norm(x, (10,), w), IMAGE, (10,)),
    "group_norm": (lambda o, x, w, b: o.group_norm(x, 2, w, b, 0.1), IMAGE, (4,), (4,)),
    "mean": (lambda o, x: o.mean(x, (1, -1), True) + o.mean(x, 0) + o.mean(x), IMAGE),
    "instance_norm": (lambda o, x, w, b: o.instance_norm(x, weight=w, bias=b, eps=0.1), IMAGE, (4,), (4,)),
    "sum": (lambda o, x: o.sum(x, (3, 0)), IMAGE),
    "var": (lambda o, x: o.var(x, 1, keepdim=True), IMAGE),
    "amax": (lambda o, x: o.amax(x, (2, 0)), (3, 9, 131)),
    "amin": (lambda o, x: o.amin(x, -1, True), (3, 9, 131)),
    "log_softmax where softmax underflows": (lambda o, x: o.log_softmax(x * 200, 1), IMAGE),
    "stack": (lambda o, x: o.stack([x, x * 2], -2), IMAGE),
    "split": (lambda o, x: o.cat(o.split(x, 4, 2)[::-1], 2), IMAGE),
    "chunk": (lambda o, x: o.cat(o.chunk(x, 3, -1)[::-1], -1), IMAGE),
    "flatten": (lambda o, x: o.flatten(x, 1, 2), IMAGE),
    "flatten no axes": (lambda o, x: o.flatten(x), ()),
    "roll": (lambda o, x: o.roll(x, (2, -14, 7), (0, 2, 1)), IMAGE),
    "roll flattened": (lambda o, x: o.roll(x, 5), IMAGE),
    "expand": (lambda o, x: x[:, :1].expand(3, -1, 5, -1, 10).reshape(6, -1), IMAGE),
    "max_pool2d": (lambda o, x: o.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "avg_pool2d": (lambda o, x: o.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGE),
    "avg_pool2d global": (lambda o, x: o.avg_pool2d(x, (9, 10)), IMAGE),
    "max_pool1d": (lambda o, x: o.max_pool1d(x, 3, 2, 1, 2), (6, 11)),
    "avg_pool1d": (lambda o, x: o.avg_pool1d(x, 4, 3, 1, True, False), (2, 6, 11)),
    "adaptive_avg_pool1d": (lambda o, x: o.adaptive_avg_pool1d(x, 4), (6, 11)),
    "adaptive_avg_pool2d": (lambda o, x: o.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
    "adaptive_max_pool2d": (lambda o, x: o.adaptive_max_pool2d(x - 1, (13, 4)), IMAGE),
    "pad": (lambda o, x: o.pad(x, (1, -2, 0, 3, 1, 0), value=0.5), IMAGE),
    "pad reflect": (lambda o, x: o.pad(x, (1, 2, 3, 0), "reflect"), IMAGE),
    "pad replicate": (lambda o, x: o.pad(x, (1, 2, 3, 0), "replicate"), IMAGE),
    "pad circular": (lambda o, x: o.pad(x, (1, 2, 3, 0), "circular"), IMAGE),
    "interpolate": (lambda o, x: o.interpolate(x, scale_factor=2), IMAGE),
    "interpolate bilinear": (lambda o, x: o.interpolate(x, (13, 7), None, "bilinear", True), IMAGE),
    "interpolate bicubic": (lambda o, x: o.interpolate(x, (4, 15), mode="bicubic", antialias=True), IMAGE),
    "interpolate trilinear": (lambda o, x: o.interpolate(x, None, 1.5, "trilinear"), (1, 2, 3, 4, 5)),
    "cat": (lambda o, x, y: o.cat([x, o.relu(y), x], -3), IMAGE, (2, 1, 9, 10)),
    "pixel_shuffle": (lambda o, x: o.pixel_shuffle(x, 2), IMAGE),
    "pixel_unshuffle": (lambda o, x: o.pixel_unshuffle(x, 3), (2, 6, 9)),
    "relu": (lambda o, x: o.relu(x), IMAGE),
    "leaky_relu": (lambda o, x: o.leaky_relu(x, 0.2) + o.leaky_relu(x, -3), IMAGE),
    "prelu": (lambda o, x, w: o.prelu(x, w * 2), IMAGE, (4,)),
    "gelu": (lambda o, x: o.gelu(x * 5), IMAGE),
    "gelu tanh": (lambda o, x: o.gelu(x * 5, approximate="tanh"), IMAGE),
    "silu": (lambda o, x: o.silu(x * 5), IMAGE),
    "sigmoid": (lambda o, x: o.sigmoid(x * 5), IMAGE),
    "tanh": (lambda o, x: o.tanh(x * 5), IMAGE),
    "clamp": (lambda o, x: o.clamp(x, -0.25, 0.5), IMAGE),
    "maximum": (lambda o, x, y: o.maximum(x, y), (9,), (3, 9)),
    "minimum": (lambda o, x, y: o.minimum(x, y), (3, 9), (9,)),
    "**": (lambda o, x: x**2, IMAGE),
    "+ - * /": (lambda o, x, y: (x + y) * y - x / (y + 2), (3, 1, 5), (4, 1)),
    "reflected operators": (lambda o, x: 1 + 2 * (3 - x) + 4 / (-x + 2), IMAGE),
    "no axes": (lambda o, x, y: o.sigmoid(x * y), (), ()),
    "@": (lambda o, x, y, v: v @ (x @ y) @ v, (5, 6), (6, 5), (5,)),
    "slices": (lambda o, x: x[1, None, ..., 1::3, -4:], IMAGE),
    "reshape permute": (lambda o, x: x.permute(3, 0, -2, 1).reshape(5, -1).transpose(0, 1), IMAGE),
    "iteration": (lambda o, x: sum(x), IMAGE),
}


def operands(name):
    return [uniform(*shape, seed=seed) for seed, shape in enumerate(CASES[name][1:])]


@pytest.mark.parametrize("name", CASES)
def test_matches_torch(name, device):
    first, *rest = operands(name)
    check(CASES[name][0], first, constants=rest, device=device)


@pytest.mark.parametrize("name", CASES)
def test_operands_may_be_f16_inputs_with_odd_strides(name):
    def scattered(array):
        return np.stack([array, array], -1).astype(np.float16).T.copy()[::-1].T[..., 0]

    check(CASES[name][0], *map(scattered, operands(name)))


def test_every_public_op_is_checked():
    checked_below = {"batch_norm", "cast", "get_rows", "im2col"}
    checked_beside = {"argmax", "argmin", *(name for name, *_ in FUNCTIONS)}
    assert set(ops.__all__) <= {name.split()[0] for name in CASES} | checked_below | checked_beside


def test_batch_norm(device):
    statistics = [uniform(4), uniform(4, seed=1) + 1.5, uniform(4, seed=2), uniform(4, seed=3)]
    check(lambda o, *all: o.batch_norm(*all, eps=0.1), uniform(*IMAGE), constants=statistics, device=device)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_im2col(dtype, device):
    x = uniform(*IMAGE)
    result = run(lambda x: ops.im2col(x, (3, 2), (2, 1), 1, (1, 2), dtype), x, device=device)
    expected = F.unfold(torch.tensor(x), (3, 2), (1, 2), 1, (2, 1)).mT.reshape(2, 5, 10, 24).numpy()
    assert result.itemsize * 8 == int(dtype[1:])
    np.testing.assert_array_equal(result, expected.astype(result.dtype))


def test_get_rows(device):
    table, indices = uniform(6, 5), np.array([[5, 0], [2, 2]])
    result = run(lambda i: ops.get_rows(table, i), indices, device=device)
    np.testing.assert_array_equal(result, F.embedding(torch.tensor(indices), torch.tensor(table)))


def test_get_rows_in_batches(device):
    table, indices = np.arange(60).reshape(2, 6, 5), np.array([[5, 0, 1], [2, 2, 4]])
    result = run(ops.get_rows, table, indices, device=device)
    np.testing.assert_array_equal(result, np.take_along_axis(table, indices[..., None], 1))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8_0"])
def test_a_computed_index_out_of_range_gives_nan(dtype, device):
    table = ops.cast(np.ones((3, 32), np.float32), dtype)
    result = run(lambda i: ops.get_rows(table, ops.cast(i, "i32")), [3.0, 1.0, -1.0], device=device)
    np.testing.assert_allclose(result, np.repeat([[np.nan], [1], [np.nan]], 32, 1), rtol=1e-3)


@pytest.mark.parametrize(("dtype", "as_torch"), [("f16", "half"), ("bf16", "bfloat16"), ("i32", "int")])
def test_cast(dtype, as_torch, device):
    x = uniform(5, 7) * 150
    result = run(lambda x: ops.cast(ops.cast(x, dtype).transpose(0, 1), "f32"), x, device=device)
    np.testing.assert_array_equal(result, getattr(torch.tensor(x), as_torch)().float().T)


def test_quantised_weights(device):
    weight, x = convolt.quantize(uniform(33, 64), "q5_0"), uniform(7, 64)
    result = run(lambda x: ops.linear(x, weight), x, device=device)
    assert nmse(result, x.astype(np.float64) @ weight.dequantize().T) <= 1e-9


@pytest.mark.parametrize(
    "name", ["conv2d", "conv_transpose2d", "linear", "softmax", "max_pool2d", "pad", "gelu"]
)
def test_an_empty_batch(name, device):
    first, *rest = operands(name)
    check(CASES[name][0], first[:0], constants=rest, device=device)


def test_empty_inputs_with_a_result(device):
    check(
        lambda o, x, y: o.cat([x, o.pad(x, (1, 2), value=3), y], 1),
        uniform(2, 0),
        uniform(2, 3),
        device=device,
    )
