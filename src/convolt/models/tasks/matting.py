"""Runs the networks that tell a picture's subject from its background."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt import ops
from convolt.errors import UsageError
from convolt.graph.definitions.pixels import as_argument
from convolt.graph.host_array import HostArray
from convolt.graph.tensor import Tensor
from convolt.media.picture import Picture, convert, resize_pixels
from convolt.media.reading import ImageLike, as_picture
from convolt.models.model import Model, ModelTarget
from convolt.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD, MAX_SIZE, Normaliser
from convolt.models.weights import Weights
from convolt.runtime.inspection.profile import Profile

DEFAULT_SIZE = 1024

_SIZE_KEY = "birefnet.image_size"
_MULTIPLE = 32
# vision.cpp marks a network that was trained on pictures at their own sizes, up to this one.
_OWN_SIZE, _MAX_OWN_SIZE = -1, 2304


class Matting(Model):
    """A model that cuts out subjects. `network` gives a logit for each pixel of `[1, 3, height, width]`.

    What this class adds to `Model` is for the command, and is not public.
    """

    def __init__(
        self, name: str, network: Callable[[Tensor], Tensor], weights: Weights, target: ModelTarget
    ) -> None:
        self._size = weights.metadata.get(_SIZE_KEY, DEFAULT_SIZE)
        if self._size != _OWN_SIZE and not _is_size(self._size):
            raise weights.metadata.unusable(_SIZE_KEY)
        self._normalise = Normaliser(
            weights.settings("preprocessor_config.json"), IMAGENET_MEAN, IMAGENET_STD
        )
        super().__init__(name, self._normalise.before(lambda image: ops.sigmoid(network(image))), target)

    def matte(self, image: ImageLike, *, size: int | None = None) -> NDArray[Any]:
        return self.cut_out(as_picture(image), size).array()

    def cut_out(self, picture: Picture, size: int | None) -> Picture:
        opacity = self._run(self._network_input(picture, size))[0, 0, :, :, None]
        alpha = resize_pixels(opacity, picture.height, picture.width)
        if picture.alpha is not None:
            alpha = alpha * convert(picture.alpha, np.float32)
        return replace(picture, alpha=convert(alpha, picture.colour.dtype))

    def profile_at(self, picture: Picture, size: int | None) -> Profile:
        return self._program.profile(self._network_input(picture, size))

    def _network_input(self, image: ImageLike, size: int | None = None) -> HostArray:
        if size is not None and not _is_size(size):
            raise UsageError(f"size is a multiple of {_MULTIPLE} up to {MAX_SIZE}, not {size!r}")
        shown, side = as_picture(image).in_srgb().over_white(), size or self._size
        width, height = _own_sides(shown.width, shown.height) if side == _OWN_SIZE else (side, side)
        return as_argument(resize_pixels(shown.colour, height, width, Image.Resampling.BILINEAR)[None])


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and size in range(_MULTIPLE, MAX_SIZE + 1, _MULTIPLE)


def _own_sides(width: int, height: int) -> tuple[int, int]:
    shrink = max(width / _MAX_OWN_SIZE, height / _MAX_OWN_SIZE, 1)
    across, down = (math.ceil(max(round(side / shrink), 1) / _MULTIPLE) for side in (width, height))
    return across * _MULTIPLE, down * _MULTIPLE
