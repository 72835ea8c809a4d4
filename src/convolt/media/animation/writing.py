"""Writes animations a frame at a time. Pillow compresses each frame, and this module frames them.

Pillow's own writers hold every frame in memory, and merge frames that are alike.
"""

from __future__ import annotations

import io
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from convolt.errors import UsageError
from convolt.media import png
from convolt.media.clip import Clip, Frame, notice
from convolt.media.picture import Pixels, convert

_WEBP_QUALITY = 95
_PALETTE_SAMPLES = 2**16  # pixels from which a GIF frame's colours are chosen
_CLEAR = 255  # a GIF's index for transparent pixels


class _Patch(NamedTuple):
    """The part of a frame that differs from the frame before."""

    image: Image.Image
    left: int
    top: int
    start: Fraction  # seconds
    end: Fraction

    def delay(self, ticks_a_second: int, most: int) -> int:
        """Rounds both ends, so that errors do not add up over an animation."""
        return min(round(self.end * ticks_a_second) - round(self.start * ticks_a_second), most)


class _Settings(NamedTuple):
    size: tuple[int, int]
    has_alpha: bool
    plays: int
    profile: bytes | None
    quality: int


def write_animation(clip: Clip, file: BinaryIO, target: Path, quality: int | None = None) -> None:
    """Writes a clip to `file`, in the format that the name `target` says."""
    write, longest_side = FORMATS[target.suffix.lower()]
    is_gif = write is _write_gif
    profile = None if is_gif else clip.colours.profile
    to_srgb = (lambda pixels: pixels) if profile else clip.colours.srgb_converter()
    if clip.colours.is_hdr:
        notice(target, "an animation has no HDR, so the frames are tone-mapped to sRGB")
    if clip.plays is None:
        notice(target, "an animation holds only the frames of a video, and no sound or subtitles")
    if is_gif and clip.plays is None and clip.rate > 50:
        notice(target, "browsers slow down a GIF of more than 50 frames a second; .webp keeps its speed")
    with closing(clip.frames()) as frames:
        shown = (
            frame._replace(pixels=convert(clip.with_square_pixels(to_srgb(frame.pixels)), np.uint8))
            for frame in frames
        )
        first = next(shown)
        height, width, channels = first.pixels.shape
        if max(width, height) > longest_side:
            raise UsageError(
                f"cannot write {target}: its format holds {longest_side} pixels a side; use .png"
            )
        plays = min(clip.plays or 0, 0xFFFF + is_gif)
        settings = _Settings((width, height), channels == 4, plays, profile, quality or _WEBP_QUALITY)
        # A GIF's patch cannot make a pixel transparent again.
        write(_patches(chain([first], shown), whole=is_gif and settings.has_alpha), settings, file)


def _patches(frames: Iterator[Frame], whole: bool) -> Iterator[_Patch]:
    before: Pixels | None = None
    start = Fraction(0)
    for pixels, _, duration in frames:
        top, left, (bottom, right) = 0, 0, pixels.shape[:2]
        if before is not None and not whole:
            changed = pixels != before
            top, bottom = _span(changed.any(axis=(1, 2)))
            left, right = _span(changed.any(axis=0).any(axis=1))
        yield _Patch(Image.fromarray(pixels[top:bottom, left:right]), left, top, start, start + duration)
        before, start = pixels, start + duration


