"""The graph: immutable nodes that each hold one tensor and point at their inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

from convolt.formats.dtypes import DType

Shape = tuple[int, ...]
Operand = TypeVar("Operand")
Other = TypeVar("Other")

MAX_STAGES = 6


@dataclass(frozen=True)
class Stage(Generic[Operand]):
    """One elementwise step of an epilogue: `value = function(value, operand)`.

    The functions are listed in `definitions.elementwise`. A tensor operand broadcasts to the result.
    """

    function: str
    operand: Operand | float | None = None

    @property
    def tensor(self) -> Operand | None:
        return None if self.operand is None or isinstance(self.operand, float) else self.operand

    def mapped(self, convert: Callable[[Operand], Other]) -> Stage[Other]:
        if self.operand is None or isinstance(self.operand, float):
            return Stage(self.function, self.operand)
        return Stage(self.function, convert(self.operand))


class Cut(NamedTuple):
    axis: int
    span: range


class OpPart(NamedTuple):
    """How to compute a stretch of a result: with this op, over each input cut so, or whole."""

    op: Op
    cuts: tuple[Cut | None, ...]


class Op:
    """What a node computes. Subclasses are frozen dataclasses of static attributes with a shape rule."""

    name: ClassVar[str]
    takes_epilogue: ClassVar[bool] = False
    # The result's type was asked for by name, so a program returns it as it is and not as f32.
    names_its_type: ClassVar[bool] = False
    # The compiler may hold the result in f16, and with axis 1 fastest, whatever its input is like.
    is_contraction: ClassVar[bool] = False
    prefers_channels_last: ClassVar[bool] = False
    # The result's axes mean the same as its first input's, so it takes on that input's layout.
    follows_input_layout: ClassVar[bool] = False

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        """The result's shape and type; raises `UsageError` for inputs that do not fit."""
        raise NotImplementedError

    def index_limits(self, *shapes: Shape) -> Mapping[int, int]:
        """For each input that holds indices, the bound that its values must stay below."""
        return {}

    def flops(self, result: Shape, *inputs: Shape) -> int:
        """The arithmetic that the definition asks for, with a multiply-add as two."""
        return math.prod(result)

    def cut_unit(self, axis: int, result: Shape) -> int:
        """The result can be computed in parts that meet at multiples of this along `axis`; 0 if it cannot."""
        return 0

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        """By default, inputs are cut on the axis that broadcasts to this one."""
        behind = len(result) - axis
        spread = (len(shape) < behind or shape[-behind] == 1 for shape in inputs)
        cuts = (Cut(len(shape) - behind, span) for shape in inputs)
        return OpPart(self, tuple(None if whole else cut for whole, cut in zip(spread, cuts, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    epilogue: tuple[Stage[Node], ...] = ()

    @staticmethod
    def apply(op: Op, *inputs: Node) -> Node:
        return Node(op, inputs, *op.infer(*inputs))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sources(self) -> tuple[Node, ...]:
        """Every node that this one reads, its epilogue's operands included."""
        return self.inputs + tuple(stage.tensor for stage in self.epilogue if stage.tensor is not None)

    def __repr__(self) -> str:
        return f"{self.op.name} {self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Graph:
    """`output_strides` pins the memory layout of some outputs, by position; the others are dense."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    output_strides: Mapping[int, Shape] = field(default_factory=dict)

    def nodes(self) -> list[Node]:
        """Every node that an output depends on, each after its sources."""
        return _sources_first(self.outputs)

    def readers(self) -> dict[Node, int]:
        """How often each node is read, counting once for each time that it is an output."""
        counts = dict.fromkeys(self.nodes(), 0)
        for source in (*self.outputs, *(source for node in counts for source in node.sources)):
            counts[source] += 1
        return counts

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> Graph:
        """Replaces each node by `rule(node, original)`, where `node` already reads the replaced sources."""
        new: dict[Node, Node] = {}
        for original in self.nodes():
            node = original
            if any(new[source] is not source for source in original.sources):
                node = replace(
                    original,
                    inputs=tuple(new[source] for source in original.inputs),
                    epilogue=tuple(stage.mapped(new.__getitem__) for stage in original.epilogue),
                )
            new[original] = rule(node, original)
        return replace(self, outputs=tuple(new[output] for output in self.outputs))


def _sources_first(roots: Sequence[Node]) -> list[Node]:
    # Iterative, as networks run deeper than Python's recursion limit.
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterable[Node]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        source = next((source for source in pending if source not in seen), None)
        if source is not None:
            seen.add(source)
            stack.append((source, iter(source.sources)))
            continue
        stack.pop()
        if node is not None:
            order.append(node)
    return order
