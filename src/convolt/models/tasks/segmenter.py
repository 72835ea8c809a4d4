"""Runs the networks that outline the object at some points or in a box."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from convolt.errors import UsageError
from convolt.graph.tensor import Tensor
from convolt.media.picture import Picture
from convolt.media.reading import ImageLike, as_picture
from convolt.models.model import Model, ModelTarget
from convolt.models.tasks.resizing import resized
from convolt.runtime.device_array import DeviceArray
from convolt.runtime.inspection.profile import Profile

_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
_STD = np.array([58.395, 57.12, 57.375], np.float32)


class Mark(IntEnum):
    """What a point stands for, as Segment Anything numbers it."""

    OUTSIDE = 0
    INSIDE = 1
    BOX_START = 2
    BOX_END = 3


class Prompt(NamedTuple):
    points: NDArray[np.float64]  # [count, (x, y)], in the network's pixels
    marks: list[Mark]


class Sam(Protocol):
    size: int  # of the square that it sees
    embedding_shape: tuple[int, ...]

    def embed_image(self, x: Tensor) -> Tensor: ...

    def embed_prompt(self, prompt: Prompt) -> NDArray[np.float32]: ...

    def decode(self, embedding: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Returns logits `[rows, columns, masks]` over the whole square, and each mask's score."""


class _Encoded(NamedTuple):
    picture: Picture
    embedding: DeviceArray


class Segmenter(Model):
    """A model that outlines objects.

    It keeps the last picture's embedding on the device, so that another prompt runs only the decoder.

    What this class adds to `Model` is for the harness, and is not public.
    """

    def __init__(self, name: str, network: Sam, target: ModelTarget) -> None:
        super().__init__(name, network.embed_image, target)
        self.network = network
        self.decoder = self._program.beside(network.decode)
        self._last: _Encoded | None = None

    def segment(
        self,
        image: ImageLike,
        *,
        points: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
        box: ArrayLike | None = None,
    ) -> NDArray[np.bool_]:
        picture, size = as_picture(image), self.network.size
        prompt = make_prompt(picture, size, points, exclude, box)
        results = self.decoder(self._embedding(picture), self.network.embed_prompt(prompt))
        masks, scores = map(self._finite, results)
        # Mask 0 is trained for clear prompts. One point may mean a part or a whole, which the others offer.
        best = 1 + scores[1:].argmax() if len(prompt.marks) == 1 else 0
        height, width = _fitted(picture, size)
        logits = resized(masks[..., best], size, size, "linear")[:height, :width]
        return resized(logits, picture.height, picture.width, "linear") > 0

    def explain(self, image: ImageLike) -> str:
        return f"{super().explain(image)}\n\n{self.decoder.explain(*self._decoder_input())}"

    def profile(self, image: ImageLike) -> Profile:
        return super().profile(image) + self.decoder.profile(*self._decoder_input())

    def _decoder_input(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns stand-in arguments for the decoder, in the shapes that a prompt of one point gives."""
        points = self.network.embed_prompt(Prompt(np.zeros((1, 2)), [Mark.INSIDE]))
        return np.zeros(self.network.embedding_shape, np.float32), points

    def _embedding(self, picture: Picture) -> DeviceArray:
        last = self._last
        if last is None or not _same(last.picture, picture):
            self._last = last = None  # so that two embeddings are never on the device
            embedding = self._program(self._network_input(picture), keep=True)
            # A copy, as the caller may go on to draw in the array.
            alpha = None if picture.alpha is None else picture.alpha.copy()
            self._last = last = _Encoded(Picture(picture.colour.copy(), alpha, picture.profile), embedding)
        return last.embedding

    def _network_input(self, image: ImageLike) -> NDArray[Any]:
        picture, size = as_picture(image), self.network.size
        height, width = _fitted(picture, size)
        seen = Image.fromarray(picture.in_srgb().over_white().colour)
        pixels = np.asarray(seen.resize((width, height), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
        square = np.zeros((1, 3, size, size), np.float32)
        square[0, :, :height, :width] = (pixels - _MEAN[:, None, None]) / _STD[:, None, None]
        return square


def make_prompt(
    picture: Picture, size: int, points: ArrayLike | None, exclude: ArrayLike | None, box: ArrayLike | None
) -> Prompt:
    inside, outside = _points("points", points, picture), _points("exclude", exclude, picture)
    corners = _corners(box, picture)
    if not len(inside) and not len(corners):
        raise UsageError("segment needs a point on the object, or a box around it")
    marks = [Mark.INSIDE] * len(inside) + [Mark.OUTSIDE] * len(outside)
    marks += [Mark.BOX_START, Mark.BOX_END][: len(corners)]
    height, width = _fitted(picture, size)
    return Prompt(
        np.vstack([inside, outside, corners]) * [width / picture.width, height / picture.height], marks
    )


def _points(name: str, given: ArrayLike | None, picture: Picture) -> NDArray[np.float64]:
    points = _numbers([] if given is None else given)
    if points is None or (points.size and (points.ndim > 2 or points.shape[-1:] != (2,))):
        raise UsageError(f"{name} is a list of (x, y) pairs, not {given!r:.80}")
    for x, y in points.reshape(-1, 2):
        if not (0 <= x <= picture.width and 0 <= y <= picture.height):
            raise UsageError(f"the point {x:g},{y:g} is outside the {picture.width}×{picture.height} picture")
    return points.reshape(-1, 2)


def _corners(given: ArrayLike | None, picture: Picture) -> NDArray[np.float64]:
    """Checks a box and returns its corners. It may stick out of the picture, as detectors' boxes often do."""
    if given is None:
        return np.empty((0, 2))
    box = _numbers(given)
    if box is None or box.shape != (4,) or not (box[:2] < box[2:]).all():
        raise UsageError(f"a box is left, top, right and bottom, in that order, not {given!r:.80}")
    if not ((box[:2] < [picture.width, picture.height]) & (box[2:] > 0)).all():
        edges = ",".join(f"{edge:g}" for edge in box)
        raise UsageError(f"the box {edges} is outside the {picture.width}×{picture.height} picture")
    return box.reshape(2, 2)


def _numbers(given: ArrayLike) -> NDArray[np.float64] | None:
    try:
        numbers = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        return None
    return numbers if np.isfinite(numbers).all() else None


def _fitted(picture: Picture, size: int) -> tuple[int, int]:
    """Returns the height and width that the picture takes up in the top left of the square."""
    scale = size / max(picture.height, picture.width)
    return max(int(picture.height * scale + 0.5), 1), max(int(picture.width * scale + 0.5), 1)


def _same(one: Picture, other: Picture) -> bool:
    alike = one.profile == other.profile and one.colour.dtype == other.colour.dtype
    return alike and np.array_equal(one.array(), other.array())
