"""Makes random valid blocks, which reach codes that no quantiser emits and types that we cannot encode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convolt.formats.codecs.blocks import decode, encode
from convolt.formats.dtypes import DType

# The byte offsets of a block's f16 scales and minima, where they are not just (0,).
_SCALE_OFFSETS = {
    "q4_1": (0, 2),
    "q5_1": (0, 2),
    "q2_K": (80, 82),
    "q3_K": (108,),
    "q4_K": (0, 2),
    "q5_K": (0, 2),
    "q6_K": (208,),
    "iq1_m": (48,),
    "tq1_0": (52,),
    "tq2_0": (64,),
    "ptq1_0": (26,),
}

# Types that start with one-byte scales: how many, and the bytes that give values of order 1.
_BYTE_SCALES = {"mxfp4": (1, range(124, 127)), "nvfp4": (4, range(0x20, 0x30))}


def random_blocks(rng: np.random.Generator, dtype: DType, shape: Sequence[int]) -> NDArray[np.uint8]:
    """Makes `[*shape[:-1], bytes per row]` of random codes, with scales that give values of order 1."""
    byte_shape = dtype.byte_shape(shape)
    count = math.prod(shape) // dtype.block_size
    if not dtype.is_blocked:
        return encode(rng.uniform(-1, 1, (count, 1)), dtype).reshape(byte_shape)
    blocks = _random_bytes(rng, dtype, count)
    if dtype.name in _BYTE_SCALES:
        scales, choices = _BYTE_SCALES[dtype.name]
        blocks[:, :scales] = rng.choice(choices, (count, scales))
    else:
        for offset, gain in _scale_gains(dtype).items():
            _set_scale(
                blocks, dtype, offset, rng.uniform(0.25, 0.75, count) * rng.choice([-1, 1], count) / gain
            )
    return blocks.reshape(byte_shape)


def _random_bytes(rng: np.random.Generator, dtype: DType, count: int) -> NDArray[np.uint8]:
    return rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)


@cache
def _scale_gains(dtype: DType) -> dict[int, float]:
    """Measures, for each scale's offset, the RMS of random codes when that scale is 1 and the rest are 0."""
    offsets = _SCALE_OFFSETS.get(dtype.name, (0,))
    sample = _random_bytes(np.random.default_rng(0), dtype, 16)
    gains = {}
    for measured in offsets:
        for offset in offsets:
            _set_scale(sample, dtype, offset, [offset == measured])
        gains[measured] = math.sqrt(np.square(decode(sample, dtype), dtype=np.float64).mean())
    return gains


def _set_scale(blocks: NDArray[np.uint8], dtype: DType, offset: int, scales: ArrayLike) -> None:
    bits = np.asarray(scales, np.float16).view(np.uint16)[:, None]
    if dtype.name == "iq1_m":  # its scale is spread over the top nibbles of four 16-bit words
        words = blocks[:, offset:].view(np.uint16)
        words[:] = (words & 0x0FFF) | (bits >> np.array([0, 4, 8, 12], np.uint16) << 12)
    else:
        blocks[:, offset : offset + 2] = bits.view(np.uint8)
