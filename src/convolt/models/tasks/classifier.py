"""Runs the networks that name what a picture shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UsageError
from convolt.graph.definitions.pixels import as_argument
from convolt.graph.tensor import Tensor
from convolt.media.reading import ImageLike
from convolt.models.model import ModelTarget, Prediction
from convolt.models.preprocessing import Preprocessor
from convolt.models.tasks.picture_model import PictureModel, Resized
from convolt.models.weights import Settings


class Classifier(PictureModel):
    """A model that labels pictures. `config` is transformers' config.json, which names the classes."""

    def __init__(
        self,
        name: str,
        network: Callable[[Tensor], Tensor],
        preprocessor: Preprocessor,
        config: Settings,
        target: ModelTarget,
    ) -> None:
        self._labels = config.get("id2label", {})
        self._multi_label = config.get("problem_type", "") == "multi_label_classification"
        super().__init__(name, network, preprocessor, target)

    def classify(self, image: ImageLike | Resized, *, top: int = 5) -> list[Prediction]:
        if not isinstance(top, int | np.integer) or top < 1:
            raise UsageError(f"top is a number of labels, at least 1, not {top!r}")
        return self._likeliest(self.logits(image)[None], top)[0]

    def classify_batch(self, pictures: Sequence[Resized], size: int, top: int) -> list[list[Prediction]]:
        """Labels up to `size` pictures in one run. Fewer are padded, as a new shape costs more to plan."""
        batch = np.stack([each.pixels for each in pictures] + [pictures[-1].pixels] * (size - len(pictures)))
        return self._likeliest(self._run(as_argument(batch)).reshape(size, -1)[: len(pictures)], top)

    def logits(self, image: ImageLike | Resized) -> NDArray[np.float32]:
        return self._run(self._network_input(image)).reshape(-1)

    def _likeliest(self, scores: NDArray[np.float32], top: int) -> list[list[Prediction]]:
        """Takes a row for each picture, all at once: after each NumPy call, the readers get their turn."""
        logits = scores.astype(np.float64)
        if self._multi_label or logits.shape[1] == 1:
            probabilities = np.exp(-np.logaddexp(0, -logits))
        else:
            powers = np.exp(logits - logits.max(axis=1, keepdims=True))
            probabilities = powers / powers.sum(axis=1, keepdims=True)
        order = np.argsort(-logits, kind="stable")[:, :top]
        rows = zip(order.tolist(), np.take_along_axis(probabilities, order, 1).tolist(), strict=True)
        return [list(map(self._prediction, *row)) for row in rows]

    def _prediction(self, index: int, probability: float) -> Prediction:
        return Prediction(str(self._labels.get(str(index), f"class {index}")), probability)
