"""Runs a command's task over its inputs, and tells the user how that goes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import typer

from convolt.batch.inputs import InputFile, find_inputs
from convolt.batch.pipeline import Conveyor, Outcome
from convolt.batch.targets import Naming, plan
from convolt.batch.task import FileJob, Task
from convolt.batch.workers import DeviceWorker, Extras, FileWorker, real_gpus
from convolt.cli.interrupt import exit_on_interrupt
from convolt.cli.options import BatchOptions
from convolt.cli.profiling import Profiling
from convolt.cli.progress import Display
from convolt.cli.terminal import notify, show
from convolt.errors import UsageError
from convolt.runtime.devices import opening_ahead

_NAMES_IN_A_NOTICE = 3


def photos_in(arguments: Sequence[str]) -> list[InputFile]:
    from convolt.media.reading import is_picture_name

    return inputs_in(arguments, is_picture_name, "pictures")


def inputs_in(arguments: Sequence[str], is_wanted: Callable[[Path], bool], kind: str) -> list[InputFile]:
    inputs, others = find_inputs(arguments, is_wanted, kind)
    if others:
        notify(f"skipping {_some(others)}: not named as {kind}")
    return inputs


def print_each(task: Task, inputs: Sequence[InputFile], source: str, options: BatchOptions) -> None:
    """Runs a task whose results are lines of text, with the model that `source` names, and prints them."""
    run_jobs(task, [FileJob(file.path) for file in inputs], source, options)


def save_each(
    task: Task,
    inputs: Sequence[InputFile],
    naming: Naming,
    skip_existing: bool,
    source: str,
    options: BatchOptions,
) -> None:
    """Runs a task whose results are files, with the model that `source` names, and saves them."""
    if jobs := planned_jobs(inputs, naming, skip_existing):
        run_jobs(task, jobs, source, options)


def planned_jobs(inputs: Sequence[InputFile], naming: Naming, skip_existing: bool) -> list[FileJob]:
    """Pairs each input with its target, and says which inputs are passed over."""
    jobs, finished, earlier_results = plan(inputs, naming, skip_existing)
    if earlier_results:
        notify(f"skipping {_some(earlier_results)}: taken for results of an earlier run")
    if finished:
        notify(f"skipping {_some(finished)}: done already")
    return jobs


def _some(paths: Sequence[Path]) -> str:
    more = len(paths) - _NAMES_IN_A_NOTICE
    return ", ".join(map(str, paths[:_NAMES_IN_A_NOTICE])) + (f" and {more} more" if more > 0 else "")


def run_jobs(
    task: Task, jobs: Sequence[FileJob], source: str, options: BatchOptions, clips: Container[Path] = ()
) -> None:
    """Runs a task over its jobs. The sources that are in `clips` count their progress in frames."""
    options.profiling.prepare([job.source for job in jobs])
    display = Display(len(jobs), task.step_name, clips)
    report = _Report(display, options.profiling)
    pipeline = None

    def tidy() -> None:
        if pipeline:
            pipeline.stop()
        display.close()
        notify(f"interrupted, with {report.done} of {len(jobs)} done")

    with (
        exit_on_interrupt(tidy),
        _workers(task, source, options, len(jobs)) as (read, workers),
        closing(display),
    ):
        pipeline = Conveyor(task, jobs, read, workers, report)
        pipeline.run()
    if len(jobs) > 1:
        report.summarise()
    options.profiling.save()
    if report.done < len(jobs):
        is_wrong_call = len(jobs) == 1 and isinstance(report.failures[0].error, UsageError)
        raise typer.Exit(2 if is_wrong_call else 1)


@contextmanager
def _workers(
    task: Task, source: str, options: BatchOptions, files: int
) -> Iterator[tuple[Callable[[Path], Any], Sequence[FileWorker]]]:
    """Starts the workers, and gives them with the function that reads a file for them."""
    choice, extras = options.model(source), Extras(options.profiling.is_wanted, options.profiling.checks)
    if options.ray is not None:
        from convolt.batch.actor import read_bytes
        from convolt.batch.cluster import cluster_workers

        with cluster_workers(options.ray, task, choice, extras) as workers:
            yield read_bytes, workers
        return
    names = [choice.device]
    if choice.device.strip().lower() == "all":
        names = [gpu.name for gpu in real_gpus()[:files]] or ["auto"]  # which says why it takes the CPU
    with opening_ahead(names[0]):
        yield task.read, [DeviceWorker(task, choice.on(name), extras, files) for name in names]


class _Report:
    """Prints outcomes in the inputs' order, whatever order they come in."""

    def __init__(self, display: Display, profiling: Profiling) -> None:
        self._display, self._profiling = display, profiling
        self._lock = threading.Lock()
        self._early: dict[int, Outcome] = {}
        self._next = self._untried = self.done = 0
        self.failures: list[Outcome] = []

    def notice(self, message: str) -> None:
        notify(message)

    def stepped(self, job: FileJob, done: int, total: int) -> None:
        with self._lock:
            self._display.stepped(job.source, done, total)

    def finished(self, outcome: Outcome) -> None:
        with self._lock:
            self.done += outcome.was_tried and outcome.error is None
            self._early[outcome.place] = outcome
            while self._next in self._early:
                self._print(self._early.pop(self._next))
                self._next += 1
            if outcome.was_tried:
                self._display.finished(outcome.job.source)

    def _print(self, outcome: Outcome) -> None:
        if not outcome.was_tried:
            self._untried += 1
        elif outcome.error:
            self.failures.append(outcome)
            notify(_explain(outcome))
        elif outcome.lines is not None:
            show(outcome.job.source, *outcome.lines)
        else:
            show(outcome.job.target)
        if outcome.verdict:
            notify(f"{outcome.job.source}: {outcome.verdict}")
        if outcome.profile:
            self._profiling.add(outcome.profile)

    def summarise(self) -> None:
        if self.failures or self._untried:
            untried = f", {self._untried} not tried as no device was left" if self._untried else ""
            failed = f", {len(self.failures)} failed:" if self.failures else ""
            notify(f"{self.done} of {self._next} done{untried}{failed}")
            for outcome in self.failures:
                notify(f"  {_explain(outcome)}")


def _explain(outcome: Outcome) -> str:
    source, reason = str(outcome.job.source), str(outcome.error)
    return reason if reason.startswith(f"cannot read {source}:") else f"{source}: {reason}"
