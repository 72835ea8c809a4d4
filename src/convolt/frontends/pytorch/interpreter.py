"""Runs an exported graph on traced tensors. PyTorch itself computes whatever depends on no input."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from convolt.errors import UsageError
from convolt.frontends.missing import Missing
from convolt.frontends.pytorch.integer_arithmetic import GROWING, ON_INTEGERS
from convolt.frontends.pytorch.integers import converted, in_range_of
from convolt.frontends.pytorch.translations import (
    CONVERTING,
    EXACT_ON_INTEGERS,
    TAKE_ARRAYS,
    TRANSLATIONS,
    name_of,
)
from convolt.frontends.pytorch.weights import ModuleWeights, as_array
from convolt.frontends.pytorch.writing import put_by_mask
from convolt.graph.tensor import Tensor, as_floats, as_tensor

_READ_ONLY_THE_SHAPE = ("empty_like", "full_like", "ones_like", "zeros_like")
_MASKS = (torch.bool, torch.uint8)


class _Untranslatable(Exception):
    """An op, or a form of one, that has no translation."""


class Interpreted(NamedTuple):
    results: list[Any]
    int64_as_floats: list[Tensor]  # each result on the way that may not have fitted in 32 bits


def interpret(exported: Any, arguments: Sequence[Any], weights: ModuleWeights, network: str) -> Interpreted:
    """Traces the graph. It carries on past a missing op, to report them all at once."""
    values = _inputs(exported, arguments)
    missing, int64_as_floats = Missing(), []
    *nodes, output = exported.graph.nodes
    for node in nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(exported.graph_module)
        elif node.op == "call_function":
            try:
                values[node] = _evaluate(node, values, weights)
                if _is_traced(values[node]) and _may_outgrow(node):
                    int64_as_floats.append(_on_floats(node, values, weights))
            except _Untranslatable as error:
                missing.add(str(error), _place(node, network))
                values[node] = _stand_in(node.meta.get("val"))

    results = []
    for spec, node in zip(exported.graph_signature.output_specs, output.args[0], strict=True):
        if spec.kind.name == "USER_OUTPUT":
            results.append(_operand(node, values[node], weights))
        elif spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            change = "a change to the module's state (pass it in and return it)"
            missing.add(change, spec.target.removeprefix("module."))
    missing.raise_if_any(network)
    return Interpreted(results, int64_as_floats)


def _inputs(exported: Any, arguments: Sequence[Any]) -> dict[Any, Any]:
    stored, given = {**exported.state_dict, **exported.constants}, iter(arguments)
    nodes = exported.graph.find_nodes(op="placeholder")
    return {
        node: next(given) if spec.kind.name == "USER_INPUT" else stored[spec.target]
        for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True)
    }


def _evaluate(node: Any, values: dict[Any, Any], weights: ModuleWeights) -> Any:
    name, expected = name_of(node.target), node.meta.get("val")
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem and not node.users:
        return None
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise _Untranslatable(f"{name_of(node.args[0].target)} (its result {args[1]})")
        return args[0][args[1]]
    if name in ("_assert_async", "_assert_tensor_metadata"):
        return None
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and name not in TRANSLATIONS:
        raise _Untranslatable(f"{name} (random numbers)")
    if name in _READ_ONLY_THE_SHAPE:
        args = (torch.zeros(expected.shape, dtype=expected.dtype), *args[1:])
    elif any(_is_traced(values[source]) for source in node.all_input_nodes):
        return _translate(node, values, weights)
    return node.target(*args, **kwargs)


def _translate(node: Any, values: dict[Any, Any], weights: ModuleWeights) -> Any:
    name, expected = name_of(node.target), node.meta.get("val")
    if name not in TRANSLATIONS or not hasattr(node.target, "overloadpacket"):  # as Python's `gt` of sizes
        raise _Untranslatable(name)
    if isinstance(expected, torch.Tensor) and expected.is_complex():
        raise _Untranslatable(f"{name} (on complex numbers)")
    is_integer = isinstance(expected, torch.Tensor) and not expected.is_floating_point()
    translation = _integer_translation(node) if is_integer else TRANSLATIONS[name]
    if name == "index" and _has_mask(node):
        raise _Untranslatable("index (by booleans)")
    if name == "index_put" and _has_mask(node):
        translation = put_by_mask
    try:
        result = translation(*_arguments(node, values, None if name in TAKE_ARRAYS else weights))
        if is_integer and name in GROWING:
            return in_range_of(expected.dtype, result)
        return converted(name, result, expected.dtype, _source_dtypes(node)) if name in CONVERTING else result
    except UsageError as error:
        raise _Untranslatable(f"{name} ({str(error).removeprefix(f'{name}: ')})") from error


def _integer_translation(node: Any) -> Callable[..., Any]:
    name, dtype = name_of(node.target), node.meta["val"].dtype
    if name == "bitwise_not" and dtype in _MASKS:
        return partial(TRANSLATIONS["bitwise_xor"], y=1 if dtype == torch.bool else 255)
    if name in ON_INTEGERS and not any(source.is_floating_point for source in _source_dtypes(node)):
        return ON_INTEGERS[name]
    if name not in EXACT_ON_INTEGERS:  # it works in f32, which would round them
        raise _Untranslatable(f"{name} (on integers or booleans)")
    return TRANSLATIONS[name]


def _arguments(node: Any, values: dict[Any, Any], weights: ModuleWeights | None) -> Sequence[Any]:
    """Returns all the arguments of the op's schema, in order."""
    schema = node.target._schema.arguments[len(node.args) :]
    arguments = [*node.args, *(node.kwargs.get(item.name, item.default_value) for item in schema)]
    return list(torch.fx.node.map_arg(arguments, lambda each: _operand(each, values[each], weights)))


