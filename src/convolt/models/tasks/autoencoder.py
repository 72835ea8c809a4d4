"""Runs the networks that turn frames into latents and back, a few frames at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convolt import ops
from convolt.errors import OutOfMemoryError, UsageError
from convolt.formats.dtypes import F32
from convolt.graph.tensor import Tensor
from convolt.graph.trace import TensorType
from convolt.media.frames import FramesLike, as_frames
from convolt.media.picture import Picture, convert
from convolt.media.reading import ImageLike, as_picture
from convolt.models.model import Model, ModelTarget, NoRoomAtF32, Progress
from convolt.models.weights import Weights
from convolt.notices import notices
from convolt.recent import Recent
from convolt.runtime.compiled_function import CompiledFunction, Resident, split_arguments
from convolt.runtime.inspection.profile import Profile
from convolt.runtime.sizes import size_text
from convolt.runtime.tiled.function import TiledFunction

Direction = Literal["encode", "decode"]
Floats = NDArray[np.float32]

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
        self._tiled_steps: Recent[Hashable, TiledFunction] = Recent(2 * _DISTINCT_STEPS)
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
        """Yields each frame when it is ready, so that a long video is never held whole."""
        report = progress or (lambda done, total: None)
        done, total = 0, self.decoded_shape(latents)[0]
        report(done, total)
        for frames in self._coded("decode", iter(self.latent_frames(latents))):
            done += len(frames)
            report(done, total)
            yield from np.clip(frames, 0, 1, out=frames)

    def profile_step(self, direction: Direction, source: Any) -> Profile:
        """Profiles the run for the second latent frame if there is one, since all later runs are like it.

        Where whole frames do not fit, it takes a corner of them that does.
        """
        inputs = self.frame_groups(as_frames(source)) if direction == "encode" else self.latent_frames(source)
        first = list(islice(inputs, 2))
        axes, cell = ((1, 2), self.space.pixels) if direction == "encode" else ((-2, -1), 1)
        while not self._fits_whole(direction, first):
            longer = max(axes, key=first[0].shape.__getitem__)
            if not (half := first[0].shape[longer] // cell // 2):
                break
            first = [x.take(range(half * cell), longer) for x in first]
        *earlier, last = first
        cache = self._program(earlier[0], direction, keep=True)[:-1] if earlier else ()
        return self._program.profile(last, direction, *cache)

    def _coded(self, direction: Direction, inputs: Iterator[Floats]) -> Iterator[Floats]:
        """Yields the result for each input, made in tiles if whole frames do not fit the device's memory."""
        first = list(islice(inputs, 1 if self.space.frames is None else _DISTINCT_STEPS))
        is_tiled, inputs = self._needs_tiles(direction, first), chain(first, inputs)
        if self.space.frames is None:
            return self._pictures(direction, inputs, is_tiled)
        return self._clip(direction, inputs, is_tiled)

    def _pictures(self, direction: Direction, inputs: Iterator[Floats], is_tiled: bool) -> Iterator[Floats]:
        """Pictures have no cache, so after an overflow at f16 they can go on at f32."""
        for x in inputs:
            if not is_tiled:
                with suppress(NoRoomAtF32):
                    yield self._run(x, direction)
                    continue
            else:
                precision, (result,) = self.precision, self._in_tiles(x, direction, [])
                if precision == "f32" or np.isfinite(result).all():
                    yield self._finite(result)
                    continue
            self._go_on_with(self._wider())
            yield from self._coded(direction, chain([x], inputs))
            return

    def _clip(self, direction: Direction, inputs: Iterator[Floats], is_tiled: bool) -> Iterator[Floats]:
        cache: list[Any] = []
        for x in inputs:
            if is_tiled:
                cache = self._in_tiles(x, direction, cache)
            else:
                cache = list(self._program(x, direction, *cache, keep=True))
            yield self._finite(np.asarray(cache.pop()))

    def _in_tiles(self, x: Floats, direction: Direction, cache: list[Any]) -> list[Any]:
        """Runs a step with its cache on the host. It empties `cache`, so that the host does not hold two."""
        step = self._tiled_step(self._program, split_arguments([x, direction, *cache])[0])
        cache.insert(0, x)
        return step(cache)

    def _tiled_step(self, program: CompiledFunction, signature: Sequence[object]) -> TiledFunction:
        key = (program.precision, *signature)
        with program.workspace.lock:
            if key not in self._tiled_steps:
                self._tiled_steps[key] = TiledFunction(program, signature)
            return self._tiled_steps.use(key)

    def _fits_whole(self, direction: Direction, first: Sequence[Floats]) -> bool:
        cache: list[Resident] = []
        try:
            for x in first:
                signature = [TensorType(x.shape, F32), direction, *cache]
                cache = self._program.prepare(signature, self.space.frames is not None, whole=True)[:-1]
        except OutOfMemoryError:
            return False
        return True

    def _needs_tiles(self, direction: Direction, first: Sequence[Floats]) -> bool:
        """Gives notice if so. Where not even tiles fit, it raises `OutOfMemoryError` before any work."""
        if self._fits_whole(direction, first):
            return False
        program = self._program
        steps: list[TiledFunction] = []
        for x in first:
            cache = steps[-1].result_types[:-1] if steps else []
            steps.append(self._tiled_step(program, [TensorType(x.shape, F32), direction, *cache]))
        with program.workspace.lock:
            program.workspace.require(max((step.footprint for step in steps), key=lambda each: each.nbytes))
        largest = max(steps, key=lambda step: step.host_bytes)
        largest.require_room_on_host()
        notices.warning(
            "convolt: whole frames do not fit in memory, so %s runs in tiles, which is slower, with %s %s",
            self.name,
            size_text(largest.host_bytes),
            "in temporary files" if largest.uses_files else "more on the host",
        )
        return True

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
