"""Times graphs recorded from ggml's programs, on ggml's Vulkan backend and through `convolt ggml`."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stored import Row, Stored

from convolt.errors import Error
from convolt.harness.ggml_cases.engines.ggml_library import GgmlLibrary
from sections.run import Run, only_cache

REPLAY = Path(__file__).parents[1] / "ggml_replay.py"
_LIMIT = 1e-4  # of the NMSE between the two results, which both round to f16


class Work(NamedTuple):
    """A network, in each of the forms that its program can build it in."""

    name: str
    forms: tuple[str, ...]
    runs: int  # enough for the later half to find the GPU warm
    matrices: str = "f16"
    max_memory: str | None = None


WORKS = (
    Work("esrgan-tile", ("esrgan-tile",), 100),
    Work("sd-vae-decode", ("sd-vae-decode", "sd-vae-decode-direct"), 60),
    Work("wan-vae-decode", ("wan-vae-decode",), 6, max_memory="8G"),
    Work("gemma-3-tower", ("gemma-3-tower",), 30),
    Work("sd-unet", ("sd-unet", "sd-unet-flash"), 80),
    Work("wan-dit-flash", ("wan-dit-flash",), 12),
    Work("wan-dit-flash, q8_0", ("wan-dit-flash",), 12, "q8_0"),
)
_SMALL = (Work("small-sd-vae-decode", ("small-sd-vae-decode",), 2, "f32"),)


class Replaying:
    """A process that loads one form of a network, and times it once it is told to."""

    def __init__(self, run: Run, work: Work, form: str, side: str, folder: Path) -> None:
        assert run.graphs
        self._form, self._folder = form, folder / f"{form}-{work.matrices}"
        self._results = self._folder / side
        self._results.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, str(REPLAY), str(run.ggml)]
        if side == "ggml":
            command += [f"Vulkan{run.device.name.partition(':')[2]}", "--warm"]
        else:
            options = ["-b", run.device.name, "--report", str(self._results / "report.json")]
            options += ["--max-memory", work.max_memory] if work.max_memory else []
            command = [sys.executable, "-m", "convolt", "ggml", *options, "--", *command, "convolt"]
        command += [
            str(run.graphs / f"{form}.json.gz"),
            "--matrices",
            work.matrices,
            "--runs",
            str(work.runs),
        ]
        with contextlib.nullcontext() if side == "ggml" else only_cache(self._folder / "cache"):
            self.process = subprocess.Popen(
                [*command, "--save", str(self._results), "--wait"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )

    def wait_until_loaded(self) -> None:
        assert self.process.stdout
        self.process.stdout.readline()

    def measure(self) -> dict[str, Any]:
        lines = self.process.communicate("\n")[0].splitlines()
        if self.process.returncode:
            raise Error(f"{self._form} on {self._results.name} ended with status {self.process.returncode}")
        report = self._results / "report.json"
        figures: dict[str, Any] = json.loads(lines[-1]) | {
            "result": np.load(self._results / f"{self._form}.npy")
        }
        return figures | (json.loads(report.read_text("utf-8")) if report.exists() else {})


def recorded_graphs(run: Run, result: Stored) -> Iterator[Row]:
    if run.graphs is None or run.ggml is None:
        raise Error("this section needs --graphs and --ggml")
    result["versions"]["ggml"] = GgmlLibrary(run.ggml).version
    works = _SMALL if run.small else WORKS
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes:

        def start(work: Work, form: str, side: str) -> Replaying:
            replaying = Replaying(run, work, form, side, Path(folder))
            processes.enter_context(replaying.process)
            processes.callback(replaying.process.terminate)
            return replaying

        # Making weights and compiling ggml's shaders take longest, so these load together.
        # They are timed one at a time.
        forms = [(work, form) for work in works for form in work.forms]
        loading = {(*each, side): start(*each, side) for each in forms for side in ("ggml", "cold")}
        for replaying in loading.values():
            replaying.wait_until_loaded()
        for work in works:
            theirs = {form: loading[work, form, "ggml"].measure() for form in work.forms}
            best = min(theirs.values(), key=lambda each: each["steady_ms"])
            for form in work.forms:
                cold = loading[work, form, "cold"].measure()
                cached = start(work, form, "cached").measure()  # it computes as soon as it has loaded
                yield _row(work, form, cached, cold, theirs[form], best)


def _row(
    work: Work,
    form: str,
    ours: dict[str, Any],
    cold: dict[str, Any],
    same: dict[str, Any],
    best: dict[str, Any],
) -> Row:
    """ggml's result for the `same` form checks ours, and its `best` form's time is the one to beat."""
    expected = same["result"].astype(np.float64)
    nmse = float(np.square(ours["result"] - expected).sum() / np.square(expected).sum())
    problem = (
        f"NMSE {nmse:.1e}" if not nmse <= _LIMIT else "nodes ran on the host" if ours["nodes_on_host"] else ""
    )
    return {
        "case": work.name.replace(work.forms[0], form),
        "network": work.name,
        "status": "fail" if problem else "ok",
        "reason": problem,
        "nmse": nmse,
        "time_us": 1e3 * ours["steady_ms"],
        "peers": {"ggml": 1e3 * best["steady_ms"]},
        "ratios": {"ggml": best["steady_ms"] / ours["steady_ms"]},
        "first_seconds": {"cold": cold["first_s"], "cached": ours["first_s"]},
        "planning_seconds": ours["planning_seconds"],
        "ggml_reserved_mib": best["reserved_mib"],
        "max_memory": work.max_memory,
    }
