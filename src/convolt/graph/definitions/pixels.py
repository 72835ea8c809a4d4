"""Defines the ops between a picture's own samples and floats from 0 to 1.

They let pixels cross the bus as the 8 or 16-bit values that they are. Only models use them, and no other
op takes their types.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.formats.dtypes import F32, DType
from convolt.graph.definitions.checks import require, require_floats
from convolt.graph.host_array import HostArray
from convolt.graph.node import Node, Op, Shape

# GGUF has no ids for these, and no file holds them.
U8 = DType("u8", -1, 1, 1, np.uint8)
U16 = DType("u16", -1, 1, 2, np.uint16)

WHITE = {U8: 255, U16: 65535, F32: 1}
LUMA = (0.299, 0.587, 0.114)  # BT.601, as Pillow and OpenCV weigh the channels


def sample_type(dtype: np.dtype[Any]) -> DType:
    return next(each for each in WHITE if each.numpy is dtype.type)


def as_argument(pixels: NDArray[Any]) -> HostArray:
    """Marks pixels to be passed to a compiled function as they are. A bare array of integers becomes i32."""
    return HostArray(pixels, pixels.shape, sample_type(pixels.dtype))


@dataclass(frozen=True)
class FromPixels(Op):
    """Turns each u8 or u16 sample into a float from 0 to 1."""

    name = "from_pixels"

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        require(x.dtype in (U8, U16), self.name, f"needs u8 or u16, not {x.dtype}")
        return x.shape, F32


@dataclass(frozen=True)
class ToPixels(Op):
    """Clamps, rounds and interleaves RGB `[3, H, W]`, and any alpha `[1, H, W]`, into `[H, W, channels]`.

    What NaN gives is undefined, so the caller must look for it.
    """

    name = "to_pixels"
    dtype: DType
    is_grey: bool = False  # the three clamped colours become their luma

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        require_floats(self.name, *inputs)
        shapes, size = [x.shape for x in inputs], inputs[0].shape[1:]
        fits = len(size) == 2 and shapes in ([(3, *size)], [(3, *size), (1, *size)])
        require(fits, self.name, f"needs three planes, and perhaps one of alpha, not {shapes}")
        require(self.dtype in WHITE, self.name, f"pixels are not {self.dtype}")
        return (*size, (1 if self.is_grey else 3) + len(inputs) - 1), self.dtype
