"""Runs the networks that name what a picture shows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UsageError
from convolt.graph.tensor import Tensor
from convolt.media.picture import Picture
from convolt.media.reading import ImageLike, as_picture
from convolt.models.model import Model, ModelTarget, Prediction
from convolt.models.weights import Settings


class Classifier(Model):
    """A model that labels pictures. `config` is transformers' config.json, which names the classes."""

    def __init__(
        self,
        name: str,
        network: Callable[[Tensor], Tensor],
        preprocess: Callable[[Picture], NDArray[np.float32]],
        config: Settings,
        target: ModelTarget,
    ) -> None:
        self._preprocess = preprocess
        self._labels = config.get("id2label", {})
        self._multi_label = config.get("problem_type", "") == "multi_label_classification"
        super().__init__(name, network, target)

    def classify(self, image: ImageLike, *, top: int = 5) -> list[Prediction]:
        if not isinstance(top, int | np.integer) or top < 1:
            raise UsageError(f"top is a number of labels, at least 1, not {top!r}")
        logits = self.logits(image).astype(np.float64)
        if self._multi_label or len(logits) == 1:
            probabilities = np.exp(-np.logaddexp(0, -logits))
        else:
            probabilities = np.exp(logits - np.logaddexp.reduce(logits))
        return [
            Prediction(str(self._labels.get(str(index), f"class {index}")), float(probabilities[index]))
            for index in np.argsort(-logits, kind="stable")[:top]
        ]

    def logits(self, image: ImageLike) -> NDArray[np.float32]:
        return self._run(self._network_input(image)).reshape(-1)

    def _network_input(self, image: ImageLike) -> NDArray[Any]:
        return self._preprocess(as_picture(image))
