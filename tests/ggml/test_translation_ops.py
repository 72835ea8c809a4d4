"""Each of ggml's ops that we translate, against ggml's own CPU backend."""

import ctypes

import numpy as np
import pytest
from support.ggml_program import assert_matches_ggml

NEAREST, BILINEAR, BICUBIC, ALIGN_CORNERS, ANTIALIAS = 0, 1, 2, 256, 512
MAX, AVERAGE = 0, 1
ROUNDED = 2e-6  # ggml's CPU rounds an operand, or a table of the function, to f16


def positive(g, *ne):
    return g.input(*ne, values=np.random.default_rng(0).uniform(0.1, 4, ne[::-1]))


def indices(g, *ne, below):
    return g.input(*ne, type="i32", values=np.random.default_rng(0).integers(0, below, ne[::-1]))


def mask(g, *ne):
    """It hides the third key, and shifts the others."""
    values = np.random.default_rng(0).uniform(-1, 1, ne[::-1])
    values[..., 2] = -np.inf
    return g.input(*ne, type="f16", values=values)


def rope(g, mode, turned=16, factors=None, scale=1.0, extrapolation=0.0):
    x, positions = g.input(24, 3, 5, 2), indices(g, 5, below=50)
    return g.rope_ext(x, positions, factors, turned, mode, 64, 1e4, scale, extrapolation, 1.1, 32.0, 1.0)


def sectioned_rope(g, mode, turned, *sections):
    x, positions, counts = g.input(24, 3, 5), indices(g, 20, below=50), (ctypes.c_int * 4)(*sections)
    return g.rope_multi(x, positions, None, turned, counts, mode, 64, 1e4, 1.0, 0.0, 1.0, 32.0, 1.0)


def flash(g, heads=4, key_heads=4, hidden=None, max_bias=0.0, type="f32"):
    keys, values = (g.input(32, 9, key_heads, 2, type=type) for _ in range(2))
    return g.flash_attn_ext(g.input(32, 5, heads, 2), keys, values, hidden, 0.3, max_bias, 0.0)


