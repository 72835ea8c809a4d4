"""What matrix products, convolutions and attention share in preparing their operands."""

from __future__ import annotations

from convolt.formats.dtypes import F16, F32
from convolt.frontends.ggml.translation.declining import decline_unless
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.node import Shape

_PRECISIONS = (0, 10)  # ggml's default, and its demand for sums in f32, which ours always are


def require_known_precision(precision: int) -> None:
    decline_unless(precision in _PRECISIONS, f"precision {precision} is unknown")


def unrounded(value: Strided) -> Strided:
    """Skips a cast to f16. ggml's kernels need it, but ours round an operand as they load it."""
    node = value.node
    is_cast = isinstance(node.op, Copy) and node.dtype is F16 and node.inputs[0].dtype is F32
    return value._replace(node=node.inputs[0]) if is_cast else value


def grouped_batch(batch: Shape, shared: Shape) -> tuple[Shape, Shape]:
    """Two shapes that broadcast as ggml's batches do, where neighbouring items share a matrix."""
    ours: list[int] = []
    theirs: list[int] = []
    for items, matrices in zip(batch, shared, strict=True):
        decline_unless(items % matrices == 0, "its batches do not broadcast")
        is_plain = matrices in (1, items)
        ours += [items] if is_plain else [matrices, items // matrices]
        theirs += [matrices] if is_plain else [matrices, 1]
    return tuple(ours), tuple(theirs)
