"""Whatever goes wrong, the user is told why, and no file is left that looks finished."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import av
import numpy as np
import pytest
from support.clips import Played, ffmpeg, tone, write_clip

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def busy_clip(name, *options, seconds=2):
    ffmpeg("-f", "lavfi", "-i", f"testsrc2=96x64:duration={seconds}", *options, name)
    return Path(name)


def assert_nothing_is_left():
    assert not list(Path("out").iterdir())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("convolt-stage")]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("in.mp4", ["-movflags", "faststart"]),
        ("in.mp4", ["-movflags", "empty_moov", "-frag_duration", 400_000]),
        ("in.mkv", []),
        ("in.webm", []),
        ("in.avi", []),
    ],
)
def test_a_video_that_is_cut_short(upscale, name, options):
    path = busy_clip(name, *options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert upscale(name, "-o", "out/", status=1) == f"convolt: cannot read {name}: it is cut short"
    assert_nothing_is_left()


def test_a_live_recording_has_no_length_and_is_whole(upscale):
    Path("in.webm").write_bytes(
        ffmpeg("-f", "lavfi", "-i", "testsrc2=48x32", "-frames", 5, "-f", "webm", "-")
    )
    assert upscale("in.webm", "-o", "out.mp4") == ""
    assert len(Played("out.mp4").times) == 5


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
@pytest.mark.parametrize("encoder", ["libx264", "mpeg4"])
@pytest.mark.parametrize("frame", [20, 49])
def test_damage_in_the_middle_or_at_the_end(upscale, name, encoder, frame):
    path = busy_clip(name, "-c:v", encoder, "-bf", 0)
    with av.open(name) as video:
        packet = [bytes(packet) for packet in video.demux()][frame]
    spoiled = packet[:12] + np.random.default_rng(0).bytes(len(packet) - 12)
    path.write_bytes(path.read_bytes().replace(packet, spoiled))
    assert f"cannot read {name}: its video is damaged near frame" in upscale(name, "-o", "out/", status=1)
    assert_nothing_is_left()


def test_sound_alone_is_no_video(upscale):
    ffmpeg(*tone(440), "in.mp4")
    assert "holds no video frames" in upscale("in.mp4", "-o", "out/", status=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "out.webm", "--codec", "h264"], "holds vp9, av1, but not h264"),
        (["--codec", "mpeg2"], "the codec is one of h264"),
        (["-o", "out.gif", "--codec", "h264"], "--codec is for videos"),
        (["-o", "out.jpg"], "not .jpg"),
        (["-o", "out.avi"], "not .avi"),
        (["--format", "tif"], "not .tif"),
        (["-o", "out.mp4", "--format", "mkv"], "does not fit the name"),
        (["-o", "in.mp4"], "is not written over"),
    ],
)
def test_a_wrong_call_is_refused_before_the_model_is_loaded(upscale, options, cause):
    assert cause in upscale(write_clip("in.mp4"), *options, status=2, model="absent.pth")


def test_frames_that_the_codec_does_not_take(upscale):
    said = upscale(write_clip("in.mp4"), "-o", "out/", "--codec", "hevc", "--scale", 0.125, status=1)
    assert "hevc does not take frames of 6x4" in said
    assert_nothing_is_left()


def start(doubler, *arguments, before=""):
    program = f"{before}\nfrom convolt.cli.main import main\nmain()"
    command = [sys.executable, "-c", program, "upscale", "-m", doubler, "-b", "cpu", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@posix_only
@pytest.mark.parametrize("target", ["a.mp4", "a.mkv", "a.gif"])
def test_a_disk_that_takes_no_more(doubler, target):
    busy_clip("in.mp4")
    Path("out").mkdir()
    Path("out", target).write_text("earlier")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    with start(doubler, "in.mp4", "-o", f"out/{target}", before=limit) as process:
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in said) == (1, False), said
    assert said.endswith(f"cannot write out/{target}: File too large\n")
    assert [path.read_text() for path in Path("out").iterdir()] == ["earlier"]


@posix_only
def test_ctrl_c(doubler):
    busy_clip("short.mp4")
    ffmpeg("-stream_loop", 200, "-i", "short.mp4", "-c", "copy", "in.mp4")
    with start(doubler, "in.mp4", "-o", "out/") as process:
        while process.poll() is None and not any(path.stat().st_size for path in Path().glob("out/.*")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, said.splitlines()[-1]) == (130, "convolt: interrupted, with 0 of 1 done")
    assert_nothing_is_left()
