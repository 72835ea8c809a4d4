"""Keeps a network's input and expected result in a folder, so that every worker gets the same ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.harness.networks.catalogue import Network
from convolt.harness.timing import Timing, measure


class Subject(NamedTuple):
    network: Network
    small: bool
    folder: Path
    size: str
    weights: Path

    def store(self, x: NDArray[np.float32], expected: NDArray[np.float32]) -> None:
        np.save(self.folder / "input.npy", x)
        np.save(self.folder / "expected.npy", expected)

    def input(self) -> NDArray[np.float32]:
        x: NDArray[np.float32] = np.load(self.folder / "input.npy")
        return x

    def error_of(self, *results: NDArray[Any]) -> float:
        """Returns the worst relative L2 error of the results, or infinity for a NaN or a wrong size."""
        expected = np.load(self.folder / "expected.npy").astype(np.float64).ravel()
        if any(result.size != expected.size or not np.isfinite(result).all() for result in results):
            return math.inf
        worst = max(np.square(result.ravel() - expected).sum() for result in results)
        return math.sqrt(worst / np.square(expected - self.network.runner.centre).sum())


def time_calls(call: Callable[[], object]) -> Timing:
    """Times a function that returns only when its work is done."""

    def repeated(count: int) -> Callable[[], None]:
        def batch() -> None:
            for _ in range(count):
                call()

        return batch

    return measure(repeated)
