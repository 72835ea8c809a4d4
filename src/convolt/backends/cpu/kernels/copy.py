"""Runs copies, casts and elementwise arithmetic."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Refusal
from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import as_f32, convert
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.threads import for_each
from convolt.backends.cpu.tiling import Tile, limits, memory_order, tiles
from convolt.formats.codecs import can_encode, decode, encode
from convolt.formats.dtypes import F32, I32, DType
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.step import Step
from convolt.graph.view import View


@selectors.register(Copy)
def select_copy(step: Step[Copy]) -> list[CpuLaunch]:
    (source,), target = step.inputs, step.output
    if source.dtype != target.dtype and (source.dtype.is_blocked or target.dtype.is_blocked):
        if target.dtype.is_blocked and not can_encode(target.dtype):
            raise Refusal(f"there is no quantiser for {target.dtype}")
        kernel = "quantise" if target.dtype.is_blocked else "dequantise"
        return [launch(kernel, step, [source], partial(_bind_blocks, source.dtype, target.dtype))]
    if not target.shape:  # indexing an array without axes gives a scalar, not a view
        stages = tuple(stage.mapped(lambda view: view.unsqueezed(0)) for stage in step.epilogue)
        step = replace(step, inputs=(source.unsqueezed(0),), output=target.unsqueezed(0), epilogue=stages)
    if target.dtype == I32 != source.dtype:
        return [launch("truncate", step, step.inputs, _bind_truncation)]
    return [launch("elementwise" if step.epilogue else "copy", step, step.inputs, _bind_elementwise)]


def copy(source: View, target: View) -> list[CpuLaunch]:
    return list(select_copy(Step(Copy(target.dtype), (source,), target)))


def filled(value: float, like: View) -> View:
    """Returns a constant in the shape of `like`, with one value throughout."""
    with np.errstate(over="ignore"):
        return View.constant(np.array([value], np.float32), F32).broadcast(like.shape)


def _tiles_of(array: NDArray[Any]) -> list[Tile]:
    return tiles(array.shape, limits.cache, memory_order(array))


def _bind_elementwise(source: NDArray[Any], output: Output) -> Run:
    def run(tile: Tile) -> None:
        output.write(tile, source[tile], overwrite=False)

    return partial(for_each, run, _tiles_of(output.array))


def _bind_truncation(source: NDArray[Any], output: Output) -> Run:
    def run(tile: Tile) -> None:
        # A cast out of range differs between processors, so saturate, and take NaN to 0.
        values = np.nan_to_num(as_f32(source[tile], "values").astype(np.float64))
        output.array[tile] = np.clip(values, -(2**31), 2**31 - 1)

    return partial(for_each, run, _tiles_of(output.array))


def _bind_blocks(source_type: DType, target_type: DType, source: NDArray[Any], output: Output) -> Run:
    """Prepares a copy from or to a block type. It goes through f32, in whole blocks of both types."""
    run_length = max(source_type.block_size, target_type.block_size)
    source, target = (
        _in_runs(source, source_type, run_length),
        _in_runs(output.array, target_type, run_length),
    )

    def run(tile: Tile) -> None:
        old, new = source[tile], target[tile]
        values = decode(old, source_type) if source_type.is_blocked else as_f32(old, "values")
        if target_type.is_blocked:
            new[...] = encode(values.reshape(*new.shape[:-1], target_type.block_size), target_type)
        else:
            convert(values.reshape(new.shape), new)

    return partial(for_each, run, tiles(target.shape[:-2], limits.cache // run_length))


def _in_runs(array: NDArray[Any], dtype: DType, length: int) -> NDArray[Any]:
    """Reshapes an array into runs of `length` elements: `[..., runs, blocks of a run, a block's items]`."""
    if not dtype.is_blocked:
        return array.reshape(*array.shape[:-1], -1, 1, length)
    return array.reshape(*array.shape[:-2], -1, length // dtype.block_size, dtype.block_bytes)
