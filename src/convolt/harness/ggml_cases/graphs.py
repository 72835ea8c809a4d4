"""Turns a case into one of our graphs."""

from __future__ import annotations

from dataclasses import replace

from convolt import ops
from convolt.graph.definitions.leaves import constant
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Graph
from convolt.graph.tensor import Tensor
from convolt.graph.trace import TensorType, trace
from convolt.harness.ggml_cases.case import Case, Data


def case_graph(case: Case, weights: Data | None = None) -> Graph:
    """Traces a case. The allocations in `weights` become constants, and the others inputs, in order."""
    weights = weights or {}
    inputs = [each for each in case.allocations() if each.name not in weights]
    result = case.result()

    def compute(*given: Tensor) -> Tensor:
        tensors = dict(zip(inputs, given, strict=True))
        for each in case.allocations():
            if each.name in weights:
                tensors[each] = Tensor(constant(HostBytes.owning(weights[each.name]), each.shape, each.dtype))
        read = [operand for operand in case.operands() if operand.allocation in tensors]
        views = [tensors[operand.allocation][operand.window].permute(operand.axes) for operand in read]
        return case.build(ops, views).reshape(result.shape)

    graph = trace(compute, [TensorType(each.shape, each.dtype) for each in inputs]).graph
    return graph if result.is_dense else replace(graph, output_strides={0: result.strides})
