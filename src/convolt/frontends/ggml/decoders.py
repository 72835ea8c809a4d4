"""Tells the graphs of a token-by-token decoder, which change with each token and so never repay planning."""

from __future__ import annotations

import math

from convolt.frontends.ggml.description import GgmlGraph, GgmlTensor
from convolt.frontends.ggml.translation import computes, owner_of

_FEW_TOKENS = 8
_MASK_OPERANDS = {"SOFT_MAX": 1, "FLASH_ATTN_EXT": 3}


def decodes_tokens(graph: GgmlGraph) -> bool:
    """Whether it reads a cache that it has added to, and either masks its attention or has few tokens.

    whisper.cpp's encoder reads such a cache too, but has neither sign.
    """
    nodes = [node for index in graph.nodes if computes(node := graph.tensors[index])]
    if not _reads_own_cache(graph, nodes):
        return False
    tokens = [node.ne[1] for node in nodes if node.op == "MUL_MAT"]
    return any(map(_masks_attention, nodes)) or (bool(tokens) and max(tokens) <= _FEW_TOKENS)


def _reads_own_cache(graph: GgmlGraph, nodes: list[GgmlTensor]) -> bool:
    caches: set[int] = set()
    for node in nodes:
        if node.op not in ("CPY", "SET_ROWS"):
            if any(owner_of(graph.tensors, index) in caches for index in node.sources if index is not None):
                return True
        elif node.owner is not None and _adds_to(graph.tensors[node.owner], node):
            caches.add(node.owner)
    return False


def _adds_to(owner: GgmlTensor, write: GgmlTensor) -> bool:
    """A copy that fills a whole leaf is only the older way to write a cast."""
    return owner.op == "NONE" and (write.op == "SET_ROWS" or math.prod(write.ne) < math.prod(owner.ne))


def _masks_attention(node: GgmlTensor) -> bool:
    slot = _MASK_OPERANDS.get(node.op, len(node.sources))
    return node.op == "DIAG_MASK_INF" or (slot < len(node.sources) and node.sources[slot] is not None)
