"""Runs the networks that enlarge a picture, tile by tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt.errors import UsageError
from convolt.formats.dtypes import F32
from convolt.graph.tensor import Tensor
from convolt.graph.trace import TensorType
from convolt.media.picture import Picture, Pixels, convert, luma, resize_plane
from convolt.media.reading import ImageLike, as_picture
from convolt.media.tiling import Geometry, Tiling
from convolt.models.model import Model, ModelTarget, NoRoomAtF32, Progress
from convolt.models.tasks.tile_choice import first_fitting
from convolt.notices import notices
from convolt.runtime.inspection.profile import Profile

TILES = (256, 192, 128, 96, 64, 48, 32)  # the first that fits in memory is taken
MAX_RESIZED_PIXELS = 2**31

# A compact network sees some 20 to 40 pixels far, and gets all of that. An RRDBNet sees hundreds, but
# faintly: it gets a part, and its seams are faded.
_MAX_EXACT_HALO = 40
_PARTIAL_HALO = 24
_FADE = 16


def geometry_for(scale: int, reach: int, multiple: int = 1) -> Geometry:
    """Says how to tile a network in which an input pixel affects others up to `reach` pixels away."""
    if reach <= _MAX_EXACT_HALO:
        return Geometry(scale, reach, 0, multiple)
    return Geometry(scale, _PARTIAL_HALO * multiple, _FADE, multiple)


class Upscaler(Model):
    """A model that enlarges pictures. `network` takes and returns RGB `[1, 3, height, width]`, from 0 to 1.

    What this class adds to `Model` is for the command, and is not public.
    """

    def __init__(
        self, name: str, network: Callable[[Tensor], Tensor], geometry: Geometry, target: ModelTarget
    ) -> None:
        def on_pixels(pixels: Tensor) -> Tensor:
            """Runs the network on interleaved channels, which the device rearranges quicker than the host."""
            return network(pixels.permute(2, 0, 1)[None])[0].permute(1, 2, 0)

        self.geometry = geometry
        self._has_shrunk_tiles = False
        super().__init__(f"{name} x{geometry.scale}", on_pixels, target)

    def upscale(
        self,
        image: ImageLike,
        *,
        scale: float | None = None,
        tile: int | None = None,
        progress: Progress | None = None,
    ) -> NDArray[Any]:
        enlarged = self.upscale_picture(as_picture(image), scale, tile, progress).array()
        has_channel_axis = isinstance(image, np.ndarray) and image.ndim == 3
        return np.atleast_3d(enlarged) if has_channel_axis else enlarged

    def enlarge(
        self,
        pixels: Pixels,
        *,
        scale: float | None = None,
        tile: int | None = None,
        progress: Progress | None = None,
    ) -> Pixels:
        """Enlarges `[height, width, channels]` of grey or RGB, with any alpha last, into a fresh array."""
        return np.ascontiguousarray(self.upscale(pixels, scale=scale, tile=tile, progress=progress))

    def upscale_picture(
        self, picture: Picture, scale: float | None, tile: int | None, progress: Progress | None
    ) -> Picture:
        size, report = self.output_size(picture, scale), progress or (lambda done, total: None)
        try:
            colour = self._enlarged_colour(picture, tile, report)
        except NoRoomAtF32:
            self._go_on_with(self._wider())
            colour = self._enlarged_colour(picture, tile, report)
        if colour.shape[:2] != size:
            planes = np.dsplit(colour, colour.shape[2])
            colour = np.dstack([resize_plane(plane, *size, Image.Resampling.LANCZOS) for plane in planes])
        alpha = None if picture.alpha is None else resize_plane(picture.alpha, *size)
        return Picture(colour, alpha, picture.profile)

    def _enlarged_colour(self, picture: Picture, tile: int | None, report: Progress) -> Pixels:
        tiling = self._tiling(picture, tile)

        def enlarged() -> Iterator[Pixels]:
            report(0, len(tiling))
            for done, window in enumerate(tiling.windows(picture.colour), 1):
                rgb = self._run(_as_rgb_floats(window))
                report(done, len(tiling))
                yield rgb

        def as_pixels(rgb: Pixels) -> Pixels:
            np.clip(rgb, 0, 1, out=rgb)
            return convert(luma(rgb) if picture.is_grey else rgb, picture.colour.dtype)

        with ThreadPoolExecutor(1) as pool:
            return tiling.join(_one_behind(pool.submit(as_pixels, rgb) for rgb in enlarged()))

    def output_size(self, picture: Picture, scale: float | None) -> tuple[int, int]:
        if scale is None:
            scale = self.geometry.scale
        elif not isinstance(scale, int | float | np.integer | np.floating) or not scale > 0:
            raise UsageError(f"scale is a number above 0, not {scale!r}")
        elif scale > math.sqrt(MAX_RESIZED_PIXELS / (picture.height * picture.width)):
            raise UsageError(f"scale {scale} would make more than {MAX_RESIZED_PIXELS} pixels")
        height, width = (max(int(side * float(scale) + 0.5), 1) for side in (picture.height, picture.width))
        return height, width

    def profile_tile(self, picture: Picture, tile: int | None) -> Profile:
        return self._program.profile(self._network_input(picture, tile))

    def _tiling(self, picture: Picture, tile: int | None) -> Tiling:
        if tile is not None and (not isinstance(tile, int | np.integer) or tile < 1):
            raise UsageError(f"tile is a number of pixels, at least 1, not {tile!r}")
        sides = [int(tile)] if tile else TILES
        tilings = [Tiling(picture.height, picture.width, side, self.geometry) for side in sides]
        chosen = first_fitting(tilings, self._prepare)
        if chosen.window_size != tilings[0].window_size and not self._has_shrunk_tiles:
            self._has_shrunk_tiles = True
            side = sides[tilings.index(chosen)]
            notices.warning("convolt: taking %d-pixel tiles, as larger ones do not fit in memory", side)
        return chosen

    def _prepare(self, tiling: Tiling, whole: bool) -> None:
        self._program.prepare([TensorType((*tiling.window_size, 3), F32)], whole=whole)

    def _network_input(self, image: ImageLike, tile: int | None = None) -> NDArray[Any]:
        picture = as_picture(image)
        tiling = self._tiling(picture, tile)
        return _as_rgb_floats(tiling.window(picture.colour, tiling.rows[0], tiling.columns[0]))


def _one_behind(futures: Iterator[Future[Pixels]]) -> Iterator[Pixels]:
    """Yields each result once the next is under way, so that the host and the device work at once."""
    waiting = next(futures)
    for future in futures:
        yield waiting.result()
        waiting = future
    yield waiting.result()


def _as_rgb_floats(pixels: Pixels) -> Pixels:
    return np.broadcast_to(convert(pixels, np.float32), (*pixels.shape[:2], 3))
