"""The graph: immutable nodes that each hold one tensor and point at their inputs."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import ClassVar, Final, Generic, NamedTuple, TypeVar

from convolt.formats.dtypes import DType

Shape = tuple[int, ...]
Operand = TypeVar("Operand")
Other = TypeVar("Other")

MAX_STAGES = 6


# The classes that planning makes by the ten thousand never change, but frozen ones are slow to make.
@dataclass(unsafe_hash=True, slots=True, init=False)
class Stage(Generic[Operand]):
    """One elementwise step of an epilogue: `value = function(value, operand)`.

    The functions are listed in `definitions.elementwise`. A tensor operand broadcasts to the result.
    """

    function: str
    operand: Operand | float | None
    tensor: Operand | None = field(
        init=False, compare=False, repr=False
    )  # the operand, unless it is a number

    def __init__(self, function: str, operand: Operand | float | None = None) -> None:
        self.function, self.operand = function, operand
        self.tensor = None if isinstance(operand, float) else operand

    def mapped(self, convert: Callable[[Operand], Other]) -> Stage[Other]:
        return self if self.tensor is None else Stage(self.function, convert(self.tensor))  # type: ignore[return-value]


class Cut(NamedTuple):
    axis: int
    span: range


class OpPart(NamedTuple):
    """How to compute a stretch of a result: with this op, over each input cut so, or whole."""

    op: Op
    cuts: tuple[Cut | None, ...]


class Op:
    """What a node computes. Subclasses are frozen dataclasses of static attributes with a shape rule."""

    name: ClassVar[str] = "tensor"
    takes_epilogue: ClassVar[bool] = False
    # The result's type was asked for by name, so a program returns it as it is and not as f32.
    names_its_type: ClassVar[bool] = False
    # The compiler may hold the result in f16, and with axis 1 fastest, whatever its input is like.
    is_contraction: ClassVar[bool] = False
    prefers_channels_last: ClassVar[bool] = False
    needs_f32: ClassVar[bool] = False  # it runs at f32 precision, whatever the program's is
    # The result's axes mean the same as its first input's, so it takes on that input's layout.
    follows_input_layout: ClassVar[bool] = False

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        """The result's shape and type, from the inputs' alone; raises `UsageError` if those do not fit."""
        raise NotImplementedError

    def index_limits(self, *shapes: Shape) -> Mapping[int, int]:
        """Gives each input that holds indices the bound that its values must stay below."""
        return {}

    def flops(self, result: Shape, *inputs: Shape) -> int:
        """The arithmetic that the definition asks for, with a multiply-add as two."""
        return math.prod(result)

    def cut_unit(self, axis: int, result: Shape) -> int:
        """The result can be computed in parts that meet at multiples of this along `axis`; 0 if it cannot."""
        return 0

    def part(self, axis: int, span: range, result: Shape, *inputs: Shape) -> OpPart:
        """How to compute `span` of the result. By default, each input is cut on the matching axis."""
        behind = len(result) - axis
        spread = (len(shape) < behind or shape[-behind] == 1 for shape in inputs)
        cuts = (Cut(len(shape) - behind, span) for shape in inputs)
        return OpPart(self, tuple(None if whole else cut for whole, cut in zip(spread, cuts, strict=True)))


OpKinds = type[Op] | tuple[type[Op], ...]


class Node:
    """One op applied to other nodes, with the shape and type of its result. It never changes."""

    __slots__ = ("dtype", "epilogue", "inputs", "lineage", "op", "shape", "sources")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: DType,
        epilogue: tuple[Stage[Node], ...] = (),
        lineage: object = None,
    ) -> None:
        self.op: Final = op
        self.inputs: Final = inputs
        self.shape: Final = shape
        self.dtype: Final = dtype
        self.epilogue: Final = epilogue
        # What a pass makes of this node has the same lineage, so that a refusal can be traced back.
        self.lineage: Final = lineage or object()
        for stage in epilogue:
            if stage.tensor is not None:
                inputs += (stage.tensor,)
        self.sources: Final[tuple[Node, ...]] = inputs  # its inputs, and then its epilogue's operands

    @staticmethod
    def apply(op: Op, *inputs: Node) -> Node:
        return Node(op, inputs, *_inferred(op, *[(node.shape, node.dtype) for node in inputs]))

    def changed(
        self,
        *,
        op: Op | None = None,
        inputs: tuple[Node, ...] | None = None,
        dtype: DType | None = None,
        epilogue: tuple[Stage[Node], ...] | None = None,
    ) -> Node:
        """A node of the same shape and lineage, for a pass to put in this one's place."""
        stages = self.epilogue if epilogue is None else epilogue
        return Node(
            op or self.op, inputs or self.inputs, self.shape, dtype or self.dtype, stages, self.lineage
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.op.name} {self.dtype}{list(self.shape)}"


