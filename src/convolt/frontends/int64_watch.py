"""Notices an int64 that does not fit in the 32 bits that hold it.

An importer repeats each op that can outgrow them on floats, and its function returns the largest such value.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from convolt import ops
from convolt.backends.base import Precision
from convolt.errors import UnsupportedError
from convolt.graph.tensor import Tensor
from convolt.runtime.program import Program, compiled_of
from convolt.runtime.workspace import Workspace


class Watched(Protocol):
    def __call__(self, *arguments: Any) -> Any:
        """Returns a tensor, or a tuple of several."""

    def watched(self, *arguments: Any) -> tuple[Tensor, ...]:
        """Returns the results, and after them the `peak`."""


def peak(as_floats: Sequence[Tensor]) -> Tensor:
    """Returns the largest size among the integers that these floats stand for."""
    return ops.amax(
        ops.stack([ops.amax(ops.abs(x)) for x in as_floats if 0 not in x.shape] or [np.float32(0)])
    )


class WatchedProgram(Program):
    def __init__(self, function: Watched, workspace: Workspace, precision: Precision, fallback: bool) -> None:
        super().__init__(function.watched, workspace, precision, fallback)
        self._unwatched = function

    def __call__(self, *arguments: Any, keep: bool = False) -> Any:
        *results, largest = super().__call__(*arguments, keep=keep)
        if np.asarray(largest) >= 2**31:
            raise UnsupportedError("the model computes an int64 that does not fit in convolt's 32 bits")
        return results[0] if len(results) == 1 else tuple(results)

    def save(self, path: str | os.PathLike[str], *examples: Any) -> None:
        """The saved program gives integers as int32, and does not watch them."""
        compiled = compiled_of(self)
        plain = Program(self._unwatched, compiled.workspace, compiled.precision, fallback=True)
        for signature in compiled.signatures():
            compiled_of(plain).remember(signature)
        plain.save(path, *examples)
