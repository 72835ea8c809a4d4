"""Runs each kind of model on one input, in two ways: from NumPy to NumPy, and wholly on its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Precision
from convolt.media.frames import as_frames
from convolt.models.loading import build_model
from convolt.models.model import Model, ModelTarget, network_of
from convolt.models.networks import mobile_sam
from convolt.models.tasks.autoencoder import Autoencoder, Direction
from convolt.models.tasks.segmenter import Mark, Prompt, Segmenter
from convolt.models.weights import Weights
from convolt.runtime.device_array import DeviceArray

Floats = NDArray[np.float32]
Call = Callable[..., Any]  # takes a program and its arguments, and leaves the results on the device


class Runner:
    """Runs a model that is one program. A node that its device declines raises `UnsupportedError`."""

    centre: ClassVar[float] = 0  # of the results; an offset would flatter a relative error

    def __init__(self, weights: Path, device: str, precision: Precision, x: Floats) -> None:
        self._x = x
        self._model = self._load(weights, ModelTarget(device, precision, fallback=False))
        self._program = network_of(self._model)

    def _load(self, weights: Path, target: ModelTarget) -> Model:
        return build_model(weights, target)

    def on_host(self) -> Floats:
        result: Floats = self._program(self._x)
        return result

    def arrays(self) -> Sequence[Floats]:
        """Returns the arrays that must be on the device for `on_device`."""
        return [self._x]

    def on_device(self, call: Call, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        return [call(self._program, *arrays)]

    def joined(self, results: Sequence[Floats]) -> Floats:
        """Joins the results of `on_device` into what `on_host` gives."""
        return results[0]


def prompt_point(side: int) -> NDArray[np.float64]:
    return np.array([[side // 2, side // 4]], np.float64)


class Segmenting(Runner):
    """Turns a picture into the logits of all masks. The prompt is embedded first, as the reference's is."""

    _model: Segmenter

    def __init__(self, weights: Path, device: str, precision: Precision, x: Floats) -> None:
        super().__init__(weights, device, precision, x)
        self._decoder = self._model.decoder
        self._tokens = self._model.network.embed_prompt(Prompt(prompt_point(x.shape[-1]), [Mark.INSIDE]))

    def _load(self, weights: Path, target: ModelTarget) -> Model:
        return mobile_sam.build(Weights.read(weights), target, size=self._x.shape[-1])

    def on_host(self) -> Floats:
        masks: Floats = self._decoder(self._program(self._x, keep=True), self._tokens)[0]
        return masks

    def arrays(self) -> Sequence[Floats]:
        return [self._x, self._tokens]

    def on_device(self, call: Call, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        pixels, tokens = arrays
        return [call(self._decoder, call(self._program, pixels), tokens)[0]]


class _Coding(Runner):
    """Runs a VAE once for each latent frame, and passes its cache from one run to the next."""

    _model: Autoencoder
    _direction: ClassVar[Direction]

    def on_device(self, call: Call, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        cache: list[DeviceArray] = []
        results = []
        for x in arrays:
            *cache, y = call(self._program, x, self._direction, *cache)
            results.append(y)
        return results


class Decoding(_Coding):
    centre = 0.5
    _direction = "decode"

    def on_host(self) -> Floats:
        return self._model.decode(self._x)

    def arrays(self) -> Sequence[Floats]:
        return self._model.latent_frames(self._x)

    def joined(self, results: Sequence[Floats]) -> Floats:
        return np.clip(np.concatenate(results), 0, 1)


class Encoding(_Coding):
    _direction = "encode"

    def on_host(self) -> Floats:
        return self._model.encode(self._x)

    def arrays(self) -> Sequence[Floats]:
        return list(self._model.frame_groups(as_frames(self._x)))

    def joined(self, results: Sequence[Floats]) -> Floats:
        return np.concatenate(results, self._model.space.step_axis)
