"""The commands `test`, `perf`, `support` and `compare`. The harness is imported only when one runs."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NoReturn

import typer

from convolt.errors import UsageError
from convolt.runtime.program import precision_named

if TYPE_CHECKING:
    from convolt.harness.ggml_cases.results import Mode


class Format(StrEnum):
    console = "console"
    csv = "csv"
    sql = "sql"
    json = "json"


Device = Annotated[
    str,
    typer.Option("-b", "--device", help="auto, cpu, vulkan[:N], metal[:N], or ggml's own as ggml:Vulkan0."),
]
Ops = Annotated[
    str | None, typer.Option("-o", "--ops", help="Op names or whole case strings, between commas.")
]
Pattern = Annotated[
    str | None,
    typer.Option("-p", "--params", help="A regex that a case's parameters, or a network's name, must match."),
]
Listing = Annotated[
    Path | None, typer.Option("--cases", help="A list of cases or a pasted log; - is standard input.")
]
Output = Annotated[Format, typer.Option("--output", help="How to print the results.")]
Precision = Annotated[str | None, typer.Option("--precision", metavar="f16|f32", help="Only this precision.")]
Seed = Annotated[int, typer.Option("--seed", min=0, help="Of the random operands.")]
Ggml = Annotated[Path | None, typer.Option("--ggml", help="The folder of ggml's shared libraries.")]
Workers = Annotated[
    int | None,
    typer.Option("-j", "--jobs", min=1, max=256, help="Worker processes; by default from the cores."),
]
Timeout = Annotated[
    float, typer.Option("--timeout", min=0.1, max=1e6, help="Seconds before a case counts as hung.")
]
Dump = Annotated[Path | None, typer.Option("--dump", help="A folder for the arrays of each failing case.")]


class _Choice(NamedTuple):
    """The options by which `test`, `perf` and `support` choose their device and their cases."""

    device: str
    ops: str | None
    pattern: str | None
    listing: Path | None
    precision: str | None
    ggml: Path | None


def test(
    device: Device = "auto",
    ops: Ops = None,
    pattern: Pattern = None,
    listing: Listing = None,
    output: Output = Format.console,
    precision: Precision = None,
    seed: Seed = 0,
    ggml: Ggml = None,
    workers: Workers = None,
    timeout: Timeout = 300,
    dump: Dump = None,
) -> None:
    """Check ops against a float64 reference."""
    choice = _Choice(device, ops, pattern, listing, precision, ggml)
    _run("test", choice, output, seed=seed, workers=workers, timeout=timeout, dump=dump)


def perf(
    device: Device = "auto",
    ops: Ops = None,
    pattern: Pattern = None,
    listing: Listing = None,
    output: Output = Format.console,
    precision: Precision = None,
    seed: Seed = 0,
    ggml: Ggml = None,
    vs: Annotated[str, typer.Option("--vs", help="Peers to time on the same hardware: ggml,torch.")] = "",
    timeout: Timeout = 300,
    dump: Dump = None,
    models: Annotated[bool, typer.Option("--models", help="Time whole networks, not ops.")] = False,
    small: Annotated[bool, typer.Option("--small", help="With --models: cut the networks down.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="With --models: print each node's time, on stderr.")
    ] = False,
    traces: Annotated[
        Path | None,
        typer.Option("--trace", help="With --models: a folder for each network's Perfetto trace."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("-j", "--jobs", min=1, max=256, help="With --models: how many prepare at once."),
    ] = None,
) -> None:
    """Time ops or whole networks, after checking their results. Runs at f16 where there are matrix units."""
    peers = list(dict.fromkeys(vs.lower().replace(",", " ").split()))
    if not set(peers) <= {"ggml", "torch"}:
        raise UsageError(f"--vs takes ggml, torch or both, not {vs!r}")
    if models:
        from convolt.harness.networks.catalogue import select_networks
        from convolt.harness.networks.run import NetworkSettings, run

        for_ops = {"-o": ops, "--cases": listing, "--seed": seed, "--ggml": ggml, "--dump": dump}
        for_ops |= {"--vs ggml": "ggml" in peers, "-b ggml": device.lower().startswith("ggml")}
        _refuse(for_ops | {f"--output {output}": output in ("csv", "sql")}, "is for ops, not for --models")
        chosen = None if precision is None else precision_named(precision)
        settings = NetworkSettings(device, chosen, small, bool(peers), profile, traces, jobs, timeout)
        raise typer.Exit(run(settings, select_networks(pattern), output))
    _refuse({"--small": small, "--profile": profile, "--trace": traces, "-j": jobs}, "needs --models")
    choice = _Choice(device, ops, pattern, listing, precision, ggml)
    _run("perf", choice, output, seed=seed, peers=peers, timeout=timeout, dump=dump)


def support(
    device: Device = "auto",
    ops: Ops = None,
    pattern: Pattern = None,
    listing: Listing = None,
    output: Output = Format.console,
    precision: Precision = None,
    seed: Annotated[int, typer.Option("--seed", min=0, hidden=True)] = 0,  # so that one line suits all modes
    ggml: Ggml = None,
    matrix: Annotated[
        bool, typer.Option("--matrix", help="Print a Markdown table of types against ops.")
    ] = False,
) -> None:
    """Say which cases a device accepts, and why not. Runs nothing."""
    if matrix and output is not Format.console:
        raise UsageError(f"--matrix and --output {output} do not combine")
    choice = _Choice(device, ops, pattern, listing, precision, ggml)
    _run("support", choice, "matrix" if matrix else output, seed=seed)


def compare(
    before: Path,
    after: Path,
    threshold: Annotated[
        float, typer.Option("--threshold", min=0, max=1e6, help="The slowdown, in percent, that is let pass.")
    ] = 5,
) -> None:
    """Compare two perf runs: our JSON or console lines, or logs of ggml's test-backend-ops."""
    from convolt.harness.ggml_cases.compare import compare_runs, read_run

    lines, regressions = compare_runs(read_run(before), read_run(after), threshold / 100)
    print("\n".join(lines))
    raise typer.Exit(1 if regressions else 0)


def _refuse(options: Mapping[str, object], why: str) -> None:
    for option, given in options.items():
        if given:
            raise UsageError(f"{option} {why}")


def _run(mode: Mode, choice: _Choice, output: str, **options: Any) -> NoReturn:
    from convolt.harness.ggml_cases.engines.base import EngineTarget
    from convolt.harness.ggml_cases.run import run
    from convolt.harness.ggml_cases.selection import select_cases
    from convolt.harness.ggml_cases.sweep import SweepSettings

    target = EngineTarget("convolt", choice.device, choice.ggml)
    library, _, name = choice.device.partition(":")
    if library.lower() == "ggml":
        if not name:
            raise UsageError("name one of ggml's devices, as in -b ggml:CPU or -b ggml:Vulkan0")
        if choice.precision or options.get("peers"):
            raise UsageError("--precision and --vs are for convolt's devices, not for ggml's")
        target = EngineTarget("ggml", name, choice.ggml)
    precision = None if choice.precision is None else precision_named(choice.precision)
    cases = select_cases(choice.ops, choice.pattern, choice.listing, timed=mode == "perf")
    raise typer.Exit(run(SweepSettings(mode, target, precision, **options), cases, output))
