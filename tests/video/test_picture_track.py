"""A video's picture comes out as a player shows the input: its times, shape, colours and alpha."""

from fractions import Fraction

import numpy as np
import pytest
from support.clips import (
    HDR_QUARTERS,
    Played,
    centres,
    ffmpeg,
    quartered,
    write_clip,
    write_transparent_clip,
)

TIMES = [0, 33, 67, 200, 233, 600, 617, 900]
MASTERING = (
    "mastering-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):cll=1000,400"
)


def assert_shows(path, expected, size=(64, 96), within=8):
    frames = Played(path).frames
    assert frames.shape[:3] == (len(expected), *size)
    np.testing.assert_allclose(centres(frames)[..., : expected.shape[3]], centres(expected), atol=within)


@pytest.mark.parametrize(
    ("source", "target", "codec"),
    [
        ("in.mp4", "out.mp4", None),
        ("in.mov", "out.mov", None),
        ("in.mkv", "out.mkv", None),
        ("in.mkv", "out.webm", None),
        ("in.mkv", "out.mp4", "hevc"),
        ("in.mp4", "out.mp4", "av1"),
        ("in.mp4", "out.mov", "prores"),
        ("in.mp4", "out.mkv", "ffv1"),
    ],
)
def test_every_frame_keeps_its_time_and_colours(upscale, source, target, codec):
    write_clip(source, quartered(8), TIMES)
    assert upscale(source, "-o", target, *(["--codec", codec] if codec else [])) == ""
    played = Played(target)
    assert played.picture["codec_name"] == (codec or ("vp9" if target == "out.webm" else "h264"))
    np.testing.assert_allclose(played.times * 1000, TIMES, atol=1)
    assert float(played.facts["format"]["duration"]) > 0.9  # or the last frame is never seen
    assert_shows(target, quartered(8))


@pytest.mark.parametrize("source", ["in.mp4", "in.mkv", "in.avi"])
def test_a_steady_rate_stays_steady(upscale, source):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=64x48:rate=30000/1001", "-frames", 30, "-c:v", "libx264", source)
    upscale(source, "-o", "out.mp4")
    played = Played("out.mp4")
    np.testing.assert_allclose(played.times - played.times[0], np.arange(30) * 1.001 / 30, atol=0.001)
    assert float(played.picture["duration"]) == pytest.approx(1.001, abs=0.002)


@pytest.mark.parametrize(
    "matrix",
    [
        (-1, 0, 0, 1),
        (0, 1, 1, 0),
        (0, 1, -1, 0),
        (0, -1, 1, 0),
        (0, -1, -1, 0),
        (1, 0, 0, -1),
        (-1, 0, 0, -1),
    ],
)
def test_a_turned_or_mirrored_video_is_shown_as_the_input_is(upscale, matrix):
    shown = Played(write_clip("in.mp4", matrix=matrix)).frames
    upscale("in.mp4", "-o", "out.mp4")
    assert_shows("out.mp4", shown, (2 * shown.shape[1], 2 * shown.shape[2]))


def test_an_odd_angle_gets_a_notice(upscale):
    assert "rounded to a right angle" in upscale(write_clip("in.mp4", matrix=(0.94, 0.34, -0.34, 0.94)))


@pytest.mark.parametrize("target", ["out.mp4", "out.mkv", "out.webm"])
@pytest.mark.parametrize(("matrix", "shape"), [(None, 16 / 9), ((0, 1, -1, 0), 9 / 16)])
def test_non_square_pixels_keep_the_pictures_shape(upscale, target, matrix, shape):
    upscale(write_clip("in.mp4", aspect=Fraction(32, 27), matrix=matrix), "-o", target)
    shown = Fraction(Played(target).picture["display_aspect_ratio"].replace(":", "/"))
    assert shown == pytest.approx(shape, rel=0.005)


@pytest.mark.parametrize(("target", "size"), [("out.mp4", (52, 76)), ("out.webm", (51, 75))])
def test_an_odd_size(upscale, target, size):
    said = upscale(write_clip("in.mp4", quartered(3, 50, 34)), "-o", target, "--scale", 1.5)
    assert ("even sides" in said) == (target == "out.mp4")
    assert_shows(target, quartered(), size)


@pytest.mark.parametrize(
    ("width", "height", "matrix", "scale"), [(1280, 720, "bt709", 1), (640, 360, "bt601", 2)]
)
def test_untagged_colours_are_guessed_as_players_do(upscale, width, height, matrix, scale):
    write_clip("in.mp4", quartered(1, width, height), tags=None, made_with=matrix)
    upscale("in.mp4", "-o", "out.mp4", "--scale", scale)
    assert Played("out.mp4").picture["color_space"] == "bt709"
    assert_shows("out.mp4", quartered(1), (720, 1280), within=4)


@pytest.mark.parametrize("tags", ["bt601", "bt709"])
@pytest.mark.parametrize("is_full_range", [False, True])
def test_the_range_and_the_matrix_are_followed(upscale, tags, is_full_range):
    upscale(write_clip("in.mp4", tags=tags, is_full_range=is_full_range), "-o", "out.mp4")
    assert Played("out.mp4").picture["color_primaries"] == Played("in.mp4").picture["color_primaries"]
    assert_shows("out.mp4", quartered(), within=4)


