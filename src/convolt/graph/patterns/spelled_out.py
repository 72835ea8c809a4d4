"""Joins activations and norms that were written in their parts, as older ONNX files have them.

Such an activation reads its input twice, which keeps it out of the epilogue of the layer before.
"""

from __future__ import annotations

import math

from convolt.graph.definitions.elementwise import elementwise
from convolt.graph.definitions.statistics import Mean, RowNorm
from convolt.graph.node import Node, Stage
from convolt.graph.patterns.matching import factor, is_stage, operands, scalar, unscaled
from convolt.graph.tensor import Tensor, apply, node_of

_ACTIVATIONS = ("silu", "gelu", "hardswish")


def gated_activation(node: Node) -> Node | None:
    """Finds `x * gate(x)`, with any factors."""
    for first, second in operands(node, "mul"):
        (x, own), (gate, gates) = unscaled(first), unscaled(second)
        if found := _activation(x, gate):
            function, multiple = found[0], found[1] * own * gates
            result = elementwise(x, Stage(function))
            return result if _about(multiple, 1) else elementwise(result, Stage("mul", multiple))
    return None


def cancelled_factor(node: Node) -> Node | None:
    """Finds the factor that undoes the one which `gated_activation` left, as GELU's last 0.5 does."""
    (scaled,) = node.inputs
    if (first := scalar(scaled, "mul")) is None or not _about(first * (factor(node) or 0), 1):
        return None
    return scaled.inputs[0] if any(is_stage(scaled.inputs[0], each) for each in _ACTIVATIONS) else None


def _activation(x: Node, gate: Node) -> tuple[str, float] | None:
    """Names the function of which `x * gate` is a multiple, and gives that multiple."""
    if is_stage(gate, "sigmoid") and gate.inputs[0] is x:
        return "silu", 1.0
    if scalar(gate, "add") == 1 and is_stage(erf := gate.inputs[0], "erf"):
        source, slope = unscaled(erf.inputs[0])
        return ("gelu", 2.0) if source is x and _about(slope, math.sqrt(0.5)) else None
    if (top := scalar(gate, "min")) and scalar(floored := gate.inputs[0], "max") == 0:
        shift = scalar(floored.inputs[0], "add")
        source, slope = unscaled(floored.inputs[0].inputs[0]) if shift else (gate, 0)
        if source is x and slope > 0 and _about(shift or 0, 3 * slope) and _about(top, 6 * slope):
            return "hardswish", top
    return None


def norm(node: Node) -> Node | None:
    """Finds `x / sqrt(mean(x * x) + eps)` along one axis, where `x` may have had its mean taken away."""
    if is_stage(node, "div") and len(node.sources) == 2:
        x, root = node.sources
        return _norm(x, root)
    for x, inverse in operands(node, "mul"):
        if scalar(inverse, "rdiv") == 1:
            return _norm(x, inverse.inputs[0])
    return None


def _norm(x: Node, root: Node) -> Node | None:
    eps = scalar(root.inputs[0], "add") if is_stage(root, "sqrt") else None
    if eps is None or eps <= 0:
        return None
    mean = root.inputs[0].inputs[0]
    if (
        not isinstance(mean.op, Mean)
        or len(mean.op.axes) > 1
        or not is_stage(square := mean.inputs[0], "mul")
    ):
        return None
    source = _before_centring(x, mean.op)
    # The difference may be written out again for the square.
    same = [
        each is x or (source is not None and _before_centring(each, mean.op) is source)
        for each in square.sources
    ]
    if same != [True, True]:
        return None
    (axis,) = mean.op.axes
    order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
    rows = apply(RowNorm(source is not None, eps), Tensor(source or x).permute(order))
    return node_of(rows.permute([order.index(each) for each in range(len(order))]))


def _before_centring(node: Node, mean: Mean) -> Node | None:
    if not is_stage(node, "sub") or len(node.sources) != 2:
        return None
    x, taken = node.sources
    return x if taken.op == mean and taken.inputs[0] is x else None


def _about(value: float, wanted: float) -> bool:
    """Allows for a constant that was rounded to f32."""
    return math.isclose(value, wanted, rel_tol=2e-7)
