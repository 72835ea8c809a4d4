"""Shows progress on stderr: as bars on a terminal, and anywhere else as a plain line now and then."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from convolt.cli.terminal import notify, printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

LINE_SECONDS = 10


class Display:
    """Shows how many files are done, and how many steps of those in hand. One thread at a time may call."""

    def __init__(self, files: int, step_name: str) -> None:
        self._files, self._step_name = files, step_name
        self._done = 0
        self._steps: dict[Path, tuple[int, int]] = {}
        self._last_line = time.monotonic()
        self._bars: Progress | None = None
        self._rows: dict[Path | None, TaskID] = {}
        self._is_closed = False

    def stepped(self, path: Path, done: int, total: int) -> None:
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
                    name, unit = (printable(path.name), self._step_name) if path else ("", "files")
                    self._rows[path] = self._bars.add_task(name, total=total, unit=unit)
                self._bars.update(self._rows[path], completed=done, total=total)
        elif time.monotonic() - self._last_line >= LINE_SECONDS:
            self._last_line = time.monotonic()
            parts = (
                f"{done}/{total} {f'{self._step_name} of {path.name}' if path else 'files'}"
                for path, (done, total) in counts.items()
            )
            notify(", ".join(parts))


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
