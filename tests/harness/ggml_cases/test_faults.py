"""The harness cannot pass by accident."""

import csv
import json
import sqlite3

import numpy as np
import pytest
from harness.ggml_cases.faulty import DecliningDevice, Fault, FaultyDevice, MatrixDevice

from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.jobs import CaseJob
from convolt.harness.ggml_cases.run import run
from convolt.harness.ggml_cases.sweep import CaseSweep, SweepSettings

FAULTY = EngineTarget("convolt", FaultyDevice)
MIXED = [fault.case for fault in (Fault.NONE, Fault.WRONG_VALUE, Fault.DECLINES, Fault.BUG)]


@pytest.fixture(scope="module")
def swept():
    """One sweep, with a sound case after every fault."""
    cases = [case for fault in Fault for case in (fault.case, Fault.NONE.case)]
    with CaseSweep(SweepSettings("test", FAULTY, seed=7, workers=1, timeout=3), cases) as sweep:
        outcomes = list(sweep.results())
    assert [case for case, _ in outcomes] == cases
    return [result for _, result in outcomes]


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        (Fault.NONE, "ok", ""),
        (Fault.SEGFAULT, "crashed", "killed by SIGSEGV (seed 7)"),
        (Fault.HANG, "crashed", "no answer in 3 s"),
        (Fault.EXIT, "crashed", "exited with status 0: assertion failed"),
        (Fault.NAN, "fail", "NaN (computed, or never written) at [7, 0, 2, 1]"),
        (Fault.WRONG_VALUE, "fail", "worst at [7, 0, 2, 1]"),
        (Fault.WRITE_PAST_END, "fail", "stray write at byte 1536 of a 1536-byte output"),
        (Fault.WRITE_BEFORE_START, "fail", "stray write at byte -4"),
        (Fault.WRITE_TO_INPUT, "fail", "input 0 was written to"),
        (Fault.NO_WRITE, "fail", "never written) at [0, 0, 0, 0]"),
        (Fault.WRONG_AT_F16, "fail", "(f16, seed 7)"),
        (Fault.DECLINES, "unsupported", "not today"),
        (Fault.DECLINES_AT_F16, "unsupported", "not today"),
        (Fault.DECLINES_TOO_LATE, "crashed", "no pipeline after all"),
        (Fault.DEVICE_LOST, "crashed", "the device was lost"),
        (Fault.BUG, "crashed", "KeyError: 'pipeline' (faulty.py:"),
        (Fault.CHATTER, "ok", ""),
    ],
    ids=lambda value: value.name if isinstance(value, Fault) else "",
)
def test_a_fault_is_caught_and_the_sweep_goes_on(swept, fault, status, reason):
    result, following = swept[2 * list(Fault).index(fault) :][:2]
    assert result.status == status
    assert reason in result.reason
    assert following.status == "ok"


def test_several_workers_report_in_order():
    faults = [Fault.SEGFAULT, Fault.NONE, Fault.NAN, Fault.DECLINES]
    cases = [fault.case for fault in faults] * 10
    cases[4::4] = [Fault.NONE.case] * 9
    with CaseSweep(SweepSettings("test", FAULTY, workers=3), cases) as sweep:
        statuses = [result.status for _, result in sweep.results()]
    assert statuses == ["crashed", "ok", "fail", "unsupported"] + ["ok", "ok", "fail", "unsupported"] * 9


def test_outcomes_are_counted_apart(capsys):
    assert run(SweepSettings("test", FAULTY), MIXED) == 1
    lines = capsys.readouterr().out.splitlines()
    assert f"  {MIXED[0]}: OK" in lines
    assert f"  {MIXED[2]}: not supported [cpu]" in lines
    assert sum(line.startswith("[CONV_2D] ") and line.endswith(": FAIL") for line in lines) == 2
    assert lines[-9:] == [
        "  1/3 tests passed",
        "  1 passed, 1 failed, 1 unsupported, 1 crashed",
        "",
        "Failing tests:",
        f"  {MIXED[1]}",
        f"  {MIXED[3]}",
        "  Backend cpu: FAIL",
        "0/1 backends passed",
        "FAIL",
    ]


def test_csv(capsys):
    run(SweepSettings("test", FAULTY), MIXED, "csv")
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [f"{row['op_name']}({row['op_params']})" for row in rows] == list(map(str, MIXED))
    assert [(row["supported"], row["error_message"]) for row in rows] == [
        ("1", ""),
        ("1", "test failed"),
        ("0", "not supported"),
        ("1", "crashed"),
    ]


def test_sql_loads_and_keeps_text_as_text(capsys):
    run(SweepSettings("perf", FAULTY), MIXED, "sql")
    database = sqlite3.connect(":memory:")
    database.executescript(capsys.readouterr().out)
    rows = database.execute("SELECT passed, time_us > 0, device_description FROM test_backend_ops").fetchall()
    database.close()
    assert [row[:2] for row in rows] == [(1, 1), (0, 0), (0, 0), (0, 0)]
    assert rows[0][2] == "O'Brien's \"GPU\"'); DROP TABLE test_backend_ops; --"


def test_perf_reports_no_time_for_a_wrong_result(capsys):
    assert run(SweepSettings("perf", FAULTY), [Fault.WRONG_VALUE.case], "json") == 1
    record = json.loads(capsys.readouterr().out)
    assert (record["status"], record["time_us"]) == ("fail", None)


def test_a_device_that_declines_everything_does_not_pass(capsys):
    empty = parse(
        "IM2COL_3D(type_input=f32,type_kernel=f32,dst_type=f32,ne_input=[9,9,9,3],ne_kernel=[3,3,3,3],IC=3,v=1)"
    )
    assert run(SweepSettings("test", EngineTarget("convolt", DecliningDevice)), [Fault.NONE.case, empty]) == 2
    assert capsys.readouterr().out.endswith("FAIL\n")


def test_perf_takes_f16_where_there_are_matrix_units():
    for asked, expected in (None, "f16"), ("f32", "f32"):
        with CaseSweep(SweepSettings("perf", EngineTarget("convolt", MatrixDevice), asked), MIXED) as sweep:
            assert list(sweep.precisions) == [expected]


def test_dump_saves_a_failing_case_alone(tmp_path, capsys):
    run(SweepSettings("test", FAULTY, "f32", dump=tmp_path / "new"), MIXED)
    (path,) = (tmp_path / "new").iterdir()
    assert str(path) in capsys.readouterr().out
    with np.load(path) as saved:
        assert set(saved) == {"case", "actual", "expected", "kernel", "input"}
        assert saved["case"] == str(MIXED[1])
        assert np.argwhere(abs(saved["actual"] - saved["expected"]) > 0.1).tolist() == [[1, 2, 0, 7]]


@pytest.mark.parametrize(
    "text",
    [
        "CONV_2D(ne_input=[60000,60000,8,1],ne_kernel=[1,1,8,8])",
        "CONV_2D(ne_input=[1,1,1,1],ne_kernel=[1,1,1,1],stride0=99999,stride1=99999,padding0=99999,padding1=99999)",
        "GET_ROWS(type=f32,n=1000000,m=1000000,r=1)",
    ],
)
def test_a_case_too_large_to_hold_is_declined(text):
    result = CaseJob(EngineTarget("convolt", "cpu"), ["f32"]).test(parse(text))
    assert result.status == "unsupported"
    assert "the harness holds at most" in result.reason
