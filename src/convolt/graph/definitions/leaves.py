"""Nodes without inputs."""

from __future__ import annotations

from dataclasses import dataclass

from convolt.formats.dtypes import DType
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Node, Op, Shape


@dataclass(frozen=True)
class Input(Op):
    name = "input"


@dataclass(eq=False)  # it never changes, but a frozen class is slow to make
class Constant(Op):
    """`data` has the elements, or the blocks, densely in row-major order."""

    name = "constant"
    data: HostBytes


def constant(data: HostBytes, shape: Shape, dtype: DType) -> Node:
    return Node(Constant(data), (), shape, dtype)
