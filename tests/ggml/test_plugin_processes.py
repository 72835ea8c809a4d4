"""The worker's life and death, and programs with threads and children."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ggml.binding import CPU_DEVICE, Ggml, Layer
from ggml.running import command_for, events, has_ended, on_linux, wait_until

pytestmark = on_linux


def fails_after_one_compute():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in a C program
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    layer.check()
    for _ in range(2):
        assert layer.compute() < 0
        assert np.isnan(ggml.get(layer.y)).all()
    np.testing.assert_array_equal(ggml.get(layer.weights), layer.matrix.ravel())
    ggml.backend_buffer_free(layer.weights_buffer)
    assert Layer(ggml, layer.backend, 512).compute() < 0


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("killed", "the worker ended (exit status 137)"),
        ("lost", "the device was lost"),
        ("full", "the device is full"),
        ("bug", "IndexError"),
    ],
)
def test_a_fault_is_a_failed_status_and_one_line(run_as_program, fault, words):
    (line,) = run_as_program(fails_after_one_compute, FAULT=fault)
    assert words in line


def loses_its_worker_between_computes():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    layer.check()
    worker = events("open")[0]["pid"]
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: has_ended(worker))
    assert Layer(ggml, layer.backend, 512).compute() < 0


def test_an_idle_worker_that_dies_is_noticed(run_as_program):
    (line,) = run_as_program(loses_its_worker_between_computes)
    assert "exit status 137" in line


def fails_at_once():
    ggml = Ggml()
    assert Layer(ggml, ggml.convolt()).compute() < 0


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CONVOLT_GGML_PYTHON": "/missing/python"}, "/missing/python"),
        ({"CONVOLT_GGML_PYTHON": None}, "convolt ggml --env"),
        ({"CONVOLT_GGML_MAX_MEMORY": "lots"}, "'lots'"),
        ({"CONVOLT_GGML_RELEASE_AFTER": "soon"}, "'soon'"),
    ],
)
def test_a_worker_that_cannot_start_says_why(run_as_program, variables, words):
    (line,) = run_as_program(fails_at_once, **variables)
    assert words in line


def computes_twice():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    layer.check()
    layer.check()


def test_a_notice_reaches_the_user(run_as_program):
    assert run_as_program(computes_twice, FAULT="notice") == ["a notice"]


def test_a_busy_worker_ends_with_a_killed_program(program_environment):
    log = program_environment["WORKER_LOG"]
    with subprocess.Popen(
        command_for(computes_twice), env=program_environment | {"FAULT": "busy"}
    ) as program:
        try:
            (busy,) = wait_until(lambda: events("busy", log))
        finally:
            program.kill()
    wait_until(lambda: has_ended(busy["pid"]))


def keeps_to_itself():
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    os.setsid()
    signal.signal(signal.SIGINT, lambda *_: None)
    ggml = Ggml()
    ggml.backend_load_all()
    worker = wait_until(lambda: events("open"))[0]["pid"]  # before the program has asked for anything
    held = {str(path.readlink()) for path in Path(f"/proc/{worker}/fd").iterdir()}
    assert held.isdisjoint(str(Path(f"/proc/self/fd/{number}").readlink()) for number in (1, 2))
    os.close(writing)
    assert os.read(reading, 1) == b""
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
    os.killpg(0, signal.SIGINT)
    Layer(ggml, ggml.convolt()).check()
    listing = subprocess.check_output(
        ["ls", "-l", "/proc/self/fd"], close_fds=False, stdin=subprocess.DEVNULL
    )
    assert b"socket" not in listing
    assert b"memfd" not in listing


def test_the_worker_shares_no_stream_signal_or_child_with_the_program(run_as_program):
    assert run_as_program(keeps_to_itself) == []


def computes_in_threads():
    ggml = Ggml()
    backends = [ggml.convolt() for _ in range(4)]

    def work(seed):
        for round_ in range(3):
            layer = Layer(ggml, backends[seed], 32 * (1 + round_), seed)
            layer.check()
            layer.check()
            ggml.backend_buffer_free(layer.weights_buffer)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert len({event["pid"] for event in events("compute")}) == 1


def test_threads_and_backends_share_one_worker(run_as_program):
    assert run_as_program(computes_in_threads) == []


def forks_and_spawns():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt())
    if not (child := os.fork()):
        layer.set_weights()
        assert layer.compute() < 0
        ggml.backend_buffer_free(layer.weights_buffer)
        Layer(ggml, layer.backend).check()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    subprocess.run(command_for(computes_twice), check=True)
    layer.check()
    assert len({event["pid"] for event in events("compute")}) == 3


def test_each_child_gets_a_worker_of_its_own(run_as_program):
    (line,) = run_as_program(forks_and_spawns)
    assert "forked process" in line


def uses_another_backends_buffer():
    ggml = Ggml()
    backend = ggml.convolt()
    layer = Layer(ggml, ggml.backend_init_by_type(CPU_DEVICE, None))
    assert ggml.compute(backend, layer.graph) < 0


def test_a_tensor_of_another_backend_is_refused(run_as_program):
    (line,) = run_as_program(uses_another_backends_buffer)
    assert "not in one of convolt's buffers" in line
