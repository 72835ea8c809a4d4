"""Runs the same work on this checkout and on the released convolt, to show that no speed was lost."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stored import Row, Stored

from convolt.errors import Error
from sections.run import Run

RELEASE = "c786746"
_SMALL_CONVOLUTION = "CONV_2D(ne_input=[18,18,16,1],ne_kernel=[3,3,16,32],type_kernel=f16)"
_PERF = ("-m", "convolt", "perf", "--output", "json")
# Channels, side and batch: the layers of VGG at a batch of 8, and those of Stable Diffusion's decoder.
_DENSE_LAYERS = (
    *((64, 224, 8), (128, 112, 8), (256, 56, 8), (512, 28, 8), (512, 14, 8)),
    *((512, 64, 1), (512, 128, 1), (256, 256, 1), (128, 512, 1)),
)


def environment_of(run: Run, *, released: bool) -> dict[str, str]:
    """Gives the environment in which Python imports one of the two versions."""
    environment = dict(os.environ)
    if released:
        if run.released is None:
            raise Error(f"this section needs --released, the folder `src` of {RELEASE}")
        paths = [str(run.released.resolve()), os.environ.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def records(run: Run, arguments: list[str], *, released: bool) -> list[dict[str, Any]]:
    """Runs Python on one of the two versions, and returns the JSON lines that it prints."""
    environment = environment_of(run, released=released)
    done = subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise Error(
            f"{Path(arguments[0]).name} {' '.join(arguments[1:])} ended with status {done.returncode}"
        )
    return list(map(json.loads, done.stdout.splitlines()))


def compared(case: str, time_us: float, released_us: float) -> Row:
    figures = {"time_us": time_us, "peers": {"released": released_us}}
    return {"case": case, "status": "ok", **figures, "ratios": {"released": released_us / time_us}}


def dense_layers(run: Run, result: Stored) -> Iterator[Row]:
    """Times 3x3 layers at f32, which leaves matrix units out in both versions."""
    result["versions"]["released convolt"] = RELEASE
    layer = (
        "CONV_2D(ne_input=[{1},{1},{0},{2}],ne_kernel=[3,3,{0},{0}],type_kernel=f16,padding0=1,padding1=1)"
    )
    cases = ",".join(layer.format(*sizes) for sizes in ([(32, 16, 1)] if run.small else _DENSE_LAYERS))
    perf = [*_PERF, "-b", run.device.name, "--precision", "f32", "-o", cases]
    for new, old in zip(*(records(run, perf, released=each) for each in (False, True)), strict=True):
        yield compared(new["case"], new["time_us"], old["time_us"])


def no_loss(run: Run, result: Stored) -> Iterator[Row]:
    """Times ggml's CONV_2D cases and Real-ESRGAN. `perf` checks each result first."""
    result["versions"]["released convolt"] = RELEASE
    perf = [*_PERF, "-b", run.device.name, "--precision", run.precision]
    cases = [*perf, "-o", _SMALL_CONVOLUTION if run.small else "CONV_2D"]
    network = [*perf, "--models", "-p", "^real-esrgan-x4plus$", *["--small"] * run.small]
    for new, old in zip(*(records(run, cases, released=each) for each in (False, True)), strict=True):
        yield compared(new["case"], new["time_us"], old["time_us"])
    for new, old in zip(*(records(run, network, released=each) for each in (False, True)), strict=True):
        yield compared(new["network"], new["resident"]["time_us"], old["resident"]["time_us"])
