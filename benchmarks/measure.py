"""Measures the sections of docs/performance-tables.md on one device, and stores each as a JSON file.

A section that fails leaves what it had as a `.partial` file, and the others go on.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
import traceback
from datetime import UTC, datetime
from pathlib import Path

import stored
from sections import CPU_SECTIONS, GPU_SECTIONS, HOST_SECTIONS
from sections.run import Run, Section, in_new_process

from convolt.cores import thread_count
from convolt.errors import Error, UsageError
from convolt.harness.hardware import describe_device

_PRINTED = ("status", "reason", "time_us", "ratios", "peer_problems")


def measure(name: str, section: Section, run: Run, versions: dict[str, str], folder: Path) -> bool:
    """Measures and stores one section, and says whether it ran to its end with every result right."""
    kind = run.device.kind if run.device.kind in ("cpu", "software") else "gpu"
    kind = "host" if name in HOST_SECTIONS else kind
    result: stored.Stored = {
        "format": stored.FORMAT,
        "section": name,
        "kind": kind,
        "card": run.device.description,
        "driver": run.device.driver,
        "threads": thread_count(),
        "precision": run.precision,
        "versions": dict(versions),
        "command": f"python benchmarks/measure.py {name} -b {run.device.name} -o benchmarks/results",
        "date": datetime.now(UTC).date().isoformat(),
        "small": run.small,
        "rows": [],
    }
    partial, start = folder / f"{name}-{kind}.partial", time.perf_counter()
    try:
        for row in section(run, result):
            result["rows"].append(row)
            stored.write(partial, result)
            shown = {key: row[key] for key in _PRINTED if row.get(key)}
            print(f"{name}: {row['case']} {json.dumps(shown)}", flush=True)
    except Exception as error:
        if not isinstance(error, Error):
            traceback.print_exc()
        stored.write(partial, result | {"problem": str(error)})
        print(f"{name} failed: {error}", file=sys.stderr)
        return False
    result["seconds"] = round(time.perf_counter() - start, 1)
    stored.write(partial.with_suffix(".json"), result)
    partial.unlink(missing_ok=True)
    print(f"{name} took {result['seconds']} s", file=sys.stderr)
    return all(row["status"] == "ok" for row in result["rows"])


def measure_all(options: argparse.Namespace) -> bool:
    os.environ["CONVOLT_TUNING"] = "off"
    device, versions = in_new_process(describe_device, options.device)
    usual = CPU_SECTIONS if device.kind == "cpu" else GPU_SECTIONS
    sections = usual | HOST_SECTIONS
    if unknown := [name for name in options.sections if name not in sections]:
        raise UsageError(
            f"there is no section {unknown[0]!r} for {device.name}; choose {', '.join(sections)}"
        )
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {options.output}: {error.strerror}") from None
    run, own = (
        Run(device, options.ggml, options.small, options.jobs, options.released, options.graphs),
        {"convolt": versions["convolt"]},
    )
    names = dict.fromkeys(options.sections or usual)
    passed = [measure(name, sections[name], run, own, options.output) for name in names]
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    listed = f"all by default: {', '.join(GPU_SECTIONS)}; on the CPU, {', '.join(CPU_SECTIONS)}"
    listed += f"; only when named, {', '.join(HOST_SECTIONS)}"
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=listed)
    parser.add_argument("-b", "--device", default="auto")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--ggml", type=Path, metavar="FOLDER", help="of ggml's shared libraries")
    parser.add_argument("--released", type=Path, metavar="FOLDER", help="`src` of the released convolt")
    parser.add_argument("--graphs", type=Path, metavar="FOLDER", help="of graphs recorded from ggml")
    parser.add_argument("-j", "--jobs", type=int, metavar="N", help="networks that prepare at once")
    parser.add_argument("--small", action="store_true", help="cut-down sizes, to try this script")
    try:
        return 0 if measure_all(parser.parse_args()) else 1
    except Error as error:
        print(f"measure: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


if __name__ == "__main__":
    sys.exit(main())