@functools.lru_cache(4096)
def _inferred(op: Op, *inputs: tuple[Shape, DType]) -> tuple[Shape, DType]:
    """Runs a shape rule once for all the layers of a kind."""
    return op.infer(*(Node(Op(), (), shape, dtype) for shape, dtype in inputs))


@dataclass(frozen=True)
class Graph:
    """`output_strides` pins the memory layout of some outputs, by position; the others are dense."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    output_strides: Mapping[int, Shape] = field(default_factory=dict)

    def nodes(self) -> Sequence[Node]:
        """Every node that an output depends on, each after its sources."""
        return self._nodes

    @functools.cached_property
    def _nodes(self) -> Sequence[Node]:
        return _sources_first(self.outputs)

    @functools.cached_property
    def _op_kinds(self) -> set[type[Op]]:
        return set(map(type, map(attrgetter("op"), self.nodes())))

    def readers(self) -> dict[Node, int]:
        """How often each node is read, counting once for each time that it is an output."""
        return self._readers

    @functools.cached_property
    def _readers(self) -> dict[Node, int]:
        return Counter(itertools.chain(self.outputs, *map(attrgetter("sources"), self.nodes())))

    def outputs_for(self, inputs: Sequence[Node]) -> tuple[Node, ...]:
        """Returns the outputs as they are computed from these nodes, in place of the graph's own inputs."""
        passed = dict(zip(self.inputs, inputs, strict=True))
        return self.rewritten(lambda node, original: passed.get(original, node)).outputs

    def rewritten(self, rule: Callable[[Node, Node], Node], of: OpKinds = Op) -> Graph:
        """Replaces each node with an op `of` these kinds by `rule(node, original)`.

        There `node` already reads the replaced sources.
        """
        if not any(issubclass(kind, of) for kind in self._op_kinds):
            return self
        new: dict[Node, Node] = {}  # only of the nodes that change
        is_untouched, get = new.keys().isdisjoint, new.get
        for original in self.nodes():
            node = original
            if new and not is_untouched(node.sources):
                inputs, epilogue = node.inputs, node.epilogue
                if epilogue and not is_untouched(node.sources[len(inputs) :]):
                    epilogue = tuple([stage.mapped(lambda x: get(x, x)) for stage in epilogue])
                inputs = tuple(map(get, inputs, inputs))
                node = Node(node.op, inputs, node.shape, node.dtype, epilogue, node.lineage)
            if isinstance(node.op, of):
                node = rule(node, original)
            if node is not original:
                new[original] = node
        return replace(self, outputs=tuple(map(get, self.outputs, self.outputs))) if new else self


def _sources_first(roots: Sequence[Node]) -> list[Node]:
    # Iterative, as networks run deeper than Python's recursion limit.
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        for source in pending:
            if source not in seen:
                seen.add(source)
                if not source.sources:
                    order.append(source)
                    continue
                stack.append((source, iter(source.sources)))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order
