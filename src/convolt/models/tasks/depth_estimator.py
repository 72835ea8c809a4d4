"""Runs the networks that tell how far away each pixel is."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from convolt.graph.tensor import Tensor
from convolt.media.reading import ImageLike
from convolt.models.model import ModelTarget
from convolt.models.preprocessing import Preprocessor
from convolt.models.tasks.picture_model import PictureModel, Resized
from convolt.models.tasks.resizing import resized


class DepthEstimator(PictureModel):
    """A model that estimates depth. `network` turns `[1, 3, height, width]` into `[height, width]`.

    `is_metric` is for the command, and is not public: the values are distances, not their inverses.
    """

    def __init__(
        self,
        name: str,
        network: Callable[[Tensor], Tensor],
        preprocessor: Preprocessor,
        is_metric: bool,
        target: ModelTarget,
    ) -> None:
        self.is_metric = is_metric
        super().__init__(name, network, preprocessor, target)

    def depth(self, image: ImageLike | Resized) -> NDArray[np.float32]:
        picture = self.resized(image)
        return resized(self._run(self._network_input(picture)), picture.height, picture.width, "cubic")
