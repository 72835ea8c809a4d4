"""The ops' names in saved programs. These, and the names of their fields, can never change.

A new field needs a default that means what files without it meant.
"""

from __future__ import annotations

from convolt.graph.definitions import (
    attention,
    bit_field,
    convolution,
    elementwise,
    exact,
    matrix,
    movement,
    ordering,
    resize,
    spatial,
    statistics,
)
from convolt.graph.node import Op

OPS: dict[str, type[Op]] = {
    "arg_extreme": ordering.ArgExtreme,
    "arg_sort": ordering.ArgSort,
    "attention": attention.Attention,
    "bit_field": bit_field.BitField,
    "concat": movement.Concat,
    "conv": convolution.Conv,
    "conv_transpose": convolution.ConvTranspose,
    "copy": elementwise.Copy,
    "deform_conv": convolution.DeformConv,
    "exact": exact.Exact,
    "expand": movement.Expand,
    "get_rows": matrix.GetRows,
    "group_norm": statistics.GroupNorm,
    "im2col": convolution.Im2Col,
    "matmul": matrix.MatMul,
    "mean": statistics.Mean,
    "pad": spatial.Pad,
    "permute": movement.Permute,
    "pool": spatial.Pool,
    "reshape": movement.Reshape,
    "resize": resize.Resize,
    "row_norm": statistics.RowNorm,
    "scatter_rows": ordering.ScatterRows,
    "slice": movement.Slice,
    "softmax": matrix.Softmax,
}
NAMES = {op: name for name, op in OPS.items()}
