from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from safetensors.numpy import save_file
from support.commands import run_command
from support.upscalers import CAT, COMPACT, cat_eye, nearest_tensors, run_ncnn

from convolt.cli import progress
from convolt.cli.terminal import printable


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command on the CPU, in a folder that holds eye.png and x2.safetensors."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray((cat_eye(12, 16) * 255).round().astype(np.uint8)).save("eye.png")
    save_file(nearest_tensors(2), "x2.safetensors")

    def run(command, *arguments):
        return run_command(capsys, command, "-b", "cpu", *arguments)

    return run


def test_classify_prints_labels_and_says_what_ran(run):
    status, out, err = run("classify", CAT, "eye.png", "--top", 2, "--profile")
    lines = out.splitlines()
    assert (status, lines[0], lines[3], len(lines)) == (0, str(CAT), "eye.png", 6)
    assert lines[1].endswith("%  Egyptian cat")
    assert err.startswith("convolt: ResNet-50 on cpu (")
    assert ") at f32\n" in err
    assert "0 fallbacks" in err


def test_upscale_saves_ncnns_picture(run):
    status, out, err = run("upscale", "eye.png", "-m", COMPACT[4], "-o", "new/big.png", "--profile")
    assert (status, out) == (0, "new/big.png\n")
    assert all(part in err for part in ("SRVGG x4 on cpu", "0 fallbacks"))
    with Image.open("new/big.png") as saved:
        np.testing.assert_allclose(saved, run_ncnn(COMPACT[4], cat_eye(12, 16)) * 255, atol=0.51)


