"""Compares two saved `perf` runs, ours or `test-backend-ops`'s."""

from __future__ import annotations

import functools
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from convolt.errors import UsageError
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.perf_log import LoggedResult, Measurement, read_results
from convolt.harness.reporting import markdown_table
from convolt.input_limits import CASE_LENGTH, LISTED_CASES

# C++ prints a float with six decimals, and in some locales with a comma before them.
_DECIMAL_COMMA = re.compile(r"(=-?\d+),(\d{6})\b")

Run = dict[str, Measurement | None]  # None: the case was tried, and failed or was declined


class Comparison(NamedTuple):
    lines: list[str]
    regressions: int


def read_run(path: Path) -> Run:
    """Reads a saved run. Repeats of a case are pooled, unless the file tells them apart: that is an error."""
    found: dict[str, list[Measurement]] = defaultdict(list)
    first_results: dict[tuple[str, str], LoggedResult] = {}
    timed_devices = set()
    for result in read_results(path):
        case, device = _canonical(result.case, path), result.origin.device
        _require_same_origin(first_results.setdefault((case, device), result), result, path)
        found[case] += [result.measurement] if result.measurement else []
        timed_devices |= {device} if result.measurement else set()
        LISTED_CASES.check(len(found), path)
    if not found:
        raise UsageError(f"{path} holds no results of `convolt perf` or `test-backend-ops perf`")
    if len(named := sorted(timed_devices - {""})) > 1:  # their times would be pooled as repeats
        raise UsageError(
            f"{path} holds times of both {named[0]!r:.80} and {named[1]!r:.80}; keep one device's"
        )
    return {case: _pooled(measurements) for case, measurements in found.items()}


def _require_same_origin(first: LoggedResult, repeat: LoggedResult, path: Path) -> None:
    """Refuses repeats from two origins, whose pooled times would widen the noise until it hid a loss."""
    one, other = first.origin, repeat.origin
    if one.description and other.description and one.description != other.description:
        difference = f"on {one.description!r:.80} and then on {other.description!r:.80}"
    elif one.precision and other.precision and one.precision != other.precision:
        difference = f"at {one.precision!r:.80} and then at {other.precision!r:.80}"
    elif one.heading != other.heading:
        headings = one.heading.split("\n"), other.heading.split("\n")
        difference = f"under {_own_line(*headings)} and then under {_own_line(*headings[::-1])}"
        difference += " (if these are runs on one card, delete such lines)"
    else:
        return
    raise UsageError(
        f"{path} repeats {repeat.case!r:.300} on lines {first.line} and {repeat.line}, {difference}; "
        "give each a file of its own"
    )


def _own_line(heading: list[str], other: list[str]) -> str:
    """Quotes the last line of a heading that the other heading lacks."""
    shared = set(other)
    line = next((line for line in reversed(heading) if line not in shared), heading[-1])
    return f"{line!r:.80}" if line else "no heading"


def _canonical(case: str, path: Path) -> str:
    CASE_LENGTH.check(len(case), path)
    return _respelled(case)


@functools.lru_cache(LISTED_CASES.most)
def _respelled(case: str) -> str:
    """Spells a case in one way, so that logs of different versions of ggml and of different locales meet."""
    try:
        return str(parse(case))
    except UsageError:  # other ops than ours are compared by their text
        return _DECIMAL_COMMA.sub(r"\1.\2", case)


def _pooled(measurements: list[Measurement]) -> Measurement | None:
    """Gives the median of a case's repeats. Their range counts as noise, if it is more than their spreads."""
    if len(measurements) < 2:
        return measurements[0] if measurements else None
    times = [each.microseconds for each in measurements]
    median = statistics.median(times)
    return Measurement(median, max((max(times) - min(times)) / median, *(m.noise or 0 for m in measurements)))


def compare_runs(before: Run, after: Run, threshold: float) -> Comparison:
    """Tabulates two runs. A case regresses if it stops running, or slows past `threshold` and its noise."""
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
