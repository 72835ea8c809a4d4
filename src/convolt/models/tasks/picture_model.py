"""Has what the models share that see a whole picture at once, resized to suit them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt.graph.definitions.pixels import as_argument
from convolt.graph.host_array import HostArray
from convolt.media.reading import ImageLike, as_shown
from convolt.models.model import Model, ModelTarget
from convolt.models.preprocessing import Preprocessor


@dataclass(frozen=True, eq=False)
class Resized:
    """A picture as a network is to see it, and the size that it had."""

    pixels: NDArray[np.uint8]  # [height, width, 3]
    height: int
    width: int


class PictureModel(Model):
    """A model whose `network` takes normalised `[N, 3, height, width]`. The device does the normalising.

    What this class adds to `Model` is for the commands, and is not public.
    """

    def __init__(
        self, name: str, network: Callable[..., Any], preprocessor: Preprocessor, target: ModelTarget
    ) -> None:
        self._preprocessor = preprocessor
        super().__init__(name, preprocessor.normalise.before(network), target)

    def resized(self, image: ImageLike | Resized) -> Resized:
        """Does the host's share of the work, on any thread. The result can stand in for the image."""
        return image if isinstance(image, Resized) else self.resized_as_it_is(as_shown(image))

    def resized_as_it_is(self, shown: Image.Image) -> Resized:
        """Does the same for a picture that `as_shown` has given."""
        return Resized(np.asarray(self._preprocessor.resize(shown)), shown.height, shown.width)

    def _network_input(self, image: ImageLike | Resized) -> HostArray:
        return as_argument(self.resized(image).pixels[None])
