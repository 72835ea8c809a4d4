"""Reads the results in a saved `perf` run: our JSON or console output, or a log of `test-backend-ops`."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from convolt.errors import FileError, UsageError
from convolt.harness.ggml_cases.grammar import CASE, read_lines
from convolt.harness.reporting import JSON_FORMAT

_NUMBER = r"\d[\d.,' \u00a0\u202f\u2019]{0,30}?"
_TIME = re.compile(rf"\bruns\s*[-\u2013\u2014]\s*({_NUMBER})\s*[u\u00b5\u03bc]s/run")
_SPREAD = re.compile(r"\W*spread (\d+(?:[.,]\d+)?)\s?%")
_NO_TIME = re.compile(r":\s*(not supported|FAIL)")
_REASON = re.compile(r" {6}(?!Backend |\{)\S+ ")  # why our console output has no time for the case above
_BACKEND = re.compile(r"\bBackend \d+/\d+: (\S+)")
_DESCRIPTION = re.compile(r"\bDevice description: (.*)")
_PRECISION = re.compile(r"\bPrecision: (.*)")
_TIMESTAMP = re.compile(r"^\[?[\d-]{0,10}[T ]?\d\d:\d\d:\d\d\S*")
# What the two programs print around their results. Any other line may be a person's name for a card.
_USUAL = re.compile(
    r"\b(?:ggml_\w+|load_backend|register_backend|register_device|convolt|Device memory|Failing tests):"
    r"|\bTesting \d+ \w+|\bSkipping\b|\b(?:tests|backends) passed|\bBackend \S+: |\b\d+ timed, \d+ failed"
    r"|\bSpeed against |^\W*(?:(?:OK|FAIL)\W*)?$"
)
_CARD_IN_A_MESSAGE = re.compile(r"\bggml_vulkan: \d+ = |\bGPU name:")
_SHORTEST, _LONGEST = 1e-6, 1e15  # microseconds; between them, no ratio of two times overflows


class Measurement(NamedTuple):
    microseconds: float
    noise: float | None = None  # the spread divided by the time


class Origin(NamedTuple):
    """What a log tells of where and how a case ran. A field is empty if the log does not say."""

    device: str = ""  # such as Vulkan0, which names another card on every machine
    description: str = ""
    precision: str = ""
    heading: str = ""  # the latest lines that neither program printed, such as "4070"


class LoggedResult(NamedTuple):
    line: int
    case: str
    origin: Origin
    measurement: Measurement | None  # None if the case failed or was declined


def read_results(path: Path) -> Iterator[LoggedResult]:
    """Gives each result in the file's order."""
    place = _Place()
    waiting = ""  # ggml prints a case before it runs, so a driver's message may come between it and its time
    last = None  # held back for a line, since its spread may follow
    for number, stamped in enumerate(read_lines(path), 1):
        line = _TIMESTAMP.sub("", stamped)
        if last:
            spread = _SPREAD.match(line)
            yield _with_spread(last, spread[1]) if spread else last
            is_reason = last.measurement is None and _REASON.match(line) and not CASE.search(line)
            last = None
            if spread or is_reason:
                continue
        if re.match(r'\s*\{.*"case"', line):
            case, origin, measurement = _from_json(line, f"{path}, line {number}")
            yield LoggedResult(number, case, origin._replace(heading=place.enter().heading), measurement)
            continue
        if match := CASE.search(line):
            waiting = match[0]
        time = waiting and _TIME.search(line)
        if not time and not (waiting and _NO_TIME.search(line)):
            place.read(line[: match.start()] if match else line)
            if match and line[match.end() :].startswith(":"):  # unlike a line in the list of failing tests
                place.enter()
            continue
        if not match:
            place.forget_remarks()  # they were the driver's, printed while the case ran
        elif time:
            place.read(line[: match.start()])
        microseconds = _microseconds(time[1], f"{path}, line {number}") if time else None
        if microseconds is None or _SHORTEST < microseconds < _LONGEST:
            measurement = None if microseconds is None else Measurement(microseconds)
            last, waiting = LoggedResult(number, waiting, place.enter(), measurement), ""
    if last:
        yield last


class _Place:
    """Follows the lines between results, which tell where the next results were measured."""

    def __init__(self) -> None:
        self._origin = Origin()
        self._remarks: list[str] = []
        self._is_in_header = False  # the indented lines under "Backend 1/2", which list versions

    def read(self, line: str) -> None:
        text = " ".join(line.split())
        self._is_in_header &= ": " in text
        if backend := _BACKEND.search(text):
            self._origin, self._is_in_header = Origin(backend[1], heading=self._origin.heading), True
        elif fact := _DESCRIPTION.search(text):
            self._origin = self._origin._replace(description=fact[1])
        elif fact := _PRECISION.search(text):
            self._origin = self._origin._replace(precision=fact[1])
        elif not self._is_in_header and (_CARD_IN_A_MESSAGE.search(text) or not _USUAL.search(text)):
            self._remarks.append(text)

    def forget_remarks(self) -> None:
        self._remarks.clear()

    def enter(self) -> Origin:
        """Makes the remarks since the last result the new heading, and gives the next result's origin."""
        heading = "".join(f"\n{remark}" for remark in self._remarks)
        if not self._origin.heading.endswith(heading):  # a repeat need not have the first run's title again
            self._origin = self._origin._replace(heading=sys.intern(heading))  # quick to compare
        self._remarks, self._is_in_header = [], False
        return self._origin


def _microseconds(text: str, where: str) -> float:
    """Reads a number with a decimal point or comma, whose thousands may be set apart."""
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        meanings = " or ".join(text.replace(",", mark) for mark in ("", "."))
        raise FileError(f"{where}: the time {text} is ambiguous; write it as {meanings}")
    number = re.fullmatch(r"(\d+|\d{1,3}(\D)\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?", text)
    if number is None:
        raise FileError(f"{where}: the time {text!r} is no number")
    return float(re.sub(r"\D", "", number[1]) + "." + (number[3] or "0"))


def _with_spread(result: LoggedResult, percent: str) -> LoggedResult:
    noise = float(percent.replace(",", ".")) / 100
    if result.measurement is None or noise >= _LONGEST:
        return result
    return result._replace(measurement=Measurement(result.measurement.microseconds, noise))


def _from_json(line: str, where: str) -> tuple[str, Origin, Measurement | None]:
    """Reads one line of `convolt perf --output json`."""
    try:
        record = json.loads(line)
        if record.get("format", JSON_FORMAT) > JSON_FORMAT:
            raise FileError(f"{where}: format {record['format']!r:.40} needs a newer convolt")
        if record.get("mode", "perf") != "perf":
            raise UsageError(f"{where}: this is a result of {record['mode']!r:.40}, which has no times")
        case, device = record["case"], record.get("device", "")
        if isinstance(case, str) and isinstance(device, str):
            origin = Origin(device, str(record.get("description") or ""), str(record.get("precision") or ""))
            if record.get("status", "ok") != "ok":
                return case, origin, None
            time, spread = record["time_us"], record.get("spread_us")
            if _SHORTEST < time < _LONGEST and (spread is None or 0 <= spread < _LONGEST):
                return case, origin, Measurement(time, None if spread is None else spread / time)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise FileError(f"{where}: not a whole result of `convolt perf --output json`")
