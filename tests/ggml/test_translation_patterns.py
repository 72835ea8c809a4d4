"""What ggml writes as many nodes becomes few steps, with the same result."""

import math

import pytest
from support.ggml_program import SmallGraph, assert_matches_ggml, plan_of

F16 = 1


def convolution(g, x, inputs=8, outputs=16, stride=1, padding=1):
    kernel = g.weight(3, 3, inputs, outputs, type="f16")
    y = g.conv_2d(kernel, x, stride, stride, padding, padding, 1, 1)
    return g.add_inplace(y, g.reshape_4d(g.weight(outputs), 1, 1, outputs, 1))


def residual_block(g):
    x = convolution(g, g.input(7, 6, 8, 2))
    y = g.silu_inplace(g.mul_inplace(g.group_norm(x, 4, 1e-6), g.reshape_4d(g.weight(16), 1, 1, 16, 1)))
    return g.add(x, g.scale(convolution(g, y, 16), 0.2))


def dense_block(g):
    x = convolution(g, g.input(7, 6, 8), outputs=8)
    for channels in 8, 16:
        x = g.concat(x, g.leaky_relu(convolution(g, x, channels, 8), 0.2, True), 2)
    return convolution(g, x, 24)


def quantised_kernel(g):
    """Its rows are whole blocks only as a matrix, so the columns are the second operand."""
    columns = g.im2col(g.weight(2, 2, 8, 1), g.input(6, 5, 8), 1, 1, 0, 0, 1, 1, True, 0)
    return g.mul_mat(g.weight(32, 16, type="q8_0"), g.reshape_2d(columns, 32, 20))


def causal_video(g, frames=2):
    """A layer of Wan's VAE: a norm over the channels, and frames of padding in front."""
    x = g.conv_3d(
        g.weight(1, 1, 1, 8 * 8, type="f16"), g.input(6, 5, frames, 8), 8, 1, 1, 1, 0, 0, 0, 1, 1, 1
    )
    rows = g.mul(g.rms_norm(g.cont(g.permute(x, 1, 2, 3, 0)), 1e-12), g.weight(8))
    padded = g.pad_ext(g.silu(g.cont(g.permute(rows, 3, 0, 1, 2))), 1, 1, 1, 1, 2, 0, 0, 0)
    return g.conv_3d(g.weight(3, 3, 3, 8 * 16, type="f16"), padded, 8, 1, 1, 1, 0, 0, 0, 1, 1, 1)


def heads(g, tokens, count=4):
    projected = g.mul_mat(g.weight(16, 16 * count), g.input(16, tokens))
    return g.cont(g.permute(g.reshape_3d(projected, 16, count, tokens), 0, 2, 1, 3))


def joined_heads(g, x):
    return g.mul_mat(g.weight(64, 8), g.reshape_2d(x, 64, 5))


def unfused_attention(g, key_heads=4):
    scores = g.scale_inplace(g.mul_mat(heads(g, 7, key_heads), heads(g, 5)), 0.5)
    weights = g.soft_max_ext(scores, g.input(7, 5), 0.25, 0.0)
    mixed = g.mul_mat(g.cont(g.transpose(heads(g, 7, key_heads))), weights)
    return joined_heads(g, g.cont(g.permute(mixed, 0, 2, 1, 3)))


def padded_attention(g):
    one = g.input(1, values=1)
    shown, hidden = (
        g.repeat_4d(g.scale(one, factor), keys, 5, 1, 1) for factor, keys in [(0.0, 7), (-math.inf, 9)]
    )
    keys, values = (g.cast(g.pad(heads(g, 7), 0, 9, 0, 0), F16) for _ in range(2))
    mask = g.cast(g.concat(shown, hidden, 0), F16)
    return joined_heads(g, g.flash_attn_ext(heads(g, 5), keys, values, mask, 0.25, 0.0, 0.0))


def modulation(g):
    x, table = g.norm(g.input(16, 5), 1e-6), g.input(16, 2)
    shift, scale = (g.cont(g.view_1d(table, 16, offset)) for offset in (0, 64))
    return g.add(g.add(x, g.mul(x, scale)), shift)


def rotary_embedding(g):
    """As stable-diffusion.cpp writes it, from a matrix for each pair."""
    pairs = g.cont(g.permute(g.reshape_4d(heads(g, 5), 2, 8, 5, 4), 3, 0, 1, 2))
    matrices, terms = g.cont(g.permute(g.input(2, 2, 8, 5), 3, 0, 1, 2)), []
    for half in 0, 1:
        x = g.reshape_4d(g.view_3d(pairs, 8, 5, 4, 32, 160, 640 * half), 1, 8, 5, 4)
        terms.append(g.mul(g.repeat_4d(x, 2, 8, 5, 4), g.view_3d(matrices, 2, 8, 5, 8, 64, 320 * half)))
    return g.reshape_3d(g.add_inplace(*terms), 16, 5, 4)


PATTERNS = {
    "residual block": (residual_block, "conv2d+add group_norm+mul+silu conv2d+add+mul+add"),
    "dense block": (dense_block, "conv2d+add conv2d+add+prelu conv2d+add+prelu conv2d+add"),
    "uneven padding": (
        lambda g: convolution(g, g.pad(g.input(7, 6, 8), 1, 1, 0, 0), stride=2, padding=0),
        "conv2d+add",
    ),
    "upsampling": (lambda g: convolution(g, g.upscale(g.input(7, 6, 8), 2, 0)), "conv_transpose2d+add"),
    "1-D": (
        lambda g: g.gelu_erf(g.conv_1d(g.weight(3, 8, 16, type="f16"), g.input(20, 8), 2, 1, 1)),
        "conv1d+gelu",
    ),
    "depthwise": (
        lambda g: g.conv_2d_dw(g.weight(3, 3, 1, 8, type="f16"), g.input(7, 6, 8, 2), 1, 1, 1, 1, 1, 1),
        "conv2d",
    ),
    "depthwise 1-D": (
        lambda g: g.conv_1d_dw(g.weight(3, 1, 8, type="f16"), g.input(20, 8), 1, 1, 1),
        "conv1d",
    ),
    "cast kernel": (
        lambda g: g.conv_2d(g.cast(g.weight(3, 3, 8, 16), F16), g.input(7, 6, 8), 1, 1, 1, 1, 1, 1),
        "conv2d",
    ),
    "quantised kernel": (quantised_kernel, "conv2d"),
    "causal video": (causal_video, "conv3d rms_norm+mul+silu conv3d"),
    "first frame": (lambda g: causal_video(g, 1), "conv3d rms_norm+mul+silu conv3d"),
    "unfused attention": (unfused_attention, "matmul matmul matmul attention matmul"),
    "grouped attention": (lambda g: unfused_attention(g, 2), "matmul matmul matmul attention copy matmul"),
    "padded attention": (padded_attention, "matmul+mul matmul matmul attention matmul"),
    "modulation": (modulation, "add layer_norm+mul+add"),
    "rotary embedding": (rotary_embedding, "matmul copy copy mix_pairs"),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_becomes_few_steps(gpu, name):
    build, steps = PATTERNS[name]
    placement = plan_of(SmallGraph(build).host.description, gpu).placement
    assert [placed.step.label for placed in placement.steps] == steps.split()


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_matches_ggml(device, name, precision):
    """ggml's CPU rounds the operands of these products to f16, or to 8 bits beside quantised ones."""
    assert_matches_ggml(PATTERNS[name][0], device, 1e-4 if name == "quantised kernel" else 1e-5, precision)
