"""Holds the selectors, which turn steps into a GPU's launches. Importing this package registers them."""

from convolt.backends.gpu.selectors import (  # noqa: F401
    attention,
    bit_field,
    copy,
    exact,
    get_rows,
    im2col,
    matmul,
    mix_pairs,
    ordering,
    pixels,
    pool,
    resample,
    softmax,
    statistics,
)
from convolt.backends.gpu.selectors.convolution import choice, deformable, transposed  # noqa: F401
