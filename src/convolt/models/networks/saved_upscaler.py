"""Makes an upscaler of a saved program, which holds graphs for a few picture sizes only."""

from __future__ import annotations

import math

from convolt.errors import FileError
from convolt.formats.dtypes import F32
from convolt.graph.node import Graph
from convolt.graph.stored.stretching import stretchable
from convolt.graph.tensor import Tensor, node_of
from convolt.graph.trace import TensorType
from convolt.models.model import Model, ModelTarget
from convolt.models.networks import imported_upscaler
from convolt.models.tasks.upscaler import Upscaler, geometry_for
from convolt.runtime.program_file import SavedFunction, SavedGraph, describe

_ALIGNMENT = 8  # of the windows of a network that may work in blocks, as most transformers do in blocks of 8


def build(name: str, saved: SavedFunction, target: ModelTarget) -> Model:
    if saved.precision == "f32":
        target = target._replace(precision=target.precision or "f32")
    usable = [variant for variant in saved.variants if _takes_a_picture(variant)]
    if not usable:
        raise FileError(f"{name} is no upscaler: it takes {describe(saved.variants[0].signature)}")
    graphs = [variant.graph for variant in usable]
    scale = imported_upscaler.scale_of(name, graphs[0])
    if graph_for := stretchable(graphs):
        return imported_upscaler.build(name, lambda x: _applied(graph_for(x.shape[-2:]), x), target)

    by_size = {(graph.inputs[0].shape[2], graph.inputs[0].shape[3]): graph for graph in graphs}
    geometry = geometry_for(scale, imported_upscaler.reach(graphs[0]))
    sides = [side for size in by_size for side in size]
    geometry = geometry._replace(
        multiple=math.gcd(_ALIGNMENT if geometry.fade else 1, *sides), windows=tuple(by_size)
    )
    return Upscaler(name, lambda x: _applied(by_size[x.shape[2], x.shape[3]], x), geometry, target)


def _takes_a_picture(variant: SavedGraph) -> bool:
    match variant.signature:
        case [TensorType(shape=(1, 3, height, width), dtype=dtype)]:
            return bool(dtype == F32 and height and width)
    return False


def _applied(graph: Graph, x: Tensor) -> Tensor:
    return Tensor(graph.outputs_for([node_of(x)])[0])
