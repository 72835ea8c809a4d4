"""`convolt ggml`."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from convolt.atomic import atomic_file
from convolt.cli.options import DeviceOption, MaxMemoryOption, PrecisionOption
from convolt.cli.terminal import notify, show
from convolt.errors import FileError, UsageError
from convolt.frontends.ggml.launcher.environment import plugin_variables
from convolt.frontends.ggml.launcher.reports import closing_line, gather_report
from convolt.frontends.ggml.launcher.supervision import exit_like, run_program
from convolt.frontends.ggml.settings import REPORTS_VARIABLE, BackendSettings
from convolt.runtime.devices import canonical_name
from convolt.runtime.program import precision_named
from convolt.runtime.sizes import memory_limit

_CANNOT_RUN, _NOT_FOUND = 126, 127  # as a shell has them

CommandArgument = Annotated[
    list[str] | None, typer.Argument(metavar="-- PROGRAM [ARGS]...", help="A program that is built on ggml.")
]
NoFallbackOption = Annotated[
    bool, typer.Option("--no-fallback", help="Decline what the device cannot run, and use no CPU for it.")
]
ReportOption = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.json", help="Save what ran where, and why.", readable=False),
]
EnvOption = Annotated[
    bool, typer.Option("--env", help="Print the environment variables for a launcher of your own.")
]


def ggml(
    command: CommandArgument = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
    max_memory: MaxMemoryOption = None,
    no_fallback: NoFallbackOption = False,
    report_path: ReportOption = None,
    env: EnvOption = False,
) -> None:
    """Run stable-diffusion.cpp, llama.cpp or whisper.cpp, unmodified, with convolt as its backend."""
    if env == bool(command):
        raise UsageError("ggml takes a program, as in `convolt ggml -- sd-cli ...`, or else --env")
    if env and report_path:
        raise UsageError("--report needs a program to report on, so it does not go with --env")
    settings = BackendSettings(
        canonical_name(device),
        precision and precision_named(precision),
        memory_limit(max_memory),
        not no_fallback,
    )
    if command:
        _run(command, settings, report_path)
    else:
        show(*(f"{name}={value}" for name, value in plugin_variables(settings).items()))


def _run(command: list[str], settings: BackendSettings, report_path: Path | None) -> None:
    if report_path and (report_path.is_dir() or not os.access(report_path.parent, os.W_OK)):
        raise FileError(f"cannot write {report_path}")  # before the program's work, and not after
    variables = plugin_variables(settings, command[0])
    with tempfile.TemporaryDirectory(prefix="convolt-ggml-", ignore_cleanup_errors=True) as folder:
        try:
            status = run_program(command, os.environ | variables | {REPORTS_VARIABLE: folder})
        except OSError as error:
            notify(f"cannot run {command[0]}: {error.strerror}")
            raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN) from None
        report = gather_report(Path(folder))
    if report_path:
        try:
            with atomic_file(report_path) as file:
                file.write(json.dumps(report, indent=2).encode() + b"\n")
        except FileError as error:
            notify(str(error))
            status = status or 1
    with suppress(OSError):  # a closed stderr must not change the status
        notify(closing_line(report))
    exit_like(status)
