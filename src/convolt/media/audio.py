"""Reads sound files and arrays as one channel at a chosen sample rate."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import FileError, UsageError
from convolt.input_limits import AUDIO_HOURS
from convolt.media.ffmpeg import open_input
from convolt.notices import notices

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

AudioLike = str | os.PathLike[str] | tuple[NDArray[Any], int]  # a file, or samples and their rate
Samples = NDArray[np.float32]

MAX_CHANNELS = 64
RATES = range(1_000, 768_001)

# FFmpeg knows more, but some of the others are playlists, which open further files and addresses.
_CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ac3,ogg,amr,wv,mov,matroska,asf,avi,mpegts"


def as_samples(audio: object, rate: int) -> Samples:
    """Gives the mean of an `AudioLike`'s channels, from -1 to 1, at `rate` samples a second."""
    match audio:
        case str() | os.PathLike():
            return _from_file(Path(audio), rate)
        case (array, int() | np.integer() as given_rate):
            return _from_array(np.asarray(array), int(given_rate), rate)
    raise UsageError(f"audio is a path or a pair (samples, sample rate), not {type(audio).__name__}")


def _from_file(path: Path, rate: int) -> Samples:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        # Without the prefix, FFmpeg would take "talk:1.wav" for an address.
        with open_input(f"file:{path}", options=options) as container:
            samples = _resample(_frames(container, path), rate)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: it is damaged, or no audio of a known format") from error
    if not samples.size:
        raise FileError(f"cannot read {path}: it holds no audio")
    if not np.isfinite(samples).all():
        raise FileError(f"cannot read {path}: it holds NaN or infinity")
    return samples


def _frames(container: InputContainer, path: Path) -> Iterator[AudioFrame]:
    """Decodes the frames of the first audio track. As in a player, a damaged packet does not end it."""
    from av import InvalidDataError, time_base

    if not container.streams.audio:
        return
    AUDIO_HOURS.check((container.duration or 0) / time_base / 3600, path)
    seconds, skipped = 0.0, 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            for frame in packet.decode():
                if frame.sample_rate not in RATES:  # resampling would fill the memory
                    raise FileError(f"cannot read {path}: it claims {frame.sample_rate} samples a second")
                seconds += frame.samples / frame.sample_rate
                AUDIO_HOURS.check(seconds / 3600, path)  # the header may be silent or wrong
                yield frame
        except InvalidDataError:
            skipped += 1
    if seconds and skipped:
        notices.warning("convolt: skipped %d damaged packets of %r", skipped, str(path))


def _from_array(array: NDArray[Any], given_rate: int, rate: int) -> Samples:
    if given_rate not in RATES:
        raise UsageError(f"a sample rate is from {RATES[0]} to {RATES[-1]} a second, not {given_rate}")
    channels = array[:, None] if array.ndim == 1 else array
    if channels.ndim != 2 or channels.shape[1] > MAX_CHANNELS or not channels.size:
        raise UsageError(f"samples are [time] or [time, channels], not {list(array.shape)}")
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        raise UsageError(f"samples are floats from -1 to 1, int16 or int32, not {array.dtype}")
    mono: Samples = channels.mean(1, np.float32)
    if array.dtype.kind == "i":
        mono /= -np.iinfo(array.dtype).min
    if not np.isfinite(mono).all():
        raise UsageError("the samples hold NaN or infinity")
    if given_rate == rate:
        return mono

    from av import AudioFrame

    frame = AudioFrame.from_ndarray(mono[None], "flt", "mono")
    frame.sample_rate = given_rate
    if not (resampled := _resample([frame], rate)).size:
        raise UsageError(f"{len(mono)} samples are too few to resample")
    return resampled


def _resample(frames: Iterable[AudioFrame], rate: int) -> Samples:
    """Resamples frames and averages their channels, as FFmpeg's downmix of floats is too loud."""
    from av import AudioResampler

    pieces = [np.empty(0, np.float32)]
    # Joined recordings can change their kind midway, which one resampler cannot follow.
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = AudioResampler("flt", rate=rate)
        for frame in chain(alike, [None]):  # None flushes the filter
            pieces += (out.to_ndarray().reshape(out.samples, -1).mean(1) for out in resampler.resample(frame))
    return np.concatenate(pieces)
