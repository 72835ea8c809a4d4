"""Runs the networks that tell how far away each pixel is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.graph.tensor import Tensor
from convolt.media.picture import Picture
from convolt.media.reading import ImageLike, as_picture
from convolt.models.model import Model, ModelTarget
from convolt.models.tasks.resizing import resized


class DepthEstimator(Model):
    """A model that estimates depth. `network` turns `[1, 3, height, width]` into `[height, width]`.

    `is_metric` is for the command, and is not public: the values are distances, not their inverses.
    """

    def __init__(
        self,
        name: str,
        network: Callable[[Tensor], Tensor],
        preprocess: Callable[[Picture], NDArray[np.float32]],
        is_metric: bool,
        target: ModelTarget,
    ) -> None:
        self._preprocess = preprocess
        self.is_metric = is_metric
        super().__init__(name, network, target)

    def depth(self, image: ImageLike) -> NDArray[np.float32]:
        picture = as_picture(image)
        return resized(self._run(self._network_input(picture)), picture.height, picture.width, "cubic")

    def _network_input(self, image: ImageLike) -> NDArray[Any]:
        return self._preprocess(as_picture(image))
