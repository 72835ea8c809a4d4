"""Encodes frames as a video, with the times, colours and other tracks of the clip that they came from."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from convolt.errors import FileError
from convolt.media.clip import Clip, Frame, notice
from convolt.media.clip_colours import BT709, BT2020, Colours
from convolt.media.picture import Picture
from convolt.media.stages import ahead
from convolt.media.video.codecs import (
    CONTAINERS,
    DEFAULT_QUALITY,
    Codec,
    default_codec,
    holds_alpha,
    named_codec,
)
from convolt.media.video.containers import open_container
from convolt.media.video.filtering import as_av_frame
from convolt.media.video.tracks import OtherTracks

_RGB_MATRIX, _LIMITED_RANGE, _FULL_RANGE = 0, 1, 2  # FFmpeg's codes
_PIXELS_IN_HAND = 2**29  # each of an encoder's threads holds frames, so large frames get fewer threads
_SHORTEST_DELAY, _DELAY_INSTEAD = Fraction(11, 1000), Fraction(1, 10)  # as browsers play animations


class _Format(NamedTuple):
    """How the frames are stored."""

    codec: Codec
    width: int
    height: int
    pixel_aspect: Fraction
    pixel_format: str
    has_alpha: bool
    matrix: int
    colour_range: int


def write_video(
    clip: Clip, file: BinaryIO, target: Path, codec: str | None = None, quality: int | None = None
) -> None:
    """Writes a clip to `file`, in the format that the name `target` says.

    Making frames, converting their colours and compressing them all go on at once.
    """
    import av

    container = CONTAINERS[target.suffix.lower()]
    with ExitStack() as stack:
        frames = stack.enter_context(closing(clip.frames()))
        first = next(frames)
        stored = _choose_format(clip, first, target, codec)
        timed = chain([first], frames) if clip.plays is None else _as_played(chain([first], frames))
        del first
        converted = stack.enter_context(closing(ahead(map(_converter(clip, stored), timed))))
        try:
            with _muxing(file, container.muxer) as video:
                stream = _add_picture(video, clip, stored, quality or DEFAULT_QUALITY, target)
                others = None
                if clip.path is not None and clip.plays is None:
                    source = stack.enter_context(open_container(clip.path))
                    others = OtherTracks(clip.path, source, video, container)
                for packet in _compressed(converted, stream):
                    if others:
                        others.copy_until(packet.pts * packet.time_base)
                    video.mux(packet)
                if others:
                    others.copy_until()
        except av.FFmpegError as error:
            raise FileError(f"cannot write {target}: {error.strerror}") from error


@contextmanager
def _muxing(file: BinaryIO, muxer: str) -> Iterator[Any]:
    import av

    video = av.open(file, "w", muxer)
    try:
        yield video
    except BaseException:
        with suppress(Exception):  # which would hide the cause
            video.close()
        raise
    video.close()


def _choose_format(clip: Clip, first: Frame, target: Path, name: str | None) -> _Format:
    """Chooses how to store frames like the first, and says what that cannot keep."""
    height, width, channels = first.pixels.shape
    is_deep, has_alpha = first.pixels.itemsize > 1, channels == 4
    codec = named_codec(name, target) if name else default_codec(target, is_deep, has_alpha)
    formats = codec.opaque
    if has_alpha and codec.with_alpha and holds_alpha(codec, target):
        formats = codec.with_alpha
    elif has_alpha:
        has_alpha = False
        notice(target, f"{codec.name} in {target.suffix} has no alpha, so the frames are laid over white")
    if is_deep and not codec.has_more_bits:
        cut = "HDR's 10 bits" if clip.colours.is_hdr else "the frames"
        notice(target, f"{codec.name} cuts {cut} to 8 bits; hevc, av1, prores and ffv1 have more")
    # Matroska's own field for the pixels' shape is out of PyAV's reach, so the codec has to carry it.
    keeps_aspect = codec.name in ("h264", "hevc") or CONTAINERS[target.suffix.lower()].muxer in ("mp4", "mov")
    aspect = clip.pixel_aspect if keeps_aspect else Fraction(1)
    if aspect != clip.pixel_aspect:
        width = clip.shown_width(width)
        notice(
            target, f"{codec.name} in {target.suffix} gets square pixels, so it is resampled to {width} wide"
        )
    if codec.needs_even_sides and (width % 2 or height % 2):
        width, height = width + width % 2, height + height % 2
        notice(target, f"{codec.name} needs even sides, so an edge is repeated to make {width}x{height}")
    if (clip.colours.mastering or clip.colours.light_levels) and not codec.keeps_mastering:
        notice(target, f"{codec.name} is written without HDR's mastering metadata; hevc and av1 keep it")
    if clip.extras:
        notice(clip.path, f"the result is without its {', '.join(clip.extras)}")
    if not formats[is_deep].startswith("yuv"):
        return _Format(codec, width, height, aspect, formats[is_deep], has_alpha, _RGB_MATRIX, _FULL_RANGE)
    matrix = BT2020 if clip.colours.primaries == BT2020 else BT709
    return _Format(codec, width, height, aspect, formats[is_deep], has_alpha, matrix, _LIMITED_RANGE)


def _as_played(frames: Iterator[Frame]) -> Iterator[Frame]:
    time = Fraction(0)
    for frame in frames:
        duration = _DELAY_INSTEAD if frame.duration < _SHORTEST_DELAY else frame.duration
        yield Frame(frame.pixels, time, duration)
        time += duration


def _converter(clip: Clip, stored: _Format) -> Callable[[Frame], Any]:
    """Returns a function that turns a frame into what the encoder takes, on every core."""
    from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

    reformatter = VideoReformatter()
    without_profile = Colours(profile=clip.colours.profile).srgb_converter()
    matrix = {BT709: Colorspace.ITU709, BT2020: Colorspace["BT2020"]}.get(stored.matrix)

    def convert(frame: Frame) -> Any:
        pixels = without_profile(frame.pixels)
        if stored.pixel_aspect != clip.pixel_aspect:
            pixels = clip.with_square_pixels(pixels)
        height, width, channels = pixels.shape
        if channels == 4 and not stored.has_alpha:
            pixels = Picture(pixels[..., :3], pixels[..., 3:]).over_white().colour
        if (height, width) != (stored.height, stored.width):
            pixels = np.pad(pixels, ((0, stored.height - height), (0, stored.width - width), (0, 0)), "edge")
        made = reformatter.reformat(
            as_av_frame(pixels),
            format=stored.pixel_format,
            dst_colorspace=matrix,
            dst_color_range=stored.colour_range,
            interpolation=Interpolation.AREA,
        )
        made.color_primaries, made.color_trc = clip.colours.primaries, clip.colours.transfer
        made.time_base, made.pts = clip.tick, round(frame.time / clip.tick)
        made.duration = round(frame.duration / clip.tick)
        return made

    return convert


def _add_picture(video: Any, clip: Clip, stored: _Format, quality: int, target: Path) -> Any:
    import av

    codec, width, height = stored.codec, stored.width, stored.height
    options = {key: value for key, value in codec.options(quality, clip.colours).items() if value}
    if codec.name in ("h264", "hevc"):
        options["chroma_sample_location"] = "center"  # where the conversion puts it
        if not clip.is_steady and video.format.name != "matroska":
            options["bf"] = "0"  # with frames out of order, MP4 would misstate the length
    os.environ.setdefault("SVT_LOG", "0")  # SVT-AV1 has no other way to keep its settings off stderr
    try:
        rate = clip.rate.limit_denominator(1001) or clip.rate
        stream = video.add_stream(
            codec.encoder, rate, options, width=width, height=height, time_base=clip.tick
        )
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.sample_aspect_ratio = stored.pixel_format, stored.pixel_aspect
        # Untagged, players guess the colours from the size.
        encoder.colorspace, encoder.color_range = stored.matrix, stored.colour_range
        encoder.color_primaries, encoder.color_trc = clip.colours.primaries, clip.colours.transfer
        most_threads = max(_PIXELS_IN_HAND // (width * height), 2)
        encoder.thread_type = "AUTO"
        encoder.thread_count = 0 if most_threads > (os.cpu_count() or 1) else most_threads
        if codec.name == "hevc" and video.format.name != "matroska":
            encoder.codec_tag = "hvc1"  # Apple's players take no other
        encoder.open()
    except (av.FFmpegError, ValueError) as error:
        raise FileError(
            f"cannot write {target}: {codec.name} does not take frames of {width}x{height}"
        ) from error
    return stream


def _compressed(frames: Generator[Any], stream: Any) -> Iterator[Any]:
    durations = {}  # which encoders drop
    for frame in chain(frames, [None]):
        if frame is not None:
            durations[frame.pts] = frame.duration
        for packet in stream.encode(frame):
            packet.duration = durations.pop(packet.pts, 0)
            yield packet
