"""Chooses how each node's result is held: its element type in memory and the order of its axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set
from typing import NamedTuple

from convolt.formats.dtypes import F16, F32, DType
from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.movement import Permute, Reshape, Slice, ViewOp
from convolt.graph.node import Graph, Node, Shape
from convolt.graph.view import View, dense_strides

# Kernels move eight channels at a time. With a ragged count, planes of pixels are the better layout.
CHANNEL_MULTIPLE = 8


class Layout(NamedTuple):
    dtype: DType
    order: Shape  # the axes, from slowest to fastest


def choose_layouts(graph: Graph, narrowable: Set[Node]) -> dict[Node, Layout]:
    """A contraction starts a stretch of channels-last and of f16, which later ops carry on.

    Within such a stretch, only the `narrowable` nodes are stored in f16.
    """
    layouts: dict[Node, Layout] = {}
    in_stretch: set[Node] = set()
    for node in graph.nodes():
        dtype, op = node.dtype, node.op
        if not node.sources:
            layouts[node] = _dense_layout(dtype, len(node.shape))
            if dtype is F16:
                in_stretch.add(node)
            continue
        full_size = _bulk(node)
        if op.is_contraction or dtype is F16 or (dtype is F32 and not in_stretch.isdisjoint(full_size)):
            in_stretch.add(node)
            dtype = F16 if dtype is F32 and node in narrowable else dtype
        if isinstance(op, ViewOp):
            dtype = layouts[node.inputs[0]].dtype
        layouts[node] = _layout(dtype, _axis_order(node, list(map(layouts.__getitem__, full_size))))
    return layouts


_layout = functools.cache(Layout)  # there are few, and each node has one


@functools.cache
def _dense_layout(dtype: DType, rank: int) -> Layout:
    return Layout(dtype, tuple(range(rank)))


def _bulk(node: Node) -> Sequence[Node]:
    """The sources that carry the bulk of the data, unlike a bias or another broadcast operand."""
    if node.epilogue and not node.op.is_contraction:
        return [source for source in node.sources if source.shape == node.shape]
    return node.inputs[:1]


def _axis_order(node: Node, sources: list[Layout]) -> Shape:
    dense = _dense_layout(node.dtype, len(node.shape)).order
    if node.dtype.is_blocked:
        return dense
    if node.op.prefers_channels_last:
        return (0, *dense[2:], 1) if node.shape[1] % CHANNEL_MULTIPLE == 0 else dense
    if isinstance(node.op, Attention) and len(dense) > 2:
        return (*dense[:-3], dense[-2], dense[-3], dense[-1])  # a token's heads together, to be joined next
    if isinstance(node.op, Reshape):
        return _reshaped_order(node.inputs[0].shape, sources[0].order, node.shape)
    if isinstance(node.op, Permute):
        return tuple(map(node.op.axes.index, sources[0].order))
    if node.op.follows_input_layout or isinstance(node.op, Slice):
        for layout in sources:
            if layout.order != dense:
                return layout.order
    return dense


@functools.lru_cache(1024)
def _reshaped_order(shape: Shape, order: Shape, new_shape: Shape) -> Shape:
    view = View.fresh(F32, shape, dense_strides(shape, order)).reshaped(new_shape)
    return tuple(range(len(new_shape))) if view is None or view.is_dense else view.axis_order
