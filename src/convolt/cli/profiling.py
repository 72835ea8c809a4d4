"""The options `--profile`, `--trace` and `--check`, and what they print and save."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from convolt.batch.targets import prepare_target
from convolt.cli.option_groups import OptionGroup
from convolt.cli.terminal import notify
from convolt.errors import UsageError
from convolt.runtime.inspection.check import Check
from convolt.runtime.inspection.profile import Profile


@dataclass
class Profiling(OptionGroup):
    prints: Annotated[
        bool, typer.Option("--profile", help="Print each node's kernel and time, on stderr.")
    ] = False
    trace: Annotated[
        Path | None,
        typer.Option(
            "--trace", metavar="FILE", help="Save those times as JSON for Perfetto.", readable=False
        ),
    ] = None
    checks: Annotated[
        bool, typer.Option("--check", help="Compare each node with the CPU, and name the first that departs.")
    ] = False
    _total: Profile | None = field(default=None, init=False)

    @property
    def is_wanted(self) -> bool:
        return self.prints or self.trace is not None

    def prepare(self, sources: Sequence[Path]) -> None:
        if self.trace is not None:
            # The ending also keeps it from replacing a result, or a photo that was meant as an input.
            if self.trace.suffix.lower() != ".json":
                raise UsageError(f"a trace is a .json file, not {self.trace}")
            prepare_target(self.trace, sources)

    @contextmanager
    def checking(self, device: str) -> Iterator[None]:
        """Applies `--check` to the calls in the block. Commands with workers leave this to them."""
        if not self.checks:
            yield
            return
        check = Check(device)
        with check.watching():
            yield
        notify(check.verdict())

    def add(self, profile: Profile) -> None:
        if self.prints:
            sys.stderr.write(f"{profile}\n")
        if self.trace is not None:
            self._total = profile if self._total is None else self._total + profile

    def save(self) -> None:
        if self.trace is not None and self._total is not None:
            self._total.write_trace(self.trace)
