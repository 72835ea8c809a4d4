"""Carries out one run of `perf --models`, from its options to its exit status."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import util
from pathlib import Path

from convolt.backends.base import DeviceInfo, Precision
from convolt.backends.cpu.machine import memory_bytes
from convolt.cores import thread_count
from convolt.errors import FileError, UsageError
from convolt.harness.hardware import describe_device
from convolt.harness.networks.catalogue import Network
from convolt.harness.networks.reports import REPORTS
from convolt.harness.networks.results import NetworkResult
from convolt.harness.networks.trial import Trial, TrialPlan
from convolt.harness.worker import START_SECONDS, WorkerProcess
from convolt.notices import notices

_BYTES_PER_JOB = 8 * 2**30
_LACK_OF_MEMORY = re.compile(r"memory|alloc|are free|SIGKILL", re.IGNORECASE)


@dataclass(frozen=True)
class NetworkSettings:
    device: str
    precision: Precision | None = None
    small: bool = False
    with_peers: bool = False
    profile: bool = False
    traces: Path | None = None
    jobs: int | None = None
    timeout: float = 300


def run(settings: NetworkSettings, networks: Sequence[Network], output: str = "console") -> int:
    """Prints each network's result as soon as it is known."""
    if util.find_spec("torch") is None:
        raise UsageError("networks are checked against PyTorch: install it with `pip install torch`")
    if settings.traces:
        try:
            settings.traces.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make the folder {settings.traces}: {error.strerror}") from None
    with contextlib.closing(WorkerProcess(settings.timeout)) as worker:
        device, versions = worker.call(describe_device, settings.device, grace=START_SECONDS)
    plan = _plan(settings, device)
    report, statuses = REPORTS[output](plan, versions), set()
    report.opening()
    with contextlib.closing(_results(networks, plan, settings.jobs or _default_jobs(device))) as results:
        for result in results:
            statuses.add(result.status)
            report.network(result)
            if result.profile and settings.profile:
                report.profile(result)
            if result.profile and settings.traces:
                result.profile.write_trace(settings.traces / f"{result.network}.json")
    if statuses == {"unsupported"}:
        notices.warning("convolt: no network was checked in full: each is unsupported")
        return 2
    return 1 if statuses & {"fail", "crashed"} else 0


def _plan(settings: NetworkSettings, device: DeviceInfo) -> TrialPlan:
    timed = settings.precision or ("f16" if device.matrix_size else "f32")
    checked: list[Precision] = [timed] if settings.precision else ["f32", "f16"]
    if device.kind == "cpu":  # it computes in f32 at either precision, and has nothing to compile
        checked = []
    with_profile = settings.profile or settings.traces is not None
    return TrialPlan(
        device, timed, checked, settings.small, settings.with_peers, with_profile, settings.timeout
    )


def _default_jobs(device: DeviceInfo) -> int:
    return max(min(thread_count() * 3 // 4, min(device.memory, memory_bytes()) // _BYTES_PER_JOB), 1)


def _results(networks: Sequence[Network], plan: TrialPlan, jobs: int) -> Generator[NetworkResult, None, None]:
    """Prepares networks `jobs` at a time, then times them one by one, and yields their results."""
    rounds = [networks[start : start + jobs] for start in range(0, len(networks), jobs)]
    while rounds:
        together = rounds.pop(0)
        with contextlib.ExitStack() as stack:
            trials = [stack.enter_context(contextlib.closing(Trial(each, plan))) for each in together]
            _prepare(trials)
            for trial in trials:
                trial.time()
                trial.close()
                result = trial.result
                if len(trials) > 1 and result.status == "crashed" and _LACK_OF_MEMORY.search(result.reason):
                    notices.warning("convolt: %s will run again alone: %s", result.network, result.reason)
                    rounds.append([trial.network])
                else:
                    yield result


def _prepare(trials: Sequence[Trial]) -> None:
    share = max(thread_count() // len(trials), 1)
    with ThreadPoolExecutor(len(trials)) as threads:
        try:
            list(threads.map(lambda trial: trial.prepare(share), trials))
        except BaseException:
            for trial in trials:
                trial.interrupt()
            raise
