"""What the plugin tells the worker about a ggml graph, and what the worker can ask of the program."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class GgmlTensor(NamedTuple):
    """One of ggml's tensors, without its address. It names other tensors by their index in the graph."""

    op: str  # as `ggml_op_desc` spells it, so "SILU" and not "UNARY"; "NONE" if this graph only reads it
    type: str  # as `ggml_type_name` spells it
    ne: tuple[int, ...]  # four lengths, the fastest axis first
    nb: tuple[int, ...]  # four strides, in bytes
    params: bytes  # the 64 bytes of `op_params`
    sources: tuple[int | None, ...]
    owner: int | None  # `view_src`: the tensor whose bytes a view or an in-place op uses
    owner_offset: int  # `view_offs`
    is_visible: bool  # it is flagged as an output, is the last node, or has no reader here or one elsewhere
    is_weight: bool  # it lies in a buffer of weights


class GgmlGraph(NamedTuple):
    """Equal graphs compute the same function, wherever their tensors lie."""

    tensors: tuple[GgmlTensor, ...]
    nodes: tuple[int, ...]  # the tensors to compute, in order


class ProgramMemory(Protocol):
    """The program's tensors during one `graph_compute`, by their index in the graph."""

    def bytes_of(self, tensor: int) -> NDArray[np.uint8]:
        """The tensor's own memory from its first byte to its last, to read or to write."""

    def version_of(self, tensor: int) -> Hashable:
        """A value that no other tensor has, and that changes whenever this weight's bytes may have."""

    def mark_written(self, tensor: int) -> None:
        """Says that the worker or a node on the host wrote to it, so that its version changes."""

    def mark_uploaded(self, tensor: int) -> None:
        """Says that the device holds this weight, so that the program's copy may leave main memory."""

    def run_on_host(self, nodes: range) -> None:
        """Computes these positions of `GgmlGraph.nodes` on the program's own CPU backend."""
