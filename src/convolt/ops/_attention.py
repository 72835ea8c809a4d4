"""The attention op and its masks."""

from __future__ import annotations

import numpy as np

from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.checks import require
from convolt.graph.tensor import Tensor, TensorLike, apply, as_floats, as_tensor


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Computes attention over `[..., tokens, head size]`, without holding all the scores.

    A mask of floats is added to the scores; one of booleans says which keys a query may see.
    """
    require(dropout_p == 0, "attention", "only inference is supported, so dropout_p must be 0")
    q, k, v = as_floats(query), as_floats(key), as_floats(value)
    require(min(q.ndim, k.ndim) >= 2, "attention", "the query and the key need 2 axes or more")
    if is_causal:
        require(attn_mask is None, "attention", "takes attn_mask or is_causal, not both")
        attn_mask = np.tri(q.shape[-2], k.shape[-2], dtype=bool)
    op = Attention(max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale))
    return apply(op, q, k, v, *([] if attn_mask is None else [_additive(attn_mask)]))


def _additive(mask: TensorLike) -> Tensor:
    if isinstance(mask, np.ndarray) and mask.dtype == bool:
        return as_tensor(np.where(mask, np.float16(0), np.float16(-np.inf)))
    tensor = as_tensor(mask)
    # Traced booleans are the integers 0 and 1.
    return 1 - 1 / tensor if tensor.dtype == "i32" else as_floats(tensor)
