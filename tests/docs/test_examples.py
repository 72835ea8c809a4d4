"""Every example in the manual runs: a page's Python as one script, then its commands in order, in a shell."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer
from docs.pages import PAGES, blocks, commands
from docs.stock import stock
from PIL import Image
from support import ROOT
from support.default_models import save_default

from convolt.cli.main import app
from convolt.models import defaults

SMALLEST = r"-p '\[19,19,4,16\].*f16'"  # of the CONV_2D benchmarks

# Commands that would take minutes, or that need the software GPU named, and what is added to them.
ADDED = {
    "convolt matte clip.mp4 -o cutout.mov": "--size 64",
    "convolt test -b vulkan": "-o POOL_2D -p avg",
    "convolt perf -o CONV_2D --vs ggml,torch": SMALLEST + " ${CONVOLT_GGML:+--ggml=$CONVOLT_GGML}",
    "convolt perf --models --vs torch": "--small -p compact",
    "convolt perf --models -p 'resnet|sam' --profile --trace traces": "--small -p resnet",
    "convolt tune -m RealESRGAN_x4plus.pth photo.jpg": "-b vulkan --precision f32",
    r"convolt tune -o CONV_2D -p 'ne_input=\[58,58,32,1\]'": f"-b vulkan --precision f32 {SMALLEST}",
    "python benchmarks/measure.py -b vulkan -o benchmarks/results": "random --small -o trial",
}

# Commands that cannot run here: why, and the test that comes nearest.
NOT_RUN = {
    **dict.fromkeys(
        commands(dict(blocks("docs/ggml.md")[:1])["sh"]),
        ("it needs that program and its model", "ggml/test_programs.py"),
    ),
    "./test": ("it runs this test", None),
    "./test tests/metal": ("it runs other tests", "metal/test_cases.py"),
    "CONVOLT_FUZZ_ROUNDS=5000 CONVOLT_FUZZ_SEED=7 ./test tests/fuzz": (
        "it runs other tests",
        "fuzz/test_fuzz.py",
    ),
    "CONVOLT_FUZZ_ROUNDS=5000 CONVOLT_FUZZ_SEED=0 ./test tests/graph/test_random_graphs.py": (
        "it runs other tests",
        "graph/test_random_graphs.py",
    ),
    "brew install molten-vk vulkan-loader": ("it needs a Mac", None),
    "convolt report -b metal": ("it needs a Mac", "cli/test_report.py"),
    "convolt test -b metal": ("it needs a Mac", "metal/test_cases.py"),
    "convolt test -b ggml:Vulkan0 --ggml ~/llama.cpp/build": (
        "it needs that build",
        "harness/ggml_cases/test_ggml.py",
    ),
    "convolt upscale photos/ -m RealESRGAN_x4plus.pth -o large/ --ray 127.0.0.1:6379": (
        "it needs a cluster",
        "cli/test_cluster.py",
    ),
}

# The checkout's own `./run` would install the project again, so the examples get one that only starts it.
PROGRAMS = {"bin/python": "", "bin/convolt": "-m convolt", "run": "-m convolt"}


def texts(page, language):
    return [text for name, text in blocks(page) if name == language]


def commands_of(page):
    return commands("".join(texts(page, "sh")))


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    stock(folder)
    return with_programs(folder)


def with_programs(folder):
    (folder / "bin").mkdir()
    for name, arguments in PROGRAMS.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def shell(stocked, tmp_path, request):
    """Runs a command in a copy of the stocked folder."""
    folder = shutil.copytree(stocked, tmp_path / "work")
    environment = os.environ | {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "CONVOLT_TUNING": str(tmp_path / "tuning.json"),
    }

    def run(command, script=None):
        if "-b vulkan" in command:
            request.getfixturevalue("gpu")
        (folder / "example.py").write_text(script or "", "utf-8")
        done = subprocess.run(
            ["sh", "-c", command], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"

    return run


@pytest.mark.slow(but="README|commands|limits|python|saved")
@pytest.mark.parametrize("page", [page for page in PAGES if texts(page, "python") or texts(page, "sh")])
def test_the_examples_run(page, shell):
    if scripts := texts(page, "python"):
        shell("python example.py", "\n".join(scripts))
    for command in commands_of(page):
        if command not in NOT_RUN:
            shell(f"{command} {ADDED.get(command, '')}")


def test_the_first_screen_runs_with_only_a_checkout_and_the_hub(hub, tmp_path):
    """The caches are empty. The hub is a stand-in, with cut-down weights under the defaults' names."""
    for default in defaults.CLASSIFY, defaults.UPSCALE:
        save_default(default, hub.root)
    shutil.copytree(ROOT / "examples", with_programs(tmp_path) / "examples")
    for command in commands(texts("README.md", "sh")[0]):
        if command not in NOT_RUN:
            done = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, f"{command}\n{done.stderr[-2000:]}"
    assert hub.downloads() == sorted([*defaults.CLASSIFY.files, "RealESRGAN_x4plus.safetensors"])
    with Image.open(tmp_path / "examples/cat.png") as cat, Image.open(tmp_path / "big.png") as big:
        assert big.size == (4 * cat.width, 4 * cat.height)


@pytest.mark.parametrize("page", PAGES)
def test_no_example_hides_in_another_kind_of_block(page):
    assert {language for language, _ in blocks(page)} <= {"python", "sh", "json", "text"}
    assert not re.search(r"^(convolt|import|python|\./)", "".join(texts(page, "text")), re.MULTILINE)
    for text in texts(page, "json"):
        json.loads(text)


def test_no_exception_is_stale():
    assert {*ADDED, *NOT_RUN} <= {command for page in PAGES for command in commands_of(page)}
    assert not ADDED.keys() & NOT_RUN.keys()
    assert [test for _, test in NOT_RUN.values() if test and not (ROOT / "tests" / test).exists()] == []


@pytest.mark.parametrize("command", [command for command in NOT_RUN if command.startswith("convolt ")])
def test_a_command_that_cannot_run_here_parses(command):
    _, name, *arguments = shlex.split(command)
    typer.main.get_command(app).commands[name].make_context(name, arguments)
