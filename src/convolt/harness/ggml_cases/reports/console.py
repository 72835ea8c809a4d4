"""Prints results as ggml's `test-backend-ops` does. What we know beyond that goes on lines of its own."""

from __future__ import annotations

import os
import statistics
import sys
from collections import Counter
from collections.abc import Iterator

from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.reports.base import CaseResults, Report
from convolt.harness.ggml_cases.results import Result, exit_status
from convolt.harness.reporting import one_line
from convolt.harness.timing import Timing

_GREEN, _RED = 32, 31


class ConsoleReport(Report):
    def opening(self) -> Iterator[str]:
        yield "Testing 1 devices\n"
        yield f"Backend 1/1: {one_line(self.device.name)}"
        yield f"  Device description: {one_line(self.device.description)}"
        if self.device.memory:
            yield f"  Device memory: {self.device.memory >> 20} MB"
        for name, version in self.sweep.versions.items():
            yield f"  {name}: {one_line(version)}"
        if self.precision:
            yield f"  Precision: {self.precision}"
        yield ""

    def case(self, case: Case, result: Result) -> Iterator[str]:
        reason = one_line(result.reason)
        if result.status == "fail":
            yield f"[{case.op}] {reason}   {case}: {_coloured('FAIL', _RED)}"
        elif result.status == "crashed":
            yield f"[{case.op}] crashed: {reason}   {case}: {_coloured('FAIL', _RED)}"
        elif result.status == "unsupported":
            verdict = (
                "NOT SUPPORTED" if self.mode == "support" else f"not supported [{one_line(self.device.name)}]"
            )
            yield f"  {case}: {verdict}"
            yield f"      {reason}"
        elif result.timing:
            yield f"  {case}: {_rates(case, result.timing)}"
            yield f"      {one_line('; '.join(_details(result, result.timing)))}"
        else:
            yield f"  {case}: {_coloured('SUPPORTED' if self.mode == 'support' else 'OK', _GREEN)}"

    def closing(self, outcomes: CaseResults) -> Iterator[str]:
        counts = Counter(result.status for _, result in outcomes)
        if self.mode == "test":
            yield f"  {counts['ok']}/{counts.total() - counts['unsupported']} tests passed"
        good = {"test": "passed", "perf": "timed", "support": "supported"}[self.mode]
        yield (
            f"  {counts['ok']} {good}, {counts['fail']} failed, "
            f"{counts['unsupported']} unsupported, {counts['crashed']} crashed"
        )
        for peer in self.sweep.settings.peers:
            yield from self._against(peer, outcomes)
        if counts["fail"] or counts["crashed"]:
            yield "\nFailing tests:"
            yield from (f"  {case}" for case, result in outcomes if result.status in ("fail", "crashed"))
        passed = exit_status(self.mode, [result for _, result in outcomes]) == 0
        verdict = _coloured("OK", _GREEN) if passed else _coloured("FAIL", _RED)
        yield f"  Backend {one_line(self.device.name)}: {verdict}"
        yield f"{int(passed)}/1 backends passed"
        yield verdict

    def _against(self, peer: str, outcomes: CaseResults) -> Iterator[str]:
        ratios = {
            case: theirs.microseconds / result.timing.microseconds
            for case, result in outcomes
            if result.timing and peer in result.peers and (theirs := result.peers[peer].timing)
        }
        if ratios:
            worst = min(ratios, key=ratios.__getitem__)
            yield (
                f"  Speed against {peer} {one_line(self.sweep.versions[peer])}: "
                f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}x "
                f"over {len(ratios)} of {len(outcomes)} cases, worst {ratios[worst]:.2f}x on {worst}"
            )


def _rates(case: Case, timing: Timing) -> str:
    seconds = timing.microseconds / 1e6
    if case.flops:
        work = f"{_scaled(case.flops)}FLOP/run - {_scaled(case.flops / seconds)}FLOPS"
    else:
        work = f"{case.nbytes >> 10:8} kB/run - {case.nbytes / seconds / 2**30:7.2f} GB/s"
    return f"{timing.runs:8} runs - {timing.microseconds:8.2f} us/run - {work}"


def _scaled(count: float) -> str:
    prefix, unit = next(
        each for each in zip("TGMk", (1e12, 1e9, 1e6, 1e3), strict=True) if max(count, 1e3) >= each[1]
    )
    return f"{count / unit:6.2f} {prefix}"


def _details(result: Result, timing: Timing) -> Iterator[str]:
    yield f"spread {timing.spread / timing.microseconds:.1%}"
    if result.kernel:
        yield result.kernel
    for name, peer in result.peers.items():
        if peer.timing:
            time, spread, _ = peer.timing
            label = f"{name} ({peer.kernel})" if peer.kernel else name
            yield f"{label} {time:.2f} us, spread {spread / time:.1%}: {time / timing.microseconds:.2f}x"
        else:
            yield f"{name} {peer.status}: {peer.reason}"


def _coloured(text: str, colour: int) -> str:
    return (
        f"\033[1;{colour}m{text}\033[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text
    )
