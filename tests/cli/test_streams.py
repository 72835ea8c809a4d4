"""Commands whose stdout or stderr is full, closed, or a pipe that nobody reads."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from safetensors.numpy import save_file
from support.commands import run_command
from support.folders import make_photos
from support.upscalers import nearest_tensors

import convolt
from convolt.cli.main import app

ROWS = "GET_ROWS(type=f32,n=8,m=5,r=4)"
UPSCALE = "upscale a.png b.png -m x2.safetensors -b cpu"
CALLS = [
    "--help",
    *(f"{name} --help" for name in typer.main.get_command(app).commands),
    "devices",
    "report -b cpu",
    "compare a.log a.log",
    "run a.gguf x.npy -o y.npy -b cpu",
    f"support -b cpu -o {ROWS} --output json",
    f"test -b cpu -o {ROWS}",
    UPSCALE,
]
needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_file(nearest_tensors(2), "x2.safetensors")
    make_photos("a.png", "b.png")
    Path("a.log").write_text(f"{ROWS}: 9 runs - 2.00 us/run")
    np.save("x.npy", x := np.ones(3, np.float32))
    convolt.compile(lambda x: x + 1, device="cpu").save("a.gguf", x)


class Failing(io.RawIOBase):
    def __init__(self, code):
        self.code = code

    def writable(self):
        return True

    def write(self, data):
        raise OSError(self.code, os.strerror(self.code))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EPIPE], ids=["full", "pipe"])
def test_every_command_stops_when_it_cannot_print(call, code, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(Failing(code), "utf-8"))
        status, _, err = run_command(capsys, *call.split())
    problems = [line for line in err.splitlines() if " on cpu" not in line]
    assert status == 1
    assert problems == [f"convolt: cannot write to standard output: {os.strerror(code)}"] * (
        code != errno.EPIPE
    )


def shell(call, **environment):
    command = ["sh", "-c", f'"$0" -m convolt {call}', sys.executable]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@needs_dev_full
@pytest.mark.parametrize(
    ("call", "encoding", "cause"),
    [
        ("compare a.log a.log >/dev/full", "utf-8", "No space left on device"),
        ("--help >/dev/full", "ascii", "No space left on device"),
        (f"{UPSCALE} >&-", "utf-8", "it is closed"),
    ],
)
def test_a_process_ends_with_one_line(call, encoding, cause):
    ended = shell(call, PYTHONIOENCODING=encoding)
    assert (ended.returncode, ended.stderr) == (1, f"convolt: cannot write to standard output: {cause}\n")


@pytest.mark.parametrize("call", ["--help", "compare a.log a.log"])
def test_a_process_ends_quietly_on_a_closed_pipe(call):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        command = [sys.executable, "-m", "convolt", *call.split()]
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (1, b"")


@needs_dev_full
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_the_work_goes_on_without_stderr(redirection):
    ended = shell(f"{UPSCALE} {redirection}")
    assert (ended.returncode, ended.stdout) == (0, "a-upscaled.png\nb-upscaled.png\n")
