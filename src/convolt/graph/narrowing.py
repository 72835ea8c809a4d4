"""Decides which results may be stored in f16, whose values end at 65504 and fade out below 6e-5.

f16 precision lets the results of products be rounded, and their operands. Anything else is narrowed only if
that does no more harm: a product is about to round it anyway, or it is of the same order of magnitude as
a product's result and no reader blows its small values up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from operator import attrgetter

from convolt.formats.dtypes import F16, F32, I32
from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.exact import Exact
from convolt.graph.definitions.leaves import Constant, Input
from convolt.graph.definitions.matrix import GetRows, Softmax
from convolt.graph.definitions.movement import Concat, ViewOp
from convolt.graph.definitions.ordering import ArgExtreme, ArgSort, ScatterRows
from convolt.graph.definitions.pixels import ToPixels
from convolt.graph.definitions.resize import Resize
from convolt.graph.definitions.spatial import Pad
from convolt.graph.definitions.statistics import GroupNorm, RowNorm
from convolt.graph.node import Graph, Node, Stage

# A node's magnitude is a rough bound on its values. These are taken on trust, and the others follow.
_PRODUCT_MAGNITUDE = 2.0**12
_NORMALISED_MAGNITUDE = 2.0**6
_LEAST_MAGNITUDE, _MOST_MAGNITUDE = 0.5, 2.0**14
# A larger offset would leave too few bits for what it is added to, and a larger factor magnifies underflow.
MODEST_CONSTANT = 64.0

_BOUNDED = frozenset({"sigmoid", "tanh", "erf", "sin", "cos", "reaches"})
_UNBOUNDED = frozenset({"exp", "pow", "rdiv"})
_MAGNIFYING = frozenset({"log", "sqrt", "pow", "rdiv"})
_Norm = RowNorm | GroupNorm
_Move = ViewOp | Concat | Pad | Resize | GetRows | Copy
_Exact = Exact | ArgExtreme | ArgSort | ScatterRows
_Normalising = _Norm | Softmax


def narrowable(graph: Graph) -> set[Node]:
    """The nodes that can be stored in f16 without harm. The graph's results never are."""
    magnitudes = _Magnitudes()
    for node in graph.nodes():
        magnitudes.add(node)

    results, magnified = set(graph.outputs), set[Node]()
    unrounded = set(graph.outputs)  # some reader takes their values as they are
    found = set()
    for node in filter(attrgetter("sources"), reversed(graph.nodes())):
        # The magnitude comes last, as for a view of a product's weights it would take reading them all.
        is_harmless = node not in unrounded or (node not in magnified and magnitudes.suit_f16(node))
        if is_harmless and node not in results:
            found.add(node)
        if node in results and isinstance(node.op, ViewOp | Concat | ToPixels):
            results.update(node.inputs)
        unrounded.update(_read_unrounded(node, node in unrounded))
        if node.epilogue or node in magnified or node.dtype == I32 or isinstance(node.op, Exact):
            magnified.update(_magnified_by(node, node in magnified, magnitudes))
    return found


def _read_unrounded(node: Node, is_unrounded: bool) -> tuple[Node, ...]:
    """The sources that the node does not itself round to f16, or pass on to be rounded."""
    if node.op.is_contraction and not node.op.needs_f32:
        return node.sources[_factors(node) :]
    only_moves = isinstance(node.op, _Move) and not node.epilogue
    is_rounded = node.dtype == F16 or (node.dtype == F32 and not is_unrounded)
    return () if only_moves and is_rounded else node.sources


def _factors(contraction: Node) -> int:
    """How many of its first inputs go to the matrix units."""
    return 3 if isinstance(contraction.op, Attention) else 2


def _magnified_by(node: Node, is_magnified: bool, magnitudes: _Magnitudes) -> Iterator[Node]:
    """The sources whose smallest values matter, as a logarithm's operand's or a divisor's do."""
    is_magnified = is_magnified or node.dtype == I32 or isinstance(node.op, Exact)
    for stage in reversed(node.epilogue):
        if stage.tensor is not None and (is_magnified or stage.function == "div"):
            yield stage.tensor
        is_magnified = is_magnified or stage.function in _MAGNIFYING or magnitudes.scales_up(stage)
    if is_magnified and not node.op.is_contraction and not isinstance(node.op, _Norm):
        yield from node.inputs


