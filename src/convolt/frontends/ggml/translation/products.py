"""The rule for matrix products."""

from __future__ import annotations

from convolt.frontends.ggml.translation.convolution import as_convolution
from convolt.frontends.ggml.translation.operands import grouped_batch, require_known_precision, unrounded
from convolt.frontends.ggml.translation.rules import Call, rule
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.definitions.leaves import Constant
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.tensor import apply, as_floats

_TRANSPOSED = (0, 1, 3, 2)


@rule("MUL_MAT", operands=2, parameters="i")
def _mul_mat(call: Call, precision: int) -> Strided:
    """In NumPy's terms this is `b @ a.mT`. Either operand may hold the weights, or an IM2COL's columns."""
    require_known_precision(precision)
    a, b = (unrounded(call.operand(slot)) for slot in (0, 1))
    if (result := as_convolution(b, a)) is not None:
        return result
    if a.shape[:2] == b.shape[:2] and (result := as_convolution(a, b)) is not None:
        return result.permuted(_TRANSPOSED)

    batch, shared = grouped_batch(b.shape[:2], a.shape[:2])
    left, right = b.reshaped(batch + b.shape[2:]).tensor(), a.reshaped(shared + a.shape[2:]).tensor()
    # Our kernels pack their second operand once if it is a constant.
    if (
        isinstance(b.node.op, Constant)
        and not isinstance(a.node.op, Constant)
        and not a.node.dtype.is_blocked
    ):
        swapped = Strided.of(apply(MatMul(), right, left))
        return swapped.reshaped((*b.shape[:2], a.shape[2], b.shape[2])).permuted(_TRANSPOSED)
    return Strided.of(apply(MatMul(), as_floats(left), right)).reshaped((*b.shape[:3], a.shape[2]))
