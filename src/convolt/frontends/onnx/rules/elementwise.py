"""Rules for arithmetic, logic, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from convolt import ops
from convolt.frontends.composites import exact, functions
from convolt.frontends.onnx.rules.table import NodeCall, rule
from convolt.frontends.onnx.values import refuse_unless, require_traceable
from convolt.graph.tensor import Tensor, as_floats, pointwise

_OF_ONE: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": exact.absolute,
    "Acos": functions.acos,
    "Asin": functions.asin,
    "Atan": functions.atan,
    "BitwiseNot": lambda x: exact.exact("xor", x, -1),
    "Ceil": exact.ceil,
    "Cos": ops.cos,
    "Cosh": functions.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": functions.expm1,
    "Floor": exact.floor,
    "HardSwish": ops.hardswish,
    "Identity": lambda x: x,
    "IsNaN": exact.is_nan,
    "Log": functions.log,
    "Log1p": functions.log1p,
    "Mish": ops.mish,
    "Neg": exact.negative,
    "Not": exact.negation,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: exact.maximum(x, 0) if x.dtype == "i32" else ops.relu(x),
    "Round": exact.round_to_even,
    "Sigmoid": ops.sigmoid,
    "Sign": exact.sign,
    "Sin": ops.sin,
    "Sinh": functions.sinh,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Tan": functions.tan,
    "Tanh": ops.tanh,
}
_OF_SEVERAL: dict[str, exact.Pairwise] = {
    "Add": exact.add,
    "Div": exact.divide,
    "Equal": exact.equal,
    "Greater": lambda x, y: exact.less(y, x),
    "GreaterOrEqual": lambda x, y: exact.less_equal(y, x),
    "Less": exact.less,
    "LessOrEqual": exact.less_equal,
    "Max": exact.maximum,
    "Min": exact.minimum,
    "Mul": exact.multiply,
    "PRelu": lambda x, slope: pointwise("prelu", x, slope),
    "Sub": exact.subtract,
    "Sum": exact.add,
    **{
        prefix + name: functools.partial(exact.exact, name.lower())
        for name in ("And", "Or", "Xor")
        for prefix in ("", "Bitwise")
    },
}


@rule(*_OF_ONE)
def _of_one(call: NodeCall) -> Tensor:
    return _OF_ONE[call.op](call.tensor())


@rule(*_OF_SEVERAL)
def _of_several(call: NodeCall) -> Tensor:
    if call.op in ("Add", "Sub", "Mul", "Div"):
        return _OF_SEVERAL[call.op](call.term(0), call.term(1))
    return functools.reduce(_OF_SEVERAL[call.op], call.tensors())


@rule("Mean")
def _mean(call: NodeCall) -> Tensor:
    return functools.reduce(exact.add, terms := call.tensors()) / len(terms)


@rule("Pow")
def _pow(call: NodeCall) -> Tensor:
    x, exponent = call.tensor(), call.operand(1)
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= x.ndim:
        return x ** float(exponent.item())
    return pointwise("pow", x, exponent)


@rule("Mod")
def _mod(call: NodeCall) -> Tensor:
    return functions.remainder(call.tensor(), call.tensor(1), has_divisors_sign=not call["fmod"])


@rule("BitShift")
def _bit_shift(call: NodeCall) -> Tensor:
    x, bits, is_left = call.tensor(), call.tensor(1), call["direction"] == "LEFT"
    refuse_unless(call.dtype(0) != np.int64, "on int64")
    is_within = exact.exact("and", exact.less_equal(0, bits), exact.less(bits, 32))
    if is_left:
        return exact.where(is_within, exact.exact("shift_left", x, bits), 0)
    return exact.exact("shift_right", x, exact.where(is_within, bits, 31))


@rule("Where")
def _where(call: NodeCall) -> Tensor:
    return exact.where(*call.tensors())


@rule("IsInf")
def _is_inf(call: NodeCall) -> Tensor:
    above = exact.equal(call.tensor(), math.inf if call["detect_positive"] else math.nan)
    return exact.exact(
        "or", above, exact.equal(call.tensor(), -math.inf if call["detect_negative"] else math.nan)
    )


@rule("Clip")
def _clip(call: NodeCall) -> Tensor:
    x = call.tensor()
    for slot, name, limited in (1, "min", exact.maximum), (2, "max", exact.minimum):
        if (bound := call.term(slot) if call.has(slot) else call[name]) is not None:
            x = limited(x, bound)
    return x


@rule("LeakyRelu")
def _leaky_relu(call: NodeCall) -> Tensor:
    return ops.leaky_relu(call.tensor(), call["alpha"])


@rule("Elu")
def _elu(call: NodeCall) -> Tensor:
    return ops.elu(call.tensor(), call["alpha"])


@rule("HardSigmoid")
def _hard_sigmoid(call: NodeCall) -> Tensor:
    return ops.clamp(call.tensor() * call["alpha"] + call["beta"], 0, 1)


@rule("Gelu")
def _gelu(call: NodeCall) -> Tensor:
    return ops.gelu(call.tensor(), call["approximate"])


@rule("Dropout")
def _dropout(call: NodeCall) -> list[Tensor]:
    refuse_unless(not (call.has(2) and call.array(2)), "in training")
    return [call.tensor(), exact.equal(0, 0).expand(call.tensor().shape)]


@rule("Cast", "CastLike")
def _cast(call: NodeCall) -> Tensor:
    x, wanted = (
        call.tensor(),
        call.dtype(1) if call.op == "CastLike" else tensor_dtype_to_np_dtype(call["to"]),
    )
    require_traceable(wanted)
    if wanted == call.dtype(0):
        return x
    if wanted == np.bool_:
        return exact.truth(x)
    if wanted.kind != "f":
        return x if x.dtype == "i32" else ops.cast(x, "i32")
    return ops.cast(x, "f16") if wanted == np.float16 else as_floats(x)
