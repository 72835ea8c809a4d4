"""Makes a network's graph for any picture size out of its graphs for a few, if only their sizes differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from convolt.errors import UsageError
from convolt.graph.node import Graph, Shape
from convolt.graph.stored.nodes import ConstantTable, decode_graph, encode_graph

_LEAST_GRAPHS = 3  # two to find how each number grows, and one more to confirm it

_Rule = Callable[[Shape], Any]  # gives part of a stored graph for a height and a width
_GROWTHS: Sequence[Callable[[Shape], int]] = (
    lambda size: size[0],
    lambda size: size[1],
    lambda size: size[0] * size[1],
)


class _Irregular(Exception):
    """The graphs differ in more than numbers that are proportional to the height, the width or the area."""


def stretchable(graphs: Sequence[Graph]) -> Callable[[Shape], Graph] | None:
    """Returns what makes the graph for a height and a width, which are the last axes of the one input.

    That raises `UsageError` for a size that the network cannot divide as it must.
    """
    weights, sizes = ConstantTable(), [graph.inputs[0].shape[-2:] for graph in graphs]
    shows_every_growth = all(
        len(set(each)) > 1 for each in zip(*((h, w, h / w) for h, w in sizes), strict=True)
    )
    if len(set(sizes)) < _LEAST_GRAPHS or not shows_every_growth:
        return None
    try:
        rule = _rule([encode_graph(graph, weights) for graph in graphs], sizes)
    except _Irregular:
        return None
    return lambda size: decode_graph(rule(size), weights.nodes)


def _rule(values: Sequence[Any], sizes: Sequence[Shape]) -> _Rule:
    first = values[0]
    if all(value == first for value in values):
        return lambda size: first
    if all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        fields = {key: _rule([value[key] for value in values], sizes) for key in first}
        return lambda size: {key: rule(size) for key, rule in fields.items()}
    if all(isinstance(value, list) and len(value) == len(first) for value in values):
        items = [_rule(each, sizes) for each in zip(*values, strict=True)]
        return lambda size: [rule(size) for rule in items]
    if all(isinstance(value, int) for value in values):
        for grown in _GROWTHS:
            if all(v * grown(sizes[0]) == first * grown(size) for v, size in zip(values, sizes, strict=True)):
                return lambda size: _whole(first * grown(size), grown(sizes[0]), size)
    raise _Irregular


def _whole(dividend: int, divisor: int, size: Shape) -> int:
    if dividend % divisor:
        raise UsageError(f"the network cannot take {size[1]}x{size[0]} pixels")
    return dividend // divisor
