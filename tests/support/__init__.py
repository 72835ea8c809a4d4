"""Helpers that several test files share."""

from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def shared_data(name):
    """Returns the path of reference data that may lie beside the checkout, or skips the test without it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def uniform(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(dtype)


def nmse(result, reference):
    result, reference = np.asarray(result, np.float64), np.asarray(reference, np.float64)
    assert result.shape == reference.shape
    return np.square(result - reference).sum() / max(np.square(reference).sum(), 1e-300)
