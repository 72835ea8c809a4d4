"""`depth`, `matte`, `vae` and `Model.stream` on clips. Each frame is held to a run on that frame alone."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import nmse
from support.autoencoders import encoded, state_of
from support.clips import (
    HDR_QUARTERS,
    Played,
    ffmpeg,
    quartered,
    tone,
    write_clip,
    write_transparent_clip,
)
from support.commands import run_command
from support.default_models import save_default

import convolt
from convolt.media.frames import as_frames
from convolt.models import defaults

TIMES = [0, 33, 200]


@pytest.fixture
def clip_with_sound():
    write_clip("silent.mp4", times=TIMES)
    timing = "-video_track_timescale", 1000
    ffmpeg("-i", "silent.mp4", *tone(440), "-c:v", "copy", *timing, "clip.mp4")
    return np.rint(Played("clip.mp4").frames[..., :3]).astype(np.uint8)


def assert_keeps_times_and_sound(result):
    np.testing.assert_allclose(result.times - result.times[0], np.array(TIMES) / 1000, atol=0.003)
    assert len(result.sound()[0]) >= 48000


def test_depth_draws_each_frames_depths(upscale, clip_with_sound, tmp_path):
    model = save_default(defaults.DEPTH, tmp_path)
    upscale("clip.mp4", "--grey", "--codec", "ffv1", "-o", "out.mkv", command="depth", model=model)
    assert_keeps_times_and_sound(result := Played("out.mkv"))
    for drawn, frame in zip(result.frames, clip_with_sound, strict=True):
        depths = convolt.load(model, "cpu").depth(frame)
        assert np.corrcoef(drawn[..., 0].ravel(), depths.ravel())[0, 1] > 0.95


def test_matte_gives_each_frame_its_alpha(upscale, clip_with_sound, tmp_path):
    model = save_default(defaults.MATTE, tmp_path)
    upscale("clip.mp4", "--size", "64", command="matte", model=model)
    (path,) = tmp_path.glob("clip-*.mov")  # as an .mp4 has no alpha
    assert_keeps_times_and_sound(result := Played(path))
    expected = np.stack(
        [convolt.load(model, "cpu").matte(frame, size=64)[..., 3] / 255 for frame in clip_with_sound]
    )
    assert expected.std() > 0.02
    assert np.abs(result.frames[..., 3] / 255 - expected).mean() < 0.01


def test_stream_takes_frames_that_share_one_array(doubler):
    frames, shared = quartered(9), np.empty((32, 48, 3), np.uint8)

    def camera():
        for frame in frames:
            shared[:] = frame
            yield shared

    results = list(convolt.load(doubler, "cpu").stream(camera()))
    assert np.array_equal(results, frames.repeat(2, 1).repeat(2, 2))


def test_stream_reads_only_a_few_frames_ahead_and_passes_an_error_on(doubler):
    taken = []

    def endless():
        while len(taken) < 100:
            taken.append(None)
            yield quartered(1)[0]
        raise OSError("the camera is gone")

    results = convolt.load(doubler, "cpu").stream(endless(), scale=1)
    assert next(results).shape == (32, 48, 3)
    assert len(taken) < 20
    with pytest.raises(OSError, match="the camera is gone"):
        list(results)


def encode(capsys, clip):
    save_file(state_of("sd"), "vae.safetensors")
    words = "vae", "encode", clip, "-m", "vae.safetensors", "-b", "cpu", "-o", "latents.npy"
    code, _, err = run_command(capsys, *words)
    assert code == 0, err
    return np.load("latents.npy")


@pytest.mark.parametrize("matrix", [(-1, 0, 0, 1), (0, 1, 1, 0), None], ids=["mirrored", "turned", "alpha"])
def test_a_vae_gets_what_a_player_shows(capsys, matrix):
    if matrix:
        greys = np.repeat([[30], [100], [170], [240]], 3, 1).astype(
            np.uint8
        )  # players differ on colours' edges
        write_clip("clip.mov", quartered(colours=greys), matrix=matrix)
    else:
        write_transparent_clip("clip.mov")
    shown = (Played("clip.mov").frames / 255).astype(np.float32)
    over_white = 1 + (shown[..., :3] - 1) * shown[..., 3:]
    assert nmse(encode(capsys, "clip.mov"), encoded("sd", over_white)) < 1e-3


def test_a_vae_gets_square_pixels(capsys, caplog):
    write_clip("clip.mp4", aspect="32/27")
    assert encode(capsys, "clip.mp4").shape[2:] == (32 // 8, 64 // 8)  # 57 wide, and padded
    assert "not square" in caplog.text


def test_a_vae_gets_hdr_tone_mapped(capsys, caplog):
    write_clip("clip.mp4", quartered(colours=HDR_QUARTERS), tags="pq")
    encode(capsys, "clip.mp4")
    assert "HDR" in caplog.text
    dim, white, highlight, red = (
        next(as_frames("clip.mp4")).as_type(np.uint8).colour[8::16, 12::24].reshape(4, 3)
    )
    assert dim[0] < 100 and 160 < white[0] < highlight[0] and red[0] > 2 * int(red[1])
