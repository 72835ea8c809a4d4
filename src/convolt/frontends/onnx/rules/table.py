"""The table of ONNX's ops, and what a rule gets of its node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.frontends.onnx.values import NeedsValues, Traced, Value, refuse_unless, require_traceable
from convolt.graph.tensor import Tensor, as_tensor


class NodeCall:
    """One node with its operands. Indexing it gives an attribute, or the schema's default, or None."""

    def __init__(
        self,
        op: str,
        opset: int,
        operands: Sequence[Value | None],
        attributes: Mapping[str, Any],
        results: int,
    ) -> None:
        self.op, self.opset, self.results = op, opset, results
        self._operands, self._attributes = operands, attributes

    def __getitem__(self, name: str) -> Any:
        return self._attributes.get(name)

    def has(self, slot: int) -> bool:
        return slot < len(self._operands) and self._operands[slot] is not None

    def dtype(self, slot: int) -> np.dtype[Any]:
        return self._value(slot).dtype

    def operand(self, slot: int) -> Any:
        """Returns an array if the values are known, and else a tensor."""
        value = self._value(slot)
        require_traceable(value.dtype)
        return value.tensor if isinstance(value, Traced) else value

    def tensor(self, slot: int = 0) -> Tensor:
        return as_tensor(self.operand(slot))

    def tensors(self) -> list[Tensor]:
        return list(map(self.tensor, range(len(self._operands))))

    def term(self, slot: int) -> Any:
        """Returns a known float as a number, where that does not change the shape of the node's result."""
        value, rank = (
            self.operand(slot),
            max(len(each.shape) for each in self._operands if isinstance(each, Traced)),
        )
        is_number = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size == 1
        return value.item() if is_number and value.ndim <= rank else as_tensor(value)

    def optional(self, slot: int) -> Tensor | None:
        return self.tensor(slot) if self.has(slot) else None

    def array(self, slot: int) -> NDArray[Any]:
        """Returns an operand that decides a shape, so that its values must be known."""
        if isinstance(value := self._value(slot), Traced):
            raise NeedsValues(value.inputs)
        return value

    def setting(self, slot: int, name: str) -> Any:
        """Returns the numbers that early versions have as an attribute, and later ones as an input."""
        return self.array(slot).tolist() if self.has(slot) else self[name]

    def _value(self, slot: int) -> Value:
        refuse_unless(self.has(slot), f"without its input {slot}")
        value = self._operands[slot]
        assert value is not None
        return value


Rule = Callable[[NodeCall], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(translate: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, translate))
        return translate

    return register
