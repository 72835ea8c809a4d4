"""Measures the time from the start of `convolt classify` to its first label."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from stored import Row, Stored

from convolt.errors import Error
from sections.run import TIMEOUT_SECONDS, Run, only_cache
from sections.seeded_resnet import write_resnet

PHOTO = Path(__file__).parents[2] / "examples" / "cat.png"
HUB_MODEL = "microsoft/resnet-50"
WARM_RUNS = 5


def first_result(run: Run, result: Stored) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, only_cache(Path(folder)):
        is_real = not run.small and _is_downloaded(HUB_MODEL)
        model = HUB_MODEL if is_real else str(write_resnet(Path(folder, "resnet"), run.small))
        result["weights"] = HUB_MODEL if is_real else "seeded"
        # This also brings the files into memory, so that the cold run lacks only its pipelines.
        _, expected = _classify(model, "cpu")
        for caches, count in ("cold", 1), ("warm", 1 if run.small else WARM_RUNS):
            times, answers = zip(*(_classify(model, run.device.name) for _ in range(count)), strict=True)
            row: Row = {"case": caches, "runs": count}
            # Two labels that are nearly as likely may swap places at f16.
            if wrong := [labels[0] for labels in answers if labels[0] not in expected[:2]]:
                yield row | {"status": "fail", "reason": f"it says {wrong[0]}, and the CPU {expected[0]}"}
            else:
                yield row | {"status": "ok", "time_us": 1e6 * statistics.median(times), "seconds": times}


def _is_downloaded(repository: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(repository, "model.safetensors"), str)


def _classify(model: str, device: str) -> tuple[float, list[str]]:
    """Runs `convolt classify`, and returns the seconds until its first label, and all the labels."""
    command = [sys.executable, "-m", "convolt", "classify", str(PHOTO), "-m", model, "-b", device]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        alarm = threading.Timer(TIMEOUT_SECONDS, process.kill)
        alarm.start()
        lines = [(time.perf_counter() - start, line) for line in process.stdout][1:]  # after the photo's name
        alarm.cancel()
    if process.returncode or not lines:
        raise Error(f"classify on {device} ended with status {process.returncode}")
    return lines[0][0], [line.partition("%")[2].strip() for _, line in lines]
