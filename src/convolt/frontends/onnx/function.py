"""An ONNX model as a function over `convolt.ops`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from convolt.errors import FileError, UnsupportedError, UsageError
from convolt.frontends.int64_watch import peak
from convolt.frontends.missing import Missing
from convolt.frontends.onnx.interpreter import FROM_SIZES, OF_SHAPES, OLDEST_OPSET, Interpreter
from convolt.frontends.onnx.nodes import constants_of, domain_of, is_defined_by_others, schema_of
from convolt.frontends.onnx.rules.table import RULES
from convolt.frontends.onnx.values import Refused, Traced, Value, require_traceable
from convolt.graph.tensor import Tensor, as_floats, as_tensor

_MOST_STATIC_VALUES = 64  # in an input that decides a shape. A larger one is data.


def as_static(value: Any) -> str:
    """Spells an array's values as a static argument, for which a program keeps a plan."""
    array = np.asarray(value)
    return json.dumps([array.shape, array.ravel().tolist()])


class OnnxFunction:
    """Takes a tensor for each input, or its values from `as_static` where those decide a shape."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self._opsets = {domain_of(each): each.version for each in model.opset_import}
        if (opset := self._opsets.setdefault("", OLDEST_OPSET)) < OLDEST_OPSET:
            raise UnsupportedError(f"{name} has opset {opset}, and convolt reads {OLDEST_OPSET} and later")
        try:
            self._constants = constants_of(model.graph)
        except (TypeError, ValueError, KeyError) as error:
            raise FileError(f"cannot read {name}: a weight is damaged ({error})") from error
        del model.graph.initializer[:]
        self._inputs = [each for each in model.graph.input if each.name not in self._constants]
        self._refuse_unknown_ops()
        self.result_types = [self._dtype(each) for each in model.graph.output]
        for each in self._inputs:
            self._dtype(each)

    def __call__(self, *arguments: Any) -> Tensor | tuple[Tensor, ...]:
        results = self._traced(arguments)[0]
        return results[0] if len(results) == 1 else results

    def watched(self, *arguments: Any) -> tuple[Tensor, ...]:
        results, int64_as_floats = self._traced(arguments)
        return *results, peak(int64_as_floats)

    def _traced(self, arguments: Sequence[Any]) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        if len(arguments) != len(self._inputs):
            names = ", ".join(each.name for each in self._inputs)
            raise UsageError(f"{self._name} takes {len(self._inputs)} inputs ({names}), not {len(arguments)}")
        given = [self._value(at, argument) for at, argument in enumerate(arguments)]

        def can_know(positions: frozenset[int]) -> bool:
            return all(math.prod(given[at].shape) <= _MOST_STATIC_VALUES for at in positions)

        scope = self._constants | {each.name: value for each, value in zip(self._inputs, given, strict=True)}
        interpreter = Interpreter(self._model, can_know)
        interpreter.run(self._model.graph.node, scope, self._opsets)
        interpreter.missing.raise_if_any(self._name)
        if absent := [each.name for each in self._model.graph.output if each.name not in scope]:
            raise FileError(f"cannot read {self._name}: nothing computes its output {absent[0]!r}")
        values = [scope[each.name] for each in self._model.graph.output]
        results = tuple(value.tensor if isinstance(value, Traced) else as_tensor(value) for value in values)
        return results, interpreter.int64_as_floats

    def _value(self, at: int, argument: Any) -> Value:
        declared, dtype = self._inputs[at], self._dtype(self._inputs[at])
        if isinstance(argument, str):
            shape, values = json.loads(argument)
            return np.array(values, dtype).reshape(shape)
        self._check_shape(declared, argument.shape)
        if dtype.kind != "f" and argument.dtype != "i32":
            raise UsageError(f"the input {declared.name!r} of {self._name} is {dtype}, not floats")
        return Traced(as_floats(argument) if dtype.kind == "f" else argument, dtype, frozenset({at}))

    def _check_shape(self, declared: Any, shape: Sequence[int]) -> None:
        if declared.type.tensor_type.HasField("shape"):
            axes = declared.type.tensor_type.shape.dim
            sizes = [axis.dim_value if axis.dim_value > 0 else axis.dim_param or "?" for axis in axes]
            pairs = zip(sizes, shape, strict=False)
            if len(sizes) != len(shape) or any(isinstance(size, int) and size != got for size, got in pairs):
                wanted = ", ".join(map(str, sizes))
                raise UsageError(
                    f"the input {declared.name!r} of {self._name} is [{wanted}], not {list(shape)}"
                )

    def _dtype(self, declared: Any) -> np.dtype[Any]:
        if not (code := declared.type.tensor_type.elem_type):
            raise UnsupportedError(f"{declared.name!r} of {self._name} is no tensor of a stated type")
        try:
            require_traceable(dtype := helper.tensor_dtype_to_np_dtype(code))
        except (Refused, KeyError) as error:
            raise UnsupportedError(
                f"{self._name} works {error} in {declared.name!r}, which convolt lacks"
            ) from None
        return np.dtype(dtype)

    def _refuse_unknown_ops(self) -> None:
        """Lists, before any shape is known, the ops that would have to run and have no translation."""
        missing, known = Missing(), {"", *self._constants}
        functions = {(domain_of(each), each.name) for each in self._model.functions}
        for node in self._model.graph.node:
            op, domain = node.op_type, domain_of(node)
            schema = None if domain else schema_of(op, self._opsets[""], "")
            if schema and (op in (*OF_SHAPES, *FROM_SIZES) or known.issuperset(node.input)):
                known.update(node.output)
            elif (domain, op) not in functions and not (
                schema and (op in (*RULES, "If") or is_defined_by_others(schema))
            ):
                missing.add(f"{domain}.{op}".lstrip("."), node.name or next(iter(node.output), op))
        missing.raise_if_any(self._name)