UNARY = "abs sgn neg step tanh elu relu sigmoid silu gelu_erf hardswish hardsigmoid exp expm1 softplus"
UNARY += " sqr sin cos"
EXACT = {
    **{
        name: lambda g, name=name: getattr(g, name)(g.scale(g.input(13, 5, 2), 4.0)) for name in UNARY.split()
    },
    **{name: lambda g, name=name: getattr(g, name)(positive(g, 13, 5)) for name in ("sqrt", "log")},
    **{
        name: lambda g, name=name: getattr(g, name)(g.input(12, 6, 2, 3), positive(g, 4, 1, 2))
        for name in ("add", "sub", "mul", "div")
    },
    "signs of zero": lambda g: [f(g.input(3, values=[-1, 0, 1])) for f in (g.sgn, g.step)],
    "later second operand": lambda g: [f(g.input(9, 4), g.exp(g.input(9, 4))) for f in (g.sub, g.div)],
    "leaky_relu": lambda g: g.leaky_relu(g.input(13, 5), 0.2, False),
    "clamp": lambda g: g.clamp(g.input(13, 5), -0.5, 0.25),
    "scale_bias": lambda g: g.scale_bias(g.input(13, 5), 3.0, -2.0),
    "fill": lambda g: g.fill(g.input(13, 5), 1.5),
    "swiglu": lambda g: g.swiglu(g.input(16, 5, 2)),
    "swiglu_swapped": lambda g: g.swiglu_swapped(g.input(16, 5, 2)),
    "reglu_split": lambda g: g.reglu_split(g.input(16, 5), g.input(16, 5)),
    "geglu_erf": lambda g: g.geglu_erf(g.input(16, 5)),
    "swiglu_oai": lambda g: g.swiglu_oai(g.input(16, 5), g.input(16, 5), 1.7, 0.5),
    "repeat": lambda g: g.repeat_4d(g.input(3, 1, 2), 6, 4, 2, 3),
    **{
        f"concat {axis}": lambda g, axis=axis: g.concat(g.input(4, 3, 2, 2), g.input(4, 3, 2, 2), axis)
        for axis in range(4)
    },
    "roll": lambda g: g.roll(g.input(7, 5, 3, 2), 2, -1, 0, 1),
    "set": lambda g: g.set(g.input(8, 6, 3), g.input(3, 2, 2), 32, 192, 576, 32 + 8),
    "acc": lambda g: g.acc(g.input(8, 6, 3), g.input(3, 2, 2), 32, 192, 576, 32 + 8),
    "get_rows": lambda g: g.get_rows(g.weight(32, 9, type="q8_0"), indices(g, 5, below=9)),
    "get_rows of batches": lambda g: g.get_rows(g.input(6, 9, 2, 3), indices(g, 4, 2, 3, below=9)),
    "cast to q8_0": lambda g: g.cast(g.input(32, 3), 8),
    "cast to f16": lambda g: g.cast(g.transpose(g.input(9, 3)), 1),
    "cast to i32": lambda g: g.cast(g.scale(g.input(9, 3), 50.0), 26),
    "cast from q4_0": lambda g: g.cast(g.input(64, 3, type="q4_0"), 0),
    "pad": lambda g: g.pad_ext(g.input(5, 4, 3, 2), 1, 2, 0, 1, 2, 0, 1, 1),
    "circular pad": lambda g: g.pad_ext_circular(g.input(5, 4, 3), 1, 2, 3, 1, 0, 0, 0, 0),
    "pad_reflect_1d": lambda g: g.pad_reflect_1d(g.input(7, 4), 3, 2),
    "max pool": lambda g: g.pool_2d(g.input(9, 8, 3, 2), MAX, 3, 2, 2, 1, 1.0, 0.0),
    "average pool": lambda g: g.pool_2d(g.input(9, 8, 3, 2), AVERAGE, 3, 2, 2, 1, 1.0, 1.0),
    "pool_1d": lambda g: g.pool_1d(g.input(9, 4, 3), AVERAGE, 3, 2, 1),
    **{
        f"interpolate {mode}": lambda g, mode=mode: g.interpolate(g.input(9, 4, 3, 2), 5, 11, 4, 2, mode)
        for mode in (NEAREST, BILINEAR, BICUBIC, BILINEAR | ALIGN_CORNERS, BILINEAR | ANTIALIAS)
    },
    **{
        name: lambda g, name=name: getattr(g, name)(g.input(20, 3, 2), 0.01)
        for name in ("norm", "rms_norm", "l2_norm")
    },
    "group_norm": lambda g: g.group_norm(g.input(5, 4, 6, 2), 3, 0.01),
    "short last group": lambda g: g.group_norm(g.input(5, 4, 7, 2), 3, 0.01),
    **{
        name: lambda g, name=name: getattr(g, name)(positive(g, 20, 3, 2))
        for name in ("sum", "sum_rows", "mean")
    },
    "soft_max": lambda g: g.soft_max(g.input(9, 5, 4)),
    "masked soft_max": lambda g: g.soft_max_ext(g.input(9, 5, 6, 2), mask(g, 9, 8, 2), 0.5, 0.0),
    "soft_max with slopes": lambda g: g.soft_max_ext(g.input(9, 5, 6), mask(g, 9, 5), 0.5, 8.0),
    "diag_mask_inf": lambda g: g.soft_max(g.diag_mask_inf(g.input(9, 5, 2), 3)),
    "flash attention": flash,
    "grouped heads": lambda g: flash(g, 6, 2, mask(g, 9, 5)),
    "flash attention with slopes": lambda g: flash(g, 6, 3, mask(g, 9, 5, 1, 2), 8.0),
    "mul_mat": lambda g: g.mul_mat(g.weight(20, 7), g.input(20, 5, 3, 2)),
    "shared matrices": lambda g: g.mul_mat(g.input(20, 7, 2, 3), g.input(20, 5, 4, 6)),
    "weights second": lambda g: g.mul_mat(g.input(20, 7, 2), g.weight(20, 5, 2)),
    "im2col": lambda g: g.im2col(g.weight(3, 2, 2, 1), g.input(7, 6, 2, 2), 2, 1, 1, 0, 1, 2, True, 0),
    "im2col 1-D": lambda g: g.im2col(g.weight(3, 2, 1), g.input(9, 2, 3), 2, 0, 1, 0, 2, 0, False, 0),
    "im2col_3d": lambda g: g.im2col_3d(
        g.weight(3, 2, 2, 2), g.input(7, 6, 4, 4), 2, 2, 1, 1, 1, 0, 1, 1, 2, 1, 0
    ),
    "conv_2d_direct": lambda g: g.conv_2d_direct(g.weight(3, 2, 4, 5), g.input(9, 8, 4, 2), 2, 1, 1, 0, 1, 2),
    "conv_2d_dw_direct": lambda g: g.conv_2d_dw_direct(
        g.weight(3, 2, 1, 4), g.input(9, 8, 4, 2), 2, 1, 1, 0, 1, 2
    ),
    "conv_3d_direct": lambda g: g.conv_3d_direct(
        g.weight(3, 2, 2, 6), g.input(7, 6, 4, 4), 2, 1, 1, 1, 0, 1, 1, 2, 1, 2, 2, 3
    ),
    "conv_transpose_1d": lambda g: g.conv_transpose_1d(g.weight(3, 5, 4), g.input(9, 4), 2, 0, 1),
    "conv_transpose_2d": lambda g: g.conv_transpose_2d_p0(g.weight(3, 2, 5, 4), g.input(6, 5, 4), 2),
    "arange": lambda g: g.add(g.input(6), g.arange(1.0, 4.0, 0.5)),
    "timestep_embedding": lambda g: g.timestep_embedding(positive(g, 3), 11, 10000),
    "rope": lambda g: rope(g, 0),
    "rope of halves": lambda g: rope(g, 2, 24, positive(g, 12)),
    "rope with YaRN": lambda g: rope(g, 2, scale=0.5, extrapolation=0.7),
    "rope in sections": lambda g: sectioned_rope(g, 8, 24, 4, 3, 3, 0),
    "rope in interleaved sections": lambda g: sectioned_rope(g, 40, 24, 5, 3, 3, 0),
    "rope for pictures": lambda g: sectioned_rope(g, 24, 12, 6, 6, 6, 6),
}
INEXACT = {
    **{
        name: lambda g, name=name: getattr(g, name)(g.input(14, 5))
        for name in ("gelu", "gelu_quick", "geglu", "geglu_quick")
    },
    "f16 operands": lambda g: g.mul(g.input(13, 5, type="f16"), g.input(13, type="f16")),
    "f16 weights": lambda g: g.mul_mat(g.weight(20, 7, type="f16"), g.input(20, 5)),
    "f16 keys": lambda g: flash(g, type="f16"),
}
QUANTISED = {
    "quantised weights": lambda g: g.mul_mat(g.weight(64, 7, type="q4_0"), g.input(64, 5)),
    "quantised keys": lambda g: flash(g, type="q8_0"),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_op_matches_ggml(device, name):
    assert_matches_ggml(EXACT[name], device)


@pytest.mark.parametrize("name", INEXACT)
def test_an_op_that_ggml_rounds_to_f16_is_close(device, name):
    assert_matches_ggml(INEXACT[name], device, ROUNDED)


@pytest.mark.parametrize("name", QUANTISED)
def test_an_op_whose_activations_ggml_quantises_is_close(device, name):
    assert_matches_ggml(QUANTISED[name], device, 1e-4)


def test_conv_transpose_1d_is_not_rounded_at_f16(device):
    def build(g):
        return g.conv_transpose_1d(g.weight(4, 64, 64), g.scale(g.input(256, 64), 3.0), 2, 0, 1)

    assert_matches_ggml(build, device, precision="f16")
