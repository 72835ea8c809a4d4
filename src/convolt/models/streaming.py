"""Runs a model over the frames of a clip, while earlier and later stages work on other frames."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UsageError
from convolt.media.clip import Clip, Frame
from convolt.media.clip_colours import Colours
from convolt.media.depth_map import depth_picture
from convolt.media.depth_range import SteadyRange
from convolt.media.frames import FramesLike, as_frames
from convolt.media.picture import Picture, Pixels, convert
from convolt.media.reading import as_picture
from convolt.media.stages import ahead, stage
from convolt.models.model import Model
from convolt.models.tasks.depth_estimator import DepthEstimator
from convolt.models.tasks.matting import Matting
from convolt.models.tasks.upscaler import Upscaler

_USUAL_SECONDS = 0.1  # of an animation's frame that has no delay


def results(model: Model, frames: FramesLike, options: dict[str, Any]) -> Generator[NDArray[Any]]:
    """Does the work of `Model.stream`."""
    method: Callable[..., NDArray[Any]]
    match model:
        case Upscaler():
            method = model.upscale
        case DepthEstimator():
            method = model.depth
        case Matting():
            method = model.matte
        case _:
            raise UsageError(f"{model.name} is not a network that can upscale, estimate depth or matte")
    return stage(lambda picture: method(picture, **options), ahead(map(_copy, as_frames(frames))))


def _copy(picture: Picture) -> Picture:
    """Copies a frame that will wait in a queue, since its maker may fill the same array with the next."""
    alpha = None if picture.alpha is None else picture.alpha.copy()
    return replace(picture, colour=picture.colour.copy(), alpha=alpha)


def enlarged(clip: Clip, model: Upscaler, scale: float | None, tile: int | None) -> Clip:
    def enlarge(frame: Frame) -> Frame:
        return frame._replace(pixels=model.enlarge(frame.pixels, scale=scale, tile=tile))

    return replace(clip, frames=lambda: stage(enlarge, ahead(clip.frames())))


def depth_maps(clip: Clip, model: DepthEstimator, grey: bool) -> Clip:
    def frames() -> Generator[Frame]:
        steady = SteadyRange(is_relative=not model.is_metric)

        def draw(estimate: tuple[Frame, NDArray[np.float32]]) -> Frame:
            frame, values = estimate
            nearness = -values if model.is_metric else values
            ends = steady.update(nearness, frame.pixels, float(frame.duration) or _USUAL_SECONDS)
            return frame._replace(pixels=_as_rgb(depth_picture(nearness, grey, ends).colour))

        return stage(draw, _with_results(clip, model.depth))

    return replace(clip, frames=frames, colours=Colours())


def cutouts(clip: Clip, model: Matting, size: int | None, mask: bool) -> Clip:
    def finish(matted: tuple[Frame, Pixels]) -> Frame:
        frame, alpha = matted
        if mask:
            return frame._replace(pixels=_as_rgb(alpha))
        return frame._replace(pixels=np.dstack([frame.pixels[..., :3], convert(alpha, frame.pixels.dtype)]))

    def frames() -> Generator[Frame]:
        return stage(finish, _with_results(clip, lambda picture: model.cut_out(picture, size).alpha))

    return replace(clip, frames=frames, colours=Colours() if mask else clip.colours)


def _with_results(clip: Clip, run: Callable[[Picture], Any]) -> Generator[tuple[Frame, Any]]:
    """Pairs each frame with what a network makes of it in sRGB, which is all that it was trained on."""
    to_srgb = clip.colours.srgb_converter()
    shown = stage(lambda frame: (frame, as_picture(to_srgb(frame.pixels))), ahead(clip.frames()))
    return stage(lambda pair: (pair[0], run(pair[1])), shown)


def _as_rgb(pixels: Pixels) -> Pixels:
    return np.dstack([pixels] * 3) if pixels.shape[2] == 1 else pixels
