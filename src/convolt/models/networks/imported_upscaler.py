"""Makes an upscaler of an imported network, by tracing it to learn its scale and the sizes that it takes."""

from __future__ import annotations

import math
from contextlib import suppress

from convolt.errors import FileError, UnsupportedError, UsageError
from convolt.formats.dtypes import F32
from convolt.graph.definitions.convolution import Conv, ConvTranspose
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.exact import Exact
from convolt.graph.definitions.movement import Concat, Expand, Permute, Reshape, Slice
from convolt.graph.definitions.resize import Resize
from convolt.graph.node import Graph, Node
from convolt.graph.trace import TensorType, trace
from convolt.models.model import Model, ModelTarget
from convolt.models.tasks.upscaler import Network, Upscaler, for_colour, geometry_for

_PROBE_SIDE = 64
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)  # that a network may need its sides to be
_MOST_SCALE = 16
_FAR = 10**6  # pixels; the reach of a layer that may see the whole picture


def build(name: str, network: Network, target: ModelTarget) -> Model:
    try:
        graph = _traced(network, _PROBE_SIDE)
    except (UsageError, UnsupportedError) as error:
        try:
            graph = _traced(network := for_colour(network), _PROBE_SIDE)
        except (UsageError, UnsupportedError):
            if isinstance(error, UnsupportedError):
                raise error from None
            raise FileError(f"{name} is no upscaler for pictures of any size: {error}") from None
    scale = scale_of(name, graph)
    multiple = next((each for each in _MULTIPLES if _takes(network, _PROBE_SIDE + each, scale)), None)
    if multiple is None:
        raise FileError(f"{name} takes pictures of one size only; export it with a dynamic height and width")
    return Upscaler(name, network, geometry_for(scale, reach(graph))._replace(multiple=multiple), target)


def with_known_rules(name: str, network: Network, scale: int, multiple: int, target: ModelTarget) -> Model:
    """Makes an upscaler of a network that states its scale, and what its sides must be multiples of."""
    geometry = geometry_for(scale, reach(_traced(network, _PROBE_SIDE)))
    return Upscaler(name, network, geometry._replace(multiple=multiple), target)


def scale_of(name: str, graph: Graph) -> int:
    (*_, height, width), shape = graph.inputs[0].shape, graph.outputs[0].shape
    scale = shape[-1] // width if shape else 0
    if (
        len(graph.outputs) > 1
        or shape != (1, 3, scale * height, scale * width)
        or not 1 <= scale <= _MOST_SCALE
    ):
        raise FileError(f"{name} is no upscaler: {list(graph.inputs[0].shape)} becomes {list(shape)}")
    return scale


def _traced(network: Network, side: int) -> Graph:
    return trace(network, [TensorType((1, 3, side, side), F32)]).graph


def _takes(network: Network, side: int, scale: int) -> bool:
    with suppress(UsageError, UnsupportedError):
        return _traced(network, side).outputs[0].shape == (1, 3, side * scale, side * scale)
    return False


def reach(graph: Graph) -> int:
    """Returns how many of the input's pixels away one of them can change the result."""
    reaches: dict[Node, float] = dict.fromkeys(graph.inputs, 0)
    for node in graph.nodes():
        if seen := [reaches[source] for source in node.sources if source in reaches]:
            reaches[node] = max(seen) + _own_reach(node, graph.inputs[0].shape[-1])
    return math.ceil(reaches.get(graph.outputs[0], 0))


def _own_reach(node: Node, width: int) -> float:
    op, source = node.op, node.inputs[0]
    if isinstance(op, Copy | Exact | Reshape | Permute | Expand):  # a pixel shuffle is made of these
        return 0
    if isinstance(op, Concat | Slice):
        return 0 if node.shape[-2:] == source.shape[-2:] else _FAR
    pixel = width / source.shape[-1] if source.shape else _FAR
    if isinstance(op, Conv | ConvTranspose):
        return pixel * max(
            taps // 2 * gap for taps, gap in zip(node.inputs[1].shape[2:], op.dilation, strict=True)
        )
    if isinstance(op, Resize) and not any(axis.align_corners for axis in op.axes):
        return 2 * pixel
    return _FAR
