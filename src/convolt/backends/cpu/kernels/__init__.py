"""Holds the CPU's kernels. Importing a module registers its selectors."""

from convolt.backends.cpu.kernels import (  # noqa: F401
    attention,
    bit_field,
    convolution,
    copy,
    deformable,
    exact,
    im2col,
    matrix,
    mix_pairs,
    ordering,
    pad,
    pixels,
    pool,
    resize,
    statistics,
)
