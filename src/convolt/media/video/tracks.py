"""Carries a video's sound, subtitles, fonts, chapters and tags over to the video that is made from it."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from convolt.media.clip import notice
from convolt.media.video.codecs import Container
from convolt.media.video.containers import reading
from convolt.media.video.reading import picture_stream

Carrier = Callable[[Any], list[Any]]  # from a packet of the source to packets of the target

_STALE_TAGS = ("bps", "duration", "number_of_", "_statistics_", "encoder", "alpha_mode", "vendor_id")
_BITS_A_CHANNEL = 96_000  # each second, for sound that is encoded anew
_SOUND_RATE = 48_000  # which Opus needs
_MILLISECOND = Fraction(1, 1000)


class OtherTracks:
    """Adds the source's other tracks to a target, and copies their packets in step with the picture.

    It reads the source for itself, so that sound never waits in the queues of frames.
    """

    def __init__(self, path: Path, source: Any, target: Any, container: Container) -> None:
        from av.stream import Discard

        self._path, self._target, self._container = path, target, container
        picture = picture_stream(source, path)
        target.metadata.update(_lasting(source.metadata))
        target.streams.video[0].metadata.update(_lasting(picture.metadata))
        target.set_chapters(chapters := source.chapters())
        self._carriers: dict[int, Carrier] = {}
        left_out = []
        for stream in source.streams:
            if stream.index != picture.index and (carrier := self._add(stream)):
                self._carriers[stream.index] = carrier
                continue
            stream.discard = Discard.all
            # MP4 keeps its chapters and its timecode in tracks, which the muxer makes anew.
            is_remade = stream.type == "data" and (
                "timecode" in stream.metadata or (chapters and stream.name == "bin_data")
            )
            if stream.index != picture.index and not is_remade:
                left_out.append(_describe(stream))
        if left_out:
            notice(path, f"the result is without its {', '.join(left_out)}")
        self._packets = self._carried(source)
        self._held: Any = None

    def copy_until(self, time: Fraction | float = math.inf) -> None:
        while (packet := next(self._packets, None) if self._held is None else self._held) is not None:
            self._held = packet
            if (packet.dts or packet.pts or 0) * packet.time_base > time:
                return
            self._held = None
            self._target.mux(packet)

    def _carried(self, source: Any) -> Iterator[Any]:
        if not self._carriers:
            return
        latest: dict[int, int] = {}
        with reading(self._path):
            for read in source.demux([source.streams[index] for index in self._carriers]):
                for packet in self._carriers[read.stream.index](read):
                    # Players put up with times that stall or fall back, as in joined files. Muxers do not.
                    index = packet.stream.index
                    if packet.dts is not None:
                        if packet.stream.type == "audio" and packet.dts <= latest.get(index, -math.inf):
                            packet.pts = packet.dts = latest[index] + 1
                        latest[index] = packet.dts
                    yield packet

    def _add(self, stream: Any) -> Carrier | None:
        """Adds a track to the target, as it is if that can be, and returns what carries its packets."""
        if stream.type in ("video", "data", "unknown"):
            return None
        if _can_copy(stream, self._container.muxer):
            added = self._target.add_stream_from_template(stream)
            carrier = _copier(added)
        elif stream.codec_context is None:
            return None
        elif stream.type == "audio":
            added, carrier = _converted_sound(stream, self._target, self._container.sound)
        elif stream.codec_context.codec.text_sub:
            added, carrier = _converted_text(stream, self._target, self._container.subtitles)
        else:
            return None
        if added.codec_context is not None and added.codec_context.is_encoder:
            codec = added.codec_context.codec.canonical_name
            notice(self._path, f"its {_describe(stream)} is converted to {codec}, which the result can hold")
        added.metadata.update(_lasting(stream.metadata))
        added.disposition = stream.disposition
        return carrier


def _lasting(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not key.lower().startswith(_STALE_TAGS)}


def _describe(stream: Any) -> str:
    kind = {"audio": "sound", "video": "picture"}.get(stream.type, stream.type)
    codec = f" ({stream.codec_context.codec.canonical_name})" if stream.codec_context else ""
    return f"{kind} track {stream.index}{codec}"


def _can_copy(stream: Any, muxer: str) -> bool:
    """Tries a header with this track, since a muxer's own list of codecs is not the whole truth."""
    import av

    if stream.type == "attachment":
        return muxer == "matroska"
    try:
        with av.open(io.BytesIO(), "w", muxer) as trial:
            trial.add_stream_from_template(stream)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


def _copier(added: Any) -> Carrier:
    def carry(packet: Any) -> list[Any]:
        packet.stream = added
        return [packet] if packet.size else []

    return carry


def _converted_sound(stream: Any, target: Any, encoder: str) -> tuple[Any, Carrier]:
    channels = min(stream.codec_context.layout.nb_channels, 8) or 2
    # The encoders take only the usual layout for each number of channels.
    layout = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "7.1", "7.1")[channels - 1]
    added = target.add_stream(encoder, _SOUND_RATE, layout=layout, bit_rate=_BITS_A_CHANNEL * channels)

    def carry(packet: Any) -> list[Any]:
        frames = [*packet.decode(), *([] if packet.size else [None])]  # an empty packet ends the track
        return [made for frame in frames for made in added.encode(frame)]

    return added, carry


def _converted_text(stream: Any, target: Any, encoder: str) -> tuple[Any, Carrier]:
    decoder = stream.codec_context
    decoder.open()
    added = target.add_stream(encoder, time_base=_MILLISECOND)
    added.codec_context.subtitle_header = decoder.subtitle_header

    def carry(packet: Any) -> list[Any]:
        text = decoder.decode2(packet) if packet.size else None
        if not text or packet.pts is None:
            return []
        made = added.codec_context.encode_subtitle(text)
        made.stream, made.time_base = added, packet.time_base
        made.pts, made.dts, made.duration = packet.pts, packet.pts, packet.duration
        return [made]

    return added, carry
