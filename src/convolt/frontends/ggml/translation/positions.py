"""Rules for ops that count or encode positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.rules import Call, rule
from convolt.graph.tensor import Tensor, as_floats, as_tensor

# ROPE's modes. The first turns neighbours; the others pair each element with one half a row away.
_NEIGHBOURS, _HALVES, _SECTIONS, _VISION, _INTERLEAVED_SECTIONS = 0, 2, 8, 24, 40


@rule("ARANGE", parameters="fff")
def _arange(call: Call, start: float, _stop: float, step: float) -> Tensor:
    return as_tensor(start + step * np.arange(call.shape[-1], dtype=np.float32))


@rule("TIMESTEP_EMBEDDING", parameters="ii")
def _timestep_embedding(call: Call, width: int, max_period: int) -> Tensor:
    half = width // 2
    decline_unless(half > 0 and max_period > 0, "it has no frequencies")
    frequencies = np.exp(np.float32(-math.log(max_period)) * np.arange(half, dtype=np.float32) / half)
    angles = call.floats(0).tensor().reshape(-1, 1) * frequencies
    return ops.pad(ops.cat([ops.cos(angles), ops.sin(angles)], 1), (0, call.shape[-1] - 2 * half))


@rule("ROPE", operands=3, parameters="4xii4xi6f4i")
def _rope(
    call: Call,
    turned: int,
    mode: int,
    trained_length: int,
    base: float,
    scale: float,
    extrapolation: float,
    magnitude: float,
    beta_fast: float,
    beta_slow: float,
    *sections: int,
) -> Tensor:
    """Turns pairs of each head's first elements, by angles that grow with the token's position."""
    decline_unless(
        mode in (_NEIGHBOURS, _HALVES, _SECTIONS, _VISION, _INTERLEAVED_SECTIONS), f"mode {mode} is unknown"
    )
    pairs = turned if mode == _VISION else turned // 2
    x = call.floats(0).tensor()
    decline_unless(0 < 2 * pairs <= x.shape[3] and min(base, scale) > 0, "its parameters are out of range")
    coordinates, powers = _sectors(mode, pairs, sections)
    frequencies = (base ** (-2 / turned)) ** powers

    mix = np.zeros(pairs)
    if extrapolation:  # YaRN keeps the high frequencies as they were trained
        decline_unless(
            min(trained_length, beta_fast, beta_slow, base - 1) > 0, "its parameters are out of range"
        )
        fast, slow = (
            turned * math.log(trained_length / (2 * math.pi * turns), base) / 2
            for turns in (beta_fast, beta_slow)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), turned - 1)
        mix = extrapolation * (1 - np.clip((np.arange(pairs) - low) / max(high - low, 0.001), 0, 1))
        magnitude *= 1 - 0.1 * math.log(scale)

    positions = as_floats(call.operand(1).tensor()).reshape(-1, x.shape[1])
    decline_unless(coordinates.max() < positions.shape[0], "it has too few positions")
    by_pair = ops.get_rows(positions, coordinates) if coordinates.any() else positions[:1]
    angles = by_pair.transpose(0, 1)[:, None] * (frequencies * (scale * (1 - mix) + mix))
    if call.has(2):
        angles = angles / call.floats(2).tensor().reshape(-1)[:pairs]
    cos, sin = ops.cos(angles) * magnitude, ops.sin(angles) * magnitude

    head, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if mode == _NEIGHBOURS:
        both = head.reshape(*x.shape[:3], pairs, 2)
        result = both[..., :1] * ops.stack([cos, sin], -1) + both[..., 1:] * ops.stack([-sin, cos], -1)
    else:
        both = head.reshape(*x.shape[:3], 2, pairs)
        result = both[..., :1, :] * ops.stack([cos, sin], -2) + both[..., 1:, :] * ops.stack([-sin, cos], -2)
    return ops.cat([part for part in (result.reshape(head.shape), rest) if part.shape[3]], 3)


def _sectors(mode: int, pairs: int, sections: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Gives each pair the token's coordinate that turns it, and the power of its frequency."""
    index = np.arange(pairs)
    if not mode & _SECTIONS:
        return np.zeros_like(index), index
    decline_unless(min(sections) >= 0 < sections[0], "its first section is empty")
    sector, ends = index % sum(sections), np.cumsum(sections)
    if mode == _INTERLEAVED_SECTIONS:
        return np.where(sector < 3 * np.array(sections)[sector % 3], sector % 3, 3), index
    coordinates = np.searchsorted(ends, sector, "right")
    if mode != _VISION:
        return coordinates, index
    decline_unless(all(sections[: coordinates.max()]), "an empty section comes before one in use")
    return coordinates, sector - (ends - sections)[coordinates]
