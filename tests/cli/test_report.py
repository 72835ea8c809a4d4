"""`convolt report`."""

import re

import pytest
from typer.testing import CliRunner

from convolt import DeviceError
from convolt.cli.main import app
from convolt.harness.ggml_cases.results import Result
from convolt.harness.ggml_cases.sweep import CaseSweep


def report(*arguments):
    return CliRunner().invoke(app, ["report", *arguments], catch_exceptions=False)


def test_it_has_the_system_the_devices_a_sweep_and_timings():
    done = report("-b", "CPU")
    assert done.exit_code == 0, done.output
    assert re.search(r"Python 3\.\d+.*\n.*numpy \d", done.stdout)
    assert re.search(r"^cpu +\S.*\(cpu, ", done.stdout, re.MULTILINE)
    assert re.search(r"test on cpu\n  \d\d ok at f32 and f16\n", done.stdout)
    assert len(re.findall(r"\)\n +\d+\.\d us, \w+", done.stdout)) == 4


def test_a_failing_case_is_printed_and_nothing_is_timed(monkeypatch):
    monkeypatch.setattr(CaseSweep, "_result", lambda *_: Result("fail", "NMSE 0.5", "some_kernel"))
    done = report("-b", "cpu")
    assert done.exit_code == 1
    assert re.search(r"  CONV_2D\(.*\)\n    fail: NMSE 0.5 some_kernel\n", done.stdout)
    assert "perf on" not in done.stdout


def test_a_device_that_does_not_open_is_part_of_the_report(monkeypatch):
    def refuse(sweep):
        raise DeviceError("it failed its self-check")

    monkeypatch.setattr(CaseSweep, "_open", refuse)
    done = report("-b", "cpu")
    assert done.exit_code == 1
    assert "test on cpu\n  it failed its self-check\n" in done.stdout


def test_an_unknown_device_is_a_wrong_call():
    with pytest.raises(ValueError, match="there is no device 'tpu'"):
        report("-b", "tpu")