def _source_dtypes(node: Any) -> list[Any]:
    sources = (source.meta.get("val") for source in node.all_input_nodes)
    return [source.dtype for source in sources if torch.is_tensor(source)]


def _has_mask(node: Any) -> bool:
    return any(each.meta["val"].dtype in _MASKS for each in filter(None, node.args[1]))


def _may_outgrow(node: Any) -> bool:
    """Says whether the node computes an int64 that can need more than 32 bits. A count cannot."""
    name, is_int64 = name_of(node.target), getattr(node.meta.get("val"), "dtype", None) == torch.int64
    return (
        is_int64 and name in GROWING and not (name.endswith("sum") and _source_dtypes(node) == [torch.bool])
    )


def _on_floats(node: Any, values: dict[Any, Any], weights: ModuleWeights) -> Tensor:
    """Repeats an op with its first operand as floats, which then do not wrap round."""
    first, *others = (None if each is torch.int64 else each for each in _arguments(node, values, weights))
    name = name_of(node.target)
    repeat: Callable[..., Tensor] = (
        put_by_mask if name == "index_put" and _has_mask(node) else TRANSLATIONS[name]
    )
    return repeat(as_floats(first), *others)


def _is_traced(value: Any) -> bool:
    return any(map(_is_traced, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)


def _operand(node: Any, value: Any, weights: ModuleWeights | None) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return weights.operand(node, value) if weights else as_array(value)


def _stand_in(expected: Any) -> Any:
    """Takes the place of a missing op's result. A length that depends on values becomes 1."""
    if isinstance(expected, list | tuple):
        return [_stand_in(item) for item in expected]
    if not isinstance(expected, torch.Tensor):
        return as_tensor(0.0)
    shape = [size if isinstance(size, int) else 1 for size in expected.shape]
    return as_tensor(0.0 if expected.is_floating_point() else 0).expand(shape)


def _place(node: Any, network: str) -> str:
    """Names the innermost module that ran a node, by its path in the network."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    path = path.partition(".")[2]  # less the wrapper that flattens the results
    return f"{path} ({kind.rpartition('.')[2]})" if path else f"{network}.forward"
