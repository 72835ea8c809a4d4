"""Passes frames between NumPy and FFmpeg, and through FFmpeg's filters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from convolt.media.picture import Pixels

if TYPE_CHECKING:
    from av import VideoFrame

Filter = tuple[str, Mapping[str, str]]  # a name and its options


def pixel_format(is_deep: bool, has_alpha: bool) -> str:
    """Gives FFmpeg's name for the layout of a frame's array."""
    return (("rgb24", "rgba"), ("rgb48le", "rgba64le"))[is_deep][has_alpha]


def as_av_frame(pixels: Pixels) -> VideoFrame:
    """Wraps RGB or RGBA pixels as a frame, without a copy if their rows are dense."""
    import av

    if pixels.strides[0] <= 0 or not pixels[0].flags.c_contiguous:
        pixels = np.ascontiguousarray(pixels)
    return av.VideoFrame.from_numpy_buffer(pixels, pixel_format(pixels.itemsize == 2, pixels.shape[2] == 4))


class Filters:
    """A chain of FFmpeg's filters, for frames of one size and pixel format, which it keeps."""

    def __init__(self, example: VideoFrame, filters: Sequence[Filter]) -> None:
        import av.filter

        self._graph = graph = av.filter.Graph()
        source = graph.add_buffer(
            width=example.width, height=example.height, format=example.format, time_base=Fraction(1)
        )
        chain = [*filters, ("format", {"pix_fmts": example.format.name}), ("buffersink", {})]
        graph.link_nodes(source, *(graph.add(name, **options) for name, options in chain)).configure()

    def feed(self, frame: VideoFrame | None) -> list[Any]:
        """Takes a frame, or None at the end, and returns the frames that are ready."""
        self._graph.vpush(frame)
        ready = []
        with suppress(BlockingIOError, EOFError):
            while True:
                ready.append(self._graph.vpull())
        return ready
