"""Runs the networks that turn a picture or a sound into a row of numbers for each token.

`profile_embedding` is for the command, and is not public.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UsageError
from convolt.graph.tensor import Tensor
from convolt.media.audio import AudioLike, Samples, as_samples
from convolt.media.reading import ImageLike
from convolt.media.spectrogram import HOP, SAMPLE_RATE, log_mel
from convolt.models.model import Model, ModelTarget
from convolt.models.preprocessing import Preprocessor
from convolt.models.tasks.picture_model import PictureModel, Resized
from convolt.runtime.inspection.profile import Profile

Network = Callable[[Tensor], Tensor]

_FRAMES_PER_TOKEN = 2
_SAMPLES_PER_TOKEN = _FRAMES_PER_TOKEN * HOP


class ImageEmbedder(PictureModel):
    def __init__(
        self,
        name: str,
        tower: Network,
        projector: Network | None,
        preprocessor: Preprocessor,
        target: ModelTarget,
    ) -> None:
        def network(pixels: Tensor, projects: bool = True) -> Tensor:
            return (projector(tower(pixels)) if projector and projects else tower(pixels))[0]

        super().__init__(name, network, preprocessor, target)

    def embed(
        self, source: ImageLike | AudioLike | Resized, *, projector: bool = True, short_context: bool = False
    ) -> NDArray[np.float32]:
        if short_context or isinstance(source, tuple):
            raise UsageError(f"{self.name} takes pictures; samples and a short context are for audio")
        pixels = self._network_input(source)
        return self._run(pixels) if projector else self._run(pixels, False)

    def profile_embedding(self, path: Path, projector: bool, short_context: bool) -> Profile:
        pixels = self._network_input(path)
        return self._program.profile(pixels) if projector else self._program.profile(pixels, False)


class AudioEmbedder(Model):
    """A model that embeds sound.

    `encoder` takes a log-mel spectrogram of `bands` rows, and gives at most `context` tokens.
    """

    def __init__(self, name: str, encoder: Network, bands: int, context: int, target: ModelTarget) -> None:
        self._bands, self._window = bands, context * _SAMPLES_PER_TOKEN
        super().__init__(name, lambda features: encoder(features)[0], target)

    def embed(
        self, source: ImageLike | AudioLike, *, projector: bool = True, short_context: bool = False
    ) -> NDArray[np.float32]:
        spectrograms = self._spectrograms(as_samples(source, SAMPLE_RATE), short_context)
        return np.concatenate([self._run(features) for features in spectrograms])

    def profile_embedding(self, path: Path, projector: bool, short_context: bool) -> Profile:
        return self._program.profile(self._network_input(path, short_context))

    def _network_input(self, image: ImageLike | AudioLike, short_context: bool = False) -> NDArray[Any]:
        return next(self._spectrograms(as_samples(image, SAMPLE_RATE), short_context))

    def _spectrograms(self, samples: Samples, short_context: bool) -> Iterator[NDArray[np.float32]]:
        """Yields a spectrogram for each window of the sound. The last is padded with silence."""
        for start in range(0, len(samples), self._window):
            heard = samples[start : start + self._window]
            features = log_mel(np.pad(heard, (0, self._window - len(heard))), self._bands)
            if short_context:
                features = features[:, : math.ceil(len(heard) / _SAMPLES_PER_TOKEN) * _FRAMES_PER_TOKEN]
            yield features[None]
