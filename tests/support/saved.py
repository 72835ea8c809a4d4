"""A function that uses every op. `python -m support.saved NAME`, in tests/, pins it as a new fixture."""

import sys

import numpy as np

import convolt
from convolt import ops
from convolt.graph.definitions.bit_field import BitField
from convolt.graph.definitions.elementwise import BINARY, UNARY
from convolt.graph.definitions.exact import COMPARISONS, INTEGER_FUNCTIONS, ROUNDINGS, Exact
from convolt.graph.definitions.ordering import COMBINATIONS, ArgSort, ScatterRows
from convolt.graph.tensor import apply, pointwise
from support import ROOT, uniform

FIXTURES = ROOT / "tests/released/every_op"
ARRAYS = (uniform(1, 4, 6, 6), np.array([3, 0], np.int32))
STATICS = (0.5, 2, True, "tanh", None)


def every_op(x, indices, gain, repeats, antialias, approximate, bias):
    weight, table = uniform(4, 4, 3, 3), convolt.quantize(uniform(4, 128), "ptq1_0")
    corner, rows = x[:, :2, 1:6:2, :4], ops.get_rows(table, indices)
    positive, whole = corner * corner + gain, ops.cast(corner * 4, "i32")
    return (
        ops.conv2d(x, weight[:, :2], bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        ops.conv3d(x[None], uniform(2, 1, 2, 3, 3, dtype=np.float16)),
        ops.conv_transpose2d(corner, uniform(2, 1, 2, 2), None, 2, 1, 1, groups=2),
        ops.deform_conv2d(x, uniform(1, 18, 3, 3), weight, stride=2, padding=1),
        ops.im2col(corner, 2, padding=(0, 1)),
        ops.scaled_dot_product_attention(corner, corner, corner, is_causal=True),
        ops.linear(rows, table),
        ops.softmax(corner, 1),
        ops.cat([corner, corner[:, :1].expand(1, repeats, 3, 4)], 1).permute(0, 2, 3, 1).reshape(3, -1),
        ops.max_pool2d(x, 3, 2, ceil_mode=True),
        ops.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        *(ops.pad(corner, (1, 2), mode) for mode in ("reflect", "replicate", "circular")),
        ops.clamp(ops.pad(corner, (1, 0), value=-np.inf), -2, np.inf),
        ops.interpolate(corner, scale_factor=1.7),
        ops.interpolate(corner, (4, 5), mode="nearest-exact"),
        ops.interpolate(corner, (4, 5), mode="bilinear", align_corners=True),
        ops.interpolate(x, (3, 2), mode="bicubic", antialias=antialias),
        ops.layer_norm(corner, 4, eps=0.1),
        ops.rms_norm(corner, 4),
        ops.group_norm(x, 2, eps=0.1),
        ops.mean(x, (0, 2)),
        ops.argmax(ops.cast(x * 600, "i32"), 1),
        ops.gelu(ops.cast(ops.cast(corner * 9, "i32"), "f32"), approximate),
        *(pointwise(function, positive) for function in UNARY),
        *(pointwise(function, positive - 0.3, positive[..., :1]) for function in BINARY),
        *(apply(Exact(function), whole, whole[..., :1]) for function in (*COMPARISONS, *INTEGER_FUNCTIONS)),
        *(apply(Exact(function), corner * 3) for function in ROUNDINGS),
        apply(Exact("where"), corner, positive, whole),
        apply(BitField(2, 5, True), whole),
        apply(ArgSort(descending=True), corner[0]),
        *(apply(ScatterRows(way), x[0, 0], np.array([1, 1, 4]), x[0, 1, :3]) for way in COMBINATIONS),
    )


if __name__ == "__main__":
    program, target = convolt.compile(every_op, "cpu"), FIXTURES / f"{sys.argv[1]}.gguf"
    if target.exists():
        sys.exit(f"{target} exists, and a fixture never changes")
    results = program(*ARRAYS, *STATICS)
    program.save(target)
    np.savez_compressed(target.with_suffix(".npz"), *results)
