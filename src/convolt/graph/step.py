"""A node whose operands have been given views: what a backend is asked to run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from convolt.graph.node import Op, Stage
from convolt.graph.view import View

AnyOp = TypeVar("AnyOp", bound=Op, covariant=True)


@dataclass(unsafe_hash=True, slots=True)  # it never changes, but a frozen class is slow to make
class Step(Generic[AnyOp]):
    """Writes `epilogue(op(*inputs))` to every element of `output`, and nowhere else.

    Any view may have any strides. The output is never empty, though an input may be. The epilogue's
    operands are already broadcast to the output's shape, as is the input of a `Copy`.
    """

    op: AnyOp
    inputs: tuple[View, ...]
    output: View
    epilogue: tuple[Stage[View], ...] = ()

    @property
    def epilogue_operands(self) -> tuple[View, ...]:
        return tuple([stage.tensor for stage in self.epilogue if stage.tensor is not None])

    @property
    def sources(self) -> tuple[View, ...]:
        return self.inputs + self.epilogue_operands

    @property
    def label(self) -> str:
        """The op and what is fused into it, such as `conv2d+add+relu`."""
        names = [stage.function for stage in self.epilogue]
        return "+".join(names if names and self.op.name == "copy" else [self.op.name, *names])
