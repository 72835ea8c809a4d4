"""PyTorch's ops, however they are spelt, give PyTorch's results."""

import pytest
import torch
from support import nmse, uniform
from support.oracle import Function
from torch.nn import functional as F

import convolt

A, B = torch.from_numpy(uniform(6)), torch.from_numpy(uniform(4, 2, 3, 3))


def in_place(x):
    y = x.clone()
    view = y[:, 1:3]
    view.mul_(2).relu_()
    y[0] = 3.0
    y[..., 2] += x[..., 0]
    return [y, view]


# Each takes [2, 4, 5, 6].
GROUPS = {
    "arithmetic": lambda x: [
        1 - x, A - x, torch.add(x, A, alpha=2), torch.sub(x, x * x, alpha=3), 2 / (x + 3), A / (x + 3), -x,
        x**2, (x + 2) ** 0.3, x.abs().sqrt(), (x + 2).rsqrt(), (x + 2).log(), x.exp(), x.erf(), x.sin(),
        x.cos(),
        x.clamp(min=0.1), x.clamp_max(0.2), torch.maximum(x, A), torch.min(x, A), x + torch.ones_like(x),
        x.double().float(), (x * 9).long(), x + x.new_ones(6),
    ],
    "activations": lambda x: [
        f(x * 7) for f in (F.relu6, F.hardtanh, F.hardswish, F.hardsigmoid, F.elu, F.selu, F.softplus, F.mish,
        F.silu, F.gelu, F.leaky_relu, torch.tanh, torch.sigmoid, F.glu)
    ] + [F.prelu(x, A[:4]), F.gelu(x, approximate="tanh"), x.softmax(1), x.log_softmax(2)],
    "reductions": lambda x: [
        x.mean(), x.mean((2, 3), keepdim=True), x.sum(), x.sum(1), x.amax((1, 2)), x.amin(-1), x.max(),
        *x.max(1), *x.min(2, keepdim=True), x.argmax(1), x.var(), x.var(1), x.var((2, 3), unbiased=False),
        x.var(-1, correction=2, keepdim=True), x.std(1), F.normalize(x), x.norm(1, 2),
    ],
    "norms": lambda x: [
        F.instance_norm(x, weight=A[:4], bias=A[2:]), F.group_norm(x, 2, A[:4]), F.layer_norm(x, [6], A, A),
        F.rms_norm(x, [6], A), F.batch_norm(x, A[:4], A[2:] + 2, A[1:5]),
    ],
    "movement": lambda x: [
        *x.chunk(3, 3), *x.split([1, 3], 1), *x.unbind(0), torch.stack([x, -x], -1),
        torch.cat([x, x * 2], -2),
        x.flatten(1).t(), x.transpose(1, 3), x[:, None, 1, ::2, -3:], x[:1].squeeze(),
        x.roll((1, -2), (2, 3)),
        x.roll(5), x.flip(1, 3), x.repeat(2, 1, 2, 1, 3), x.index_select(2, torch.tensor([4, 0])),
        x[:, :1].expand(-1, 3, -1, -1), F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 2, 2), *in_place(x),
    ],
    "space": lambda x: [
        F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 2),
        F.max_pool1d(x[0], 2),
        F.avg_pool1d(x[0], 3, 2, 1), F.adaptive_avg_pool2d(x, (2, 4)), F.adaptive_max_pool2d(x, 2),
        F.adaptive_avg_pool1d(x[0], 4), F.pad(x, (1, 2), value=3), F.pad(x, (1, 2, 2, 0), "reflect"),
        F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 9), mode="nearest-exact"),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x[0], 9, mode="linear"),
        F.interpolate(x, (7, 9), mode="bicubic", align_corners=True),
        F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    ],
    "products": lambda x: [
        F.conv2d(x, B, A[:4], padding="same", dilation=2, groups=2),
        F.conv1d(x[:, :2, 0], B[:, :, 0], stride=2),
        F.conv3d(x[None], B[..., None]), F.conv_transpose2d(x, B, A[:2], 2, 1, 1),
        F.conv_transpose3d(x[:, :, None], B[:, :, None], stride=2), F.linear(x, x[0, 0], A[:5]), x @ A,
        torch.einsum("bcij,bckj->bcik", x, x), torch.addmm(A[:5], x[0, 0], x[0, 1].T, beta=2, alpha=3),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, torch.ones(5, 5).triu() > 0, scale=2),
    ],
}  # fmt: skip


@pytest.mark.parametrize("group", GROUPS)
def test_ops_match_pytorch(group):
    x = torch.from_numpy(uniform(2, 4, 5, 6))
    results = convolt.from_torch(Function(GROUPS[group]), x, device="cpu")(x)
    errors = [nmse(*pair) for pair in zip(results, GROUPS[group](x), strict=True)]
    assert [index for index, error in enumerate(errors) if not error < 1e-9] == []