def test_upscale_keeps_the_profile_and_names_its_output(run, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    status, out, err = run("upscale", CAT, "-m", "x2.safetensors", "--tile", 200)
    assert (status, out) == (0, "cat-upscaled.png\n")
    assert "convolt: 6/6 tiles of cat.png\n" in err
    with Image.open("cat-upscaled.png") as saved, Image.open(CAT) as cat:
        assert saved.info["icc_profile"] == cat.info["icc_profile"]
        np.testing.assert_array_equal(saved, cat.resize(saved.size, Image.Resampling.NEAREST))


@pytest.mark.parametrize(("mode", "saved_mode"), [("RGBA", "RGBA"), ("LA", "LA"), ("P", "RGBA"), ("L", "L")])
@pytest.mark.parametrize("scale", [2, 4])
def test_upscale_keeps_alpha_in_png_and_puts_jpeg_over_white(run, mode, saved_mode, scale):
    save_file(nearest_tensors(scale), "net.safetensors")
    side, places = 8 * scale, [(1, 8), (8 * scale - 2, 8)]
    source = Image.new("RGBA", (8, 8), (90, 90, 90, 255))
    source.paste((90, 90, 90, 0), (0, 0, 4, 8))
    source.convert(mode).save("in.png")
    for output in "out.png", "out.jpg":
        assert run("upscale", "in.png", "-m", "net.safetensors", "-o", output)[0] == 0
    with Image.open("out.png") as png, Image.open("out.jpg") as jpeg:
        assert (png.mode, png.size) == (saved_mode, (side, side))
        assert [png.convert("RGBA").getpixel(at)[3] for at in places] == [255 if mode == "L" else 0, 255]
        expected = [[90 if mode == "L" else 255] * 3, [90] * 3]
        np.testing.assert_allclose([jpeg.convert("RGB").getpixel(at) for at in places], expected, atol=4)


def test_upscale_takes_a_scale_a_format_and_a_quality(run):
    sizes = []
    for quality in 20, 90:
        options = "--scale", 1.5, "--format", "jpg", "--quality", quality
        assert run("upscale", "eye.png", "-m", "x2.safetensors", *options)[:2] == (0, "eye-upscaled.jpg\n")
        with Image.open("eye-upscaled.jpg") as saved:
            assert (saved.format, saved.size) == ("JPEG", (24, 18))
        sizes.append(Path("eye-upscaled.jpg").stat().st_size)
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_upscale_keeps_16_bits_from_file_to_file(run, suffix):
    pixels = np.random.default_rng(0).integers(0, 65536, (5, 7, 3), np.uint16)
    Path("deep.png").write_bytes(imagecodecs.png_encode(pixels))
    assert run("upscale", "deep.png", "-m", "x2.safetensors", "-o", f"out{suffix}")[0] == 0
    np.testing.assert_array_equal(imagecodecs.imread(f"out{suffix}"), pixels.repeat(2, 0).repeat(2, 1))


def test_upscale_saves_a_turned_photo_upright(run):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open("eye.png") as eye:
        eye.save("turned.png", exif=exif)
        expected = np.rot90(eye, -1).repeat(2, 0).repeat(2, 1)
    assert run("upscale", "turned.png", "-m", "x2.safetensors", "-o", "out.png")[0] == 0
    with Image.open("out.png") as saved:
        np.testing.assert_array_equal(ImageOps.exif_transpose(saved), expected)


def test_a_folder_stands_for_its_pictures(run):
    Path("in").mkdir()
    assert run("classify", "in") == (1, "", "convolt: in holds no pictures\n")
    for name in "a.png", "b.JPG":
        Image.new("RGB", (3, 3)).save(f"in/{name}")
    Path("in/desktop.ini").write_text("[.ShellClassInfo]")
    Path("in/cut.png").write_bytes(CAT.read_bytes()[:5000])
    status, out, err = run("upscale", "in", "-m", "x2.safetensors", "-o", "out/")
    assert (status, out) == (1, "out/a.png\nout/b.JPG\n")
    assert "skipping in/desktop.ini" in err
    assert "cannot read in/cut.png" in err


def test_a_bad_photo_is_listed_and_the_rest_go_on(run):
    Path("cut [red].png").write_bytes(CAT.read_bytes()[:5000])
    Image.new("RGB", (1, 1)).save("dot [red].bmp")
    status, out, err = run(
        "upscale", "cut [red].png", "eye.png", "dot [red].bmp", "-m", "x2.safetensors", "-o", "o/"
    )
    assert (status, out) == (1, "o/eye.png\no/dot [red].png\n")
    assert "cannot read cut [red].png" in err
    assert sorted(path.name for path in Path("o").iterdir()) == ["dot [red].png", "eye.png"]


@pytest.mark.parametrize(
    ("command", "expected_status", "message"),
    [
        ("classify missing.png", 1, "cannot read missing.png: No such file"),
        ("classify x2.safetensors", 1, "no picture of a known format"),
        ("upscale eye.png -m x2.safetensors --format gif", 2, "png, jpg, webp or tif, not 'gif'"),
        ("upscale eye.png -m x2.safetensors --format jpg -o a.png", 2, "does not fit the name"),
        ("classify eye.png -b tpu", 2, "there is no device 'tpu'"),
        ("classify eye.png --precision f8", 2, 'precision is "f16" or "f32"'),
        ("classify eye.png -m x2.safetensors", 2, "SRVGG x2, which is no classifier"),
        ("upscale eye.png -m microsoft/resnet-50", 2, "ResNet-50, which is no upscaler"),
        ("upscale eye.png -m missing.param", 1, "no such file"),
        ("upscale eye.png -m eye.png", 1, "not a weight file"),
        ("upscale eye.png -m x2.safetensors -o out.txt", 2, "name ends in one of .png"),
        ("upscale eye.png -m x2.safetensors -o eye.png/out.png", 1, "cannot make the folder"),
        ("upscale eye.png -m x2.safetensors -o eye.png", 2, "is an input"),
        ("upscale link.png -m x2.safetensors -o eye.png", 2, "is an input"),
        ("upscale eye.png -m x2.safetensors -o .", 2, "is an input"),
        ("upscale eye.png link.png -m x2.safetensors -o out.png", 2, "several inputs need a folder"),
        ("upscale eye.png eye.gif -m x2.safetensors", 2, "would both be saved as eye-upscaled.png"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(run, command, expected_status, message):
    Path("link.png").symlink_to("eye.png")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = run(*command.split())
    assert (status, out, err.count("\n")) == (expected_status, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_nan_is_never_saved(run):
    save_file(nearest_tensors(2) | {"body.2.bias": np.full(12, np.nan, np.float32)}, "nan.safetensors")
    status, _, err = run("upscale", "eye.png", "-m", "nan.safetensors", "-o", "out.png")
    assert (status, Path("out.png").exists()) == (1, False)
    assert "NaN or infinity" in err


def test_control_characters_are_shown_not_sent():
    assert printable("猫 \x1b[2J\n") == "猫 \\x1b[2J\\n"
