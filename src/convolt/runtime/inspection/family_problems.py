"""One small problem for each family of GPU kernels, for the self-check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.backends.base import Precision
from convolt.graph.definitions.bit_field import BitField
from convolt.graph.definitions.exact import Exact
from convolt.graph.definitions.ordering import ArgSort, ScatterRows
from convolt.graph.definitions.pixels import U8, FromPixels, ToPixels
from convolt.graph.tensor import Tensor, apply


class FamilyProblem(NamedTuple):
    function: Callable[..., Tensor]
    arrays: Sequence[NDArray[np.float32]]
    precision: Precision = "f32"
    limit: float = 1e-7  # of the normalised mean squared error, as in the harness
    way: str = ""  # how the names of the candidates end that use the family, if it only serves others


def family_problems() -> dict[str, FamilyProblem]:
    """Kernels that only prepare weights are checked with those that use them."""
    random = np.random.default_rng(0)

    def values(*shape: int) -> NDArray[np.float32]:
        """Draws values that are exact in f16, so that both precisions must give the CPU's result."""
        return random.uniform(-1, 1, shape).astype(np.float16).astype(np.float32)

    def on(function: Callable[..., Any], *shapes: Sequence[int]) -> FamilyProblem:
        return FamilyProblem(function, [values(*shape) for shape in shapes])

    filters, bias, planes, matrix = values(32, 32, 3, 3), values(32), values(8, 1, 3, 3), values(40, 64)
    convolution = on(lambda x: ops.relu(ops.conv2d(x, filters, bias, padding=1)), (1, 32, 13, 11))
    depthwise = on(lambda x: ops.conv2d(x, planes, padding=1, groups=8), (1, 8, 40, 40))

    def depthwise_of_halves(x: Tensor) -> Tensor:
        return ops.conv2d(ops.cast(x, "f16").permute(0, 3, 1, 2), planes, padding=1, groups=8)

    product = on(ops.linear, (70, 64), (40, 64))
    attention = on(ops.scaled_dot_product_attention, *[(2, 70, 32)] * 3)
    rounding_attention = attention._replace(precision="f16", limit=1e-5)  # matrix units round the weights
    picture = (1, 8, 13, 11)
    return {
        "map": on(lambda x: ops.silu(x) * 2, picture),
        "copy_bytes": on(lambda x: ops.cast(ops.cat([ops.cast(x, "q8_0")] * 2), "f32"), (5, 64))._replace(
            limit=1e-5
        ),
        "conv_direct": convolution,
        "conv_tiled": convolution,
        "conv_gemm": convolution._replace(precision="f16"),
        "conv_halo": convolution._replace(precision="f16"),
        "conv_depthwise": depthwise,
        "conv_depthwise_halo": on(depthwise_of_halves, (1, 40, 40, 8)),
        "winograd": convolution._replace(way="by Winograd"),
        "conv_planes": depthwise,
        "matmul_vector": product,
        "matmul_tiled": product,
        "matmul_gemm": product._replace(precision="f16"),
        "matmul_streamed": on(lambda x: ops.linear(x, matrix), (70, 64))._replace(precision="f16"),
        "attention_tiled": attention,
        "attention_gemm": rounding_attention,
        "attention_registers": rounding_attention,
        "softmax": on(lambda x: ops.softmax(x, -1), (5, 300)),
        "row_norm": on(lambda x: ops.layer_norm(x, 300), (5, 300)),
        "moments": on(lambda x: ops.group_norm(x, 3), (2, 12, 50, 50)),
        "pool": on(lambda x: ops.max_pool2d(x, 2), picture),
        "resample": on(lambda x: ops.interpolate(x, scale_factor=2, mode="bilinear"), picture),
        "im2col": on(lambda x: ops.im2col(x, (3, 3)), picture),
        "deform_sample": on(ops.deform_conv2d, (1, 8, 6, 7), (1, 18, 4, 5), (8, 8, 3, 3)),
        "mix_pairs": on(lambda x, a, b: x[..., :1] * a + x[..., 1:] * b, (3, 5, 6, 2), (5, 6, 2), (5, 6, 2)),
        "bit_field": on(lambda x: apply(BitField(2, 5, True), ops.cast(x * 600, "i32")), (40, 9)),
        "arg_extreme": on(lambda x: ops.argmax(x, 1), (40, 90)),
        "merge_runs": on(lambda x: apply(ArgSort(descending=True), x), (2, 90, 3)),
        "scatter_rows": on(lambda x, y: apply(ScatterRows("add"), x, np.array([1, 1, 4]), y), (5, 9), (3, 9)),
        "exact": on(lambda x, y: apply(Exact("where"), x, y, apply(Exact("less"), x, y)), picture, picture),
        "quantise": on(lambda x: ops.cast(ops.cast(x, "q8_0"), "f32"), (5, 64))._replace(limit=1e-5),
        "read_rows": on(lambda x: ops.get_rows(x, np.array([3, 0, 4], np.int32)), (5, 64)),
        "to_pixels": on(lambda x: apply(FromPixels(), apply(ToPixels(U8), x)), (3, 7, 13))._replace(
            limit=1e-5
        ),
    }
