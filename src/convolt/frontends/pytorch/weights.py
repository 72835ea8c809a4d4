"""Makes each of a module's weights a constant once, however many uses and input shapes it has."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from convolt.formats.dtypes import F32
from convolt.graph.definitions.leaves import constant
from convolt.graph.host_bytes import HostBytes
from convolt.graph.tensor import Tensor


def as_array(value: Any) -> Any:
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _sharing_memory(value: Any) -> Tensor:
    """Makes a constant of a weight, or its transpose, without a copy. Nobody writes to our module."""
    axes = range(value.ndim)
    order = list(axes) if value.is_contiguous() else sorted(axes, key=lambda axis: -value.stride(axis))
    dense = as_array(value.permute(order))
    return Tensor(constant(HostBytes.owning(dense), dense.shape, F32)).permute([*map(order.index, axes)])


class ModuleWeights:
    """The constants of one trace. It takes over those that are among the `earlier` ones.

    A constant is known by its recipe: the name of a parameter or buffer, or the op and arguments that
    PyTorch computes it from, as for a transposed weight.
    """

    def __init__(self, exported: Any, earlier: Mapping[str, Tensor]) -> None:
        self._earlier = earlier
        self.constants: dict[str, Tensor] = {}
        inputs = exported.graph.find_nodes(op="placeholder")
        self._recipes: dict[Any, str] = {
            node: spec.target
            for node, spec in zip(inputs, exported.graph_signature.input_specs, strict=True)
            if spec.kind.name in ("PARAMETER", "BUFFER")
        }
        for node in exported.graph.nodes:
            if node.op == "call_function" and all(source in self._recipes for source in node.all_input_nodes):
                arguments = torch.fx.node.map_arg((node.args, node.kwargs), self._recipes.__getitem__)
                self._recipes[node] = hashlib.sha256(f"{node.target}{arguments}".encode()).hexdigest()

    def operand(self, node: Any, value: Any) -> Any:
        """Returns the constant for a node that PyTorch gave this value, or an array if it has no recipe."""
        if node not in self._recipes or not value.is_floating_point():
            return as_array(value)
        recipe = self._recipes[node]
        if recipe not in self.constants:
            known = self._earlier.get(recipe)
            self.constants[recipe] = _sharing_memory(value) if known is None else known
        return self.constants[recipe]
