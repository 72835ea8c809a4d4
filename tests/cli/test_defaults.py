"""Commands without -m, with empty caches, against a stand-in for the hub that has cut-down weights."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from docs.pages import read
from huggingface_hub import constants
from PIL import Image
from safetensors.numpy import save_file
from support import embedders
from support.commands import run_command
from support.default_models import save_default
from support.folders import assert_doubled, make_photos
from support.upscalers import nearest_tensors

from convolt.models import defaults
from convolt.models.networks import networks


@pytest.fixture
def run(hub, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    make_photos("a.png", side=16)
    return lambda command: run_command(capsys, *command.split())


def save_doubler(hub, padding=0):
    path = hub.root / defaults.UPSCALE.source
    path.parent.mkdir(parents=True)
    save_file(nearest_tensors(2), path, {"padding": " " * padding})
    return path


def contents(name):
    return np.load(name) if name.endswith(".npy") else np.asarray(Image.open(name))


@pytest.mark.parametrize(
    ("default", "command", "output"),
    [
        (defaults.UPSCALE, "upscale a.png", "out.png"),
        (defaults.EMBED_PICTURES, "embed .", "out.npy"),
        (defaults.EMBED_SOUNDS, "embed a.wav", "out.npy"),
        (defaults.DEPTH, "depth a.png", "out.npy"),
        (defaults.SEGMENT, "segment a.png --point 8,8", "out.png"),
        (defaults.MATTE, "matte a.png --size 64", "out.png"),
        (defaults.VAE, "vae encode a.png", "out.npy"),
        (defaults.VAE, "vae decode latents/a.npy", "out.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_command_fetches_its_default(run, hub, default, command, output):
    soundfile.write("a.wav", embedders.siren(1), 16_000)
    Path("latents").mkdir()
    np.save("latents/a.npy", np.ones((1, 4, 2, 2), np.float32))
    path = save_default(default, hub.root)
    assert run(f"{command} -b cpu -o latents/{output}")[0] == 0
    assert hub.downloads() == sorted(default.files or [path.name])
    assert run(f"{command} -b cpu -o {output} -m {path}")[0] == 0
    np.testing.assert_array_equal(contents(f"latents/{output}"), contents(output))


def test_a_download_is_announced_once_with_its_size_and_licence(run, hub, caplog):
    save_doubler(hub, padding=2 * 10**6)
    for _ in range(2):
        assert run("upscale a.png -b cpu")[0] == 0
    assert caplog.messages == [f"convolt: downloading {defaults.UPSCALE.source} (2 MB, BSD-3-Clause)"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_downloads_progress(run, hub):
    import termios

    save_doubler(hub)
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run(
        [sys.executable, "-m", "convolt", "upscale", "a.png", "-b", "cpu"], stderr=terminal, check=True
    )
    assert re.search(r"RealESRGAN_x4plus.*%\|", os.read(screen, 4096).decode(errors="replace"))
    for end in screen, terminal:
        os.close(end)


@pytest.mark.parametrize(("default", "command"), [(defaults.UPSCALE, "upscale"), (defaults.DEPTH, "depth")])
def test_offline_the_error_says_what_to_download_and_where_to_put_it(
    run, hub, default, command, monkeypatch, capsys
):
    save_default(default, hub.root)
    capsys.readouterr()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    status, _, err = run(f"{command} a.png -b cpu")
    assert (status, err.count("\n")) == (1, 1)

    advice = re.search(
        rf"Download (?:(.*) from )?{hub.address}/(.*)/(?:tree|resolve)/main/?(\S*) into (\S*),", err
    )
    names, repository, file, folder = advice.groups()
    Path(folder).mkdir(parents=True)
    for name in (names or file).split(", "):
        shutil.copy(hub.root / repository / name, folder)
    assert run(f"{command} a.png -b cpu")[0] == 0
    assert not hub.requests


def test_models_lists_the_defaults_the_networks_and_the_cache(run, hub):
    save_doubler(hub)
    status, before, _ = run("models")
    assert (status, before.count("not cached"), hub.requests) == (0, len(defaults.DEFAULTS), [])
    assert all(network.NAME in before for network in networks())

    run("upscale a.png -b cpu")
    after = run("models")[1]
    assert re.search(rf"upscale +{defaults.UPSCALE.source} +BSD-3-Clause +cached\n", after)
    assert after.splitlines()[-1].split() == [defaults.UPSCALE.source, "SRVGG"]


@pytest.mark.parametrize("default", defaults.DEFAULTS, ids=lambda default: default.purpose)
def test_the_manual_names_each_default_with_its_licence(default):
    assert f"| `{default.source}` | {default.licence} |" in read("docs/models.md")


@pytest.mark.parametrize("output", ["out", "new/out", "out.x4", "2024.01.05"])
@pytest.mark.parametrize("inputs", ["photos", "photos/0.png", "photos/*.png"])
@pytest.mark.parametrize("count", [1, 2])
def test_an_output_that_is_not_named_as_a_file_is_a_new_folder(run, inputs, output, count):
    save_file(nearest_tensors(2), "x2.safetensors")
    make_photos(*(f"photos/{number}.png" for number in range(count)))
    assert run(f"upscale {inputs} -b cpu -m x2.safetensors -o {output}")[0] == 0
    for number in range(1 if inputs == "photos/0.png" else count):
        assert_doubled(f"photos/{number}.png", f"{output}/{number}.png")
