import av
import numpy as np
import pytest
from PIL import Image

from convolt.errors import FileError
from convolt.media.arrays import read_array
from convolt.media.clip_files import save_pictures
from convolt.media.frames import as_frames
from convolt.media.picture import Picture
from convolt.media.video.codecs import CONTAINERS

COLOURS = np.array([[220, 30, 30], [30, 220, 30], [30, 30, 220], [128, 128, 128]], np.uint8)
FRAMES = np.broadcast_to(COLOURS[:, None, None], (4, 16, 32, 3)).copy()


def read(source):
    return np.stack([picture.colour for picture in as_frames(source)]).astype(int)


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_a_video_keeps_its_frames_and_colours(tmp_path, suffix):
    path = tmp_path / f"clip{suffix}"
    save_pictures(map(Picture, FRAMES), path, 29.97)
    assert np.abs(read(path) - FRAMES).max() <= 4
    with av.open(path) as video:
        lumas = [frame.to_ndarray()[0, 0] for frame in video.decode(video=0)]
    assert np.abs(lumas - (16 + COLOURS @ [0.2126, 0.7152, 0.0722] * 219 / 255)).max() <= 2  # BT.709


def test_a_phone_video_is_turned_upright(tmp_path):
    frame = np.zeros((16, 32, 3), np.uint8)
    frame[:, :16] = 255
    save_pictures([Picture(frame)], tmp_path / "clip.mp4", 16)
    data = (tmp_path / "clip.mp4").read_bytes()
    identity = np.array([1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()
    clockwise = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    at = data.index(b"tkhd")
    (tmp_path / "clip.mp4").write_bytes(data[:at] + data[at:].replace(identity, clockwise, 1))
    assert np.abs(read(tmp_path / "clip.mp4")[0] - np.rot90(frame, -1)).max() <= 8


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_an_animation_gives_every_frame(tmp_path, name):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    assert np.array_equal(read(tmp_path / name), FRAMES)


def test_a_folder_is_read_in_counting_order(tmp_path):
    for number, frame in zip((1, 2, 10, 11), FRAMES, strict=True):
        Image.fromarray(frame).save(tmp_path / f"shot{number}.bmp")
    (tmp_path / "notes.txt").touch()
    assert np.array_equal(read(tmp_path), FRAMES)


def test_arrays(tmp_path):
    np.save(tmp_path / "frames.npy", FRAMES)
    for source in FRAMES, list(FRAMES), iter(FRAMES), tmp_path / "frames.npy":
        assert np.array_equal(read(source), FRAMES)
    assert np.array_equal(read(FRAMES[0]), FRAMES[:1])


def test_unreadable_files(tmp_path):
    with pytest.raises(FileError, match="no pictures"):
        read(tmp_path)
    save_pictures(map(Picture, FRAMES), tmp_path / "clip.mp4", 16)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    (tmp_path / "short.mp4").write_bytes((tmp_path / "clip.mp4").read_bytes()[:200])
    (tmp_path / "empty.mp4").touch()
    for name in "list.mp4", "short.mp4", "empty.mp4", "absent.mp4":
        with pytest.raises(FileError, match=name):
            read(tmp_path / name)

    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "short.npy", FRAMES)
    (tmp_path / "short.npy").write_bytes((tmp_path / "short.npy").read_bytes()[:500])
    for name in "objects.npy", "short.npy", "empty.mp4":
        with pytest.raises(FileError, match=name):
            read_array(tmp_path / name)