class _Magnitudes:
    """Nodes are added after their sources. A constant is read only if its magnitude is asked for."""

    def __init__(self) -> None:
        self._computed: dict[Node, float] = {}
        self._constants: dict[Node, Node] = {}  # the constant that each of these is, or is a view of
        self._shrunk: set[Node] = set()  # by a small factor, so that even usual values would fade out

    def add(self, node: Node) -> None:
        if isinstance(node.op, Constant):
            self._constants[node] = node
        elif isinstance(node.op, ViewOp) and node.inputs[0] in self._constants:
            self._constants[node] = self._constants[node.inputs[0]]
        elif isinstance(node.op, ViewOp):
            self._computed[node] = self._computed[node.inputs[0]]
            if node.inputs[0] in self._shrunk:
                self._shrunk.add(node)
        else:
            magnitude = self._before_epilogue(node)
            for stage in node.epilogue:
                magnitude = self._after(stage, magnitude)
            self._computed[node] = magnitude
            if self._is_shrunk(node):
                self._shrunk.add(node)

    def suit_f16(self, node: Node) -> bool:
        return node not in self._shrunk and _LEAST_MAGNITUDE <= self.of(node) <= _MOST_MAGNITUDE

    def of(self, node: Node) -> float:
        if node in self._computed:
            return self._computed[node]
        leaf = self._constants[node]
        assert isinstance(leaf.op, Constant)
        return math.inf if leaf.dtype == I32 or leaf.dtype.is_blocked else leaf.op.data.peak(leaf.dtype)

    def scales_up(self, stage: Stage[Node]) -> bool:
        return self._known_factor(stage) > MODEST_CONSTANT

    def _known_factor(self, stage: Stage[Node]) -> float:
        """The largest constant that the stage multiplies by, or 1 if it does something else."""
        is_known = stage.function in ("mul", "div") and (
            stage.tensor is None or stage.tensor in self._constants
        )
        return self._factor(stage) if is_known else 1.0

    def _is_shrunk(self, node: Node) -> bool:
        starts_afresh = node.op.is_contraction or isinstance(node.op, _Normalising)
        is_shrunk = not starts_afresh and not self._shrunk.isdisjoint(node.inputs)
        for stage in node.epilogue:
            if stage.function in ("add", "sub", "rsub") and stage.tensor in self._computed:
                is_shrunk = is_shrunk and stage.tensor in self._shrunk  # as in a scaled residual branch
            elif stage.tensor in self._shrunk or self._known_factor(stage) < 1 / MODEST_CONSTANT:
                is_shrunk = True
        return is_shrunk

    def _before_epilogue(self, node: Node) -> float:
        op = node.op
        if op.is_contraction:
            return _PRODUCT_MAGNITUDE
        if isinstance(op, Input):
            return _PRODUCT_MAGNITUDE if node.dtype == F16 else math.inf
        if isinstance(op, _Exact):
            return math.inf
        if isinstance(op, _Norm):
            return _NORMALISED_MAGNITUDE
        if isinstance(op, Softmax):
            return 1.0
        if isinstance(op, GetRows) and node.inputs[0] in self._constants:
            return math.inf  # not worth reading a whole table for
        if isinstance(op, Pad):
            return max(self._term(node.inputs[0]), _offset(op.value))
        return max(map(self._term, node.inputs if isinstance(op, Concat) else node.inputs[:1]))

    def _after(self, stage: Stage[Node], magnitude: float) -> float:
        function, operand = stage.function, stage.operand
        if function in _BOUNDED:
            return 1.0
        if function in _UNBOUNDED:
            return math.inf
        if function == "log":
            return _NORMALISED_MAGNITUDE
        if function in ("mul", "div"):
            factor = self._factor(stage)
            return magnitude * factor if factor and magnitude else 0.0
        if function == "prelu":
            return magnitude * max(self._factor(stage), 1.0) if magnitude else 0.0
        if operand is None or function == "softplus":
            return magnitude
        if isinstance(operand, float):  # a clamp's far end changes nothing
            reached = {"max": max(operand, 0.0), "min": min(operand, 0.0)}.get(function, operand)
            return max(magnitude, _offset(reached))
        return max(magnitude, self._term(operand))

    def _term(self, node: Node) -> float:
        return _offset(self.of(node)) if node in self._constants else self._computed[node]

    def _factor(self, stage: Stage[Node]) -> float:
        operand = stage.operand
        if stage.function == "div":
            return 1 / abs(operand) if isinstance(operand, float) and operand else math.inf
        assert operand is not None
        return abs(operand) if isinstance(operand, float) else self.of(operand)


def _offset(value: float) -> float:
    return abs(value) if abs(value) <= MODEST_CONSTANT else math.inf
