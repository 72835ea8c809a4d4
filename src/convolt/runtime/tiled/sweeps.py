"""Computes one section on a device, tile by tile, from arrays on the host into arrays on the host."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.errors import OutOfMemoryError
from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.layout import Layout
from convolt.graph.node import Node, Shape
from convolt.graph.sections import GroupStatistics, Section
from convolt.graph.tensor import Tensor, apply, node_of
from convolt.graph.trace import TensorType
from convolt.graph.windows import Dimension, dimensions, on_window, window_index, window_lengths, window_shape
from convolt.runtime.compiled_function import CompiledFunction, Signature
from convolt.runtime.plan import Footprint

Arrays = Mapping[Node, NDArray[Any]]
Layouts = Mapping[Node, Layout]

# Of a tile's arguments, which the host holds a copy of. A larger tile would be no faster, and a smaller one
# would spend its time in Python.
_LARGEST_TILE_BYTES, _SMALLEST_TILE_BYTES = 2**26, 2**14
_KEYS_A_QUERY = 8  # at most, in a tile of attention: keys are sent again for every tile of queries


class Sweep(ABC):
    """Runs a section in the largest tiles that fit. A tile is a length for each axis that is cut."""

    def __init__(self, section: Section, layouts: Layouts, program: CompiledFunction) -> None:
        self.section, self._layouts, self._program = section, layouts, program

    def least_footprint(self) -> Footprint:
        """Returns what its smallest tile needs on the device."""
        return self._program.plan(self._signature(self._sensible_tiles()[-1])).footprint()

    def run(self, held: Arrays) -> None:
        """Fills the arrays of the section's outputs."""
        with self._program.workspace.lock:
            self._run(held, self._largest_fitting())

    @abstractmethod
    def _tiles(self) -> Iterable[Shape]:
        """Yields the tiles to choose from, the largest first."""

    @abstractmethod
    def _signature(self, tile: Shape) -> Signature: ...

    @abstractmethod
    def _run(self, held: Arrays, tile: Shape) -> None: ...

    def _largest_fitting(self) -> Shape:
        """Returns the tile to use. Only the smallest may leave a tensor to the CPU for its size."""
        *larger, smallest = self._sensible_tiles()
        for tile in larger:
            with suppress(OutOfMemoryError):
                self._program.prepare(self._signature(tile), whole=True)
                return tile
        return smallest

    def _sensible_tiles(self) -> list[Shape]:
        most = min(self._program.workspace.limit or _LARGEST_TILE_BYTES, _LARGEST_TILE_BYTES)
        found = []
        for tile in self._tiles():
            types = (each for each in self._signature(tile) if isinstance(each, TensorType))
            nbytes = sum(each.dtype.nbytes(math.prod(each.shape)) for each in types)
            found += [tile] if nbytes <= most else []
            if nbytes <= _SMALLEST_TILE_BYTES:
                break
        return list(dict.fromkeys([*found, tile]))


def sweep_for(section: Section, layouts: Layouts, program: CompiledFunction) -> Sweep:
    last = section.outputs[0]
    if isinstance(last.op, GroupStatistics):
        return _StatisticsSweep(section, layouts, program, last.op)
    if isinstance(last.op, Attention) and len(last.inputs) == 3:
        return _AttentionSweep(section, layouts, program, last.op)
    return _WindowSweep(section, layouts, program)


class _WindowSweep(Sweep):
    """Computes overlapping windows, and keeps of each what lies inside its halo."""

    def __init__(self, section: Section, layouts: Layouts, program: CompiledFunction) -> None:
        self._cut = dimensions(section)
        super().__init__(section, layouts, program.beside(partial(_window, section, self._cut, layouts)))

    def _tiles(self) -> Iterable[Shape]:
        return window_lengths(self._cut)

    def _signature(self, tile: Shape) -> Signature:
        def window_type(node: Node) -> TensorType:
            (dtype, order), shape = self._layouts[node], window_shape(node, self._cut, tile)
            return TensorType(tuple(shape[axis] for axis in order), dtype)

        return [*tile, *map(window_type, self.section.inputs)]

    def _run(self, held: Arrays, tile: Shape) -> None:
        cut, layouts = self._cut, self._layouts
        for spans in itertools.product(*map(Dimension.spans, cut, tile)):
            windows, kept = [span.window for span in spans], [span.kept for span in spans]
            within = [range(own.start - window.start, own.stop - window.start) for window, own in spans]
            arguments = [
                held[node][window_index(node, cut, windows)].transpose(layouts[node].order)
                for node in self.section.inputs
            ]
            for node, result in zip(self.section.outputs, self._program(*tile, *arguments), strict=True):
                in_order = result.transpose(np.argsort(layouts[node].order))
                held[node][window_index(node, cut, kept)] = in_order[window_index(node, cut, within)]


