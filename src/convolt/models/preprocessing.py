"""Turns a picture into a network's input, as its preprocessor_config.json says."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convolt.errors import UsageError
from convolt.graph.definitions.pixels import FromPixels
from convolt.graph.tensor import Tensor, apply
from convolt.models.weights import Settings

MAX_SIZE = 4096

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]
_HALF = [0.5] * 3
_UNCROPPED_FROM = 384  # from this size on, the processor squeezes the whole picture into the square
_MAX_RESIZED_PIXELS = 2**25


class Preprocessor(Protocol):
    """Resizes a picture on the host, as the model's own code does, and normalises it on the device."""

    normalise: Normaliser

    def resize(self, image: Image.Image) -> Image.Image: ...


class ConvNextPreprocessor:
    """Prepares pictures as transformers' ConvNextImageProcessor does for its ResNets.

    Without a settings file, it does as microsoft/resnet-50 does.
    """

    def __init__(self, settings: Settings) -> None:
        for key in "image_processor_type", "feature_extractor_type":
            if not settings.get(key, "ConvNext").startswith("ConvNext"):
                raise settings.unusable(key)
        for key, assumed in ("do_resize", True), ("do_center_crop", False):
            if settings.get(key, assumed) != assumed:
                raise settings.unusable(key)

        size = settings.get("size", 384 if settings.values else 224, (int, dict))
        edge = size.get("shortest_edge") if isinstance(size, dict) else size
        if not isinstance(edge, int) or not 1 <= edge <= MAX_SIZE:
            raise settings.unusable("size")
        self._size = edge
        self._kept_fraction = settings.get("crop_pct", 0.875, (int, float))
        if not 0.1 <= self._kept_fraction <= 1:
            raise settings.unusable("crop_pct")
        self._filter = _filter_in(settings, Image.Resampling.BICUBIC)
        mean, std = (_HALF, _HALF) if settings.values else (IMAGENET_MEAN, IMAGENET_STD)
        self.normalise = Normaliser(settings, mean, std)

    def resize(self, image: Image.Image) -> Image.Image:
        size = self._size
        if size >= _UNCROPPED_FROM:
            return image.resize((size, size), self._filter)
        shortest = int(size / self._kept_fraction)
        width, height = (shortest * side // min(image.size) for side in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        return _resized_part(image, (width, height), (left, top, left + size, top + size), self._filter)


class TimmPreprocessor:
    """Prepares pictures as timm does for a `pretrained_cfg`, and without one as torchvision does."""

    def __init__(self, settings: Settings) -> None:
        shape = settings.get("input_size", [3, 224, 224])
        is_square = len(shape) == 3 and shape[0] == 3 and isinstance(shape[1], int) and shape[1] == shape[2]
        if not is_square or not 1 <= shape[1] <= MAX_SIZE:
            raise settings.unusable("input_size")
        if not 0.1 <= (kept_fraction := settings.get("crop_pct", 0.875, (int, float))) <= 1:
            raise settings.unusable("crop_pct")
        self._size: int = shape[1]
        self._shortest = int(self._size / kept_fraction)
        if (mode := settings.get("crop_mode", "center")) not in ("center", "squash"):
            raise settings.unusable("crop_mode")
        self._squashes = mode == "squash"
        if (name := settings.get("interpolation", "bilinear").upper()) not in Image.Resampling.__members__:
            raise settings.unusable("interpolation")
        self._filter = Image.Resampling[name]
        self.normalise = Normaliser(settings, IMAGENET_MEAN, IMAGENET_STD, keys=("mean", "std"))

    def resize(self, image: Image.Image) -> Image.Image:
        sides = (1, 1) if self._squashes else image.size
        width, height = (self._shortest * side // min(sides) for side in sides)
        left, top = (round((side - self._size) / 2) for side in (width, height))
        part = (left, top, left + self._size, top + self._size)
        return _resized_part(image, (width, height), part, self._filter)


class SquarePreprocessor:
    """Squeezes a picture into a square, as transformers' SiglipImageProcessor and Gemma3ImageProcessor do."""

    def __init__(self, settings: Settings, size: int, default_filter: Image.Resampling) -> None:
        square = {"height": size, "width": size}
        fixed = {"size": square, "do_resize": True, "do_center_crop": False, "do_pan_and_scan": False}
        for key, assumed in fixed.items():
            if settings.get(key, assumed) != assumed:
                raise settings.unusable(key)
        self._size, self._filter = size, _filter_in(settings, default_filter)
        self.normalise = Normaliser(settings, _HALF, _HALF)

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize((self._size, self._size), self._filter)


class DptPreprocessor:
    """Prepares pictures as transformers' DPTImageProcessor does, by default as Depth-Anything sets it up."""

    SIZE = 518

    def __init__(self, settings: Settings, patch: int) -> None:
        has_file = bool(settings.values)
        if not settings.get("image_processor_type", "DPT").startswith("DPT"):
            raise settings.unusable("image_processor_type")
        for key, assumed in ("do_resize", True), ("do_pad", False):
            if settings.get(key, assumed) != assumed:
                raise settings.unusable(key)

        size = settings.get("size", 384 if has_file else self.SIZE, (int, dict))
        sides: list[Any] = [size.get("width"), size.get("height")] if isinstance(size, dict) else [size, size]
        if not all(isinstance(side, int) and 1 <= side <= MAX_SIZE for side in sides):
            raise settings.unusable("size")
        self._sides: list[int] = sides
        self._keeps_shape = settings.get("keep_aspect_ratio", not has_file)
        self._multiple: int = settings.get("ensure_multiple_of", 1 if has_file else patch)
        if not 1 <= self._multiple <= MAX_SIZE or self._multiple % patch:
            raise settings.unusable("ensure_multiple_of")
        self._filter = _filter_in(settings, Image.Resampling.BICUBIC)
        mean, std = (_HALF, _HALF) if has_file else (IMAGENET_MEAN, IMAGENET_STD)
        self.normalise = Normaliser(settings, mean, std)

    def resize(self, image: Image.Image) -> Image.Image:
        scales = [wanted / side for wanted, side in zip(self._sides, image.size, strict=True)]
        if self._keeps_shape:
            scales = [min(reversed(scales), key=lambda scale: abs(1 - scale))] * 2
        width, height = (
            max(round(scale * side / self._multiple), 1) * self._multiple
            for scale, side in zip(scales, image.size, strict=True)
        )
        if width * height > MAX_SIZE**2:
            raise UsageError(
                f"a picture of {image.width}×{image.height} is too long and thin; cut it in parts"
            )
        return image.resize((width, height), self._filter)


class Normaliser:
    """Rescales and normalises pixels as transformers does.

    `mean` and `std` serve if the settings have none under `keys`.
    """

    def __init__(
        self,
        settings: Settings,
        mean: list[float],
        std: list[float],
        keys: tuple[str, str] = ("image_mean", "image_std"),
    ) -> None:
        rescales, normalises = settings.get("do_rescale", True), settings.get("do_normalize", True)
        rescale = settings.get("rescale_factor", 1 / 255, (int, float)) if rescales else 1
        shift = _per_channel(settings, keys[0], mean) if normalises else np.zeros(3)
        spread = _per_channel(settings, keys[1], std) if normalises else np.ones(3)
        if not np.all(spread):
            raise settings.unusable(keys[1])
        self._factor = (255 * rescale / spread).astype(np.float32).reshape(3, 1, 1)
        self._offset = (-shift / spread).astype(np.float32).reshape(3, 1, 1)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Turns u8 `[N, height, width, 3]` into floats `[N, 3, height, width]`."""
        return apply(FromPixels(), pixels).permute(0, 3, 1, 2) * self._factor + self._offset

    def before(self, network: Callable[..., Any]) -> Callable[..., Any]:
        """Gives a network that takes u8 pixels as well as the floats that it took."""
        return lambda x, *rest: network(self(x) if x.dtype == "u8" else x, *rest)


def _resized_part(
    image: Image.Image, size: tuple[int, int], part: tuple[int, int, int, int], kernel: Image.Resampling
) -> Image.Image:
    """Resizes a picture to `size`, and cuts out a part of the result."""
    if size[0] * size[1] <= _MAX_RESIZED_PIXELS:
        return image.resize(size, kernel).crop(part)
    # A thin strip would grow to gigabytes. Resizing only the part differs by rounding.
    (left, top, right, bottom), across, down = part, image.width / size[0], image.height / size[1]
    return image.resize(
        (right - left, bottom - top), kernel, (left * across, top * down, right * across, bottom * down)
    )


def _filter_in(settings: Settings, default: Image.Resampling) -> Image.Resampling:
    if (number := settings.get("resample", default, int)) not in list(Image.Resampling):
        raise settings.unusable("resample")
    return Image.Resampling(number)


def _per_channel(settings: Settings, key: str, default: list[float]) -> NDArray[np.float64]:
    try:
        return np.broadcast_to(np.array(settings.get(key, default, (list, int, float)), np.float64), 3)
    except (TypeError, ValueError):
        raise settings.unusable(key) from None
