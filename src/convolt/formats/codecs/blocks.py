"""Finds a type's codec, ours or the `gguf` package's, and feeds it a bounded chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UsageError
from convolt.formats.codecs.low_bit import DECODERS, ENCODERS
from convolt.formats.dtypes import DType

# Small enough for a codec's temporaries to stay in the cache.
_CHUNK_ELEMENTS = 1 << 16

_GGUF_ENCODES = frozenset({"bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq1_0", "tq2_0", "mxfp4"})


def can_encode(dtype: DType) -> bool:
    """Says whether convolt can quantise to a type. It cannot to K, IQ and NVFP4, which need a search."""
    return dtype.numpy is not None or dtype.name in ENCODERS or dtype.name in _GGUF_ENCODES


def decode(blocks: NDArray[np.uint8], dtype: DType) -> NDArray[np.float32]:
    """Decodes `[..., block_bytes]` blocks of any strides into a fresh `[..., block_size]` array."""
    _require_last_axis(blocks, dtype.block_bytes, f"bytes of a {dtype} block")
    values = np.empty((*blocks.shape[:-1], dtype.block_size), np.float32)
    codec = DECODERS.get(dtype.name) or partial(_decode_with_library, dtype)
    _convert(codec, blocks, np.uint8, values, _CHUNK_ELEMENTS // dtype.block_size)
    return values


def encode(values: NDArray[Any], dtype: DType) -> NDArray[np.uint8]:
    """Encodes `[..., block_size]` values of any strides, as float32, into a fresh `[..., block_bytes]`."""
    if not can_encode(dtype):
        raise UsageError(f"convolt reads {dtype} but cannot quantise to it; ggml's llama-quantize can")
    _require_last_axis(values, dtype.block_size, f"values of a {dtype} block")
    blocks = np.empty((*values.shape[:-1], dtype.block_bytes), np.uint8)
    codec = ENCODERS.get(dtype.name) or partial(_encode_with_library, dtype)
    _convert(codec, values, np.float32, blocks, _CHUNK_ELEMENTS // dtype.block_size)
    return blocks


def _require_last_axis(array: NDArray[Any], size: int, meaning: str) -> None:
    if array.shape[-1:] != (size,):
        raise UsageError(f"the last axis must hold the {size} {meaning}, but the shape is {array.shape}")


def _convert(
    codec: Callable[[NDArray[Any]], NDArray[Any]],
    source: NDArray[Any],
    source_type: type[np.generic],
    target: NDArray[Any],
    chunk_blocks: int,
) -> None:
    """Fills `target` with `codec` of dense `[blocks, n]` chunks. A strided source is never copied whole."""
    blocks = math.prod(source.shape[:-1])
    if blocks > chunk_blocks:
        step = chunk_blocks // (blocks // len(source))
        parts = [slice(at, at + step) for at in range(0, len(source), step)] if step else range(len(source))
        for part in parts:
            _convert(codec, source[part], source_type, target[part], chunk_blocks)
    elif blocks:
        with np.errstate(all="ignore"):  # a scale may overflow, silently as in C
            chunk = np.ascontiguousarray(source, source_type).reshape(blocks, -1)
            target[...] = codec(chunk).reshape(target.shape)


# gguf works through 16 rows at a time in Python, so each chunk is handed over as a single row.


def _decode_with_library(dtype: DType, blocks: NDArray[np.uint8]) -> NDArray[Any]:
    if dtype.numpy is not None:
        return blocks.view(dtype.numpy)
    import gguf

    return gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType(dtype.gguf_id))


def _encode_with_library(dtype: DType, values: NDArray[np.float32]) -> NDArray[Any]:
    if dtype.numpy is not None:
        return values.astype(dtype.numpy).view(np.uint8)
    import gguf

    values = _settle_zeros(dtype, values)
    return gguf.quantize(values.reshape(1, -1), gguf.GGMLQuantizationType(dtype.gguf_id))


def _settle_zeros(dtype: DType, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Gives zeros the sign that makes gguf store the same bytes as ggml, where a block's extreme is zero."""
    if dtype.name in ("q4_0", "q5_0"):  # ggml's search starts from +0
        return values + np.float32(0)
    if dtype.name in ("q4_1", "q5_1"):  # ggml keeps the first that it meets
        is_zero = values == 0
        return np.where(is_zero, np.take_along_axis(values, is_zero.argmax(axis=1, keepdims=True), 1), values)
    return values
