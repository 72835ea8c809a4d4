"""Runs upscalers in ncnn's format, as Real-ESRGAN's and Upscayl's apps ship them.

The graph is run as written. Its weights have no names to detect a network by, and the files differ in
ways that matter: the x2 and x3 compact models are the x4 one followed by a shrink.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from convolt import ops
from convolt.errors import UsageError
from convolt.formats.checkpoint import Layer, StoredTensor
from convolt.formats.dtypes import F32
from convolt.graph.tensor import Tensor, from_file
from convolt.graph.trace import TensorType, trace
from convolt.media.tiling import Geometry
from convolt.models.model import Model, ModelTarget
from convolt.models.tasks.upscaler import Upscaler, geometry_for
from convolt.models.weights import Weights

NAME = "ncnn upscalers"
MAX_SCALE = 16

_PROBE_SIZE = 48  # a multiple of every factor that a graph may shrink its input by
_RESIZE_MODES = {1: "nearest", 2: "bilinear", 3: "bicubic"}
_RESIZE_REACH = {1: 0, 2: 1, 3: 2}
_ARITHMETIC = {0: operator.add, 1: operator.sub, 2: operator.mul, 3: operator.truediv}


def recognises(weights: Weights) -> bool:
    return bool(weights.checkpoint.layers)


def build(weights: Weights, target: ModelTarget) -> Model:
    layers = [_loaded(layer, weights.checkpoint.path) for layer in weights.checkpoint.layers]
    try:
        geometry = _measure(layers)
    except UsageError as error:
        raise weights.error(str(error)) from error
    return Upscaler(_name(layers), lambda x: _run(layers, x)[layers[-1].outputs[0]], geometry, target)


def _loaded(layer: Layer[StoredTensor], path: Path) -> Layer[Tensor]:
    weights = [from_file(stored.read(), stored.read, path) for stored in layer.weights]
    return Layer(layer.kind, layer.name, layer.inputs, layer.outputs, layer.settings, weights)


def _name(layers: Sequence[Layer[Tensor]]) -> str:
    kinds = [layer.kind for layer in layers]
    blocks, others = divmod(kinds.count("Concat"), 12)
    if blocks and not others:
        return f"{blocks}-block RRDBNet"
    return "SRVGG" if "PixelShuffle" in kinds and "Concat" not in kinds else "ncnn network"


def _run(layers: Sequence[Layer[Tensor]], image: Tensor) -> dict[str, Tensor]:
    """Applies the layers to an image, and returns every blob (ncnn's word for a tensor) by name."""
    if layers[0].kind != "Input" or layers[0].inputs:
        raise UsageError("its first layer is not an Input")
    blobs = dict.fromkeys(layers[0].outputs, image)
    for layer in layers[1:]:
        try:
            _require(layer.kind in _KINDS, "only one input is supported")
            kind = _KINDS[layer.kind]
            _require(len(layer.inputs) in kind.inputs, f"it cannot take {len(layer.inputs)} inputs")
            _require(all(name in blobs for name in layer.inputs), "no earlier layer makes its input")
            for key in layer.settings.keys() - kind.settings:
                _require(key >= _FIRST_HINT or not layer.number(key), f"its setting {key} is not supported")
            result = kind.run(layer, *(blobs[name] for name in layer.inputs))
        except UsageError as error:
            raise UsageError(f"{layer}: {error}") from error
        blobs |= dict.fromkeys(layer.outputs, result)
    return blobs


def _measure(layers: Sequence[Layer[Tensor]]) -> Geometry:
    """Traces the graph on a small picture, which checks it and shows each blob's scale."""
    blobs: dict[str, Tensor] = {}

    def probe(image: Tensor) -> Tensor:
        blobs.update(_run(layers, image))
        return image

    trace(probe, [TensorType((1, 3, _PROBE_SIZE, _PROBE_SIZE), F32)])
    scales = {name: Fraction(blob.shape[3], _PROBE_SIZE) for name, blob in blobs.items()}
    output = layers[-1].outputs[0]
    scale = int(scales[output])
    fits = 1 <= scale <= MAX_SCALE and blobs[output].shape == (1, 3, *[scale * _PROBE_SIZE] * 2)
    _require(fits, f"it is no upscaler: [3, 48, 48] becomes {list(blobs[output].shape[1:])}")

    reaches: dict[str, Fraction] = dict.fromkeys(layers[0].outputs, Fraction(0))
    for layer in layers[1:]:
        reach = max(reaches[name] + _own_reach(layer) / scales[name] for name in layer.inputs)
        reaches |= dict.fromkeys(layer.outputs, reach)
    multiple = math.lcm(*(scale.denominator for scale in scales.values()))
    return geometry_for(scale, math.ceil(reaches[output]), multiple)


def _own_reach(layer: Layer[Tensor]) -> int:
    """Returns how far from a pixel the layer reads, in its input's pixels."""
    if layer.kind == "Convolution":
        return layer.integer(1) // 2 * layer.integer(2, 1)
    return _RESIZE_REACH[layer.integer(0)] if layer.kind == "Interp" else 0


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise UsageError(problem)


def _square(layer: Layer[Tensor], keys: Sequence[int], default: int) -> int:
    """Reads a size that ncnn keeps for each axis or side, and refuses a layer where they differ."""
    first = layer.integer(keys[0], default)
    _require(all(layer.integer(key, first) == first for key in keys), "its axes are treated differently")
    return first


def _convolution(layer: Layer[Tensor], x: Tensor) -> Tensor:
    kernel, dilation = _square(layer, (1, 11), 0), _square(layer, (2, 12), 1)
    stride, padding = _square(layer, (3, 13), 1), _square(layer, (4, 14, 15, 16), 0)
    _require(stride == 1 and 2 * padding == (kernel - 1) * dilation, "it changes the picture's size")
    weight, *bias = layer.weights
    shape = (layer.integer(0), x.shape[1], kernel, kernel)
    _require(kernel > 0 and weight.shape[0] == math.prod(shape), f"its weights do not make {list(shape)}")
    y = ops.conv2d(x, weight.reshape(shape), bias[0] if bias else None, 1, padding, dilation)
    match layer.integer(9), layer.settings.get(10, ()):
        case 0, _:
            return y
        case 1, _:
            return ops.relu(y)
        case 2, [slope]:
            return ops.leaky_relu(y, slope)
        case 3, [low, high]:
            return ops.clamp(y, low, high)
        case 4, _:
            return ops.sigmoid(y)
        case 5, _:
            return ops.mish(y)
        case 6, [slope, offset]:
            return _hard_swish(y, slope, offset)
    raise UsageError(f"its activation {layer.integer(9)} is incomplete or not supported")


def _hard_swish(x: Tensor, slope: float, offset: float) -> Tensor:
    return x * ops.clamp(x * slope + offset, 0, 1)


def _eltwise(layer: Layer[Tensor], *terms: Tensor) -> Tensor:
    factors = layer.settings.get(1) or [1.0] * len(terms)
    if layer.integer(0) == 0:
        return functools.reduce(operator.mul, terms)
    _require(
        layer.integer(0) == 1 and len(factors) == len(terms), "only products and weighted sums are supported"
    )
    scaled = (term if factor == 1 else term * factor for term, factor in zip(terms, factors, strict=True))
    return functools.reduce(operator.add, scaled)


def _binary_op(layer: Layer[Tensor], x: Tensor, other: Tensor | None = None) -> Tensor:
    _require(layer.integer(0) in _ARITHMETIC, f"its operation {layer.integer(0)} is not supported")
    _require(bool(layer.integer(1)) == (other is None), "it needs either a scalar or a second input")
    result: Tensor = _ARITHMETIC[layer.integer(0)](x, layer.number(2) if other is None else other)
    return result


def _interp(layer: Layer[Tensor], x: Tensor) -> Tensor:
    factors = layer.number(1, 1), layer.number(2, 1)
    _require(layer.integer(0) in _RESIZE_MODES, f"its filter {layer.integer(0)} is not supported")
    _require(all(1 / MAX_SCALE <= factor <= MAX_SCALE for factor in factors), f"it scales by {factors}")
    return ops.interpolate(x, scale_factor=factors, mode=_RESIZE_MODES[layer.integer(0)])


class _Kind(NamedTuple):
    run: Callable[..., Tensor]
    settings: frozenset[int] | set[int] = frozenset()  # those that `run` reads; any other must be zero
    inputs: range = range(1, 2)


_FIRST_HINT = 30  # settings from here on only help ncnn to plan
_MANY = range(1, 1000)
_KINDS = {
    "BinaryOp": _Kind(_binary_op, {0, 1, 2}, range(1, 3)),
    "Clip": _Kind(lambda layer, x: ops.clamp(x, layer.number(0, -3.4e38), layer.number(1, 3.4e38)), {0, 1}),
    "Concat": _Kind(lambda _, *parts: ops.cat(parts, 1), inputs=_MANY),
    "Convolution": _Kind(_convolution, {0, 1, 2, 3, 4, 5, 6, 9, 10, 11, 12, 13, 14, 15, 16}),
    "Eltwise": _Kind(_eltwise, {0, 1}, _MANY),
    "HardSwish": _Kind(lambda layer, x: _hard_swish(x, layer.number(0, 0.2), layer.number(1, 0.5)), {0, 1}),
    "Interp": _Kind(_interp, {0, 1, 2}),
    "Mish": _Kind(lambda _, x: ops.mish(x)),
    "PixelShuffle": _Kind(lambda layer, x: ops.pixel_shuffle(x, layer.integer(0, 1)), {0}),
    "PReLU": _Kind(lambda layer, x: ops.prelu(x, layer.weights[0]), {0}),
    "ReLU": _Kind(lambda layer, x: ops.leaky_relu(x, layer.number(0)), {0}),
    "Reorg": _Kind(lambda layer, x: ops.pixel_unshuffle(x, layer.integer(0, 1)), {0}),
    "Sigmoid": _Kind(lambda _, x: ops.sigmoid(x)),
    "Split": _Kind(lambda _, x: x),
    "Swish": _Kind(lambda _, x: ops.silu(x)),
}
