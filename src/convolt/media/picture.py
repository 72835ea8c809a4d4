"""A decoded picture, and conversions between its forms."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from convolt.cores import in_bands

if TYPE_CHECKING:
    from PIL import ImageCms

Pixels = NDArray[Any]  # [height, width, channels]: uint8, uint16, or float32 from 0 to 1

# sRGB profiles from different makers disagree by a level or so, and converting between them only adds noise.
_SAME_COLOUR_LEVELS = 2


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright pixels in grey or RGB, with alpha if there is any."""

    colour: Pixels
    alpha: Pixels | None = None  # not premultiplied; of the colour's type
    profile: bytes | None = None  # ICC
    dpi: tuple[float, float] | None = None  # across and down

    @property
    def height(self) -> int:
        return int(self.colour.shape[0])

    @property
    def width(self) -> int:
        return int(self.colour.shape[1])

    @property
    def is_grey(self) -> bool:
        return bool(self.colour.shape[2] == 1)

    def pixels(self) -> Pixels:
        """Gives the colour with any alpha after it, without a copy if they lie so in memory already."""
        colour, alpha = self.colour, self.alpha
        if alpha is None:
            return colour
        channels = colour.shape[2]
        follows = alpha.ctypes.data == colour.ctypes.data + channels * colour.strides[2]
        if follows and alpha.strides == colour.strides and alpha.base is colour.base is not None:
            return np.lib.stride_tricks.as_strided(colour, (self.height, self.width, channels + 1))
        return np.concatenate([colour, alpha], axis=2)

    def with_pixels(self, pixels: Pixels) -> Picture:
        """Gives a picture like this one, of other `pixels` that have the same channels."""
        if self.alpha is None:
            return replace(self, colour=pixels)
        return replace(self, colour=pixels[..., :-1], alpha=pixels[..., -1:])

    def array(self) -> NDArray[Any]:
        """Gives the pixels as Pillow lays them out: alpha last, and no channel axis for plain grey."""
        pixels = self.pixels()
        return pixels[..., 0] if pixels.shape[2] == 1 else pixels

    def as_type(self, dtype: DTypeLike) -> Picture:
        alpha = None if self.alpha is None else convert(self.alpha, dtype)
        return replace(self, colour=convert(self.colour, dtype), alpha=alpha)

    def over_white(self) -> Picture:
        if self.alpha is None:
            return self
        blended = 1 - (1 - convert(self.colour, np.float32)) * convert(self.alpha, np.float32)
        return replace(self, colour=convert(blended, self.colour.dtype), alpha=None)

    def in_srgb(self) -> Picture:
        """Converts to three 8-bit sRGB channels. A picture without a usable profile is taken to be sRGB."""
        picture = self.as_type(np.uint8)
        if not self.profile and not self.is_grey:
            return picture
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


def resize_pixels(
    pixels: Pixels, height: int, width: int, kernel: Image.Resampling = Image.Resampling.BICUBIC
) -> Pixels:
    """Resizes each channel at its full depth, as Pillow does, but on all cores."""
    working = pixels.dtype if pixels.dtype == np.uint8 else np.dtype(np.float32)
    rows, columns, channels = pixels.shape
    wide = np.empty((channels, rows, width), working)
    result = np.empty((height, width, channels), pixels.dtype)

    def resized(plane: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
        return np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize(size, kernel))

    def across(band: slice) -> None:
        for channel in range(channels):
            plane = convert(pixels[band, :, channel], working)
            wide[channel, band] = resized(plane, (width, len(plane)))

    def down(band: slice) -> None:
        for channel in range(channels):
            plane = resized(wide[channel, :, band], (band.stop - band.start, height))
            clamped = plane if working == np.uint8 else plane.clip(0, 1)
            result[:, band, channel] = convert(clamped, pixels.dtype)

    in_bands(across, rows, max(columns, width) * working.itemsize)
    in_bands(down, width, max(rows, height) * working.itemsize)
    return result


def srgb_image(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Converts a grey, RGB or CMYK image to sRGB, through its profile if that makes a difference."""
    if profile:
        from PIL import ImageCms

        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB")
        except (ImageCms.PyCMSError, OSError):
            pass  # viewers, too, ignore a profile that is damaged or is for other channels
        else:
            if _changes_colours(transform, image.mode):
                return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _changes_colours(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    channels = Image.getmodebands(mode)
    grid = (np.indices([6] * channels).reshape(channels, -1).T * 51).astype(np.uint8)
    probe = Image.frombytes(mode, (len(grid), 1), grid.tobytes())
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(change).max() > _SAME_COLOUR_LEVELS)
