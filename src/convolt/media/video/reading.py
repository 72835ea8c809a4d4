"""Decodes a video's frames as a player shows them: upright, progressive, in RGB, each with its time."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convolt.errors import FileError
from convolt.input_limits import FRAME_PIXELS
from convolt.media.clip import Clip, Frame, notice
from convolt.media.clip_colours import BT601, BT709, BT2020, Colours, Mastering
from convolt.media.stages import ahead
from convolt.media.video.containers import open_container, reading, size_bound
from convolt.media.video.filtering import Filter, Filters, pixel_format

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")

_UNTAGGED = (0, 2, 3)  # H.273 reserves two of these, and one means unspecified
_USUAL_RATE = Fraction(25)  # FFmpeg's own guess
_DYNAMIC_HDR = {"DOVI_RPU_BUFFER", "DOVI_METADATA", "DYNAMIC_HDR_PLUS", "DYNAMIC_HDR_VIVID"}
_OTHER_SIDE_DATA = {"SPHERICAL": "360° projection", "STEREO3D": "3D layout", "A53_CC": "closed captions"}


@dataclass(frozen=True)
class _Conversion:
    """How decoded frames become upright RGB."""

    width: int  # as stored
    height: int
    pixel_format: str
    turns: list[Filter]
    is_askew: bool  # whether the display matrix turns by other than right angles


def open_video(path: Path) -> Clip:
    """Describes a video from its header and its first frame."""
    from av.sidedata.sidedata import Type

    with open_container(path) as container, reading(path):
        stream = picture_stream(container, path)
        with closing(_decoded(container, stream, path, threads=1)) as frames:
            if (first := next(frames, None)) is None:
                raise FileError(f"{path} holds no video frames")
        side_data = {kind.name: bytes(data) for kind in Type if (data := first.side_data.get(kind))}
        rate = Fraction(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        count = stream.frames or round(max(container.duration or 0, 0) / 1e6 * rate)
        tick, aspect = Fraction(stream.time_base or 1 / rate), Fraction(stream.sample_aspect_ratio or 1)
        is_steady = _is_steady(stream)

    has_alpha = _has_alpha(first)
    is_deep = max(component.bits for component in first.format.components) > 8
    turns, is_askew = _turns(side_data.get("DISPLAYMATRIX"))
    conversion = _Conversion(first.width, first.height, pixel_format(is_deep, has_alpha), turns, is_askew)
    if any(name == "transpose" for name, _ in turns):
        aspect = 1 / aspect
    FRAME_PIXELS.check(first.width * first.height * aspect, path)
    left_out = [name for key, name in _OTHER_SIDE_DATA.items() if key in side_data]
    left_out += ["dynamic HDR metadata"] if _DYNAMIC_HDR & side_data.keys() else []
    frames_of = partial(_frames, path, conversion, 1 / rate)
    colours = _colours(first, side_data)
    return Clip(path, frames_of, rate, tick, count, aspect, colours, None, left_out, is_steady)


def picture_stream(container: InputContainer, path: Path) -> VideoStream:
    """Finds the first video track that is more than a cover."""
    from av.stream import Disposition

    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            return stream
    raise FileError(f"{path} holds no video frames")


def _is_steady(stream: VideoStream) -> bool:
    """Looks at the index, if it lists every frame, as in MP4."""
    entries = stream.index_entries
    if not 1 < len(entries) == stream.frames:
        return False
    gaps = {later.timestamp - earlier.timestamp for earlier, later in pairwise(entries)}
    return max(gaps) <= 1.25 * min(gaps)


def _has_alpha(frame: VideoFrame) -> bool:
    if frame.format.has_palette:
        return bool(frame.to_ndarray(format="rgba")[..., 3].min() < 255)
    return any(component.is_alpha for component in frame.format.components)


def _turns(matrix: bytes | None) -> tuple[list[Filter], bool]:
    """Gives the filters that follow a display matrix, and says whether they only come near it.

    The matrix shows the stored pixel (x, y) at (ax + cy, bx + dy).
    """
    if matrix is None:
        return [], False
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    is_transposed = abs(b) > abs(a)
    across, down, rest = (c, b, a) if is_transposed else (a, d, b)
    steps: list[tuple[Filter, bool]] = [
        (("transpose", {"dir": "cclock_flip"}), is_transposed),
        (("hflip", {}), across < 0),
        (("vflip", {}), down < 0),
    ]
    return [step for step, is_needed in steps if is_needed], abs(rest) > abs(across) / 100


def _colours(frame: VideoFrame, side_data: Mapping[str, bytes]) -> Colours:
    guessed = BT2020 if frame.colorspace == BT2020 else BT709
    primaries = guessed if frame.color_primaries in _UNTAGGED else frame.color_primaries
    transfer = BT709 if frame.color_trc in _UNTAGGED else frame.color_trc
    mastering = levels = None
    if data := side_data.get("MASTERING_DISPLAY_METADATA"):
        *parts, has_points, has_nits = struct.unpack_from("=22i", data)
        if has_points and has_nits and all(parts[1::2]):
            *points, least, most = (top / bottom for top, bottom in zip(parts[::2], parts[1::2], strict=True))
            mastering = Mastering(tuple(points), least, most)
    if data := side_data.get("CONTENT_LIGHT_LEVEL"):
        levels = struct.unpack_from("=2I", data)
    return Colours(primaries, transfer, None, mastering, levels)


def _decoded(container: InputContainer, stream: VideoStream, path: Path, threads: int) -> Generator[Any]:
    """Decodes a track, with as many threads as there are cores if `threads` is 0."""
    import av

    if (decoder := stream.codec_context) is None:
        raise FileError(f"cannot read {path}: its video is of an unknown codec")
    FRAME_PIXELS.check(decoder.width * decoder.height, path)
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in ("vp8", "vp9"):
        # FFmpeg's own decoders pass over the alpha, which lies beside each packet.
        name = "libvpx" if decoder.name == "vp8" else "libvpx-vp9"
        tagged, decoder = decoder, av.VideoCodecContext.create(name, "r")  # type: ignore[assignment]
        for tag in "colorspace", "color_range", "color_primaries", "color_trc":
            setattr(decoder, tag, getattr(tagged, tag))
    decoder.options = size_bound()  # for a size that changes midway
    if decoder.name == "hevc":
        decoder.options["err_detect"] = "explode"  # it does not mark the frames that it patches up
    decoder.thread_type, decoder.thread_count = "AUTO", threads
    done = 0
    try:
        for packet in container.demux(stream):
            for frame in decoder.decode(packet):
                if frame.is_corrupt or packet.is_corrupt:
                    raise _damaged(path, done)
                done += 1
                yield frame
    except av.FFmpegError as error:
        raise _damaged(path, done) from error


def _damaged(path: Path, done: int) -> FileError:
    return FileError(f"cannot read {path}: its video is damaged near frame {done + 1}")


def _frames(path: Path, conversion: _Conversion, usual_duration: Fraction) -> Generator[Frame]:
    if conversion.is_askew:
        notice(path, "its rotation is rounded to a right angle")
    with closing(ahead(_timed(path, usual_duration))) as timed, reading(path):
        times: deque[tuple[Fraction, Fraction]] = deque()

        def frames() -> Iterator[VideoFrame]:
            for frame, time, duration in timed:
                times.append((time, duration))
                yield frame

        for frame in _upright_rgb(_progressive(frames(), path), conversion, path):
            yield Frame(frame.to_ndarray(), *times.popleft())


def _timed(path: Path, usual_duration: Fraction) -> Iterator[tuple[VideoFrame, Fraction, Fraction]]:
    """Gives each frame with its time and duration. Times rise, even where the file's are missing or fall."""
    with open_container(path) as container, reading(path):
        stream = picture_stream(container, path)
        tick = Fraction(stream.time_base or usual_duration)
        held, start, length = None, Fraction(0), Fraction(0)
        for frame in _decoded(container, stream, path, threads=0):
            stamp = frame.dts if container.format.name == "avi" else frame.pts  # AVI has no times of showing
            time = start + length if stamp is None else stamp * tick
            if held is not None:
                time = max(time, start + tick)
                yield held, start, time - start
            held, start = frame, time
            length = max(frame.duration or round(usual_duration / tick), 1) * tick
        if held is not None:
            yield held, start, length


