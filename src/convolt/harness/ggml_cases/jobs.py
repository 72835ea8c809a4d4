"""Does a worker process's work on one case: asks for support, checks it, or times it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from convolt.backends.base import Precision
from convolt.errors import UnsupportedError
from convolt.harness.ggml_cases.accuracy import CaseProblem, Verdict
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.engines import open_engine
from convolt.harness.ggml_cases.engines.base import Description, EngineTarget, Output
from convolt.harness.ggml_cases.results import Result
from convolt.harness.timing import measure

# A peer's accuracy is its own affair. This only catches it being given another problem than we were.
PEER_LIMIT = 1e-2

# One entry, so that the peers that follow us on a case share its data and its reference.
_problem = functools.lru_cache(maxsize=1)(CaseProblem)


def describe(target: EngineTarget) -> Description:
    return open_engine(target).description


@dataclass(frozen=True)
class CaseJob:
    target: EngineTarget
    precisions: Sequence[Precision | None]
    seed: int = 0
    dump: Path | None = None
    is_peer: bool = False

    def support(self, case: Case) -> Result:
        engine = open_engine(self.target)
        try:
            kernels = [engine.select(case, precision) for precision in self.precisions]
        except UnsupportedError as error:
            return Result("unsupported", str(error))
        return Result("ok", kernel=",".join(dict.fromkeys(kernels)))

    def test(self, case: Case) -> Result:
        """Checks the case at each precision, and returns the worst result."""
        outcomes = [replace(self, precisions=[precision])._checked(case) for precision in self.precisions]
        worst = max(
            outcomes, key=lambda result: (result.status == "fail", result.status != "ok", result.nmse or 0)
        )
        if worst.status != "ok":
            return worst
        return replace(worst, kernel=",".join(dict.fromkeys(result.kernel for result in outcomes)))

    def perf(self, case: Case) -> Result:
        return self._checked(case, timed=True)

    def _checked(self, case: Case, timed: bool = False) -> Result:
        (precision,) = self.precisions
        engine, selected = open_engine(self.target), self.support(case)
        if selected.status != "ok":
            return selected
        try:
            problem = _problem(case, self.seed)
            is_empty = problem.expected.size == 0
        except UnsupportedError as error:
            return Result("unsupported", str(error))
        if timed and is_empty:
            return Result("unsupported", "the result is empty, so there is nothing to time")

        # From here on a refusal is a broken promise, and is reported as a crash.
        output, repeated = (
            engine.prepare(problem, precision) if timed else (engine.run(problem, precision), None)
        )
        if self.is_peer:
            verdict = problem.judge(output.values, PEER_LIMIT)
        else:
            verdict = engine.judge(problem, output.values, precision)
        nmse = verdict.nmse if math.isfinite(verdict.nmse) and not is_empty else None
        if verdict.problem or output.stray_writes:
            return Result("fail", self._failure(problem, output, verdict), selected.kernel, nmse)
        return replace(selected, nmse=nmse, timing=measure(repeated) if repeated else None)

    def _failure(self, problem: CaseProblem, output: Output, verdict: Verdict) -> str:
        (precision,) = self.precisions
        reason = "; ".join(filter(None, [*output.stray_writes, verdict.problem]))
        reason += f" ({precision}, seed {self.seed})" if precision else f" (seed {self.seed})"
        if self.dump is None:
            return reason
        case = problem.case
        path = self.dump / f"{case.op}-{case.checksum:08x}-{precision or self.target.library}.npz"
        arrays = {"case": np.array(str(case)), "actual": output.values, "expected": problem.expected}
        try:
            np.savez(path, **arrays, **problem.data)  # type: ignore[arg-type]
        except OSError as error:
            return f"{reason}; cannot write {path}: {error.strerror}"
        return f"{reason}; saved {path}"