@pytest.mark.parametrize(("tags", "target"), [("pq", "out.mp4"), ("hlg", "out.mov"), ("pq", "out.webm")])
def test_hdr_stays_hdr(upscale, tags, target):
    frames = quartered(colours=HDR_QUARTERS)
    assert upscale(write_clip("in.mp4", frames, tags=tags), "-o", target) == ""
    before, after = Played("in.mp4").picture, Played(target).picture
    for key in "pix_fmt", "color_space", "color_primaries", "color_transfer", "color_range":
        assert after[key] == before[key]
    assert_shows(target, frames * 255, within=2.5)


def test_ten_bits_are_not_cut_to_eight(upscale):
    greys = (np.arange(500, 504)[:, None] - 64) / 876 * np.ones(3)  # one 10-bit step apart
    upscale(write_clip("in.mp4", quartered(1, colours=greys), tags="pq"), "-o", "out.mkv", "--codec", "ffv1")
    steps = np.diff(centres(Played("out.mkv").frames)[0, :, 1])
    np.testing.assert_allclose(steps, 255 / 876, atol=0.05)


@pytest.mark.parametrize("codec", ["hevc", "h264", "av1", "vp9"])
def test_mastering_metadata_is_kept_or_named(upscale, codec):
    def metadata(path):
        kept = [
            data
            for data in Played(path).first_frame.get("side_data_list", [])
            if "level" in data["side_data_type"] or "Mastering" in data["side_data_type"]
        ]
        return {k: float(Fraction(v)) for data in kept for k, v in data.items() if k != "side_data_type"}

    write_clip("in.mp4", quartered(colours=HDR_QUARTERS), tags="pq", **{"x264-params": MASTERING})
    said = upscale("in.mp4", "-o", "out.mp4", "--codec", codec)
    assert metadata("in.mp4")["max_luminance"] == 1000
    if codec == "vp9":
        assert "mastering metadata" in said
    else:
        assert metadata("out.mp4") == pytest.approx(metadata("in.mp4"), abs=1e-3)


@pytest.mark.parametrize("options", [["out.mov"], ["out.webm"], ["out.mkv"], ["out.mkv", "--codec", "ffv1"]])
def test_alpha_is_kept_where_the_format_holds_it(upscale, options):
    frames = write_transparent_clip("in.mov")
    assert upscale("in.mov", "-o", *options) == ""
    upscale(options[0], "-o", "again.mov", "--scale", 1)  # which reads that format's alpha
    for path in options[0], "again.mov":
        shown, expected = centres(Played(path).frames), centres(frames)
        np.testing.assert_allclose(shown[..., 3], expected[..., 3], atol=2)
        np.testing.assert_allclose(shown[expected[..., 3] > 0], expected[expected[..., 3] > 0], atol=8)


def test_alpha_is_laid_over_white_in_mp4(upscale):
    frames = write_transparent_clip("in.mov")
    assert "no alpha" in upscale("in.mov", "-o", "out.mp4")
    assert_shows("out.mp4", np.where(frames[..., 3:], frames[..., :3], 255))


def test_interlaced_video_loses_its_combs(upscale):
    weaving = "-vf", "tinterlace=interleave_top,setfield=tff", "-flags", "+ildct", "-crf", 1
    moving = "color=black:64x48:rate=50,geq=lum='if(lt(X,4*N),235,16)':cb=128:cr=128"
    ffmpeg("-f", "lavfi", "-i", moving, "-frames", 6, *weaving, "-c:v", "libx264", "in.mp4")
    assert "interlaced" in upscale("in.mp4", "-o", "out.mp4")
    before, after = Played("in.mp4"), Played("out.mp4")
    np.testing.assert_allclose(after.times, before.times)
    combs = [np.abs(np.diff(played.frames[1:-1, :, :, 1], axis=1)).mean() for played in (before, after)]
    assert combs[1] < combs[0] / 20


def test_a_size_that_changes_midway(upscale, tmp_path):
    for name, width, height in ("a.h264", 48, 32), ("b.h264", 96, 64):
        write_clip(name, quartered(4, width, height))
    (tmp_path / "both.h264").write_bytes(b"".join((tmp_path / f"{name}.h264").read_bytes() for name in "ab"))
    ffmpeg("-i", "both.h264", "-c", "copy", "in.mp4")
    assert "size changes midway" in upscale("in.mp4", "-o", "out.mp4")
    assert_shows("out.mp4", quartered(8))


def test_a_lower_quality_makes_a_smaller_and_coarser_file(upscale, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=96x64", "-frames", 5, "-c:v", "ffv1", "-pix_fmt", "bgr0", "in.mkv")
    exact = Played("in.mkv").frames.repeat(2, 1).repeat(2, 2)
    sizes, errors = [], []
    for quality in 30, 70, 100:
        upscale("in.mkv", "-o", "out.mp4", "--quality", quality)
        sizes.append((tmp_path / "out.mp4").stat().st_size)
        errors.append(np.abs(Played("out.mp4").frames - exact).mean())
    assert sizes[0] < sizes[1] < sizes[2]
    assert errors[0] > errors[1] > errors[2]
