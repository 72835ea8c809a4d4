"""Rules for arithmetic, activations and gated units."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from convolt import ops
from convolt.frontends.ggml.translation.alignment import elementwise
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.rules import Call, rule
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.definitions.elementwise import SWAPPED, Copy
from convolt.graph.node import MAX_STAGES
from convolt.graph.tensor import Tensor, pointwise

Function = Callable[[Tensor], Tensor]


def _quick_gelu(x: Tensor) -> Tensor:
    """This is x·sigmoid(1.702x), written to read x once so that it fuses."""
    return ops.silu(x * 1.702) / 1.702


_ACTIVATIONS: dict[str, Function] = {
    "ABS": ops.abs,
    "ELU": ops.elu,
    "EXP": ops.exp,
    "EXPM1": lambda x: ops.exp(x) - 1,
    "GELU": partial(ops.gelu, approximate="tanh"),
    "GELU_ERF": ops.gelu,
    "GELU_QUICK": _quick_gelu,
    "HARDSIGMOID": ops.hardsigmoid,
    "HARDSWISH": ops.hardswish,
    "NEG": operator.neg,
    "RELU": ops.relu,
    "SGN": lambda x: pointwise("reaches", x, 0) - pointwise("reaches", -x, 0),
    "SIGMOID": ops.sigmoid,
    "SILU": ops.silu,
    "SOFTPLUS": ops.softplus,
    "STEP": lambda x: 1 - pointwise("reaches", -x, 0),
    "TANH": ops.tanh,
}
_FUNCTIONS: dict[str, Function] = {
    "COS": ops.cos,
    "LOG": ops.log,
    "SIN": ops.sin,
    "SQR": lambda x: x * x,
    "SQRT": ops.sqrt,
}
_ARITHMETIC = {"ADD": "add", "ADD1": "add", "DIV": "div", "MUL": "mul", "SUB": "sub"}
_GATES = {
    "GEGLU": "GELU",
    "GEGLU_ERF": "GELU_ERF",
    "GEGLU_QUICK": "GELU_QUICK",
    "REGLU": "RELU",
    "SWIGLU": "SILU",
}


@rule(*_ACTIVATIONS, parameters="4x")  # the first parameter is the op's own number
def _activation(call: Call) -> Strided:
    return elementwise(_ACTIVATIONS[call.node.op], call.floats(0))


@rule(*_FUNCTIONS)
def _function(call: Call) -> Strided:
    return elementwise(_FUNCTIONS[call.node.op], call.floats(0))


@rule("LEAKY_RELU", parameters="f")
def _leaky_relu(call: Call, slope: float) -> Strided:
    return elementwise(lambda x: ops.leaky_relu(x, slope), call.floats(0))


@rule("CLAMP", parameters="ff")
def _clamp(call: Call, least: float, most: float) -> Strided:
    return elementwise(lambda x: ops.maximum(ops.minimum(x, most), least), call.floats(0))


@rule("SCALE", parameters="ff")
def _scale(call: Call, scale: float, bias: float) -> Strided:
    value = call.floats(0)
    if scale != 1:
        value = elementwise(lambda x: x * scale, value)
    return elementwise(lambda x: x + bias, value) if bias else value


@rule(*_ARITHMETIC, operands=2)
def _arithmetic(call: Call) -> Strided:
    operands = [call.floats(slot).tiled(call.shape) for slot in (0, 1)]
    decline_unless(all(each.shape == call.shape for each in operands), "its operands do not broadcast")
    function = _ARITHMETIC[call.node.op]
    # The later of two operands is the likelier to have no other reader.
    first, second = ((*_fitness(operands[slot]), call.written_at(slot)) for slot in (0, 1))
    if second > first:
        function, operands = SWAPPED[function], operands[::-1]
    return elementwise(partial(pointwise, function), *operands)


def _fitness(operand: Strided) -> tuple[bool, int, bool]:
    """Ranks an operand by how likely its node is to take the op into its own kernel."""
    node = operand.node
    for _ in range(MAX_STAGES):
        node = node.inputs[0] if isinstance(node.op, Copy) else node
    return operand.is_whole, math.prod(operand.unrepeated().shape), node.op.is_contraction


@rule(*_GATES, operands=2, parameters="4xi")
def _gated_unit(call: Call, is_swapped: int) -> Strided:
    activation = _ACTIVATIONS[_GATES[call.node.op]]
    return elementwise(lambda gate, x: activation(gate) * x, *_halves(call, is_swapped))


@rule("SWIGLU_OAI", operands=2, parameters="4xiff")
def _limited_swiglu(call: Call, is_swapped: int, alpha: float, limit: float) -> Strided:
    def unit(gate: Tensor, x: Tensor) -> Tensor:
        gate = ops.minimum(gate, limit)
        return gate * ops.sigmoid(gate * alpha) * (ops.clamp(x, -limit, limit) + 1)

    return elementwise(unit, *_halves(call, is_swapped))


def _halves(call: Call, is_swapped: int) -> list[Strided]:
    """The gate and what it scales: two operands, or the two halves of each row of one."""
    if call.has(1):
        return [call.floats(0), call.floats(1)]
    width = call.shape[-1]
    return [call.floats(0).sliced(3, start, width) for start in ((width, 0) if is_swapped else (0, width))]