def _span(changed: Pixels) -> tuple[int, int]:
    """Gives a range that covers the changes. It is never empty, and starts at an even place, for WebP."""
    places = np.flatnonzero(changed)
    return (int(places[0]) // 2 * 2, int(places[-1]) + 1) if places.size else (0, 1)


def _write_gif(patches: Iterator[_Patch], settings: _Settings, file: BinaryIO) -> None:
    # Readers expect a global palette, though each frame has its own.
    file.write(b"GIF89a" + struct.pack("<HHBBB", *settings.size, 0xF0, 0, 0) + bytes(6))
    if settings.plays != 1:
        file.write(b"!\xff\x0bNETSCAPE2.0\3\1" + struct.pack("<HB", max(settings.plays - 1, 0), 0))
    options = {"transparency": _CLEAR, "disposal": 2} if settings.has_alpha else {"disposal": 1}
    for patch in patches:
        delay, place = 10 * patch.delay(100, 0xFFFF), (patch.left, patch.top)
        indexed = _with_palette(patch.image)
        file.writelines(
            GifImagePlugin.getdata(indexed, place, duration=delay, include_color_table=True, **options)
        )
    file.write(b";")


def _with_palette(image: Image.Image) -> Image.Image:
    rgb = image.convert("RGB")
    if rgb.getcolors(_CLEAR):
        indexed = rgb.quantize(_CLEAR)  # exact
    else:
        step = math.ceil(math.sqrt(rgb.width * rgb.height / _PALETTE_SAMPLES))
        palette = Image.fromarray(np.asarray(rgb)[::step, ::step]).quantize(_CLEAR)
        indexed = rgb.quantize(palette=palette, dither=Image.Dither.NONE)  # dither would crawl
    if image.mode == "RGBA":
        indexed.putpalette(bytes(indexed.getpalette() or []).ljust(768, b"\0"))
        indexed.paste(_CLEAR, mask=Image.fromarray(np.asarray(image)[..., 3] < 128))
    return indexed


def _write_png(patches: Iterator[_Patch], settings: _Settings, file: BinaryIO) -> None:
    write_chunk = partial(png.write_chunk, file)
    file.write(png.SIGNATURE)
    write_chunk(b"IHDR", struct.pack(">IIBB3x", *settings.size, 8, 6 if settings.has_alpha else 2))
    if settings.profile:
        write_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(settings.profile))
    count_at, frames, numbers = file.tell(), 0, count()
    write_chunk(b"acTL", bytes(8))
    for frames, patch in enumerate(patches, 1):
        ticks = 1000 if patch.end - patch.start < 65 else 1  # a delay is a fraction of two 16-bit numbers
        box, timing = (*patch.image.size, patch.left, patch.top), (patch.delay(ticks, 0xFFFF), ticks)
        write_chunk(b"fcTL", struct.pack(">5I2H2x", next(numbers), *box, *timing))
        rows = b"".join(png.compressed_rows(np.asarray(patch.image)))
        if frames == 1:
            write_chunk(b"IDAT", rows)
        else:
            write_chunk(b"fdAT", struct.pack(">I", next(numbers)) + rows)
    write_chunk(b"IEND", b"")
    file.seek(count_at)
    write_chunk(b"acTL", struct.pack(">II", frames, settings.plays))


def _write_webp(patches: Iterator[_Patch], settings: _Settings, file: BinaryIO) -> None:
    def write_chunk(name: bytes, data: bytes) -> None:
        file.write(name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2))

    def numbers(*values: int) -> bytes:
        return b"".join(value.to_bytes(3, "little") for value in values)

    file.write(b"RIFF\0\0\0\0WEBP")
    flags = 0x02 | 0x10 * settings.has_alpha | 0x20 * bool(settings.profile)
    write_chunk(b"VP8X", struct.pack("<I", flags) + numbers(*(side - 1 for side in settings.size)))
    if settings.profile:
        write_chunk(b"ICCP", settings.profile)
    write_chunk(b"ANIM", struct.pack("<IH", 0, settings.plays))
    for patch in patches:
        still = io.BytesIO()
        patch.image.save(still, "WEBP", quality=settings.quality, lossless=settings.quality == 100)
        chunks = still.getvalue()[12:]
        chunks = chunks[18:] if chunks.startswith(b"VP8X") else chunks
        box = numbers(patch.left // 2, patch.top // 2, patch.image.width - 1, patch.image.height - 1)
        write_chunk(b"ANMF", box + numbers(patch.delay(1000, 0xFFFFFF)) + b"\2" + chunks)  # \2: no blending
        if (length := file.tell() - 8) >= 2**32:
            raise UsageError("a WebP file holds at most 4 GB; save a video instead")
    file.seek(4)
    file.write(struct.pack("<I", length))


class _Format(NamedTuple):
    write: Callable[[Iterator[_Patch], _Settings, BinaryIO], None]
    longest_side: int


FORMATS = {
    ".gif": _Format(_write_gif, 65535),
    ".png": _Format(_write_png, 2**31 - 1),
    ".apng": _Format(_write_png, 2**31 - 1),
    ".webp": _Format(_write_webp, 16383),
}
