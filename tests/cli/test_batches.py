"""`classify` reads pictures on all cores and runs them in batches. A command imports only what it needs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms
from support.commands import run_command
from transformers import ResNetConfig, ResNetForImageClassification

import convolt
from convolt.media.reading import as_shown, read_picture
from convolt.models.tasks.classifier import Classifier

FILES = 37


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=5)
    network = ResNetForImageClassification(config)
    network.classifier[1].weight.data *= 30
    network.save_pretrained(folder / "model")
    (folder / "model" / "preprocessor_config.json").write_text('{"size": 16}')
    (folder / "in").mkdir()
    rng = np.random.default_rng(0)
    for index in range(FILES):
        pixels = rng.uniform(0, rng.uniform(0, 255, 3), (20 + index, 30, 3)).astype(np.uint8)
        Image.fromarray(pixels).save(folder / "in" / f"{index:02}.png")
    (folder / "in" / "20-damaged.png").write_bytes(b"no picture")
    return folder


@pytest.fixture
def batches(monkeypatch):
    """Lists how many pictures each batch had."""
    sizes, classify_batch = [], Classifier.classify_batch

    def counted(model, pictures, *arguments):
        sizes.append(len(pictures))
        return classify_batch(model, pictures, *arguments)

    monkeypatch.setattr(Classifier, "classify_batch", counted)
    return sizes


def assert_labels_each_picture(folder, gpu, capsys, *options):
    call = "classify", folder / "in", "-m", folder / "model", "-b", gpu, "--precision", "f32", "--top", 1
    status, out, err = run_command(capsys, *call, *options)
    assert status == 1 and f"{FILES} of {FILES + 1} done" in err
    names, lines = out.splitlines()[::2], out.splitlines()[1::2]
    assert [Path(name).name for name in names] == [f"{index:02}.png" for index in range(FILES)]
    assert len(set(lines)) > FILES / 2
    model = convolt.load(folder / "model", "cpu")
    for name, line in zip(names, lines, strict=True):
        (expected,), (percent, label) = model.classify(name, top=1), line.split("%")
        assert (label.strip(), float(percent)) == (expected[0], pytest.approx(100 * expected[1], abs=0.06))


def test_batches_give_each_picture_its_own_labels(folder, gpu, capsys, batches):
    assert_labels_each_picture(folder, gpu, capsys)
    assert batches == [16, 16, 5]


def test_pictures_go_one_by_one_if_a_batch_does_not_fit(folder, gpu, capsys, batches):
    assert_labels_each_picture(folder, gpu, capsys, "--max-memory", "100K")
    assert batches == [16]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_the_short_way_to_a_shown_picture_gives_what_the_long_way_does(suffix, mode, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 4), np.uint8))
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[ExifTags.Base.Orientation] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    image = image.convert("RGB" if (suffix, mode) == (".jpg", "RGBA") else mode)
    image.save(path, exif=exif, icc_profile=swapped)
    assert as_shown(path).size == (9, 14)
    np.testing.assert_array_equal(as_shown(path), read_picture(path).in_srgb().over_white().colour)


def test_classify_imports_no_other_commands_modules(folder):
    call = ["classify", folder / "in" / "00.png", "-m", folder / "model", "-b", "cpu"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "convolt", *call],
        capture_output=True,
        text=True,
        check=True,
    )
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "convolt.models.tasks.classifier" in modules
    unneeded = (
        "av",
        "gguf",
        "isal",
        "vulkan",
        "PIL.PdfParser",
        "onnx",
        "convolt.frontends.composites",
        "convolt.harness",
    )
    assert not modules.intersection(unneeded)
