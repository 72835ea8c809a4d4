"""Lists the layers that the cost model is fitted to: those of the profiled networks, and ggml's cases.

The random layers and the drawn networks must stay out, as they show whether the fit carries over.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from sections.pipelines import graph_of
from sections.single_ops import built_in

from convolt.backends.base import Precision
from convolt.formats.dtypes import F16, F32, DType, dtype_named
from convolt.graph.definitions.convolution import Conv
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.layout import choose_layouts
from convolt.graph.lowering import lower
from convolt.graph.node import Op, Stage
from convolt.graph.step import Step
from convolt.graph.view import Role, View, dense_strides

# Batch, side of the input, inputs, outputs, taps and stride. No outputs stands for a depthwise layer.
_CONVOLUTIONS = """
    64,56,64,256,1,1 64,56,256,64,1,1 64,28,128,512,1,1 64,28,512,128,1,1 64,14,256,1024,1,1
    64,7,512,2048,1,1 64,7,2048,512,1,1 64,56,256,512,1,2 64,56,64,64,3,1 64,28,128,128,3,1 64,14,256,256,3,1
    64,7,512,512,3,1 64,28,256,256,3,2 64,14,512,512,3,2 16,224,3,64,7,2 16,224,3,32,3,2 16,224,3,96,4,4
    1,56,64,256,1,1 1,28,512,128,1,1 1,14,1024,256,1,1 1,7,2048,512,1,1 1,7,512,2048,1,1 1,56,64,64,3,1
    1,28,128,128,3,1 1,14,256,256,3,1 1,7,512,512,3,1 1,28,40,240,1,1 1,7,960,160,1,1 64,14,1024,256,1,1
    16,112,16,96,1,1 16,112,32,16,1,1 16,56,24,144,1,1 16,56,144,24,1,1 16,14,112,672,1,1 16,7,1152,192,1,1
    16,28,192,384,2,2 1,256,96,32,3,1 1,256,192,64,3,1 1,512,64,64,3,1 1,256,256,256,3,1 1,64,512,512,3,1
    2,64,320,320,3,1 2,32,640,640,3,1 2,16,1280,1280,3,1 2,8,1280,1280,3,1 2,64,320,320,1,1 2,32,1920,640,1,1
    16,56,96,0,7,1 16,14,384,0,7,1 16,112,32,0,3,1 16,112,96,0,3,2 16,28,240,0,5,1 16,56,144,0,5,2
    16,7,1152,0,5,1 16,14,480,0,3,1 1,56,72,0,3,1 1,28,240,0,3,2 1,14,672,0,5,2 1,7,960,0,5,1
"""
# Rows, terms and columns.
_PRODUCTS = """
    50176,96,384 50176,384,96 12544,192,768 3136,384,1536 3136,1536,384 3136,384,384 784,768,3072 784,3072,768
    8192,320,320 8192,320,2560 8192,1280,320 2048,640,640 2048,640,5120 2048,2560,640 512,1280,1280
    512,1280,10240 512,5120,1280 128,1280,10240 154,768,640 4096,1152,1152 4096,1152,4304 4096,4304,1152
    16,1280,1000 16,1152,48 16,48,1152 1,120,32 1,240,960 2,1280,1280
"""
_QUANTISED_PRODUCTS = "128,4096,4096 512,4096,4096 1024,4096,4096 4096,4096,4096 512,14336,4096"
_CHANNELS_LAST = (0, 2, 3, 1)


class Layer(NamedTuple):
    name: str
    step: Step[Op]
    precision: Precision = "f16"


def layers() -> Iterator[Layer]:
    for sizes in _CONVOLUTIONS.split():
        yield Layer(f"convolution {sizes}", _convolution(*map(int, sizes.split(","))))
    for sizes in _PRODUCTS.split():
        yield Layer(f"product {sizes}", _product(F16, F16, *map(int, sizes.split(","))))
    for sizes in _QUANTISED_PRODUCTS.split():
        yield Layer(f"q4_K product {sizes}", _product(F32, dtype_named("q4_K"), *map(int, sizes.split(","))))
    for case in built_in("CONV_2D"):
        graph = graph_of(case)
        ((_, step),) = lower(graph, choose_layouts(graph, set()), lambda _: None).steps
        yield Layer(str(case), step)


def _constant(dtype: DType, *shape: int) -> View:
    return View.fresh(dtype, shape, role=Role.CONSTANT)


def _convolution(batch: int, side: int, inputs: int, outputs: int, taps: int, stride: int) -> Step[Op]:
    def pixels(channels: int, edge: int) -> View:
        shape = (batch, channels, edge, edge)
        if channels == 3:  # a picture
            return View.fresh(F32, shape)
        return View.fresh(F16, shape, dense_strides(shape, _CHANNELS_LAST))

    groups, padding = 1 if outputs else inputs, taps // 2 * (taps % 2)
    output = pixels(outputs or inputs, math.ceil(side / stride))
    op = Conv(stride=(stride,) * 2, padding=((padding, padding),) * 2, dilation=(1, 1), groups=groups)
    weight = _constant(F16, output.shape[1], inputs // groups, taps, taps)
    epilogue = (
        Stage("add", _constant(F32, output.shape[1], 1, 1).broadcast(output.shape)),
        Stage[View]("relu"),
    )
    return Step(op, (pixels(inputs, side), weight), output, epilogue)


def _product(dtype: DType, weight_type: DType, rows: int, terms: int, columns: int) -> Step[Op]:
    output = View.fresh(dtype, (rows, columns))
    operands = View.fresh(dtype, (rows, terms)), _constant(weight_type, columns, terms)
    return Step(MatMul(), operands, output, (Stage("add", _constant(F32, columns).broadcast(output.shape)),))
