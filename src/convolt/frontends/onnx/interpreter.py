"""Goes through an ONNX graph's nodes, and traces those whose operands are not known beforehand."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

import convolt.frontends.onnx.rules  # noqa: F401
from convolt.errors import UsageError
from convolt.frontends.composites.exact import wrapped
from convolt.frontends.missing import Missing
from convolt.frontends.onnx.nodes import (
    attributes_of,
    bound,
    computed,
    constants_of,
    definition,
    domain_of,
    has_subgraph,
    is_defined_by_others,
    result_types,
    schema_of,
)
from convolt.frontends.onnx.rules.table import RULES, NodeCall
from convolt.frontends.onnx.values import (
    NeedsValues,
    Refused,
    Traced,
    Value,
    refuse_unless,
    require_traceable,
)
from convolt.graph.tensor import Tensor, as_floats
from convolt.input_limits import NESTING

OLDEST_OPSET = 7  # earlier ones broadcast by other rules
OF_SHAPES = ("Shape", "Size")
# These make a tensor out of sizes, so their operands must be known.
FROM_SIZES = ("ConstantOfShape", "Range", "BlackmanWindow", "HammingWindow", "HannWindow")
_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)

# An int64 is held in 32 bits. These can pass that, with so many of their first operands as values.
_GROWING = {"Add": 2, "Sub": 2, "Mul": 2} | dict.fromkeys(
    ["Abs", "Neg", "CumSum", "CumProd", "Cast", "CastLike", "ScatterElements", "ScatterND"]
    + [f"Reduce{name}" for name in ("Sum", "Prod", "L1", "SumSquare")],
    1,
)

Scope = MutableMapping[str, Value]


class Interpreter:
    """It carries on past what it refuses, and leaves that in `missing`, so that all is reported at once."""

    def __init__(self, model: Any, can_know: Callable[[frozenset[int]], bool]) -> None:
        self.missing = Missing()
        self._can_know = can_know  # says whether the model's inputs at some positions may be made static
        self._functions = {(domain_of(each), each.name): each for each in model.functions}
        self._depth = 0
        self.int64_as_floats: list[Tensor] = []  # each result that may not have fitted

    def run(self, nodes: Iterable[Any], scope: Scope, opsets: Mapping[str, int], place: str = "") -> None:
        """Adds the nodes' results to the scope. What follows from a refused node is left out."""
        for node in nodes:
            if any(name and name not in scope for name in node.input):
                continue
            here = place or node.name or next(iter(node.output), node.op_type)
            try:
                results = self._results(node, scope, opsets, here)
            except NeedsValues as error:
                if self._can_know(error.positions):
                    raise
                self.missing.add(f"{node.op_type} (with sizes that depend on data)", here)
            except (Refused, UsageError) as error:
                self.missing.add(f"{node.op_type} ({error})" if str(error) else node.op_type, here)
            else:
                scope.update(
                    {name: v for name, v in zip(node.output, results, strict=False) if v is not None}
                )

    def _results(
        self, node: Any, scope: Scope, opsets: Mapping[str, int], place: str
    ) -> Sequence[Value | None]:
        op, domain = node.op_type, domain_of(node)
        operands = [scope[name] if name else None for name in node.input]
        if function := self._functions.get((domain, op)):
            return self._call(function, node, operands, opsets, place)
        schema = schema_of(op, opsets.get(domain, 0), domain)
        refuse_unless(schema and not domain, "")
        attributes = attributes_of(node, schema)
        call = NodeCall(op, opsets[""], operands, attributes, len(node.output))
        if op == "If":
            return self._branch(
                attributes["then_branch" if call.array(0) else "else_branch"], scope, opsets, place
            )
        if op in OF_SHAPES and (x := operands[0]) is not None:
            shape = np.array(x.shape[attributes.get("start") : attributes.get("end")], np.int64)
            return [shape if op == "Shape" else np.array(shape.prod())]
        if op == "CastLike" and operands[1] is not None:  # which reads only its type
            operands[1] = np.zeros(0, operands[1].dtype)
        inputs = frozenset[int]().union(*(each.inputs for each in operands if isinstance(each, Traced)))
        if not inputs and op not in _RANDOM and not has_subgraph(node):
            return computed(node, operands, opsets)
        if op in FROM_SIZES:
            raise NeedsValues(inputs)
        if op in RULES:
            made, dtypes = RULES[op](call), result_types(node, schema, operands)
            if op in _GROWING and dtypes[0] == np.int64:
                self._watch(call, operands, attributes)
            return _typed(made, dtypes, inputs)
        refuse_unless(is_defined_by_others(schema) and op not in _RANDOM, "")
        return self._call(
            definition(node, schema, operands, opsets[""]), node, operands, opsets, place, schema
        )

    def _watch(self, call: NodeCall, operands: Sequence[Value | None], attributes: Mapping[str, Any]) -> None:
        """Repeats the node on floats, whose size shows whether its integers wrapped round."""
        if call.op.startswith("Cast"):
            if call.dtype(0).kind != "f":
                return
            floats: Any = call.tensor()
        else:
            count = _GROWING[call.op]
            given = [Traced(as_floats(call.tensor(at)), np.dtype("f4"), frozenset()) for at in range(count)]
            floats = RULES[call.op](NodeCall(call.op, call.opset, [*given, *operands[count:]], attributes, 1))
        self.int64_as_floats.append(floats)

    def _branch(self, graph: Any, scope: Scope, opsets: Mapping[str, int], place: str) -> list[Value | None]:
        self.run(graph.node, inner := ChainMap(constants_of(graph), scope), opsets, place)
        return [inner.get(output.name) for output in graph.output]

    def _call(
        self,
        function: Any,
        node: Any,
        operands: Sequence[Value | None],
        opsets: Mapping[str, int],
        place: str,
        schema: Any = None,
    ) -> list[Value | None]:
        refuse_unless(self._depth < NESTING.most, "that calls itself")
        defaults = (
            [each.default_value for each in schema.attributes.values()]
            if schema
            else function.attribute_proto
        )
        given = {each.name: each for each in (*defaults, *node.attribute) if each.type}
        scope = {
            name: value for name, value in zip(function.input, operands, strict=False) if value is not None
        }
        absent = set(function.input) - scope.keys()
        inner = {**opsets, **{domain_of(each): each.version for each in function.opset_import}}
        self._depth += 1
        try:
            self.run((bound(each, given, absent) for each in function.node), scope, inner, place)
        finally:
            self._depth -= 1
        return list(map(scope.get, function.output))


def _typed(
    made: Tensor | Sequence[Tensor], dtypes: Sequence[Any], inputs: frozenset[int]
) -> list[Value | None]:
    tensors, results = [made] if isinstance(made, Tensor) else made, list[Value | None]()
    for at, dtype in enumerate(dtypes):
        if dtype is None:
            results.append(None)
            continue
        refuse_unless(at < len(tensors), f"with its result {at}")
        require_traceable(dtype)
        refuse_unless(
            (tensors[at].dtype == "i32") == (dtype.kind != "f"), f"on {dtype}"
        )  # f32 would round them
        results.append(
            Traced(wrapped(tensors[at], dtype) if dtype.kind in "iu" else tensors[at], dtype, inputs)
        )
    return results
