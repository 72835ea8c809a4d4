"""Finds the ways in which a section can be cut into windows, and builds the nodes that compute one window.

A window is computed as if it were a whole, smaller picture. That is wrong only within the halo, which is
thrown away. All windows have one size, so a section is planned and recorded once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convolt.graph.definitions.convolution import Conv
from convolt.graph.definitions.movement import Concat, Expand, Permute, Reshape, Slice, ViewOp
from convolt.graph.definitions.resize import Resize
from convolt.graph.node import Node, Op, Shape
from convolt.graph.sections import Section

_Axis = tuple[Node, int]


class Span(NamedTuple):
    """One window's place along a dimension, in cells."""

    window: range
    kept: range  # what is taken from this window's result


class Dimension(NamedTuple):
    """Axes that are cut together, such as the rows of all the pictures in a section.

    A cell is one element of the shortest of them, and as many of each other as is the same share of it.
    """

    axes: Mapping[Node, int]  # a node that is not here is taken whole
    cells: int
    halo: int  # the cells at a window's cut edge whose results are wrong

    def window_length(self, count: int) -> int:
        """Returns the fewest cells with which `count` windows cover the dimension."""
        return min(-(-(self.cells - 2 * self.halo) // count) + 2 * self.halo, self.cells)

    def spans(self, length: int) -> list[Span]:
        spans, done = [], 0
        while done < self.cells:
            start = min(max(done - self.halo, 0), self.cells - length)
            stop = start + length
            spans.append(Span(range(start, stop), range(done, stop - self.halo * (stop < self.cells))))
            done = spans[-1].kept.stop
        return spans


def dimensions(section: Section) -> list[Dimension]:
    """Returns each dimension along which all of the section's outputs can be cut."""
    linked, fixed = _links(section)
    found = []
    for axis in range(len(section.outputs[0].shape)):
        members = [(section.outputs[0], axis)]
        for member in members:
            members += [other for other in dict.fromkeys(linked[member]) if other not in members]
        axes, cells = dict(members), math.gcd(*(node.shape[own] for node, own in members))
        is_free = fixed.isdisjoint(members) and len(axes) == len(members)
        if is_free and axes.keys() >= set(section.outputs):
            halo = max((_halo(node, axes[node], cells) for node in section.nodes if node in axes), default=0)
            found += [Dimension(axes, cells, halo)] if cells > 2 * halo + 1 else []
    return found


def window_index(node: Node, cut: Sequence[Dimension], cells: Sequence[range]) -> tuple[slice, ...]:
    """Returns the elements of a node that lie in the given cells of each dimension."""
    index = [slice(0, size) for size in node.shape]
    for dimension, own in zip(cut, cells, strict=True):
        if (axis := dimension.axes.get(node)) is not None:
            cell = node.shape[axis] // dimension.cells
            index[axis] = slice(own.start * cell, own.stop * cell)
    return tuple(index)


def window_shape(node: Node, cut: Sequence[Dimension], lengths: Sequence[int]) -> Shape:
    return tuple(each.stop for each in window_index(node, cut, [range(length) for length in lengths]))


def on_window(
    section: Section, cut: Sequence[Dimension], lengths: Sequence[int], inputs: Sequence[Node]
) -> list[Node]:
    """Returns the section's outputs in a window of `lengths` cells, given its inputs in that window."""
    new = dict(zip(section.inputs, inputs, strict=True))

    def current(node: Node) -> Node:
        return new.get(node, node)

    for node in section.nodes:
        shape, sources = window_shape(node, cut, lengths), tuple(map(current, node.inputs))
        op = _resized(node, shape)
        if isinstance(op, ViewOp | Concat):  # these have their inputs' type, which may be narrower now
            new[node] = Node.apply(op, *sources)
        else:
            new[node] = Node(op, sources, shape, node.dtype, tuple(s.mapped(current) for s in node.epilogue))
    return [new[node] for node in section.outputs]


def _resized(node: Node, shape: Shape) -> Op:
    match op := node.op:
        case Reshape() | Expand():
            return replace(op, shape=shape)
        case Slice():
            pairs = zip(op.ranges, shape, strict=True)
            return Slice(tuple(kept[:size] for kept, size in pairs))
        case Resize():
            sizes = zip(op.axes, shape[-len(op.axes) :], strict=True)
            return Resize(tuple(replace(axis, size=size) for axis, size in sizes))
    return op


def _links(section: Section) -> tuple[Mapping[_Axis, list[_Axis]], set[_Axis]]:
    """Returns which axes must be cut together, and those that some node cannot have cut."""
    linked: dict[_Axis, list[_Axis]] = defaultdict(list)
    fixed: set[_Axis] = set()
    varying = {*section.inputs, *section.nodes}
    for node in section.nodes:
        followed = set()
        for axis in range(len(node.shape)):
            own = _input_axes(node, axis) if node.shape[axis] > 1 else None
            if own is None:
                fixed.add((node, axis))
                continue
            own += [_broadcast_axis(operand, node, axis) for operand in node.sources[len(node.inputs) :]]
            for position, (source, theirs) in enumerate(zip(node.sources, own, strict=True)):
                if theirs is not None:
                    linked[node, axis].append((source, theirs))
                    linked[source, theirs].append((node, axis))
                    followed.add((position, theirs))
        for position, source in enumerate(node.sources):
            axes = range(len(source.shape))
            fixed.update((source, a) for a in axes if source not in varying or (position, a) not in followed)
    return linked, fixed


def _input_axes(node: Node, axis: int) -> list[int | None] | None:
    """Returns the axis of each input that is cut with `axis` of the result, or None if that cannot be cut."""
    op, source, size = node.op, node.inputs[0], node.shape[axis]
    match op:
        case Permute():
            return [op.axes[axis]]
        case Reshape():  # two axes share their cuts if as many elements lie before each
            before = math.prod(node.shape[:axis])
            alike = (a for a, n in enumerate(source.shape) if n > 1 and math.prod(source.shape[:a]) == before)
            return None if (other := next(alike, None)) is None else [other]
        case Expand():
            return [_broadcast_axis(source, node, axis)]
        case Slice() | Concat():
            return [axis] * len(node.inputs) if source.shape[axis] == size else None
        case Resize() if (resized := axis - len(node.shape) + len(op.axes)) >= 0:
            repeated = np.arange(source.shape[axis]).repeat(size // source.shape[axis])[:, None]
            only_repeats = np.array_equal(op.axes[resized].taps(source.shape[axis]).indices, repeated)
            return [axis] if only_repeats else None
        case Conv() if axis > 1:
            return [axis, None] if source.shape[axis] == size * op.stride[axis - 2] else None
    if op.cut_unit(axis, node.shape) != 1:
        return None
    part = op.part(axis, range(1, size), node.shape, *(each.shape for each in node.inputs))
    is_plain = part.op == op and all(cut is None or cut.span == range(1, size) for cut in part.cuts)
    return [None if cut is None else cut.axis for cut in part.cuts] if is_plain else None


def _broadcast_axis(operand: Node, node: Node, axis: int) -> int | None:
    own = axis - len(node.shape) + len(operand.shape)
    return own if own >= 0 and operand.shape[own] > 1 else None


def _halo(node: Node, axis: int, cells: int) -> int:
    """Returns how many cells a node looks beyond those that it computes."""
    if not isinstance(op := node.op, Conv) or axis < 2:
        return 0
    (source, weight), before = node.inputs, op.padding[axis - 2][0]
    after = (weight.shape[axis] - 1) * op.dilation[axis - 2] + 1 - op.stride[axis - 2] - before
    return -(-max(before, after) * cells // source.shape[axis])


def window_lengths(cut: Sequence[Dimension]) -> Iterator[Shape]:
    """Yields the whole first, and then ever smaller and squarer windows, down to one cell and its halo."""
    counts = [1] * len(cut)
    while True:
        lengths = tuple(dimension.window_length(count) for dimension, count in zip(cut, counts, strict=True))
        yield lengths
        cores = [length - 2 * dimension.halo for dimension, length in zip(cut, lengths, strict=True)]
        if max(cores, default=1) == 1:
            return
        longest = cores.index(max(cores))
        counts[longest] += max(counts[longest] // 2, 1)
