"""The one-bit and ternary types that the `gguf` package lacks. Codecs map dense `[blocks, n]` arrays.

Each block has one f16 scale d. A ternary code q stands for (q − 1)·d.

| Type        | Bytes                                                 |
|-------------|-------------------------------------------------------|
| q1_0        | d, then a sign bit an element, low bits first         |
| q2_0, pq2_0 | d, then two bits an element, low bits first           |
| ptq1_0      | up to five base-3 digits a byte (see `_RUNS`), then d |
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_PAIR_SHIFTS = np.array([0, 2, 4, 6], np.uint8)

# ptq1_0's runs, as (bytes, digits a byte). A run's element i is digit i // bytes of byte i % bytes.
_RUNS = ((16, 5), (8, 5), (2, 4))
_POWERS_OF_3 = np.array([[1], [3], [9], [27], [81]], np.uint16)


def _read_scale(two_bytes: Bytes) -> Floats:
    return two_bytes.view(np.float16).astype(np.float32)


def _scale_bytes(scale: Floats) -> Bytes:
    return scale.astype(np.float16).view(np.uint8)


def _ternary_codes(values: Floats) -> tuple[Bytes, Bytes]:
    """Gives the codes and the scale's bytes. Like ggml, it uses the reciprocal and rounds ties outwards."""
    largest = np.abs(values).max(axis=1, keepdims=True)
    scaled = values * np.where(largest == 0, 0, 1 / largest)
    return np.uint8(1) + (scaled >= 0.5) - (scaled <= -0.5), _scale_bytes(largest)


def _ternary_values(codes: NDArray[np.integer], scale: Bytes) -> Floats:
    return (codes.astype(np.float32) - np.float32(1)) * _read_scale(scale)


def _decode_signs(blocks: Bytes) -> Floats:
    scale = _read_scale(blocks[:, :2])
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scale, -scale)


def _encode_signs(values: Floats) -> Bytes:
    total = np.abs(values).cumsum(axis=1)[:, -1:]  # in order, as ggml adds; `sum` adds in pairs
    signs = np.packbits(values >= 0, axis=1, bitorder="little")
    return np.hstack([_scale_bytes(total / np.float32(values.shape[1])), signs])


def _decode_pairs(blocks: Bytes) -> Floats:
    codes = (blocks[:, 2:, None] >> _PAIR_SHIFTS) & 3
    return _ternary_values(codes.reshape(len(blocks), -1), blocks[:, :2])


def _encode_pairs(values: Floats) -> Bytes:
    codes, scale = _ternary_codes(values)
    return np.hstack([scale, codes.reshape(len(values), -1, 4) @ (np.uint8(1) << _PAIR_SHIFTS)])


def _decode_trits(blocks: Bytes) -> Floats:
    """A byte is a base-3 fraction in 256ths: times 3ⁿ, modulo 256, digit n comes to the front."""
    codes, rest = [], blocks
    for width, digits in _RUNS:
        run, rest = rest[:, :width], rest[:, width:]
        fractions = (run[:, None, :] * _POWERS_OF_3[:digits]) & 255
        codes.append((fractions * 3 >> 8).reshape(len(blocks), -1))
    return _ternary_values(np.hstack(codes), scale=rest)


def _encode_trits(values: Floats) -> Bytes:
    rest, scale = _ternary_codes(values)
    runs = []
    for width, digits in _RUNS:
        run, rest = rest[:, : width * digits], rest[:, width * digits :]
        number = (run.reshape(-1, digits, width) * _POWERS_OF_3[::-1][:digits]).sum(axis=1, dtype=np.uint16)
        runs.append(((number * 256 + 242) // 243).astype(np.uint8))
    return np.hstack([*runs, scale])


DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "q1_0": _decode_signs,
    "q2_0": _decode_pairs,
    "pq2_0": _decode_pairs,
    "ptq1_0": _decode_trits,
}
ENCODERS: dict[str, Callable[[Floats], Bytes]] = {
    "q1_0": _encode_signs,
    "q2_0": _encode_pairs,
    "pq2_0": _encode_pairs,
    "ptq1_0": _encode_trits,
}