def _window(section: Section, cut: Sequence[Dimension], layouts: Layouts, *arguments: Any) -> list[Tensor]:
    """Traces a window. Its arguments and results have their axes in the host's order."""
    lengths, tensors = arguments[: len(cut)], arguments[len(cut) :]
    inputs = [
        node_of(tensor.permute(np.argsort(layouts[node].order).tolist()))
        for node, tensor in zip(section.inputs, tensors, strict=True)
    ]
    results = []
    for node, result in zip(section.outputs, on_window(section, cut, lengths, inputs), strict=True):
        dtype, order = layouts[node]
        typed = Tensor(result) if result.op == Copy(dtype) else apply(Copy(dtype), Tensor(result))
        results.append(typed.permute(order))
    return results


class _StatisticsSweep(Sweep):
    """Measures each channel's mean and variance in runs of pixels, and joins them for each group."""

    def __init__(
        self, section: Section, layouts: Layouts, program: CompiledFunction, op: GroupStatistics
    ) -> None:
        super().__init__(section, layouts, program.beside(_moments))
        self._op, (self._source,) = op, section.inputs

    def _tiles(self) -> Iterator[Shape]:
        pixels = math.prod(self._source.shape[2:])
        return ((-(-pixels >> halvings),) for halvings in range(pixels.bit_length() + 1))

    def _signature(self, tile: Shape) -> Signature:
        batch, channels = self._source.shape[:2]
        return [TensorType((batch, *tile, channels), self._layouts[self._source].dtype)]

    def _run(self, held: Arrays, tile: Shape) -> None:
        (length,), (batch, channels), groups = tile, self._source.shape[:2], self._op.groups
        pixels = held[self._source].reshape(batch, channels, -1).transpose(0, 2, 1)
        # Sums about the first run's means lose nothing to a large mean.
        origin, offsets, squares = None, np.zeros((batch, channels)), np.zeros((batch, channels))
        for start in range(0, pixels.shape[1], length):
            run = pixels[:, start : start + length]
            mean, variance = (each.astype(np.float64) for each in self._program(run))
            origin = mean if origin is None else origin
            share = run.shape[1] / pixels.shape[1]
            offsets += share * (mean - origin)
            squares += share * (variance + (mean - origin) ** 2)
        assert origin is not None
        means, variances = (
            each.reshape(batch, groups, -1) for each in (origin + offsets, squares - offsets**2)
        )
        scales = (variances.mean(-1) + means.var(-1) + self._op.eps) ** -0.5
        result = held[self.section.outputs[0]]
        result[...] = np.stack([means.mean(-1), scales]).repeat(channels // groups, -1).reshape(result.shape)


def _moments(pixels: Tensor) -> tuple[Tensor, Tensor]:
    mean = ops.mean(pixels, 1, keepdim=True)
    return mean[:, 0], ops.mean((pixels - mean) ** 2, 1)


class _AttentionSweep(Sweep):
    """Attends for some queries at a time. Keys that do not fit are taken in blocks."""

    def __init__(self, section: Section, layouts: Layouts, program: CompiledFunction, op: Attention) -> None:
        super().__init__(section, layouts, program.beside(partial(_attention, op)))
        self._operands = section.outputs[0].inputs

    def _tiles(self) -> Iterator[Shape]:
        queries, keys = (node.shape[-2] for node in self._operands[:2])
        while True:
            yield queries, keys
            if queries == keys == 1:
                return
            if queries > 1 and keys < _KEYS_A_QUERY * queries:
                queries = -(-queries // 2)
            else:
                keys = -(-keys // 2)

    def _signature(self, tile: Shape) -> Signature:
        queries, keys = tile
        types = (
            TensorType((*node.shape[:-2], tokens, node.shape[-1]), self._layouts[node].dtype)
            for node, tokens in zip(self._operands, (queries, keys, keys), strict=True)
        )
        return [keys == self._operands[1].shape[-2], *types]

    def _run(self, held: Arrays, tile: Shape) -> None:
        query, key, value = (held[node] for node in self._operands)
        for queries in _token_runs(query, tile[0]):
            if tile[1] == key.shape[-2]:
                result = self._program(True, query[queries], key, value)
            else:
                blocks = _token_runs(key, tile[1])
                result = _joined(self._program(False, query[queries], key[at], value[at]) for at in blocks)
            held[self.section.outputs[0]][queries] = result


def _token_runs(tokens: NDArray[Any], length: int) -> list[tuple[Any, ...]]:
    return [np.s_[..., start : start + length, :] for start in range(0, tokens.shape[-2], length)]


def _attention(op: Attention, has_all_keys: bool, query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Attends to a block of keys, and also gives the logarithm of its softmax's denominator."""
    if has_all_keys:
        return apply(op, query, key, value)
    scores = query @ key.transpose(-1, -2) * op.scale
    peak = ops.amax(scores, -1, keepdim=True)
    weights = ops.exp(scores - peak)
    total = ops.sum(weights, -1, keepdim=True)
    return weights @ value / total, peak + ops.log(total)


def _joined(blocks: Iterator[tuple[NDArray[Any], NDArray[Any]]]) -> NDArray[Any]:
    result, log_total = next(blocks)
    for other, log_weight in blocks:
        log_total = np.logaddexp(log_total, log_weight, dtype=np.float64)
        result += np.exp(log_weight - log_total).astype(np.float32) * (other - result)
    return result
