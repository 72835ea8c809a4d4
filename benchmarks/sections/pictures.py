"""Times work on still pictures against the release, from array to array and from file to file."""

from __future__ import annotations

import importlib.metadata
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from stored import Row, Stored

from convolt.errors import Error
from sections.released import RELEASE, compared, environment_of, records
from sections.run import Run, only_cache
from sections.seeded_resnet import write_resnet
from sections.seeded_upscalers import write_compact, write_rrdbnet

ARRAYS = {"compact": "1080p compact, array to array", "x4plus": "1080p x4plus, array to array"}
TO_PNG = "1080p compact, the command to PNG"
FOLDER = "classify, a folder of JPEGs"
START = "classify, start to first result"

_PROBE = Path(__file__).parents[1] / "upscale_probe.py"
_PEER_SECONDS = 22  # after which a peer has no figure
_DISTINCT_PHOTOS = 12
_MOST_MEAN_STEPS = 1.0  # between two implementations, which tile and round differently


def against_release(run: Run, result: Stored) -> Iterator[Row]:
    environment_of(run, released=True)  # which fails early if there is no release
    result["versions"]["released convolt"] = RELEASE
    with tempfile.TemporaryDirectory() as name, only_cache(Path(name, "cache")):
        folder = Path(name)
        _write_inputs(folder, run.small)
        yield _start(run, folder)
        yield _classify_folder(run, folder)
        yield from _arrays(run, folder, result["versions"])
        yield _to_png(run, folder)


def photo(width: int, height: int, seed: int) -> Image.Image:
    """Makes up a picture with a photo's statistics: detail at every scale, some edges, and sensor noise."""
    rng = np.random.default_rng(seed)

    def noise(cell: int) -> np.ndarray:
        coarse = rng.standard_normal((height // cell + 2, width // cell + 2), np.float32)
        return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))

    brightness = sum(noise(cell) * cell**0.55 for cell in (1, 3, 9, 27, 81, 243)) + 35 * (noise(60) > 0.5)
    planes = [brightness + rng.uniform(70, 160) + 15 * noise(150) for _ in range(3)]
    return Image.fromarray(np.dstack(planes).clip(0, 255).astype(np.uint8))


def _write_inputs(folder: Path, small: bool) -> None:
    (count, size), photos = (33, (96, 72)) if small else (300, (2000, 1500)), folder / "photos"
    photos.mkdir()

    def write_photo(seed: int) -> None:
        photo(*size, seed).save(photos / f"{seed:03}.jpg", quality=90)
        for index in range(seed + _DISTINCT_PHOTOS, count, _DISTINCT_PHOTOS):
            shutil.copyfile(photos / f"{seed:03}.jpg", photos / f"{index:03}.jpg")

    with ThreadPoolExecutor() as pool:
        writing = pool.map(write_photo, range(_DISTINCT_PHOTOS))
        photo(*((24, 16) if small else (1920, 1080)), seed=0).save(folder / "frame.png")
        write_compact(folder / "compact", 1 if small else 16)
        write_rrdbnet(folder / "x4plus", 1 if small else 23)
        write_resnet(folder / "resnet", small)
        list(writing)


class _Command(NamedTuple):
    first_line_us: float
    end_us: float
    lines: list[str]


def _command(run: Run, *words: object, released: bool = False) -> _Command:
    line = [sys.executable, "-m", "convolt", *map(str, words), "-b", run.device.name]
    environment, start = environment_of(run, released=released), time.perf_counter()
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        lines = [(time.perf_counter() - start, text) for text in process.stdout]
    if process.returncode or not lines:
        raise Error(f"{'the released ' * released}{words[0]} ended with status {process.returncode}")
    return _Command(1e6 * lines[0][0], 1e6 * (time.perf_counter() - start), [text for _, text in lines])


def _checked(row: Row, problem: str | None) -> Row:
    return {"case": row["case"], "status": "fail", "reason": problem} if problem else row


def _start(run: Run, folder: Path) -> Row:
    """The versions take turns, and the first run of each fills the caches."""
    words = "classify", folder / "photos" / "000.jpg", "-m", folder / "resnet"
    pairs = [
        [_command(run, *words, released=old) for old in (False, True)] for _ in range(2 if run.small else 4)
    ]
    new, old = ([each.first_line_us for each in side] for side in zip(*pairs[1:], strict=True))
    row = compared(START, statistics.median(new), statistics.median(old)) | {"runs_us": [new, old]}
    return _checked(row, _other_labels(*(each.lines for each in pairs[-1])))


