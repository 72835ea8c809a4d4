"""Real use fits within the limits, and a file past one is refused by name before it costs memory."""

import io
import json
import pickle
import re
import struct
import tracemalloc
import warnings
import zipfile
import zlib

import gguf
import numpy as np
import pytest
import soundfile
import tifffile
import torch
from PIL import Image
from safetensors.numpy import save_file
from support import ROOT
from support.gguf_writing import write_gguf

import convolt
from convolt import input_limits as limits
from convolt.formats.json_file import read_json
from convolt.formats.weight_files import read_checkpoint
from convolt.harness.ggml_cases.compare import read_run
from convolt.harness.ggml_cases.selection import select_cases
from convolt.media.arrays import read_array
from convolt.media.audio import as_samples
from convolt.media.clip_files import save_pictures
from convolt.media.frames import as_frames
from convolt.media.picture import Picture
from convolt.media.reading import read_picture

ROWS = "GET_ROWS(type=q4_0,n=256,m=5,r=4,be1=1,be2=1,v=0)"


def assert_refused(limit, read, path):
    tracemalloc.start()
    try:
        with pytest.raises(convolt.FileError, match=f"{re.escape(path.name)}.* over the limit of {limit}$"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def listed(path):
    return select_cases(None, None, path, False)


def frames(path):
    return list(as_frames(path))


def written(path, data, size=None):
    with path.open("wb") as file:
        file.write(data)
        file.truncate(size)
    return path


def zipped(path, pickled, method=zipfile.ZIP_DEFLATED, **storages):
    with zipfile.ZipFile(path, "w", method, compresslevel=1 if method == zipfile.ZIP_BZIP2 else 6) as archive:
        archive.writestr("a/data.pkl", pickled)
        for key, data in storages.items():
            archive.writestr(f"a/data/{key[1:]}", data)
    return path


def pickle_of(state):
    torch.save(state, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return archive.read("archive/data.pkl")


def test_the_page_states_every_limit():
    page = (ROOT / "docs/input-limits.md").read_text("utf-8")
    stated = dict(re.findall(r"^\| `([A-Z_]+)` \| (.*?) \|", page, re.MULTILINE))
    assert stated == {name: str(it) for name, it in vars(limits).items() if isinstance(it, limits.Limit)}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_200_megapixels_are_read(tmp_path, suffix):
    pillows_limit = Image.MAX_IMAGE_PIXELS
    Image.new("1", (16320, 12240), 1).save(path := tmp_path / f"a{suffix}")
    with warnings.catch_warnings(action="error"):
        assert read_picture(path).colour[-1, -1] == 255
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


def test_a_large_vocabulary_is_read(tmp_path):
    writer, tokens = gguf.GGUFWriter(tmp_path / "a.gguf", "gemma3"), [f"t{n}" for n in range(262_144)]
    writer.add_token_list(tokens)
    writer.add_token_scores([0.5] * len(tokens))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert convolt.read_gguf(tmp_path / "a.gguf").metadata["tokenizer.ggml.tokens"] == tokens


@pytest.mark.slow
def test_a_log_of_50_mb_is_read(tmp_path):
    block = f"{'ggml_vulkan: compiling a pipeline ' * 5}\n" * 20 + f"  {ROWS}: 9 runs - 2.00 us/run\n"
    path = written(tmp_path / "a.log", block.encode() * (50_000_000 // len(block) + 1))
    assert list(map(str, listed(path))) == list(read_run(path)) == [ROWS]


def test_a_png_that_claims_too_many_pixels(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 25_000, 20_001)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert_refused(limits.PICTURE_PIXELS, read_picture, written(path, data))


@pytest.mark.parametrize("tag", ["ImageWidth", "TileWidth"])
@pytest.mark.parametrize("planes", ["separate", "contig"])
def test_a_tiff_that_claims_too_many_pixels(tmp_path, tag, planes):
    path, pixels = tmp_path / "a.tif", np.zeros((3, 16, 3), np.uint8)
    tifffile.imwrite(path, pixels, photometric="rgb", planarconfig=planes, tile=(16, 16))
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags[tag].overwrite(2**30)
    assert_refused(limits.PICTURE_PIXELS, read_picture, path)


def test_a_later_frame_of_a_gif_that_is_too_large(tmp_path):
    path = tmp_path / "a.gif"
    Image.new("L", (3, 5)).save(path, save_all=True, append_images=[Image.new("L", (3, 5), 9)])
    before, _, after = path.read_bytes().rpartition(struct.pack("<HH", 3, 5))
    assert_refused(limits.PICTURE_PIXELS, frames, written(path, before + b"\xff" * 4 + after))


def test_a_video_with_frames_too_large(tmp_path, monkeypatch):
    save_pictures([Picture(np.zeros((64, 64, 3), np.uint8))], path := tmp_path / "a.mp4", 10)
    monkeypatch.setattr(limits.FRAME_PIXELS, "most", 64 * 64 - 1)
    assert_refused(limits.FRAME_PIXELS, frames, path)


@pytest.mark.parametrize("claimed", [25 * 3600 * 8000, 0], ids=["declared", "undeclared"])
def test_audio_that_is_too_long(tmp_path, monkeypatch, claimed):
    soundfile.write(path := tmp_path / "a.flac", np.zeros(80_000), 8000)
    data = path.read_bytes()
    if not claimed:
        monkeypatch.setattr(limits.AUDIO_HOURS, "most", 9 / 3600)
    written(path, data[:22] + struct.pack(">I", claimed) + data[26:])
    assert_refused(limits.AUDIO_HOURS, lambda path: as_samples(path, 16_000), path)


@pytest.mark.parametrize(
    ("limit", "name", "start", "read"),
    [
        (limits.NPY_HEADER_BYTES, "a.npy", b"\x93NUMPY\2\0\0\0\0\x20", read_array),
        (limits.JSON_BYTES, "a.safetensors", struct.pack("<Q", 2**29) + b"{", read_checkpoint),
        (limits.JSON_BYTES, "a.safetensors.index.json", b"{", read_checkpoint),
        (limits.JSON_BYTES, "config.json", b"{", read_json),
        (limits.PARAM_BYTES, "a.param", b"7767517\n", read_checkpoint),
        (limits.HEADER_BYTES, "a.gguf", struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 2**29), read_checkpoint),
        (limits.LOG_BYTES, "a.log", b"", listed),
        (limits.LOG_BYTES, "a.log", b"", read_run),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_too_large(tmp_path, limit, name, start, read):
    (tmp_path / "a.bin").touch()
    assert_refused(limit, read, written(tmp_path / name, start, size=2**30))


def test_a_pipe_that_is_too_long():
    with pytest.raises(convolt.FileError, match="the pipe is over the limit of 9 bytes"):
        limits.Limit(9, "bytes").read_stream(io.BytesIO(bytes(10)), "the pipe")


@pytest.fixture(params=[".gguf", ".safetensors", ".pth"])
def weight_file(request, tmp_path):
    def write(tensors):
        path = tmp_path / f"a{request.param}"
        if request.param == ".gguf":
            write_gguf(path, "test", tensors)
        elif request.param == ".safetensors":
            save_file(tensors, path)
        else:
            torch.save({name: torch.tensor(array) for name, array in tensors.items()}, path)
        return path

    return write


def test_too_many_tensors(weight_file, monkeypatch):
    path = weight_file({name: np.ones(1, np.float32) for name in "abc"})
    monkeypatch.setattr(limits.TENSORS, "most", 3)
    assert len(read_checkpoint(path).tensors) == 3
    monkeypatch.setattr(limits.TENSORS, "most", 2)
    assert_refused(limits.TENSORS, read_checkpoint, path)


def test_too_many_axes(weight_file):
    assert_refused(limits.AXES, read_checkpoint, weight_file({"a": np.ones([1] * 17, np.float32)}))


def test_too_long_a_name(weight_file):
    assert_refused(limits.NAME_LENGTH, read_checkpoint, weight_file({"a" * 1001: np.ones(1, np.float32)}))


def test_values_are_counted_over_the_whole_header(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.HEADER_VALUES, "most", 50)
    path = write_gguf(tmp_path / "a.gguf", "test", {}, integers={f"k{n}": n for n in range(40)})
    assert len(convolt.read_gguf(path).metadata) == 41
    array = struct.pack("<IIQ", 9, 0, 30) + bytes(30)
    keys = b"".join(struct.pack("<Qc", 1, key) + array for key in (b"a", b"b"))
    written(path, struct.pack("<4sIQQ", b"GGUF", 3, 0, 2) + keys)
    assert_refused(limits.HEADER_VALUES, read_checkpoint, path)
    assert_refused(limits.HEADER_VALUES, read_checkpoint, zipped(tmp_path / "a.pth", b"N" * 60 + b"."))


@pytest.mark.parametrize("depth", [33, 100_000])
def test_json_that_is_nested_too_deep(tmp_path, depth):
    assert read_json(written(tmp_path / "a.json", b"[" * 32 + b"]" * 32))
    assert_refused(limits.NESTING, read_json, written(tmp_path / "a.json", b"[" * depth + b"]" * depth))


def test_a_pickle_that_is_nested_too_deep(tmp_path):
    pickled = b"}U\1a" * 5000 + b"}" + b"s" * 5000 + b"."
    assert_refused(limits.NESTING, read_checkpoint, zipped(tmp_path / "a.pth", pickled))


def test_a_zip_bomb(tmp_path):
    small = zipped(tmp_path / "a.pth", pickle_of({"a": torch.zeros(2**20)}), _0=bytes(2**22))
    assert not read_checkpoint(small).tensors["a"].read().any()
    assert_refused(limits.EXPANSION, read_checkpoint, zipped(small, b"}.", _0=bytes(110 * 2**20)))


def test_a_zip_entry_that_lies_about_its_size_is_not_inflated(tmp_path):
    path = zipped(tmp_path / "a.pth", bytes(50 * 2**20))
    written(path, path.read_bytes().replace(struct.pack("<I", 50 * 2**20), struct.pack("<I", 2)))
    tracemalloc.start()
    with pytest.raises(convolt.FileError, match="damaged"):
        read_checkpoint(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_compression_without_a_bound_is_refused(tmp_path):
    with pytest.raises(convolt.FileError, match="other than deflate"):
        read_checkpoint(zipped(tmp_path / "a.pth", b"}.", zipfile.ZIP_BZIP2))


def test_many_tensors_in_one_storage(tmp_path):
    torch.save(dict.fromkeys(range(200), torch.zeros(2**18)), path := tmp_path / "a.pth")
    assert_refused(limits.EXPANSION, read_checkpoint, path)
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    header = json.dumps({"a": entry, "b": entry}).encode()
    with pytest.raises(convolt.FileError, match="overlap"):
        read_checkpoint(
            written(tmp_path / "a.safetensors", struct.pack("<Q", len(header)) + header + bytes(4))
        )


@pytest.mark.parametrize(
    "key",
    [b")" + pickle.TUPLE1 * 300_000, b")" + (pickle.DUP + pickle.TUPLE2) * 200],
    ids=["deep", "doubling"],
)
def test_a_pickled_key_that_python_cannot_hash_is_left_out(tmp_path, key):
    assert not read_checkpoint(zipped(tmp_path / "a.pth", b"}" + key + b"Ns.")).tensors


@pytest.mark.parametrize("read", [listed, read_run])
def test_too_many_cases(tmp_path, monkeypatch, read):
    monkeypatch.setattr(limits.LISTED_CASES, "most", 3)
    lines = [ROWS.replace("m=5", f"m={m}") + ": 9 runs - 2.00 us/run\n" for m in range(1, 5)]
    assert len(read(written(tmp_path / "a.log", "".join(lines[:3] * 5).encode()))) == 3
    assert_refused(limits.LISTED_CASES, read, written(tmp_path / "a.log", "".join(lines).encode()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_may_have_been_saved_on_windows(tmp_path, encoding):
    assert read_json(written(tmp_path / "a.json", '{\r\n"0": "café"}\r\n\x1a'.encode(encoding))) == {
        "0": "café"
    }
    with pytest.raises(convolt.FileError, match="save it as UTF-8"):
        read_json(written(tmp_path / "a.json", '"café"'.encode("cp1252")))
