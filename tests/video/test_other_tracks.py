"""Sound, subtitles, chapters and tags go with the picture."""

from pathlib import Path

import numpy as np
import pytest
from support.clips import Played, ffmpeg, quartered, tone, write_clip

TIMES = [0, 33, 67, 200, 233, 600, 617, 900]
SUBTITLES = "1\n00:00:00,100 --> 00:00:00,400\nGrüß <i>dich</i>\n\n2\n00:00:00,600 --> 00:00:00,900\n猫\n\n"
CHAPTERS = ";FFMETADATA1\ntitle=Cats\n" + "".join(
    f"[CHAPTER]\nTIMEBASE=1/1000\nSTART={start}\nEND={start + 500}\ntitle={title}\n"
    for start, title in ((0, "Eins"), (500, "二"))
)


@pytest.fixture(autouse=True)
def silent(in_own_folder):
    write_clip("silent.mp4", quartered(8), TIMES)


def pitch(samples):
    return np.abs(np.fft.rfft(samples, 48000)).argmax()


def sounding(played):
    """Gives the times, from the first frame, at which the tone starts and stops."""
    samples, start = played.sound()
    return start + np.flatnonzero(np.abs(samples) > 0.05)[[0, -1]] / 48000


@pytest.mark.parametrize(
    ("source", "codec", "target", "becomes"),
    [
        ("in.mp4", "aac", "out.mp4", "aac"),
        ("in.mp4", "aac", "out.mkv", "aac"),
        ("in.mkv", "flac", "out.mkv", "flac"),
        ("in.mov", "pcm_s16le", "out.mov", "pcm_s16le"),
        ("in.mp4", "aac", "out.webm", "opus"),
        ("in.mkv", "libopus", "out.mov", "aac"),
    ],
)
@pytest.mark.parametrize("delay", [0, 0.25])
def test_sound_is_whole_and_in_step(upscale, source, codec, target, becomes, delay):
    ffmpeg("-i", "silent.mp4", "-itsoffset", delay, *tone(440), "-c:v", "copy", "-c:a", codec, source)
    said = upscale(source, "-o", target)
    before, after = Played(source), Played(target)
    assert after.tracks("audio")[0]["codec_name"] == becomes
    np.testing.assert_allclose((after.times - after.times[0]) * 1000, TIMES, atol=3)
    np.testing.assert_allclose(sounding(after), sounding(before), atol=0.03)
    assert pitch(after.sound()[0]) == 440
    assert f"converted to {becomes}" in said if becomes != codec else said == ""
    if Path(source).suffix == Path(target).suffix:
        np.testing.assert_allclose(after.times, before.times, atol=0.001)
        np.testing.assert_array_equal(after.sound()[0], before.sound()[0])


@pytest.mark.parametrize("layout", ["mono", "quad", "5.1(side)", "6.1", "7.1"])
def test_converted_sound_keeps_its_channels(upscale, layout):
    ffmpeg(
        "-i",
        "silent.mp4",
        *tone(440),
        "-af",
        f"aformat=channel_layouts={layout}:sample_rates=44100",
        "-c:v",
        "copy",
        "-c:a",
        "flac",
        "in.mkv",
    )
    upscale("in.mkv", "-o", "out.webm")
    before, after = Played("in.mkv"), Played("out.webm")
    assert after.tracks("audio")[0]["channels"] >= before.tracks("audio")[0]["channels"]
    assert pitch(after.sound()[0]) == 440


def test_several_tracks_keep_their_order_languages_and_default(upscale):
    tracks = "-map", 0, "-map", 1, "-map", 2, "-disposition:a:0", 0, "-disposition:a:1", "default"
    languages = "-metadata:s:a:0", "language=jpn", "-metadata:s:a:1", "language=eng"
    ffmpeg(
        "-i",
        "silent.mp4",
        *tone(440),
        *tone(880),
        *tracks,
        *languages,
        "-c:v",
        "copy",
        "-c:a",
        "aac",
        "in.mkv",
    )
    assert upscale("in.mkv", "-o", "out.mkv") == ""
    played = Played("out.mkv")
    found = [(each["tags"]["language"], each["disposition"]["default"]) for each in played.tracks("audio")]
    assert found == [("jpn", 0), ("eng", 1)]
    assert [pitch(played.sound(number)[0]) for number in (0, 1)] == [440, 880]


@pytest.mark.parametrize(("source", "codec"), [("in.mkv", "srt"), ("in.mkv", "ass"), ("in.mp4", "mov_text")])
@pytest.mark.parametrize("target", ["out.mkv", "out.mp4", "out.webm"])
def test_subtitles_chapters_and_the_title(upscale, source, codec, target):
    Path("text.srt").write_text(SUBTITLES, "utf-8")
    Path("chapters.txt").write_text(CHAPTERS, "utf-8")
    inputs = "-i", "silent.mp4", "-i", "text.srt", "-i", "chapters.txt"
    ffmpeg(*inputs, "-map_metadata", 2, "-c:v", "copy", "-c:s", codec, source)
    assert "without" not in upscale(source, "-o", target)
    text = ffmpeg("-i", target, "-f", "webvtt", "-").decode()
    assert text == ffmpeg("-i", "text.srt", "-f", "webvtt", "-").decode()
    facts = Played(target).facts
    chapters = [(float(each["start_time"]), each["tags"]["title"]) for each in facts["chapters"]]
    assert (chapters, facts["format"]["tags"]["title"]) == ([(0, "Eins"), (0.5, "二")], "Cats")


def test_what_the_result_cannot_hold_is_named(upscale):
    Path("font.ttf").write_bytes(b"letters")
    font = "-attach", "font.ttf", "-metadata:s:t", "mimetype=font/ttf"
    ffmpeg("-i", "silent.mp4", "-map", 0, "-map", 0, "-c", "copy", *font, "in.mkv")
    assert upscale("in.mkv", "-o", "out.mkv").endswith("without its picture track 1 (h264)")
    assert Played("out.mkv").tracks("attachment")[0]["tags"]["filename"] == "font.ttf"
    assert "attachment track 2" in upscale("in.mkv", "-o", "out.mp4")


def test_a_video_that_was_trimmed_without_encoding(upscale):
    ffmpeg(
        "-f",
        "lavfi",
        "-i",
        "testsrc2=64x48:duration=2",
        *tone(440, 2),
        "-timecode",
        "01:00:00:00",
        "whole.mov",
    )
    ffmpeg("-ss", 0.8, "-i", "whole.mov", "-c", "copy", "in.mov")
    assert upscale("in.mov", "-o", "out.mov") == ""
    before, after = Played("in.mov"), Played("out.mov")
    np.testing.assert_allclose(after.times, before.times, atol=0.001)
    np.testing.assert_allclose(sounding(after), sounding(before), atol=0.001)
    assert after.picture["tags"]["timecode"] == before.picture["tags"]["timecode"]
