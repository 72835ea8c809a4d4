"""Prints a record for each case, as ggml's CSV or SQL, or as our JSON lines."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.reports.base import Report
from convolt.harness.ggml_cases.results import Result
from convolt.harness.reporting import JSON_FORMAT, one_line

_SQL_TYPES = {
    "test_time": "TEXT",
    "build_commit": "TEXT",
    "backend_name": "TEXT",
    "op_name": "TEXT",
    "op_params": "TEXT",
    "test_mode": "TEXT",
    "supported": "INTEGER",
    "passed": "INTEGER",
    "error_message": "TEXT",
    "time_us": "REAL",
    "flops": "REAL",
    "bandwidth_gb_s": "REAL",
    "memory_kb": "INTEGER",
    "n_runs": "INTEGER",
    "device_description": "TEXT",
    "backend_reg_name": "TEXT",
}
_CSV_COLUMNS = (
    "backend_name",
    "op_name",
    "op_params",
    "test_mode",
    "supported",
    "error_message",
    "backend_reg_name",
)
_MESSAGES = {"ok": "", "unsupported": "not supported", "fail": "test failed", "crashed": "crashed"}


class _GgmlRecords(Report):
    def record(self, case: Case, result: Result) -> dict[str, str | float]:
        answer = {"ok": "yes", "unsupported": "no"} if self.mode == "support" else {}
        microseconds, _, runs = result.timing or (0.0, 0.0, 0)
        per_second = 1e6 / microseconds if microseconds else 0.0
        nbytes = case.nbytes if result.timing and not case.flops else 0
        return {
            "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "build_commit": next(iter(self.sweep.versions.values())),
            "backend_name": self.device.name,
            "op_name": case.op,
            "op_params": case.parameters,
            "test_mode": self.mode,
            "supported": int(result.status == "ok" if answer else result.status != "unsupported"),
            "passed": int(result.status == "ok"),
            "error_message": (_MESSAGES | answer)[result.status],
            "time_us": microseconds,
            "flops": case.flops * per_second,
            "bandwidth_gb_s": nbytes * per_second / 2**30,
            "memory_kb": nbytes >> 10,
            "n_runs": runs,
            "device_description": self.device.description,
            "backend_reg_name": self.device.name.rstrip(":0123456789") if answer else "",
        }


class CsvReport(_GgmlRecords):
    def opening(self) -> Iterator[str]:
        yield _csv_line(_CSV_COLUMNS)

    def case(self, case: Case, result: Result) -> Iterator[str]:
        record = self.record(case, result)
        yield _csv_line(str(record[column]) for column in _CSV_COLUMNS)


def _csv_line(cells: Iterable[str]) -> str:
    # A spreadsheet would run a cell that starts like a formula.
    texts = ("'" * text.startswith(("=", "+", "-", "@")) + text for text in map(one_line, cells))
    return ",".join('"' + text.replace('"', '""') + '"' for text in texts)


class SqlReport(_GgmlRecords):
    def opening(self) -> Iterator[str]:
        columns = ",\n".join(f"  {name} {kind}" for name, kind in _SQL_TYPES.items())
        yield f"CREATE TABLE IF NOT EXISTS test_backend_ops (\n{columns}\n);\n"

    def case(self, case: Case, result: Result) -> Iterator[str]:
        record = self.record(case, result)
        values = ("'" + one_line(str(value)).replace("'", "''") + "'" for value in record.values())
        yield f"INSERT INTO test_backend_ops ({', '.join(record)}) VALUES ({', '.join(values)});"


class JsonReport(Report):
    def case(self, case: Case, result: Result) -> Iterator[str]:
        record: dict[str, object] = {
            "format": JSON_FORMAT,
            "mode": self.mode,
            "device": self.device.name,
            "case": str(case),
            "status": result.status,
            "reason": result.reason,
            "kernel": result.kernel,
            "precision": self.precision,
        }
        if self.mode != "support":
            record |= {"seed": self.sweep.settings.seed, "nmse": result.nmse}
        if self.mode == "perf":
            timed = {name: peer.timing for name, peer in result.peers.items() if peer.timing}
            record |= zip(("time_us", "spread_us", "runs"), result.timing or (None,) * 3, strict=True)
            record["peers"] = {name: timing.microseconds for name, timing in timed.items()}
            record["peer_spread_us"] = {name: timing.spread for name, timing in timed.items()}
            record["peer_kernels"] = {name: peer.kernel for name, peer in result.peers.items() if peer.kernel}
            record["peer_problems"] = {
                name: f"{peer.status}: {peer.reason}"
                for name, peer in result.peers.items()
                if not peer.timing
            }
        record |= {"description": self.device.description, "versions": self.sweep.versions}
        yield json.dumps(record, allow_nan=False)
