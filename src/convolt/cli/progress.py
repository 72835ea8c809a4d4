"""Shows progress on stderr: as bars on a terminal, and anywhere else as a plain line now and then."""

from __future__ import annotations

import sys
import time
from collections.abc import Container
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from convolt.cli.terminal import notify, printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

LINE_SECONDS = 10


class Display:
    """Shows how many files are done, and how many steps of those in hand. One thread at a time may call."""

    def __init__(self, files: int, step_name: str, clips: Container[Path] = ()) -> None:
        """The steps of the files in `clips` are frames, and are shown with their speed."""
        self._files, self._step_name, self._clips = files, step_name, clips
        self._first_frames: dict[Path, tuple[int, float]] = {}  # how many were done at first, and when
        self._done = 0
        self._steps: dict[Path, tuple[int, int]] = {}
        self._last_line = time.monotonic()
        self._bars: Progress | None = None
        self._rows: dict[Path | None, TaskID] = {}
        self._is_closed = False

    def stepped(self, path: Path, done: int, total: int) -> None:
        """Shows a file's progress. A `total` of 0 is unknown."""
        if done and path in self._clips:
            self._first_frames.setdefault(path, (done, time.monotonic()))  # the first waits for the compiler
        self._steps[path] = done, total
        self._refresh()

    def finished(self, path: Path) -> None:
        self._done += 1
        self._steps.pop(path, None)
        if self._bars and path in self._rows:
            self._bars.remove_task(self._rows.pop(path))
        self._refresh()

    def close(self) -> None:
        self._is_closed = True
        if self._bars:
            self._bars.stop()

    def _refresh(self) -> None:
        counts: dict[Path | None, tuple[int, int]] = (
            {None: (self._done, self._files)} if self._files > 1 else {}
        )
        counts.update(self._steps.items())
        if self._is_closed or not counts:
            return
        if self._bars or sys.stderr.isatty():
            self._bars = self._bars or _start_bars()
            for path, (done, total) in counts.items():
                if path not in self._rows:
                    name = printable(path.name) if path else ""
                    self._rows[path] = self._bars.add_task(name, total=total or None, unit="")
                speed = self._speed(path, done)
                unit = self._unit(path) + (f", {speed:.1f} a second" if speed else "")
                self._bars.update(self._rows[path], completed=done, total=total or None, unit=unit)
        elif time.monotonic() - self._last_line >= LINE_SECONDS:
            self._last_line = time.monotonic()
            notify(", ".join(self._in_words(path, *count) for path, count in counts.items()))

    def _in_words(self, path: Path | None, done: int, total: int) -> str:
        words = f"{done}/{total or '?'} {self._unit(path)}" + (f" of {path.name}" if path else "")
        if not (speed := self._speed(path, done)):
            return words
        left = f", {timedelta(seconds=round((total - done) / speed))} left" if total else ""
        return f"{words} ({speed:.1f} a second{left})"

    def _unit(self, path: Path | None) -> str:
        return "files" if path is None else "frames" if path in self._clips else self._step_name

    def _speed(self, path: Path | None, done: int) -> float:
        """Gives a clip's frames a second, or 0 if there is no telling."""
        if path is None or path not in self._first_frames:
            return 0
        first, start = self._first_frames[path]
        return (done - first) / max(time.monotonic() - start, 1e-3)


def _start_bars() -> Progress:
    from rich import console, progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[unit]}"),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # above the bars; a pipe keeps its results
    )
    bars.start()
    return bars
