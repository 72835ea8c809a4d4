"""Checkpoints that only spandrel knows, and upscalers that were saved as programs."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import uniform
from support.commands import run_command
from support.oracles import run_oracle
from support.upscalers import cat_eye
from torch import nn

import convolt

SIZES = {"small": (21, 30), "large": (136, 152)}
NETWORKS = {
    "SPAN": "SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2, norm=False)",
    "SwinIR": "SwinIR.SwinIR(embed_dim=12, depths=[2], num_heads=[2], window_size=8, upscale=2, "
    "upsampler='pixelshuffle')",
    "PLKSR": "PLKSR.RealPLKSR(dim=16, n_blocks=1, upscaling_factor=2)",
    "Real-CUGAN": "RealCUGAN.UpCunet2x()",
}
ORACLE = """
import spandrel
from PIL import Image
from spandrel.architectures import PLKSR, SPAN, RealCUGAN, SwinIR
from convolt.cli.main import app

torch.save({"params_ema": eval(sys.argv[1]).state_dict()}, "model.pth")
model = spandrel.ModelLoader().load_from_file("model.pth").eval()
for name in "small", "large":
    x = torch.from_numpy(numpy.array(Image.open(f"{name}.png"))).permute(2, 0, 1)[None] / 255
    numpy.save(f"{name}.npy", model(x)[0].permute(1, 2, 0) * 255)
app(["upscale", "small.png", "-m", "model.pth", "-o", "small-big.png", "-b", "cpu"], standalone_mode=False)
app(["convert", "model.pth", "-o", "model.gguf"], standalone_mode=False)
"""
WITHOUT_PYTORCH = "import sys; sys.modules['torch'] = None; from convolt.cli.main import main; main()"


def steps_apart(path, expected):
    assert expected.std() > 3
    return np.abs(np.asarray(Image.open(path)) - expected)


@pytest.mark.slow(but="SPAN")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_checkpoint_is_within_a_step_of_spandrel_and_converts(name, tmp_path):
    for size_name, size in SIZES.items():
        Image.fromarray(np.rint(cat_eye(*size) * 255).astype(np.uint8)).save(tmp_path / f"{size_name}.png")
    run_oracle(ORACLE, tmp_path, NETWORKS[name])
    small, large = (np.load(tmp_path / f"{each}.npy") for each in SIZES)
    assert steps_apart(tmp_path / "small-big.png", small).max() < 1

    call = ["upscale", "small.png", "large.png", "-m", "model.gguf", "-o", "out/", "-b", "cpu"]
    subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH, *call], cwd=tmp_path, check=True)
    apart = [
        steps_apart(tmp_path / f"out/{each}.png", x) for each, x in zip(SIZES, (small, large), strict=True)
    ]
    if name in ("SPAN", "PLKSR"):
        assert max(each.max() for each in apart) < 1
    else:  # these run in windows of the saved sizes, and see the whole of each
        assert apart[1].mean() < 1


def enlarger():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2)]
    return nn.Sequential(*layers, nn.Sigmoid()).requires_grad_(False)


def assert_upscales(capsys, network, model, size):
    Image.fromarray(pixels := np.rint(cat_eye(*size) * 255).astype(np.uint8)).save("cat.png")
    assert run_command(capsys, "upscale", "cat.png", "-m", model, "-o", "big.png", "-b", "cpu")[0] == 0
    expected = network(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0) * 255
    assert steps_apart("big.png", expected.numpy()).max() < 1


@pytest.mark.parametrize("size", [(24, 32), (25, 33), (61, 100)])
def test_a_program_that_was_saved_for_one_size_runs_tile_by_tile(size, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convolt.from_torch(network := enlarger(), torch.rand(1, 3, 24, 32), device="cpu").save("saved.gguf")
    assert_upscales(capsys, network, "saved.gguf", size)


def test_a_pt2_file_runs_upscales_and_converts(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network, x, free = enlarger(), torch.from_numpy(uniform(1, 3, 9, 7)), torch.export.Dim.DYNAMIC
    exported = torch.export.export(network, (torch.rand(1, 3, 16, 20),), dynamic_shapes=[{2: free, 3: free}])
    torch.export.save(exported, "model.pt2")
    np.testing.assert_allclose(convolt.load("model.pt2", "cpu")(x), network(x), atol=1e-6)
    np.save("x.npy", x)
    assert run_command(capsys, "run", "model.pt2", "x.npy", "-o", "y.npy", "-b", "cpu")[0] == 0
    np.testing.assert_allclose(np.load("y.npy"), network(x), atol=1e-6)
    assert_upscales(capsys, network, "model.pt2", (13, 17))
    assert run_command(capsys, "convert", "model.pt2", "-o", "model.gguf")[0] == 0
    assert_upscales(capsys, network, "model.gguf", (5, 31))
    assert convolt.load("model.gguf", "cpu").upscale(np.zeros((3, 4, 3), np.uint8)).shape == (6, 8, 3)


def test_a_damaged_pt2_file_is_named(tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(b"PK\3\4 and no more")
    with pytest.raises(convolt.FileError, match=r"cannot read .*model.pt2 as an exported program"):
        convolt.load(path, "cpu")
