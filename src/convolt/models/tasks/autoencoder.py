"""Runs the networks that turn frames into latents and back, a few frames at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convolt import ops
from convolt.errors import UsageError
from convolt.formats.dtypes import F32
from convolt.graph.tensor import Tensor
from convolt.graph.trace import TensorType
from convolt.media.frames import FramesLike, as_frames
from convolt.media.picture import Picture, convert
from convolt.media.reading import ImageLike, as_picture
from convolt.media.tiling import Tiling
from convolt.models.model import Model, ModelTarget, NoRoomAtF32, Progress
from convolt.models.tasks.frame_tiles import Floats, FrameTiles, Plane
from convolt.models.tasks.tile_choice import first_fitting
from convolt.models.weights import Weights
from convolt.notices import notices
from convolt.runtime.compiled_function import Resident
from convolt.runtime.inspection.profile import Profile

Direction = Literal["encode", "decode"]

_PREFIXES = ("first_stage_model", "vae")  # of the autoencoder in a whole diffusion checkpoint
_DISTINCT_STEPS = 3  # the cache is full by then, and all later steps are alike


def autoencoder_in(weights: Weights) -> Weights:
    return next((weights[prefix] for prefix in _PREFIXES if weights[prefix].names()), weights)


class FrameCache:
    """While a step is traced, what its layers kept at the step before, and what they keep for the next.

    Layers take and keep in the order in which they run. Frames are `[1, frames, height, width, channels]`.
    """

    def __init__(self, before: Iterable[Tensor], dtype: str) -> None:
        self._before = list(before)
        self._dtype = dtype
        self.is_first_step = not self._before
        self.kept: list[Tensor] = []

    def preceded(self, frames: Tensor) -> Tensor:
        """Returns `frames` joined after those that this layer kept the last time."""
        return ops.cat([self._before.pop(0), ops.cast(frames, self._dtype)], 1)

    def keep(self, frames: Tensor) -> None:
        self.kept.append(ops.cast(frames, self._dtype))


# Between frames `[frames, height, width, 3]`, from 0 to 1, and latents with a batch of one.
Coder = Callable[[Tensor, FrameCache], Tensor]


class LatentSpace(NamedTuple):
    channels: int
    pixels: int  # on the side of one latent cell
    frames: int | None = None  # in each latent frame but the first; None: there is no time axis

    @property
    def layout(self) -> str:
        if self.frames is None:
            return f"[pictures, {self.channels}, height, width]"
        return f"[1, {self.channels}, frames, height, width]"

    @property
    def step_axis(self) -> int:
        return 0 if self.frames is None else 2


class Autoencoder(Model):
    """A model that encodes and decodes frames.

    What this class adds to `Model` is for the command and the harness, and is not public.
    """

    def __init__(
        self, name: str, encoder: Coder, decoder: Coder, space: LatentSpace, target: ModelTarget
    ) -> None:
        def step(x: Tensor, direction: Direction = "encode", *before: Tensor) -> tuple[Tensor, ...]:
            cache = FrameCache(before, precision)
            y = (encoder if direction == "encode" else decoder)(x, cache)
            # Results are computed in this order. Were the cache last, each layer's input would wait for it.
            return *cache.kept, y

        self.space = space
        frames, latents = Plane((1, 2), space.pixels), Plane((-2, -1), 1)
        self._tiles = {"encode": FrameTiles(frames, latents), "decode": FrameTiles(latents, frames)}
        super().__init__(name, step, target)
        precision = self.precision  # were `step` to hold the model, only a collection would free its memory

    def encode(self, frames: FramesLike) -> Floats:
        steps = self._coded("encode", self.frame_groups(as_frames(frames)))
        return np.concatenate(list(steps), self.space.step_axis)

    def decode(self, latents: ArrayLike, *, progress: Progress | None = None) -> Floats:
        count, *size = self.decoded_shape(latents)
        result = np.empty((count, *size), np.float32)
        for index, frame in enumerate(self.decoded_frames(latents, progress)):
            result[index] = frame
        return result

    def decoded_shape(self, latents: ArrayLike) -> tuple[int, int, int, int]:
        shape, space = self._checked(latents).shape, self.space
        count = 1 + (shape[space.step_axis] - 1) * (space.frames or 1)
        return count, shape[-2] * space.pixels, shape[-1] * space.pixels, 3

    def decoded_frames(self, latents: ArrayLike, progress: Progress | None) -> Iterator[Floats]:
        """Yields each frame when it is ready, so that a long video is held whole only if it is tiled."""
        report = progress or (lambda done, total: None)
        done, total = 0, self.decoded_shape(latents)[0]
        report(done, total)
        for frames in self._coded("decode", iter(self.latent_frames(latents))):
            done += len(frames)
            report(done, total)
            yield from np.clip(frames, 0, 1, out=frames)

    def profile_step(self, direction: Direction, source: Any) -> Profile:
        """Profiles the run for the second latent frame if there is one, since all later runs are like it."""
        inputs = self.frame_groups(as_frames(source)) if direction == "encode" else self.latent_frames(source)
        first = list(islice(inputs, _DISTINCT_STEPS))
        tiling = self._tiling(direction, first)
        *earlier, last = (self._tiles[direction].first_window(x, tiling) for x in first[:2])
        cache = self._program(earlier[0], direction, keep=True)[:-1] if earlier else ()
        return self._program.profile(last, direction, *cache)

    def _coded(self, direction: Direction, inputs: Iterator[Floats]) -> Iterator[Floats]:
        """Yields the result for each input, made in tiles if whole frames do not fit the device's memory."""
        first = list(islice(inputs, _DISTINCT_STEPS))
        tiling, inputs = self._announced_tiling(direction, first), chain(first, inputs)
        if self.space.frames is not None:
            yield from self._coded_clip(direction, inputs, tiling)
            return
        for x in inputs:
            try:
                yield from self._coded_clip(direction, [x], tiling)
            except NoRoomAtF32:
                self._go_on_with(self._wider())
                tiling = self._announced_tiling(direction, [x])
                yield from self._coded_clip(direction, [x], tiling)

    def _coded_clip(self, direction: Direction, clip: Iterable[Floats], tiling: Tiling) -> Iterable[Floats]:
        if len(tiling) == 1:
            return self._steps(direction, clip)
        axis = self.space.step_axis if direction == "encode" else 0

        def code(windows: list[Floats]) -> Floats:
            return np.concatenate(list(self._steps(direction, windows)), axis)

        return [self._tiles[direction].apply(code, list(clip), tiling)]

    def _steps(self, direction: Direction, inputs: Iterable[Floats]) -> Iterator[Floats]:
        cache: list[object] = []
        for x in inputs:
            if self.space.frames is None:
                yield self._run(x, direction)
                continue
            cache = list(self._program(x, direction, *cache, keep=True))
            yield self._finite(np.asarray(cache.pop()))

    def _announced_tiling(self, direction: Direction, first: Sequence[Floats]) -> Tiling:
        tiling = self._tiling(direction, first)
        if len(tiling) > 1:
            notices.warning(
                "convolt: whole frames do not fit in memory, so %s runs in %d tiles, which is not exact",
                self.name,
                len(tiling),
            )
        return tiling

    def _tiling(self, direction: Direction, first: Sequence[Floats]) -> Tiling:
        tiles, keep = self._tiles[direction], self.space.frames is not None

        def prepare(tiling: Tiling, whole: bool) -> None:
            cache: list[Resident] = []
            for x in first:
                window = TensorType(tiles.first_window(x, tiling).shape, F32)
                cache = self._program.prepare([window, direction, *cache], keep, whole)[:-1]

        return first_fitting(tiles.tilings(first[0]), prepare)

    def frame_groups(self, pictures: Iterator[Picture]) -> Iterator[Floats]:
        """Yields each latent frame's frames: the first alone, and the very last repeated to fill a group."""
        first, length = next(pictures), self.space.frames or 1
        yield self._pixels(first)[None]
        while group := list(islice(pictures, length)):
            for picture in group:
                if (picture.width, picture.height) != (first.width, first.height):
                    raise UsageError(
                        f"frames must have one size, but the first is {first.width}x{first.height} "
                        f"and another {picture.width}x{picture.height}"
                    )
            filled = chain(group, group[-1:] * (length - len(group)))
            yield np.stack([self._pixels(picture) for picture in filled])

    def _pixels(self, picture: Picture) -> Floats:
        """Returns RGB from 0 to 1, with the last row and column repeated up to a whole latent cell."""
        shown = (picture.in_srgb() if picture.profile else picture).over_white()
        rgb = np.broadcast_to(convert(shown.colour, np.float32), (shown.height, shown.width, 3))
        below, right = (-side % self.space.pixels for side in rgb.shape[:2])
        return np.pad(rgb, ((0, below), (0, right), (0, 0)), "edge") if below or right else rgb

    def latent_frames(self, latents: ArrayLike) -> list[Floats]:
        checked, axis = self._checked(latents), self.space.step_axis
        return np.split(checked, checked.shape[axis], axis)

    def _checked(self, latents: ArrayLike) -> Floats:
        given, space = np.asarray(latents), self.space
        if given.dtype.kind != "f":
            raise UsageError(f"latents are an array of floats, not of {given.dtype}")
        rank = 4 if space.frames is None else 5
        array = given[None] if given.ndim == rank - 1 else given
        fits = array.ndim == rank and array.size and array.shape[1] == space.channels
        if not fits or (space.frames is not None and len(array) != 1):
            raise UsageError(f"the latents of {self.name} are {space.layout}, not {list(given.shape)}")
        if not np.isfinite(array).all():
            raise UsageError("the latents hold NaN or infinity")
        return array.astype(np.float32, copy=False)

    def _network_input(self, image: ImageLike) -> NDArray[Any]:
        return self._pixels(as_picture(image))[None]
