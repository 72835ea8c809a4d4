"""Real programs and real ggml, with the real engine."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from ggml.binding import Ggml, Layer
from ggml.running import command_for, on_linux, our_lines, tool_folder
from support import ROOT

pytestmark = on_linux

CONVOLT = [sys.executable, "-m", "convolt", "ggml"]
SPEECH = (
    "The cat is sleeping in the garden. "
    "Later it will wake up, walk to the kitchen, and ask for something to eat."
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def run_on_convolt(device, folder, *command, **options):
    """The program's output, and the report."""
    done = run(*CONVOLT, "-b", device, "--report", folder / "report.json", "--", *command, **options)
    report = json.loads((folder / "report.json").read_text())
    assert (report["device"], report["failures"]) == (device, [])
    assert f"{report['nodes_on_device']:,} nodes on {device}" in our_lines(done.stderr)[-1]
    return done.stdout, report


def words_in(transcript):
    return re.findall("[a-z]+", transcript.lower())


def changes_inputs_and_weights():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    layer.check()
    layer.check()
    layer.set_weights()
    layer.check()


def test_a_small_program_runs_on_the_device(device, tmp_path):
    environment = os.environ | {"GGML_FOLDER": str(tool_folder("CONVOLT_GGML"))}
    _, report = run_on_convolt(device, tmp_path, *command_for(changes_inputs_and_weights), env=environment)
    assert (report["graphs"], report["nodes_on_device"], report["nodes_on_host"]) == (3, 6, 0)
    assert report["graphs_planned"] == 2


def test_the_printed_variables_are_enough():
    variables = dict(line.split("=", 1) for line in run(*CONVOLT, "--env", "-b", "cpu").stdout.splitlines())
    variables["GGML_FOLDER"] = str(tool_folder("CONVOLT_GGML"))
    assert our_lines(run(*command_for(changes_inputs_and_weights), env=variables).stderr) == []


@pytest.mark.slow
def test_whisper_cpp_gives_the_words_of_its_own_cpu_run(device, tmp_path):
    from ggml.models import converted, write_whisper

    program = tool_folder("CONVOLT_WHISPER") / "bin" / "whisper-cli"
    flite = shutil.which("flite") or pytest.skip("flite is not installed")
    run(flite, "-voice", "slt", "-t", SPEECH, "-o", tmp_path / "speech.wav")
    # Eight seconds of context in place of thirty, no beam search, and no second try at another temperature.
    options = "-t", "1", "--audio-ctx", "400", "--beam-size", "1", "--best-of", "1", "--no-fallback"
    command = program, "-m", converted(write_whisper), "-f", tmp_path / "speech.wav", *options
    transcript, report = run_on_convolt(device, tmp_path, *command)
    assert words_in(transcript) == words_in(run(*command, "--no-gpu").stdout)
    assert "sleeping in the garden" in transcript
    assert report["nodes_on_device"] > 100
    assert ["decoder" in reason for reason in report["declines"]] == [True]


@pytest.mark.slow
def test_llama_cpp_calls_the_cat_a_cat_with_its_tower_on_convolt(device, tmp_path):
    from ggml.models import converted, write_smolvlm_text, write_smolvlm_tower

    program = tool_folder("CONVOLT_GGML").parent / "bin" / "llama-mtmd-cli"
    models = "-m", converted(write_smolvlm_text), "--mmproj", converted(write_smolvlm_tower)
    question = "--image", ROOT / "examples" / "cat.png", "-p", "What animal is this?"
    options = "--temp", "0", "-n", "12", "-t", "1", "-c", "512", "--no-warmup"
    answer, report = run_on_convolt(device, tmp_path, program, *models, *question, *options)
    assert "cat" in answer.lower()
    assert report["nodes_on_device"] > 100
    assert report["nodes_on_host"] == 0  # so the text model stayed away
