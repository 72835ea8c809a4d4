"""Reads ONNX's nodes through its package: their attributes, types, definitions and constant results."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convolt.frontends.onnx.values import (
    Refused,
    Value,
    refuse_unless,
)


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def constants_of(graph: Any) -> dict[str, Value]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


@functools.cache
def schema_of(op: str, opset: int, domain: str) -> Any:
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


def is_defined_by_others(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def bound(node: Any, given: Mapping[str, Any], absent: set[str]) -> Any:
    """Returns a function's node with its caller's attributes, and without the inputs that were left out."""
    made = helper.make_node(
        node.op_type, ["" if name in absent else name for name in node.input], node.output
    )
    made.domain = node.domain
    for attribute in node.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            (copy := made.attribute.add()).CopyFrom(source)
            copy.name = attribute.name
            if copy.HasField("g"):
                nodes = [bound(each, given, absent) for each in copy.g.node]
                del copy.g.node[:]
                copy.g.node.extend(nodes)
    return made


def attributes_of(node: Any, schema: Any) -> dict[str, Any]:
    def text(value: Any) -> Any:
        return (
            value.decode()
            if isinstance(value, bytes)
            else list(map(text, value))
            if isinstance(value, list)
            else value
        )

    given = (*(each.default_value for each in schema.attributes.values()), *node.attribute)
    return {each.name: text(helper.get_attribute_value(each)) for each in given if each.type}


def has_subgraph(node: Any) -> bool:
    return any(attribute.HasField("g") for attribute in node.attribute)


def computed(node: Any, operands: Sequence[Any], opsets: Mapping[str, int]) -> list[Value]:
    """Computes a node of known operands, such as shapes and weights, with the package's own NumPy code."""
    from onnx.reference import ReferenceEvaluator

    known = {name: value for name, value in zip(node.input, operands, strict=True) if name}
    wanted, version = list(filter(None, node.output)), [helper.make_opsetid("", opsets[""])]
    function = helper.make_function("", "", list(known), wanted, [node], version)
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(function).run(None, known, attributes={})
    except Exception as error:  # it raises all kinds
        raise Refused(f"of constants: {error}".partition("\n")[0]) from error
    refuse_unless(all(isinstance(each, np.ndarray | np.generic) for each in results), "that gives no tensor")
    remaining = iter(results)
    return [np.asarray(next(remaining)) if name else np.zeros(0) for name in node.output]


def _types(operands: Sequence[Value | None]) -> list[Any]:
    return [
        onnx.TypeProto()
        if each is None
        else helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for each in operands
    ]


def result_types(node: Any, schema: Any, operands: Sequence[Value | None]) -> list[Any]:
    """Returns NumPy's type for each result, or None for one that is not wanted."""
    given = {name: each for name, each in zip(node.input, _types(operands), strict=True) if name}
    for each in given.values():
        each.tensor_type.ClearField("shape")
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, given)
        return [
            helper.tensor_dtype_to_np_dtype(found[name].tensor_type.elem_type) if name else None
            for name in node.output
        ]
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, KeyError) as error:
        raise Refused(str(error).partition("\n")[0]) from error


def definition(node: Any, schema: Any, operands: Sequence[Value | None], opset: int) -> Any:
    """Returns the function by which ONNX defines an op in terms of others."""
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [each.SerializeToString() for each in _types(operands)]
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    refuse_unless(body, "in this form")
    return onnx.FunctionProto.FromString(body)
