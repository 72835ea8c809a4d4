"""Measures how well a video's stages overlap, and whether its memory grows with its length.

The clip is made up, and the compact upscaler has seeded weights. Each result is decoded and checked.
"""

from __future__ import annotations

import io
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from stored import Row, Stored

import convolt
from convolt.batch.clip_task import WithClips
from convolt.batch.task import FileJob
from convolt.cli.upscale import UpscaleTask
from convolt.errors import Error
from convolt.media.clip import Clip, Frame
from convolt.media.clip_files import open_clip, write_clip
from sections.run import TIMEOUT_SECONDS, Run, in_new_process
from sections.seeded_upscalers import write_compact
from sections.startup import PHOTO

# The width and height of the input, and its number of frames.
TIMED = ((960, 540, 150), (1920, 1080, 60))
WEIGHED = (640, 360, 60)  # long enough to fill the queues and the encoder's look-ahead
SMALL = (64, 48, 6)
LONGER = 10

_TICK = Fraction(1, 30)
_HELD_FRAMES = 12  # that the stages are given over and over, when they are timed alone
_LEAST_PSNR = 30  # dB, from the network's own result, to which a frame must also be nearer than to any other


def overlap_and_memory(run: Run, result: Stored) -> Iterator[Row]:
    import av

    result["versions"]["av"] = av.__version__
    with tempfile.TemporaryDirectory() as name:
        weights = Path(name, "compact.safetensors")
        write_compact(weights.with_suffix(""), 1 if run.small else 16)
        yield from in_new_process(_timed, weights, run.device.name, [SMALL] if run.small else TIMED)
        yield _weighed(weights, run.device.name, *(SMALL if run.small else WEIGHED))


def _write_source(path: Path, width: int, height: int, count: int) -> Path:
    """Saves a clip that pans to and fro over the photo."""
    reach = width // 2
    with Image.open(PHOTO) as photo:
        scene = np.asarray(photo.convert("RGB").resize((width + reach, height), Image.Resampling.BICUBIC))
    step = max(width // 60, 4)
    lefts = cycle([*range(0, reach, step), *range(reach, 0, -step)])
    views = (scene[:, left : left + width] for left in lefts)
    with path.open("wb") as file:
        write_clip(Clip(None, lambda: _as_frames(views, count), 1 / _TICK, _TICK), file, path)
    return path


def _as_frames(arrays: Iterator[Any], count: int) -> Generator[Frame]:
    for index, pixels in enumerate(islice(arrays, count)):
        yield Frame(pixels, index * _TICK, _TICK)


def _timed(weights: Path, device: str, cases: list[tuple[int, int, int]]) -> list[Row]:
    model = convolt.load(weights, device)
    return [_timed_case(model, weights.parent, *case) for case in cases]


def _timed_case(model: Any, folder: Path, width: int, height: int, count: int) -> Row:
    source, target = _write_source(folder / "in.mp4", width, height, count), folder / "out.mp4"
    clip = open_clip(source)
    inputs = [frame.pixels for frame in islice(clip.frames(), _HELD_FRAMES)]
    outputs = [model.enlarge(pixels) for pixels in inputs]  # which also compiles and warms up
    to_and_fro = outputs + outputs[-2:0:-1]  # so that the encoder meets motion, and no cut
    held = replace(clip, path=None, frames=lambda: _as_frames(cycle(to_and_fro), count))
    task = WithClips(UpscaleTask(None, None, None), None, is_remote=False)
    stages = {
        "decode": _seconds(lambda: deque(clip.frames(), 0)),
        "network": _seconds(lambda: deque(map(model.enlarge, islice(cycle(inputs), count)), 0)),
        "encode": _seconds(lambda: write_clip(held, io.BytesIO(), target)),
    }
    whole = _seconds(lambda: task.compute(model, task.read(source), FileJob(source, target), lambda *_: None))
    row: Row = {"case": f"{width}×{height} to {4 * width}×{4 * height}", "part": "time", "frames": count}
    if problem := _problem(target, count, outputs[:3]):
        return row | {"status": "fail", "reason": problem}
    figures = {"time_us": 1e6 * whole, "stages_us": {name: 1e6 * each for name, each in stages.items()}}
    return row | {"status": "ok", **figures, "ratios": {"slowest_stage": whole / max(stages.values())}}


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _problem(path: Path, count: int, first_frames: list[Any]) -> str | None:
    """Says what is wrong with a result, which should have `count` frames and begin with these."""
    import av

    with av.open(path) as video:
        times = sorted(packet.pts * packet.time_base for packet in video.demux(video=0) if packet.size)
    if times != [index * _TICK for index in range(count)]:
        return f"its {len(times)} frames are not the {count} of the input, at their times"
    with av.open(path) as video:
        for index, frame in enumerate(islice(video.decode(video=0), len(first_frames))):
            sample = frame.to_ndarray(format="rgb24")[::5, ::5].astype(np.float32)
            psnrs = [10 * np.log10(255**2 / np.square(sample - e[::5, ::5]).mean()) for e in first_frames]
            if psnrs[index] < max(_LEAST_PSNR, *psnrs):
                return f"frame {index} is {psnrs[index]:.1f} dB from the network's result"
    return None


def _weighed(weights: Path, device: str, width: int, height: int, count: int) -> Row:
    row: Row = {"case": f"{width}×{height} to {4 * width}×{4 * height}", "part": "memory", "frames": count}
    peaks, target = [], weights.with_name("out.mp4")
    for frames in count, LONGER * count:
        source = _write_source(weights.with_name("in.mp4"), width, height, frames)
        peaks.append(_peak_bytes("upscale", source, "-m", weights, "-b", device, "-o", target))
        if problem := _problem(target, frames, []):
            return row | {"status": "fail", "reason": problem}
    return row | {"status": "ok", "peak_bytes": peaks, "ratios": {"shorter_clip": peaks[1] / peaks[0]}}


def _peak_bytes(*arguments: object) -> int:
    """Runs a command, and returns the most resident memory that it was seen to hold."""
    command = [sys.executable, "-m", "convolt", *map(str, arguments)]
    peak, deadline = 0, time.monotonic() + TIMEOUT_SECONDS
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.01)
    if process.returncode:
        raise Error(f"{arguments[0]} ended with status {process.returncode}")
    return peak
