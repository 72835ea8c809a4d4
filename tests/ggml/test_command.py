"""`convolt ggml`: the program's streams, signals and status, the closing line, the report and `--env`."""

import json
import os
import signal
import subprocess
import sys

import pytest
from ggml.binding import Ggml, Layer
from ggml.running import (
    HOST_WORKER,
    PATIENCE,
    command_for,
    events,
    has_ended,
    on_linux,
    our_lines,
    wait_until,
)
from support.commands import run_command

pytestmark = on_linux

CONVOLT = [sys.executable, "-m", "convolt", "ggml"]
WITH_HOST_WORKER = ["env", f"CONVOLT_GGML_WORKER={HOST_WORKER}"]

# Prints each signal that it gets, and ends at SIGTERM. Its alarm ends a wait for a lost signal.
LISTENER = f"""
import os, signal
signal.alarm({2 * PATIENCE})
awaited = [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM]
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print(os.getpid(), flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGTERM:
    print(number.name, flush=True)
raise SystemExit(7)
"""


def convolt(*arguments, **options):
    return subprocess.run([*CONVOLT, *arguments], capture_output=True, text=True, timeout=PATIENCE, **options)


def test_streams_arguments_and_status_are_kept(tmp_path):
    with (tmp_path / "extra").open("w") as extra:
        script = f'cat; echo "$@"; echo said >&2; echo more >/dev/fd/{extra.fileno()}; exit 3'
        arguments = "--", "sh", "-c", script, "sh", "-b", "--help", "--", "a b"
        done = convolt(*arguments, input="given\n", pass_fds=[extra.fileno()])
    assert (done.returncode, done.stdout) == (3, "given\n-b --help -- a b\n")
    assert (tmp_path / "extra").read_text() == "more\n"
    said, closing = done.stderr.splitlines()[-2:]
    assert said == "said"
    assert "never loaded the plugin" in closing
    assert "BUILD_SHARED_LIBS=ON" in closing


@pytest.mark.parametrize("number", ["SIGPIPE", "SIGKILL", "SIGINT"])
def test_a_programs_fatal_signal_is_ours(number):
    assert convolt("sh", "-c", f"kill -{number[3:]} $$").returncode == -signal.Signals[number]


def test_an_ignored_signal_stays_ignored():
    command = ["nohup", *CONVOLT, "sh", "-c", "kill -HUP $$; exit 5"]
    assert subprocess.run(command, capture_output=True, timeout=PATIENCE).returncode == 5


def test_a_signal_that_comes_as_the_program_starts_is_passed_on():
    slowed = """
import subprocess, time
start = subprocess.Popen.__init__
subprocess.Popen.__init__ = lambda *arguments, **options: (start(*arguments, **options), time.sleep(0.5))[0]
from convolt.cli.main import main
main()
"""
    command = [sys.executable, "-c", slowed, "ggml", "-b", "cpu", "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        launcher.stdout.readline()
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 7


def test_signals_arrive_once_from_the_terminal_and_from_kill():
    keyboard, terminal = os.openpty()
    command = [*CONVOLT, sys.executable, "-c", LISTENER]
    in_session = ["setsid", "--ctty", *command]
    with subprocess.Popen(in_session, stdin=terminal, stdout=subprocess.PIPE, text=True) as launcher:
        launcher.stdout.readline()
        os.write(keyboard, b"\x03")
        assert launcher.stdout.readline() == "SIGINT\n"
        for number in signal.SIGUSR1, signal.SIGINT, signal.SIGHUP:
            launcher.send_signal(number)
            assert launcher.stdout.readline() == f"{number.name}\n"
        for number in signal.SIGSTOP, signal.SIGCONT:  # as Ctrl-Z and `fg`
            os.killpg(launcher.pid, number)
        launcher.terminate()
        assert (launcher.stdout.read(), launcher.wait()) == ("", 7)
    os.close(keyboard)
    os.close(terminal)


def test_killing_the_command_kills_the_program(tmp_path):
    command, environment = [*CONVOLT, sys.executable, "-c", LISTENER], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as launcher:
        program = int(launcher.stdout.readline())
        launcher.kill()
    wait_until(lambda: has_ended(program))


def computes_twice():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    layer.check()
    layer.compute()


def computes_with_a_child_and_is_killed():
    computes_twice()
    subprocess.run(command_for(computes_twice), check=True)
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_report_sums_every_process_however_it_ended(program_environment, tmp_path):
    options = "--report", tmp_path / "r.json", "-b", "CPU", "--precision", "F32", "--max-memory", "1K"
    program = command_for(computes_with_a_child_and_is_killed)
    done = convolt(*options, "--no-fallback", "--", *WITH_HOST_WORKER, *program, env=program_environment)
    assert done.returncode == -signal.SIGKILL
    report = json.loads((tmp_path / "r.json").read_text())
    expected = {"format": 1, "graphs": 4, "declines": {"a test": 4}, "failures": [], "is_complete": True}
    assert report.items() >= expected.items()
    (line,) = our_lines(done.stderr)
    assert line.startswith("4 graphs: ")
    opened = events("open", program_environment["WORKER_LOG"])
    assert "device='cpu', precision='f32', max_memory=1024, fallback=False" in opened[0]["settings"]


def test_the_report_names_a_failure(program_environment, tmp_path):
    arguments = "--report", tmp_path / "r.json", *WITH_HOST_WORKER, *command_for(computes_twice)
    done = convolt(*arguments, env=program_environment | {"FAULT": "killed"})
    report = json.loads((tmp_path / "r.json").read_text())
    cause, closing = our_lines(done.stderr)
    assert (report["failures"], report["is_complete"]) == ([cause], False)
    assert "left no report" in closing


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ((), 2, "takes a program"),
        (("--env", "true"), 2, "takes a program"),
        (("--env", "--report", "r.json"), 2, "--report"),
        (("-b", "abacus", "true"), 2, "no device 'abacus'"),
        (("--precision", "f8", "true"), 2, "'f8'"),
        (("--max-memory", "lots", "true"), 2, "'lots'"),
        (("--report", "/missing/r.json", "true"), 1, "cannot write /missing/r.json"),
        (("/missing/program",), 127, "cannot run /missing/program"),
        (("/",), 126, "cannot run /"),
    ],
)
def test_a_wrong_call_is_one_line(capsys, arguments, status, words):
    code, out, err = run_command(capsys, "ggml", *arguments)
    assert (code, out) == (status, "")
    assert words in err.splitlines()[-1]
