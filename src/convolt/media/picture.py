"""A decoded picture, and conversions between its forms."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image, ImageCms

Pixels = NDArray[Any]  # [height, width, channels]: uint8, uint16, or float32 from 0 to 1

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # BT.601, as Pillow and OpenCV weigh the channels

# sRGB profiles from different makers disagree by a level or so, and converting between them only adds noise.
_SAME_COLOUR_LEVELS = 2


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright pixels in grey or RGB, with alpha if there is any."""

    colour: Pixels
    alpha: Pixels | None = None  # not premultiplied; of the colour's type
    profile: bytes | None = None  # ICC

    @property
    def height(self) -> int:
        return int(self.colour.shape[0])

    @property
    def width(self) -> int:
        return int(self.colour.shape[1])

    @property
    def is_grey(self) -> bool:
        return bool(self.colour.shape[2] == 1)

    def array(self) -> NDArray[Any]:
        """Gives the pixels as Pillow lays them out: alpha last, and no channel axis for plain grey."""
        if self.alpha is not None:
            return np.concatenate([self.colour, self.alpha], axis=2)
        return self.colour[..., 0] if self.is_grey else self.colour

    def as_type(self, dtype: DTypeLike) -> Picture:
        alpha = None if self.alpha is None else convert(self.alpha, dtype)
        return Picture(convert(self.colour, dtype), alpha, self.profile)

    def over_white(self) -> Picture:
        if self.alpha is None:
            return self
        blended = 1 - (1 - convert(self.colour, np.float32)) * convert(self.alpha, np.float32)
        return Picture(convert(blended, self.colour.dtype), None, self.profile)

    def in_srgb(self) -> Picture:
        """Converts to three 8-bit sRGB channels. A picture without a usable profile is taken to be sRGB."""
        picture = self.as_type(np.uint8)
        image = Image.fromarray(Picture(picture.colour).array())
        return replace(picture, colour=np.asarray(srgb_image(image, self.profile)), profile=None)


def convert(pixels: Pixels, dtype: DTypeLike) -> Pixels:
    """Converts pixels to another type at the same brightness. Integers are clamped and rounded."""
    target = np.dtype(dtype)
    if pixels.dtype == target:
        return pixels
    values: Pixels = pixels.astype(np.float32)
    if pixels.dtype.kind == "u":
        values /= np.iinfo(pixels.dtype).max
    if target.kind == "u":
        np.clip(values, 0, 1, out=values)
        values *= np.iinfo(target.name).max
        values += 0.5
    return values.astype(target, copy=False)


def luma(rgb: Pixels) -> Pixels:
    return (rgb @ _LUMA)[..., None]


def resize_plane(
    plane: Pixels, height: int, width: int, kernel: Image.Resampling = Image.Resampling.BICUBIC
) -> Pixels:
    """Resizes one channel at its full depth."""
    source = plane if plane.dtype == np.uint8 else convert(plane, np.float32)
    image = Image.fromarray(source[..., 0]).resize((width, height), kernel)
    resized = np.asarray(image)[..., None]
    return resized if plane.dtype == np.uint8 else convert(resized.clip(0, 1), plane.dtype)


def srgb_image(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Converts a grey, RGB or CMYK image to sRGB, through its profile if that makes a difference."""
    if profile:
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB")
        except (ImageCms.PyCMSError, OSError):
            pass  # viewers, too, ignore a profile that is damaged or is for other channels
        else:
            if _changes_colours(transform, image.mode):
                return transform.apply(image)
    return image.convert("RGB")


def _changes_colours(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    channels = Image.getmodebands(mode)
    grid = (np.indices([6] * channels).reshape(channels, -1).T * 51).astype(np.uint8)
    probe = Image.frombytes(mode, (len(grid), 1), grid.tobytes())
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(change).max() > _SAME_COLOUR_LEVELS)
