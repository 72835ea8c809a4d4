"""Defines `Model`, which `convolt.load` returns, with a method for each task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convolt.backends.base import Device, Precision
from convolt.errors import Error, OutOfMemoryError, UsageError
from convolt.graph.host_array import HostArray
from convolt.notices import notices
from convolt.runtime.compiled_function import CompiledFunction
from convolt.runtime.devices import open_device
from convolt.runtime.inspection.profile import Profile
from convolt.runtime.workspace import Workspace

if TYPE_CHECKING:
    from convolt.media.audio import AudioLike
    from convolt.media.frames import FramesLike
    from convolt.media.reading import ImageLike

Progress = Callable[[int, int], object]  # told how many steps are done, and of how many


class Prediction(NamedTuple):
    label: str
    probability: float


class ModelTarget(NamedTuple):
    """Where a model is to run."""

    device: str
    precision: Precision | None  # None: f16 if the device has matrix units
    max_memory: int | None = None
    fallback: bool = True  # whether the CPU may run what the device declines

    def precision_on(self, device: Device) -> Precision:
        return self.precision or ("f16" if device.info.matrix_size else "f32")


class NoRoomAtF32(OutOfMemoryError):
    """A run overflowed at f16 and does not fit at f32. Smaller tiles may."""


class Model(ABC):
    """A network with its weights, on a device. A task that it is not made for raises `UsageError`.

    An image is a path, a Pillow image, or an array `[height, width]` or `[height, width, channels]` of
    uint8, uint16 or floats from 0 to 1.
    """

    def __init__(self, name: str, network: Callable[..., Any], target: ModelTarget) -> None:
        device = open_device(target.device)
        precision = target.precision_on(device)
        self._name = name
        self._program = CompiledFunction(
            network, Workspace(device, target.max_memory), precision, target.fallback
        )

    @property
    def name(self) -> str:
        """The network that was detected, for people to read."""
        return self._name

    @property
    def device(self) -> str:
        return self._program.device

    @property
    def precision(self) -> str:
        return self._program.precision

    def classify(self, image: ImageLike, *, top: int = 5) -> list[Prediction]:
        """Returns the `top` likeliest labels, the likeliest first."""
        raise self._cannot("classify")

    def logits(self, image: ImageLike) -> NDArray[np.float32]:
        """Returns a classifier's raw score for each class."""
        raise self._cannot("classify")

    def upscale(
        self,
        image: ImageLike,
        *,
        scale: float | None = None,
        tile: int | None = None,
        progress: Progress | None = None,
    ) -> NDArray[Any]:
        """Returns the enlarged picture, with the type and channels that it had.

        A `scale` other than the network's own resizes its result. `progress` is called with the number of
        tiles done and their total.
        """
        raise self._cannot("upscale")

    def embed(
        self, source: ImageLike | AudioLike, *, projector: bool = True, short_context: bool = False
    ) -> NDArray[np.float32]:
        """Returns `[tokens, width]` for an image, or for audio: a path or a pair `(samples, sample rate)`.

        Without `projector`, Gemma-3 gives its tower's tokens. With `short_context`, Whisper encodes the
        audio's own length, not padded to 30 seconds.
        """
        raise self._cannot("embed")

    def depth(self, image: ImageLike) -> NDArray[np.float32]:
        """Returns relative inverse depth `[height, width]`, so nearer is larger, or else metres if metric."""
        raise self._cannot("estimate depth")

    def segment(
        self,
        image: ImageLike,
        *,
        points: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
        box: ArrayLike | None = None,
    ) -> NDArray[np.bool_]:
        """Returns the mask `[height, width]` of one object.

        The object has the `points` `(x, y)`, lacks those in `exclude`, and lies in the `box` `(left, top,
        right, bottom)`. The same image again is not encoded again.
        """
        raise self._cannot("segment")

    def encode(self, frames: FramesLike) -> NDArray[np.float32]:
        """Returns a VAE's unscaled latents for an image, several, or the path of a video or folder."""
        raise self._cannot("encode")

    def decode(self, latents: ArrayLike, *, progress: Progress | None = None) -> NDArray[np.float32]:
        """Returns the frames `[frames, height, width, 3]` of some latents, as RGB from 0 to 1.

        `progress` is called with the number of frames done and their total.
        """
        raise self._cannot("decode")

    def matte(self, image: ImageLike, *, size: int | None = None) -> NDArray[Any]:
        """Returns the picture with alpha as its last channel, which makes the background transparent.

        The network sees it squeezed to `size` pixels a side.
        """
        raise self._cannot("matte")

    def stream(self, frames: FramesLike, **options: Any) -> Iterator[NDArray[Any]]:
        """Gives what this model's `upscale`, `depth` or `matte` makes of each frame, with these `options`.

        `frames` is any iterable of images, or the path of a video, an animation or a folder. A few frames are
        read and computed ahead, on other threads, while the caller works on a result.
        """
        from convolt.models.streaming import results

        return results(self, frames, options)

    def explain(self, image: ImageLike) -> str:
        """Returns the table of `Program.explain` for one run of the network on this image."""
        return self._program.explain(self._network_input(image))

    def profile(self, image: ImageLike) -> Profile:
        """Profiles one run of the network on this image, as `Program.profile` does."""
        return self._program.profile(self._network_input(image))

    def __repr__(self) -> str:
        return f"Model({self.name} on {self.device} at {self.precision})"

    @abstractmethod
    def _network_input(self, image: ImageLike) -> NDArray[Any] | HostArray: ...

    def _run(self, *arguments: Any) -> NDArray[np.float32]:
        """Runs the network and returns its last result."""
        return self._results(*arguments)[-1]

    def _results(self, *arguments: Any) -> tuple[NDArray[Any], ...]:
        """Runs the network. If its last result shows an overflow at f16, the model goes on at f32."""
        program = self._program  # which another thread may replace meanwhile
        results = _as_tuple(program(*arguments))
        if program.precision == "f32":
            self._finite(results[-1])
            return results
        if np.isfinite(results[-1]).all():
            return results
        wider = self._wider()
        try:
            results = _as_tuple(wider(*arguments))
        except OutOfMemoryError as error:
            raise NoRoomAtF32(f"{self.name} overflowed at f16, and at f32 {error}") from None
        if not np.isfinite(results[-1]).all():
            raise Error(f"{self.name} gave NaN or infinity at f16 and at f32; its weights may be damaged")
        self._go_on_with(wider)
        return results

    def _wider(self) -> CompiledFunction:
        program = self._program
        return program if program.precision == "f32" else program.at_precision("f32")

    def _go_on_with(self, wider: CompiledFunction) -> None:
        if self.precision == "f16":
            self._program = wider
            notices.warning("convolt: %s overflowed at f16, and runs at f32 from here on", self.name)

    def _finite(self, result: NDArray[np.float32]) -> NDArray[np.float32]:
        if not np.isfinite(result).all():
            advice = "try precision f32" if self.precision == "f16" else "its weights may be damaged"
            raise Error(f"{self.name} gave NaN or infinity on {self.device} at {self.precision}; {advice}")
        return result

    def _cannot(self, task: str) -> UsageError:
        return UsageError(f"{self.name} is not a network that can {task}")


def network_of(model: Model) -> CompiledFunction:
    """Returns the model's network, without the work that prepares its inputs and finishes its results."""
    return model._program


def _as_tuple(results: Any) -> tuple[NDArray[Any], ...]:
    return results if isinstance(results, tuple) else (results,)