def _classify_folder(run: Run, folder: Path) -> Row:
    words = "classify", folder / "photos", "-m", folder / "resnet"
    cold, new = _command(run, *words), _command(run, *words)  # batches need pipelines of their own
    old = _command(run, *words, released=True)
    row = compared(FOLDER, new.end_us, old.end_us) | {"first_us": cold.end_us}
    return _checked(row, _other_labels(new.lines, old.lines))


def _other_labels(new: list[str], old: list[str]) -> str | None:
    """Compares what `classify` printed. Labels that are nearly as likely may swap places at f16."""
    if new[::6] != old[::6]:
        return "the files are not the release's"
    for start in range(0, len(new), 6):
        ours, theirs = ([line.split("%") for line in lines[start + 1 : start + 6]] for lines in (new, old))
        (percent, label), expected = ours[0], {label: float(percent) for percent, label in theirs}
        if label not in expected or abs(float(percent) - expected[label]) > 0.11 + 0.02 * expected[label]:
            return (
                f"{new[start].strip()} has {new[start + 1].strip()}, and the release {old[start + 1].strip()}"
            )
    return None


def _arrays(run: Run, folder: Path, versions: dict[str, str]) -> Iterator[Row]:
    def probe(contender: str, device: str, label: str) -> list[str]:
        files = [str(folder / name) for name in ("frame.png", *ARRAYS)]
        return [
            str(_PROBE),
            contender,
            device,
            *files,
            "--label",
            label,
            "--seconds",
            str(0.7 * (not run.small)),
        ]

    new = records(run, [*probe("convolt", run.device.name, "convolt"), "--untiled"], released=False)
    old = records(run, probe("convolt", run.device.name, "released"), released=True)
    device = "cpu" if run.device.kind in ("cpu", "software") else "gpu"
    peers = {peer: _peer(probe(peer, device, peer), peer, versions) for peer in ("torch", "ncnn")}
    for (network, case), ours, released in zip(ARRAYS.items(), new, old, strict=True):
        row = compared(case, ours["time_us"], released["time_us"])
        row |= {"first_us": ours["first_us"], "released_first_us": released["first_us"], "peer_problems": {}}
        pixels, steps = np.load(folder / f"{network}-convolt.npy"), {}
        for other in "untiled", "released", *(peer for peer in peers if network in peers[peer].found):
            steps[other] = _steps(pixels, np.load(folder / f"{network}-{other}.npy"))
        for peer, (found, problem) in peers.items():
            if peer in steps and steps[peer]["mean"] <= _MOST_MEAN_STEPS:
                row["peers"][peer] = found[network]["time_us"]
                row["ratios"][peer] = row["peers"][peer] / row["time_us"]
            else:
                row["peer_problems"][peer] = (
                    f"it differs by {steps[peer]} steps" if peer in steps else problem
                )
        is_right = steps["untiled"]["most"] <= 1 and steps["released"]["mean"] <= _MOST_MEAN_STEPS
        is_picture = pixels[::4].std() > 10
        problem = None if is_right and is_picture else f"the pixels are flat, or differ by {steps} steps"
        yield _checked(row | {"steps": steps}, problem)


class _Peer(NamedTuple):
    found: dict[str, dict[str, Any]]  # by network
    problem: str  # why it has no record for the others


def _peer(arguments: list[str], package: str, versions: dict[str, str]) -> _Peer:
    try:
        versions[package] = importlib.metadata.version(package)
        done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=_PEER_SECONDS)
        printed, problem = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except importlib.metadata.PackageNotFoundError:
        printed, problem = b"", "it is not installed"
    except subprocess.TimeoutExpired as late:
        printed, problem = late.stdout or b"", f"it took over {_PEER_SECONDS} s"
    found = [json.loads(line) for line in printed.splitlines() if line.startswith(b"{")]
    return _Peer({record["network"]: record for record in found}, problem or "it crashed")


def _steps(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    """Gives the largest and the mean difference between two 8-bit pictures."""
    difference = np.maximum(a, b) - np.minimum(a, b)
    return {"most": int(difference.max()), "mean": round(float(difference.mean()), 4)}


def _to_png(run: Run, folder: Path) -> Row:
    new, old = folder / "new.png", folder / "old.png"
    words = (
        "upscale",
        folder / "frame.png",
        "-m",
        folder / "compact.safetensors",
        "--precision",
        run.precision,
    )
    times = [_command(run, *words, "-o", new).end_us for _ in range(1 if run.small else 3)]
    row = compared(TO_PNG, statistics.median(times), _command(run, *words, "-o", old, released=True).end_us)
    row |= {"runs_us": times, "bytes": new.stat().st_size, "released_bytes": old.stat().st_size}
    with Image.open(new) as written:
        steps = _steps(np.asarray(written), np.load(folder / "compact-released.npy"))
    return _checked(row, f"the file differs from the release by {steps} steps" if steps["most"] > 1 else None)
