"""Constants as the passes see them, and the pass that folds work on constants alone into new ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from convolt.formats.codecs import can_encode
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.definitions.leaves import Constant, constant
from convolt.graph.definitions.movement import Concat, Reshape, ViewOp
from convolt.graph.host_bytes import HostBytes, computed_key
from convolt.graph.node import Graph, Node
from convolt.graph.view import Storage, View, dense_strides

Evaluate = Callable[[Graph], Sequence[NDArray[Any]]]  # computes a graph without inputs

# A folded result stays in memory for good, so it may not have more elements than both this and its sources.
_SMALL_ELEMENTS = 2**22


def fold_constants(graph: Graph, evaluate: Evaluate) -> Graph:
    """Replaces work that depends on no input by constants, which are computed when a device needs them.

    A graph without inputs stays as it is: computing it is the very job that its device was asked for.
    """
    roots = _worth_folding(graph) if graph.inputs else []
    if not roots:
        return graph
    work = Graph((), tuple(roots))
    readers = work.readers()
    keys: dict[Node, object] = {}
    entangled: set[Node] = set()  # they rest on a computed value that has other readers too
    for node in work.nodes():
        keys[node] = _key(node, keys)
        is_shared = readers[node] > 1 and not isinstance(node.op, Constant | ViewOp)
        if is_shared or not entangled.isdisjoint(node.sources):
            entangled.add(node)

    # Those are computed together, so that nothing is computed twice. The others need not be held at once.
    together = tuple(root for root in roots if root in entangled)
    results = functools.cache(lambda: dict(zip(together, evaluate(Graph((), together)), strict=True)))

    def folded(root: Node) -> Node:
        def fetch() -> NDArray[Any]:
            return results()[root] if root in entangled else evaluate(Graph((), (root,)))[0]

        return constant(HostBytes(keys[root], root.dtype.nbytes(root.size), fetch), root.shape, root.dtype)

    constants = {root: folded(root) for root in roots}
    return graph.rewritten(lambda node, original: constants.get(original, node))


def constant_view(node: Node) -> View | None:
    """Finds the node's values without reading them, if it is a constant or a view of one."""
    moves = []
    while isinstance(node.op, ViewOp):
        moves.append(node.op)
        node = node.inputs[0]
    if not isinstance(node.op, Constant):
        return None
    view: View | None = View(Storage.holding(node.op.data), node.dtype, node.shape, dense_strides(node.shape))
    for move in reversed(moves):
        view = view and move.forward(view)
    return view


def _worth_folding(graph: Graph) -> list[Node]:
    """The last nodes that take work, depend on constants alone, and are not much larger than those."""
    elements: dict[Node, int] = {}  # of the constants behind each node that depends on nothing else
    is_any_work = False
    for node in graph.nodes():
        if not node.sources:
            if isinstance(node.op, Constant):
                elements[node] = node.size
        elif node.sources[0] in elements and elements.keys() >= set(node.sources) and _runs_on_host(node):
            behind = list(map(elements.__getitem__, node.sources))
            elements[node] = sum(behind) if isinstance(node.op, Concat) else max(behind)
            is_any_work = is_any_work or _takes_work(node)
    if not is_any_work:
        return []

    needed, roots = set(graph.outputs), []
    for node in reversed(graph.nodes()):
        if node in needed and node.sources:
            if node in elements and _takes_work(node) and node.size <= max(elements[node], _SMALL_ELEMENTS):
                roots.append(node)
            else:
                needed.update(node.sources)
    return roots


def _runs_on_host(node: Node) -> bool:
    """A cast that the host cannot do is left for selection to decline."""
    return not (isinstance(node.op, Copy) and node.dtype.is_blocked) or can_encode(node.dtype)


def _takes_work(node: Node) -> bool:
    if not isinstance(node.op, Reshape):
        return not isinstance(node.op, ViewOp)
    return not isinstance(node.inputs[0].op, Constant) and constant_view(node) is None


def _key(node: Node, keys: dict[Node, object]) -> object:
    if isinstance(node.op, Constant):
        return node.op.data.key, node.shape, node.dtype
    stages = [stage.mapped(keys.__getitem__) for stage in node.epilogue]
    return computed_key((node.op, node.shape, node.dtype, [keys[source] for source in node.inputs], stages))
