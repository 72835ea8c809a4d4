"""The table from ggml's ops to the functions that translate them, and what such a function is given."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convolt import ops
from convolt.formats.dtypes import DType
from convolt.frontends.ggml.description import GgmlTensor
from convolt.frontends.ggml.translation.alignment import elementwise
from convolt.frontends.ggml.translation.declining import Untranslatable, decline_unless
from convolt.frontends.ggml.translation.regions import dtype_of
from convolt.frontends.ggml.translation.storages import Storages
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.definitions.checks import FLOATS
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor


class Call:
    """One node, at the time that it runs. Shapes have four axes in NumPy's order, the reverse of ggml's."""

    def __init__(self, node: GgmlTensor, tensors: Sequence[GgmlTensor], storages: Storages) -> None:
        self.node = node
        self.shape: Shape = node.ne[::-1]
        self.dtype = dtype_of(node)
        self._tensors = tensors
        self._storages = storages

    def has(self, slot: int) -> bool:
        return slot < len(self.node.sources) and self.node.sources[slot] is not None

    def source(self, slot: int) -> GgmlTensor:
        """An operand's description, for a rule that does not need its values."""
        return self._tensors[self._index(slot)]

    def operand(self, slot: int) -> Strided:
        return self._storages.read(self._index(slot))

    def floats(self, slot: int) -> Strided:
        value = self.operand(slot)
        decline_unless(value.node.dtype in FLOATS, f"an operand is {value.node.dtype}, not a float")
        return value

    def written_at(self, slot: int) -> int:
        return self._storages.written_at(self._index(slot))

    def _index(self, slot: int) -> int:
        index = self.node.sources[slot] if slot < len(self.node.sources) else None
        if index is None:
            raise Untranslatable(f"operand {slot} is missing")
        return index


# Takes a `Call` and then the op's parameters. Its result may have other axes of length 1 than the node.
Translate = Callable[..., Strided | Tensor]


class Rule(NamedTuple):
    translate: Translate
    operands: int
    parameters: struct.Struct


RULES: dict[str, Rule] = {}


def rule(*names: str, operands: int = 1, parameters: str = "") -> Callable[[Translate], Translate]:
    """Registers a function for these ops. `parameters` lays out `op_params`, in `struct`'s letters."""

    def register(translate: Translate) -> Translate:
        RULES.update(dict.fromkeys(names, Rule(translate, operands, struct.Struct(f"={parameters}"))))
        return translate

    return register


def result_of(call: Call) -> Strided:
    """The node's value in its own shape and type. What a later ggml may add to an op is declined."""
    node = call.node
    if node.op not in RULES:
        raise Untranslatable("convolt has no such op")
    translate, operands, layout = RULES[node.op]
    decline_unless(set(node.sources[operands:]) <= {None}, "it has an unknown operand")
    decline_unless(not any(node.params[layout.size :]), "it has an unknown parameter")
    parameters: tuple[Any, ...] = layout.unpack_from(node.params)
    result = translate(call, *parameters)
    value = Strided.of(result) if isinstance(result, Tensor) else result
    if value.shape != call.shape:
        ours, theirs = ([length for length in shape if length != 1] for shape in (value.shape, call.shape))
        decline_unless(ours == theirs, "its shape is not the one that convolt would give it")
    return converted(value.reshaped(call.shape), call.dtype)


def converted(value: Strided, dtype: DType) -> Strided:
    if value.node.dtype is dtype:
        return value
    if dtype.is_blocked or value.node.dtype.is_blocked:  # blocks lie along the last axis
        return Strided.of(ops.cast(value.tensor(), dtype.name))
    return elementwise(lambda x: ops.cast(x, dtype.name), value)
