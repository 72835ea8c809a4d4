"""Builds the networks in PyTorch, with seeded weights. Only a worker imports these modules.

Each function that the catalogue names takes a folder for weight files, and `small`, which cuts the network
down so far that a CPU runs it at once. It returns a `Reference`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Reference(NamedTuple):
    size: str  # of the input, for people to read
    module: Any  # at f32, from one tensor to one tensor
    weights: Path  # for `convolt.load`
    input: NDArray[np.float32]  # already preprocessed


def normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def uniform(*shape: int) -> NDArray[np.float32]:
    """Returns seeded values that are spread evenly from 0 to 1."""
    return np.random.default_rng(0).random(shape, np.float32)
