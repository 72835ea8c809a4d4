"""Compares two saved `perf` runs, ours or `test-backend-ops`'s."""

from __future__ import annotations

import functools
import json
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from convolt.errors import FileError, UsageError
from convolt.harness.ggml_cases.grammar import CASE, parse, read_lines
from convolt.harness.reporting import JSON_FORMAT, markdown_table
from convolt.input_limits import CASE_LENGTH, LISTED_CASES

_TIME = re.compile(r"\bruns\s*-\s*(\d+(?:\.\d+)?)\s*us/run")
_SPREAD = re.compile(r"\s+spread (\d+(?:\.\d+)?)%")
_NO_TIME = re.compile(r":\s*(not supported|FAIL)")
_BACKEND = re.compile(r"\bBackend \d+/\d+: (\S+)")
_SHORTEST, _LONGEST = 1e-6, 1e15  # microseconds; between them, no ratio of two times overflows


class Measurement(NamedTuple):
    microseconds: float
    noise: float | None = None  # the spread over the time


Run = dict[str, Measurement | None]  # None: the case was tried, and failed or was declined


class Comparison(NamedTuple):
    lines: list[str]
    regressions: int


def read_run(path: Path) -> Run:
    found: dict[str, list[Measurement]] = defaultdict(list)
    waiting = ""  # ggml prints a case before it runs, so a driver's message may come between it and its time
    last: list[Measurement] = []
    device, timed_devices = "", set()
    for number, line in enumerate(read_lines(path), 1):
        LISTED_CASES.check(len(found), path)
        if re.match(r'\s*\{.*"case"', line):
            case, named_device, measurement = _from_json(line, f"{path}, line {number}")
            found[_canonical(case, path)] += [measurement] if measurement else []
            timed_devices |= {named_device} if measurement else set()
            continue
        if backend := _BACKEND.search(line):
            device = backend[1]
        if (spread := _SPREAD.match(line)) and last and float(spread[1]) < _LONGEST:
            last[-1] = Measurement(last[-1].microseconds, float(spread[1]) / 100)
        last = []
        if match := CASE.search(line):
            waiting = _canonical(match[0], path)
        if waiting and (time := _TIME.search(line)) and _SHORTEST < float(time[1]) < _LONGEST:
            last, waiting = found[waiting], ""
            last.append(Measurement(float(time[1])))
            timed_devices.add(device)
        elif waiting and _NO_TIME.search(line):
            found[waiting] += []
            waiting = ""
    LISTED_CASES.check(len(found), path)
    if not found:
        raise UsageError(f"{path} holds no results of `convolt perf` or `test-backend-ops perf`")
    if len(named := sorted(timed_devices - {""})) > 1:  # their times would be pooled as repeats
        raise UsageError(
            f"{path} holds times of both {named[0]!r:.80} and {named[1]!r:.80}; keep one device's"
        )
    return {case: _pooled(measurements) for case, measurements in found.items()}


def _from_json(line: str, where: str) -> tuple[str, str, Measurement | None]:
    """The case, the device and the time."""
    try:
        record = json.loads(line)
        if record.get("format", JSON_FORMAT) > JSON_FORMAT:
            raise FileError(f"{where}: format {record['format']!r:.40} needs a newer convolt")
        if record.get("mode", "perf") != "perf":
            raise UsageError(f"{where}: this is a result of {record['mode']!r:.40}, which has no times")
        case, device = record["case"], record.get("device", "")
        if isinstance(case, str) and isinstance(device, str):
            if record.get("status", "ok") != "ok":
                return case, device, None
            time, spread = record["time_us"], record.get("spread_us")
            if _SHORTEST < time < _LONGEST and (spread is None or 0 <= spread < _LONGEST):
                return case, device, Measurement(time, None if spread is None else spread / time)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise FileError(f"{where}: not a whole result of `convolt perf --output json`")


def _canonical(case: str, path: Path) -> str:
    CASE_LENGTH.check(len(case), path)
    return _respelled(case)


@functools.lru_cache(LISTED_CASES.most)
def _respelled(case: str) -> str:
    """So that logs of different versions of ggml meet. Other ops than ours are compared by their text."""
    try:
        return str(parse(case))
    except UsageError:
        return case


def _pooled(measurements: list[Measurement]) -> Measurement | None:
    """Runs appended to one file show their noise by how they differ."""
    if len(measurements) < 2:
        return measurements[0] if measurements else None
    times = [each.microseconds for each in measurements]
    median = statistics.median(times)
    return Measurement(median, max((max(times) - min(times)) / median, *(m.noise or 0 for m in measurements)))


def compare_runs(before: Run, after: Run, threshold: float) -> Comparison:
    """A case regresses if it is slower by more than `threshold` and its noise, or no longer runs."""
    rows, ratios, regressions = [], [], 0
    for case in (case for case in before if case in after):
        old, new = before[case], after[case]
        cells = ["", "", "no longer runs" if old else "now runs"]
        if old and new:
            known = [each.noise for each in (old, new) if each.noise is not None]
            margin, ratio = 1 + max(threshold, sum(known)), old.microseconds / new.microseconds
            change = "slower" if 1 / ratio > margin else "faster" if ratio > margin else ""
            cells = [f"{ratio:.2f}x", f"{sum(known):.1%}" if known else "", change]
            ratios.append(ratio)
        if old or new:
            times = [f"{each.microseconds:.2f}" if each else "" for each in (old, new)]
            rows.append([f"`{case.replace('`', ' ')}`", *times, *cells])
            regressions += cells[-1] in ("slower", "no longer runs")
    if not rows:
        raise UsageError("the two runs have no timed case in common")

    count = len(rows)
    if ratios:
        rows.append(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x", "", ""])
    lines = markdown_table(["Case", "Before (us)", "After (us)", "Speed-up", "Noise", "Change"], rows)
    lines += ["", f"{regressions} of {count} cases regressed."]
    for name, cases in ("before", before.keys() - after.keys()), ("after", after.keys() - before.keys()):
        lines += [f"{len(cases)} more ran only {name}."] if cases else []
    return Comparison(lines, regressions)