def _progressive(frames: Iterator[VideoFrame], path: Path) -> Iterator[VideoFrame]:
    """Deinterlaces from the first interlaced frame on, since a network would take the combs for detail."""
    for first in frames:
        if not first.interlaced_frame:
            yield first
            continue
        notice(path, "it is interlaced, and is deinterlaced at the same frame rate")
        filters = Filters(first, [("bwdif", {"mode": "send_frame", "deint": "interlaced"})])
        for index, frame in enumerate(chain([first], frames)):
            alike = frame.reformat(first.width, first.height, first.format.name)
            alike.pts = index
            yield from filters.feed(alike)
        yield from filters.feed(None)


def _upright_rgb(frames: Iterator[VideoFrame], conversion: _Conversion, path: Path) -> Iterator[VideoFrame]:
    from av.video.reformatter import Interpolation, VideoReformatter

    # The default repeats chroma samples and rounds down, and a network would sharpen those blocks.
    careful = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
    reformatter, turning, has_resized = VideoReformatter(), None, False
    size = conversion.width, conversion.height
    for frame in frames:
        if (frame.width, frame.height) != size and not has_resized:
            has_resized = True
            notice(path, "its size changes midway, and every frame is resized to that of the first")
        if not frame.format.is_rgb and frame.colorspace in _UNTAGGED:
            frame.colorspace = BT709 if frame.height >= 720 or frame.width >= 1280 else BT601
        rgb = reformatter.reformat(frame, *size, conversion.pixel_format, interpolation=careful)
        if conversion.turns:
            turning = turning or Filters(rgb, conversion.turns)
            (rgb,) = turning.feed(rgb)
        yield rgb
