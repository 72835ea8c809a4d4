"""Runs one function both through convolt and through PyTorch, whose ops take the same arguments."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import convolt
from convolt import ops
from convolt.backends.cpu.tiling import limits
from support import nmse


def _deform_conv2d(x, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    from kornia.feature.aliked.deform_conv2d import deform_conv2d

    return deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)


TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ops.__all__ if hasattr(torch, name)}
    | vars(torch.nn.functional)
    | {"deform_conv2d": _deform_conv2d}
)


class Function(torch.nn.Module):
    """A module that calls a function."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def run(function, *arrays, device="cpu"):
    return convolt.compile(function, device=device, fallback=False)(*arrays)


def reference(function, *arrays):
    """Returns `function(torch ops, *arrays)`, computed in float64."""
    return function(TORCH, *(torch.tensor(np.array(array, np.float64)) for array in arrays)).numpy()


def check(function, *arrays, constants=(), device="cpu"):
    """Asserts that `function(ops, *arrays, *constants)` agrees with PyTorch to f32 accuracy."""
    result = run(lambda *tensors: function(ops, *tensors, *constants), *arrays, device=device)
    assert result.dtype == np.float32
    assert nmse(result, reference(function, *arrays, *constants)) <= 1e-9


@contextmanager
def small_tiles(cache=64):
    with mock.patch.multiple(limits, cache=cache, scratch=32 * cache):
        yield
