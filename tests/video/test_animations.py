"""Animations keep their frames, delays and loop count. Pillow and FFmpeg judge the files that we frame."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageSequence
from support.clips import HDR_QUARTERS, QUARTERS, Played, centres, quartered, write_clip
from support.upscalers import cat_eye

DELAYS = [40, 250, 70, 1000]


def save(name, frames, delays=DELAYS, **options):
    first, *others = map(Image.fromarray, frames)
    first.save(name, save_all=True, append_images=others, duration=delays, lossless=True, **options)
    return name


def read(name):
    with Image.open(name) as image:
        pairs = [(np.asarray(f.convert("RGBA")), f.info["duration"]) for f in ImageSequence.Iterator(image)]
        frames, delays = zip(*pairs, strict=True)
        return np.stack(frames).astype(int), list(delays), image.info.get("loop")


def doubled(frames):
    return frames.repeat(2, 1).repeat(2, 2)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
@pytest.mark.parametrize("loop", [0, 1, 3])
def test_an_animation_keeps_its_format_frames_delays_and_loop(upscale, suffix, loop):
    assert upscale(save(f"in.{suffix}", quartered(4), loop=loop), "-o", "out/") == ""
    frames, delays, looped = read(f"out/in.{suffix}")
    assert (frames.shape, delays, looped) == ((4, 64, 96, 4), DELAYS, loop)
    np.testing.assert_allclose(centres(frames)[..., :3], centres(quartered(4)), atol=3 * (suffix == "webp"))


@pytest.mark.parametrize(
    ("source", "loop", "target", "expected"),
    [
        ("a.gif", None, "b.gif", None),
        ("a.gif", None, "b.webp", 1),
        ("a.gif", 3, "b.png", 4),
        ("a.png", 1, "b.gif", None),
    ],
)
def test_a_gif_counts_repeats_where_the_others_count_plays(upscale, source, loop, target, expected):
    upscale(save(source, quartered(4), **({} if loop is None else {"loop": loop})), "-o", target)
    assert read(target)[1:] == (DELAYS, expected)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_a_small_moving_thing_is_exact(upscale, suffix, has_alpha):
    frames = np.zeros((4, 15, 21, 4), np.uint8)
    frames[..., 3] = 0 if has_alpha else 255
    for index, frame in enumerate(frames):
        frame[1 + 3 * index :][:3, 1 + 5 * index :][:, :3] = [*QUARTERS[index], 255]
    upscale(save("in.png", frames), "-o", "lossless.apng")
    upscale("in.png", "-o", target := f"out.{suffix}", "--quality", 100)
    expected = read("lossless.apng")[0]
    if suffix == "gif":
        expected[..., 3] = np.where(expected[..., 3] < 128, 0, 255)
    is_seen = expected[..., 3] > 0
    np.testing.assert_array_equal(expected[..., :3], doubled(frames)[..., :3])
    for shown in read(target)[0], *([] if suffix == "webp" else [Played(target).frames]):
        np.testing.assert_allclose(shown[..., 3], expected[..., 3], atol=1)
        np.testing.assert_allclose(shown[is_seen], expected[is_seen], atol=1)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_frames_that_are_alike_stay_apart(upscale, suffix):
    write_clip("in.mp4", quartered(1).repeat(4, 0), [0, 40, 290, 360])
    assert "no sound" in upscale("in.mp4", "-o", f"out.{suffix}")
    frames, delays, loop = read(f"out.{suffix}")
    assert (len(frames), delays[:3], loop) == (4, DELAYS[:3], 0)


def test_a_photo_in_a_gif_gets_a_palette_of_its_own(upscale):
    photo = (cat_eye(150, 150) * 255).round().astype(np.uint8)
    frames = np.stack([photo, photo[..., ::-1]])
    upscale(save("in.png", frames, 50), "-o", "out.gif")
    assert np.abs(read("out.gif")[0][..., :3] - doubled(frames)).mean() < 3


def test_the_still_before_a_pngs_frames_is_no_frame(upscale):
    upscale(save("in.png", quartered(3), [40, 250], default_image=True), "-o", "out.png")
    frames, delays, _ = read("out.png")
    assert delays == [40, 250]
    np.testing.assert_array_equal(frames[..., :3], doubled(quartered(3)[1:]))


@pytest.mark.parametrize("target", ["out.png", "out.webp"])
def test_the_colour_profile_is_kept(upscale, target):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    upscale(save("in.png", quartered(4), icc_profile=profile), "-o", target)
    with Image.open(target) as image:
        assert (image.info["icc_profile"], image.n_frames) == (profile, 4)


def test_an_animation_becomes_a_video_at_the_speed_that_browsers_give_it(upscale):
    upscale(save("in.gif", quartered(4), [40, 0, 70, 1000]), "--format", "mp4")
    played = Played("in-upscaled.mp4")
    np.testing.assert_allclose(played.times, [0, 0.04, 0.14, 0.21])
    assert float(played.facts["format"]["duration"]) == pytest.approx(1.21)
    np.testing.assert_allclose(centres(played.frames)[..., :3], centres(quartered(4)), atol=8)


def test_hdr_is_tone_mapped_for_an_animation(upscale):
    write_clip("in.mp4", quartered(2, colours=HDR_QUARTERS), tags="pq")
    assert "HDR" in upscale("in.mp4", "-o", "out.png")
    dark, white, highlight, _ = centres(read("out.png")[0])[0, :, 1]
    assert dark < 80 < 200 < white < highlight


def test_stills_stay_stills(upscale):
    Image.fromarray(quartered()[0]).save("still.gif")
    assert upscale("still.gif") == ""
    assert "only its first frame" in upscale(save("in.gif", quartered(4)), "-o", "out.jpg")
    for name in "still-upscaled.png", "out.jpg":
        with Image.open(name) as image:
            assert (image.size, getattr(image, "n_frames", 1)) == ((96, 64), 1)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_that_is_cut_short(upscale, suffix):
    noise = np.random.default_rng(0).integers(0, 255, (4, 32, 32, 3), np.uint8)
    whole = Path(save(f"in.{suffix}", noise)).read_bytes()
    Path(f"in.{suffix}").write_bytes(whole[: len(whole) * 7 // 10])
    assert f"cannot read in.{suffix}" in upscale(f"in.{suffix}", "-o", "out/", status=1)
    assert not list(Path("out").iterdir())
