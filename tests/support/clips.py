"""Makes clips, and judges them as a player would, with the `ffmpeg` and `ffprobe` programs."""

import json
import os
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

QUARTERS = np.array([[220, 30, 30], [30, 200, 30], [30, 30, 220], [220, 220, 30]], np.uint8)
HDR_QUARTERS = np.array([[0.30] * 3, [0.58] * 3, [0.75] * 3, [0.58, 0.30, 0.30]])
TAGS = {"bt709": (1, 1, 1), "pq": (9, 9, 16), "hlg": (9, 9, 18), "bt601": (6, 6, 6), None: (2, 2, 2)}
_WEIGHTS = {
    "bt709": (0.2126, 0.0722),
    "bt601": (0.299, 0.114),
    "pq": (0.2627, 0.0593),
    "hlg": (0.2627, 0.0593),
}


def program(name, *arguments):
    """Runs one of FFmpeg's programs, and returns its output. Without them the test skips, but not in CI."""
    if not (found := shutil.which(name, path=os.environ.get("CONVOLT_FFMPEG"))):
        (pytest.fail if os.environ.get("CONVOLT_REQUIRE_GPU") else pytest.skip)(f"{name} is not installed")
    done = subprocess.run(
        [found, "-v", "error", *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout


def ffmpeg(*arguments):
    return program("ffmpeg", *arguments)


def quartered(count=3, width=48, height=32, colours=QUARTERS):
    """Gives frames of four flat quarters, whose colours change places from frame to frame."""
    rows, columns = np.indices((height, width))
    places = 2 * (rows >= height // 2) + (columns >= width // 2)
    return np.stack([colours[(places + index) % 4] for index in range(count)])


def centres(frames):
    """Gives the colour at the centre of each quarter of each frame."""
    _, height, width, _ = frames.shape
    return frames[:, [height // 4] * 2 + [3 * height // 4] * 2, [width // 4, 3 * width // 4] * 2].astype(
        float
    )


def _yuv_frame(rgb, matrix, bits, is_full_range):
    """Converts by the formulas of ITU-T H.273, so that no input depends on FFmpeg's conversions."""
    (kr, kb), scale = _WEIGHTS[matrix], 2 ** (bits - 8)
    rgb = rgb / 255 if rgb.dtype == np.uint8 else rgb
    luma = rgb @ [kr, 1 - kr - kb, kb]
    blue, red = ((rgb[::2, ::2, at] - luma[::2, ::2]) / (2 - 2 * k) for at, k in ((2, kb), (0, kr)))
    floor, span, colour_span = (0, 255, 255) if is_full_range else (16, 219, 224)
    frame = av.VideoFrame(*luma.shape[::-1], "yuv420p" if bits == 8 else "yuv420p10le")
    planes = floor + span * luma, 128 + colour_span * blue, 128 + colour_span * red
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.frombuffer(plane, "u1" if bits == 8 else "<u2").reshape(plane.height, -1)
        rows[:, : plane.width] = np.rint(values * scale)
    return frame


def write_clip(path, frames=None, times=None, tags="bt709", made_with=None, matrix=None, aspect=1, **changes):
    """Writes lossless H.264. `times` are in milliseconds, and `matrix` is (a, b, c, d) of the display's."""
    frames = quartered() if frames is None else frames
    is_full_range, bits = changes.pop("is_full_range", False), 10 if tags in ("pq", "hlg") else 8
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", 25, {"qp": "0"} | changes, time_base=Fraction(1, 1000))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p" if bits == 8 else "yuv420p10le"
        stream.colorspace, stream.color_primaries, stream.color_trc = TAGS[tags]
        stream.color_range = 2 if is_full_range else 1 if tags else 0
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if matrix:
            a, b, c, d = (round(value * 2**16) for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])
        for index, rgb in enumerate(frames):
            frame = _yuv_frame(rgb, made_with or tags, bits, is_full_range)
            frame.pts, frame.time_base = times[index] if times else 40 * index, Fraction(1, 1000)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return Path(path)


def write_transparent_clip(path):
    """Writes PNG frames in which the green quarter is transparent, and returns them."""
    frames = quartered(colours=np.column_stack([QUARTERS, [255, 0, 255, 255]]).astype(np.uint8))
    with av.open(path, "w") as video:
        stream = video.add_stream("png", 25, width=48, height=32, pix_fmt="rgba")
        for rgba in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(rgba, "rgba")))
        video.mux(stream.encode())
    return frames


def tone(hertz, seconds=1):
    """Gives ffmpeg's arguments for an input that is a sine wave."""
    return "-f", "lavfi", "-i", f"sine={hertz}:sample_rate=48000:duration={seconds}"


class Played:
    """A video as FFmpeg's programs show it: through its display matrix and its colour tags."""

    def __init__(self, path):
        self.path = path
        shown = "-show_streams", "-show_chapters", "-show_format", "-show_frames"
        self.facts = json.loads(program("ffprobe", "-of", "json", *shown, path))
        self.picture = self.tracks("video")[0]
        self.first_frame = self._decoded(self.picture)[0]
        self.times = np.array(
            [float(frame["best_effort_timestamp_time"]) for frame in self._decoded(self.picture)]
        )

    def _decoded(self, track):
        return [frame for frame in self.facts["frames"] if frame.get("stream_index") == track["index"]]

    def tracks(self, kind):
        return [track for track in self.facts["streams"] if track["codec_type"] == kind]

    @property
    def frames(self):
        """Gives RGBA from 0 to 255, with the fractions that more than 8 bits allow."""
        is_vp9 = self.picture["codec_name"] == "vp9"
        decoder = ("-c:v", "libvpx-vp9") * is_vp9  # FFmpeg's own passes over alpha
        exact = (
            "-sws_flags",
            "accurate_rnd+full_chroma_int",
            "-fps_mode",
            "passthrough",
            "-enc_time_base",
            "1:1000",
        )
        data = ffmpeg(
            *decoder, "-i", self.path, *exact, "-pix_fmt", "rgba64be", "-c:v", "pam", "-f", "image2pipe", "-"
        )
        header = data[: data.index(b"ENDHDR\n") + 7]
        width, height = int(header.split()[2]), int(header.split()[4])
        return np.frombuffer(data.replace(header, b""), ">u2").reshape(-1, height, width, 4) / 257

    def sound(self, number=0):
        """Gives a track's samples at 48 kHz, and the seconds by which they start after the picture."""
        data = ffmpeg("-i", self.path, "-map", f"0:a:{number}", "-ac", 1, "-ar", 48000, "-f", "f32le", "-")
        start = float(self._decoded(self.tracks("audio")[number])[0]["best_effort_timestamp_time"])
        return np.frombuffer(data, "<f4"), start - self.times[0]
