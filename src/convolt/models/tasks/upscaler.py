"""Runs the networks that enlarge a picture, tile by tile."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt import ops
from convolt.errors import UsageError
from convolt.formats.dtypes import F32
from convolt.graph.definitions.pixels import U8, FromPixels, ToPixels, as_argument, sample_type
from convolt.graph.host_array import HostArray
from convolt.graph.tensor import Tensor, apply, node_of
from convolt.graph.trace import TensorType, trace
from convolt.media.picture import Picture, Pixels, resize_pixels
from convolt.media.reading import ImageLike, as_picture
from convolt.media.tiling import Geometry, Mosaic, Tiling
from convolt.models.model import Model, ModelTarget, NoRoomAtF32, Progress
from convolt.models.tasks.tile_choice import first_fitting
from convolt.notices import notices
from convolt.runtime.inspection.profile import Profile
from convolt.runtime.program_file import write_program

MAX_RESIZED_PIXELS = 2**31

_TILES = (2048, 1536, 1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32)  # the first that fits is taken
# Large tiles waste less on margins. But an integrated GPU shares its memory with every other program, and
# a CPU needs its caches.
_ORDINARY_TILE = 256
_LARGEST_TILE = {"discrete": 2048, "virtual": 2048, "integrated": 512}

# A compact network sees some 20 to 40 pixels far, and gets all of that. An RRDBNet sees hundreds, but
# faintly: it gets a part, and its seams are faded.
_MAX_EXACT_HALO = 40
_PARTIAL_HALO = 24
_FADE = 16
_ALPHA_HALO = 2  # as far as a bicubic filter sees

# No two grow alike in height, width or area, so that a loader can tell which of them a number follows.
_SAVED_SIZES = ((128, 128), (256, 384), (512, 512))

Network = Callable[[Tensor], Tensor]


def geometry_for(scale: int, reach: int, multiple: int = 1) -> Geometry:
    """Says how to tile a network in which an input pixel affects others up to `reach` pixels away."""
    if reach <= _MAX_EXACT_HALO:
        return Geometry(scale, max(reach, _ALPHA_HALO), 0, multiple)
    return Geometry(scale, _PARTIAL_HALO * multiple, _FADE, multiple)


def for_colour(grey_network: Network) -> Network:
    """Lets a network of one channel take RGB, each colour by itself."""
    return lambda x: grey_network(x.permute(1, 0, 2, 3)).permute(1, 0, 2, 3)


class Upscaler(Model):
    """A model that enlarges pictures. `network` takes and returns RGB `[1, 3, height, width]`, from 0 to 1.

    What this class adds to `Model` is for the command, and is not public.
    """

    def __init__(self, name: str, network: Network, geometry: Geometry, target: ModelTarget) -> None:
        self.geometry, self._network, self._needs_f32 = geometry, network, target.precision == "f32"
        self._has_shrunk_tiles = False
        super().__init__(f"{name} x{geometry.scale}", partial(_on_device, network), target)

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
        if size == self.output_size(picture, None):
            return picture.with_pixels(self._enlarged(picture.pixels(), tile, report))
        colour = resize_pixels(self._enlarged(picture.colour, tile, report), *size, Image.Resampling.LANCZOS)
        alpha = None if picture.alpha is None else resize_pixels(picture.alpha, *size)
        return replace(picture, colour=colour, alpha=alpha)

    def output_size(self, picture: Picture, scale: float | None) -> tuple[int, int]:
        if scale is None:
            scale = self.geometry.scale
        elif not isinstance(scale, int | float | np.integer | np.floating) or not scale > 0:
            raise UsageError(f"scale is a number above 0, not {scale!r}")
        elif scale > math.sqrt(MAX_RESIZED_PIXELS / (picture.height * picture.width)):
            raise UsageError(f"scale {scale} would make more than {MAX_RESIZED_PIXELS} pixels")
        height, width = (max(int(side * float(scale) + 0.5), 1) for side in (picture.height, picture.width))
        return height, width

    def save(self, path: Path) -> None:
        """Writes the network as a saved program that loads as an upscaler."""
        unit = self.geometry.multiple
        sizes = self.geometry.windows or [(h + -h % unit, w + -w % unit) for h, w in _SAVED_SIZES]
        signatures = ([TensorType((1, 3, *size), F32)] for size in sizes)
        traces = ((signature, trace(self._network, signature)) for signature in signatures)
        write_program(path, traces, "f32" if self._needs_f32 else "f16", is_upscaler=True)

    def explain(self, image: ImageLike) -> str:
        return self._program.explain(self._network_input(image), True)

    def profile(self, image: ImageLike) -> Profile:
        return self.profile_tile(image, None)

    def profile_tile(self, image: ImageLike, tile: int | None) -> Profile:
        return self._program.profile(self._network_input(image, tile), True)

    def _enlarged(self, pixels: Pixels, tile: int | None, report: Progress) -> Pixels:
        try:
            return self._tile_by_tile(pixels, self._tiling(pixels, tile), report)
        except NoRoomAtF32:
            self._go_on_with(self._wider())
            return self._tile_by_tile(pixels, self._tiling(pixels, tile), report)

    def _tile_by_tile(self, pixels: Pixels, tiling: Tiling, report: Progress) -> Pixels:
        def enlarged(window: Pixels, done: int) -> Pixels:
            piece: Pixels = self._results(as_argument(window), True)[0]
            report(done, len(tiling))
            return piece

        report(0, len(tiling))
        mosaic, windows = Mosaic(tiling), tiling.windows(pixels)
        piece = enlarged(next(windows), 1)
        with ThreadPoolExecutor(1) as pool:  # the host places a tile while the device runs the next
            for done, window in enumerate(windows, 2):
                placing = pool.submit(mosaic.add, piece)
                piece = enlarged(window, done)
                placing.result()
        mosaic.add(piece)
        return mosaic.whole()

    def _tiling(self, pixels: Pixels, tile: int | None) -> Tiling:
        def prepare(tiling: Tiling, whole: bool) -> None:
            window = TensorType((*tiling.window_size, channels), sample_type(pixels.dtype))
            self._program.prepare([window, True], whole=whole)

        if tile is not None and (not isinstance(tile, int | np.integer) or tile < 1):
            raise UsageError(f"tile is a number of pixels, at least 1, not {tile!r}")
        height, width, channels = pixels.shape
        largest = _LARGEST_TILE.get(self._program.workspace.device.info.kind, _ORDINARY_TILE)
        sides = [int(tile)] if tile else [side for side in _TILES if side <= largest]
        tilings = {side: Tiling(height, width, side, self.geometry) for side in sides}
        chosen = first_fitting(tilings.values(), prepare)
        side = next(side for side in sides if tilings[side].window_size == chosen.window_size)
        if side < min(sides[0], _ORDINARY_TILE) and not self._has_shrunk_tiles:
            self._has_shrunk_tiles = True
            notices.warning("convolt: taking %d-pixel tiles, as larger ones do not fit in memory", side)
        return chosen

    def _network_input(self, image: ImageLike, tile: int | None = None) -> HostArray:
        pixels = as_picture(image).pixels()
        return as_argument(next(self._tiling(pixels, tile).windows(pixels)))


def _on_device(network: Network, pixels: Tensor, finishes: bool = False) -> Tensor | tuple[Tensor, Tensor]:
    """Runs the network on `[height, width, channels]`, and gives its RGB as it is.

    If it `finishes`, it gives pixels of the same type and channels, and then the mean of each row before it
    was clamped. A NaN or an infinity shows there, and the host need not look at every pixel.
    """
    dtype, (height, width, channels) = node_of(pixels).dtype, pixels.shape
    planes = (pixels if dtype == F32 else apply(FromPixels(), pixels)).permute(2, 0, 1)[None]
    is_grey = channels < 3
    rgb = network(planes[:, :1].expand(1, 3, height, width) if is_grey else planes[:, :3])[0]
    if not finishes:
        return rgb.permute(1, 2, 0)
    alpha = [] if channels % 2 else [_resized_alpha(planes[:, -1:], rgb.shape[1:], clamps=dtype == U8)]
    return apply(ToPixels(dtype, is_grey), rgb, *alpha), ops.mean(rgb, -1)


def _resized_alpha(alpha: Tensor, size: tuple[int, ...], clamps: bool) -> Tensor:
    """Resizes as Pillow's bicubic filter does, which clamps 8-bit values between the two axes."""
    wide = ops.interpolate(alpha, (alpha.shape[2], size[1]), mode="bicubic", antialias=True)
    wide = ops.clamp(wide, 0, 1) if clamps else wide
    return ops.interpolate(wide, size, mode="bicubic", antialias=True)[0]
