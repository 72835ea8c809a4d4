"""Runs a test's function as a ggml program, in a process of its own."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
HOST_WORKER = Path(__file__).with_name("host_worker.py")
PATIENCE = 60  # seconds; only a failing test waits that long

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs conda-forge's ggml")


def tool_folder(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def command_for(function):
    module = f"ggml.{Path(function.__code__.co_filename).stem}"
    code = f"import sys; sys.path.insert(0, {str(TESTS)!r}); from {module} import {function.__name__} as main"
    return [sys.executable, "-c", f"{code}; main()"]


def events(kind, log=None):
    """What the host worker has logged."""
    path = Path(log or os.environ["WORKER_LOG"])
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def our_lines(stderr):
    return [line.removeprefix("convolt: ") for line in stderr.splitlines() if line.startswith("convolt: ")]
