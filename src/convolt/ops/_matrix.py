"""Products, row lookups and softmax."""

from __future__ import annotations

from convolt.errors import UsageError
from convolt.graph.definitions.checks import require
from convolt.graph.definitions.matrix import GetRows, MatMul, Softmax
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats, as_tensor, axis_index

_PRODUCT = MatMul()


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """Computes `input @ weight.T + bias`. A quantised weight stays packed in device memory."""
    x, matrix = as_floats(input), as_tensor(weight)
    require(x.ndim >= 1, "linear", "the input has no axes")
    if matrix.ndim != 2:
        raise UsageError(f"linear: the weight needs 2 axes, not {list(matrix.shape)}")
    result = apply(
        _PRODUCT, x[None] if x.ndim == 1 else x, as_floats(matrix) if matrix.dtype == "i32" else matrix
    )
    if bias is not None:
        result = result + bias
    return result[0] if x.ndim == 1 else result


def get_rows(table: TensorLike, indices: TensorLike) -> Tensor:
    """Picks rows out of a table `[rows, N]`, decoded, for indices of any shape.

    A table `[*batch, rows, N]` takes indices `[*batch, R]`.
    """
    rows, chosen = as_tensor(table), as_tensor(indices)
    if rows.ndim == 2 and chosen.ndim != 1:
        return apply(GetRows(), rows, chosen.reshape(-1)).reshape(*chosen.shape, rows.shape[1])
    return apply(GetRows(), rows, chosen)


def softmax(input: TensorLike, dim: int = -1) -> Tensor:
    """Takes exponentials, and scales them to sum to 1 along `dim`."""
    x = as_floats(input)
    rows = x if x.ndim else x[None]
    return apply(Softmax(axis_index("softmax", dim, rows.ndim)), rows).reshape(x.shape)
