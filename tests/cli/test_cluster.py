"""`--ray`, on a cluster that these tests start."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import save_file
from support.folders import assert_doubled, files_in, make_photos
from support.ray_cluster import local_cluster, quiet_environment
from support.upscalers import COMPACT, nearest_tensors

import convolt
from convolt.batch import actor
from convolt.batch.cluster import RayWorker, Share, shares
from convolt.batch.pipeline import Conveyor
from convolt.batch.task import FileJob
from convolt.batch.workers import Computed, FileWorker
from convolt.cli.upscale import UpscaleTask

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Ray has no clusters on Windows")

PATIENCE = 120  # seconds; only a failing test waits so long

# The command, with a task that some names make misbehave. Ray sends a script's classes to its workers.
SCRIPT = """
import os, signal, time
from pathlib import Path
from convolt import DeviceError
from convolt.cli import upscale
from convolt.cli.main import main

here = Path.cwd()

class Troubled(upscale.UpscaleTask):
    def compute(self, model, data, job, progress):
        name, is_first_try = job.source.stem, not (here / job.source.stem).exists()
        (here / name).write_text(str(os.getpid()))
        while (here / "hold").exists():
            time.sleep(0.05)
        if name == "poison":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "lose" and is_first_try:
            raise DeviceError("the device was lost")
        if name == "stall" and is_first_try:
            (here / "stalled").write_text(str(os.getpid()))
            time.sleep(600)
        return super().compute(model, data, job, progress)

upscale.UpscaleTask = Troubled
main()
"""


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as started:
        yield started


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_file(nearest_tensors(2), "x2.safetensors")
    os.mkfifo("stalled")


@contextmanager
def started(address, environment, *arguments, script=SCRIPT):
    """Names are relative, so the workers could not open them."""
    words = ["upscale", "-m", "x2.safetensors", "-o", "out/", "-b", "cpu", "--ray", address, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, *words], env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert "Traceback" not in err
    return process.returncode, out.splitlines(), err


def await_notice(process, text):
    """Reads stderr up to the next line with this text. A command that never says it is killed."""
    deadline = threading.Timer(PATIENCE, process.kill)
    deadline.start()
    try:
        assert any(text in line for line in iter(process.stderr.readline, "")), f"no {text!r} on stderr"
    finally:
        deadline.cancel()


def stalled_worker():
    """Waits until a worker has stall.png in hand, and gives its process id."""
    return int(subprocess.run(["cat", "stalled"], capture_output=True, timeout=PATIENCE).stdout)


def assert_all_there(names, out):
    assert (out, files_in("out")) == ([f"out/{name}" for name in names], sorted(names))
    for name in names:
        assert_doubled(name, f"out/{name}")


@pytest.mark.slow
def test_a_killed_worker_and_a_lost_device_lose_no_file(cluster):
    names = make_photos("a.png", "b.png", "stall.png", "lose.png", *(f"{n}.png" for n in range(20)))
    with started(cluster.address, cluster.environment, *names, "--trace", "t.json") as process:
        os.kill(stalled_worker(), signal.SIGKILL)
        status, out, err = finish(process)
    assert status == 0
    assert_all_there(names, out)
    assert "trying stall.png again" in err
    assert len(set(re.findall(r"in process (\d+)", err))) > 1
    assert Path("t.json").exists()


@pytest.mark.slow
def test_only_the_file_that_kills_workers_is_given_up(cluster):
    names = make_photos("poison.png", "cut.png", *(f"{n}.png" for n in range(6)))
    Path("cut.png").write_bytes(b"\x89PNG")
    with started(cluster.address, cluster.environment, *names) as process:
        status, out, err = finish(process)
    assert status == 1
    assert_all_there(names[2:], out)
    heading, poison, cut = err.splitlines()[-3:]
    assert heading == "convolt: 6 of 8 done, 2 failed:"
    assert "poison.png: given up after 3 tries" in poison
    assert "cannot read cut.png: it is damaged" in cut


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_cluster(cluster):
    with started(cluster.address, cluster.environment, *make_photos("stall.png")) as process:
        stalled_worker()
        process.send_signal(signal.SIGINT)
        assert finish(process)[:2] == (130, [])
    assert files_in("out") == []


@pytest.mark.slow
def test_a_bad_model_is_one_line(cluster):
    Path("x2.safetensors").write_bytes(b"no weights")
    with started(cluster.address, cluster.environment, *make_photos("a.png", "b.png")) as process:
        status, out, err = finish(process)
    assert (status, out, err.count("\n")) == (1, [], 1)
    assert " x2.safetensors" in err


@pytest.mark.slow
@pytest.mark.skipif(bool(actor.real_gpus()), reason="the cluster's GPUs would be real")
def test_a_gpu_that_vulkan_lacks_is_not_replaced_silently(cluster):
    with started(cluster.address, cluster.environment, *make_photos("a.png"), "-b", "auto") as process:
        status, out, err = finish(process)
    assert (status, out) == (1, [])
    assert "Ray gave GPU 0" in err


def test_a_killed_machine_loses_no_file(cluster):
    """Last of those on the cluster, which it leaves with one worker."""
    names = make_photos(*(f"{n}.png" for n in range(12)))
    Path("hold").touch()
    with started(cluster.address, cluster.environment, *names) as process:
        for _ in range(2):
            await_notice(process, "in process")
        cluster.kill_a_machine()
        await_notice(process, " died")  # a worker outlives its Ray node by long enough to finish every file
        Path("hold").unlink()
        status, out, _ = finish(process)
    assert status == 0
    assert_all_there(names, out)


def test_a_worker_that_waits_for_a_machine_holds_no_file():
    is_waiting, all_done, outcomes, notices = threading.Event(), threading.Event(), [], []

    class Stranded(RayWorker):
        """Its first actor is lost just as it takes a file, and the cluster has no room for another."""

        lanes, starts = 1, 0

        def _start(self):
            self.starts += 1
            if self.starts > 1:
                is_waiting.set()
                all_done.wait(PATIENCE)
                raise convolt.DeviceError("no room")

    class Sound(FileWorker):
        def prepare(self):
            is_waiting.wait(PATIENCE)

        def process(self, job, data, progress, is_retry):
            all_done.set()
            return Computed([data], None)

    listener = SimpleNamespace(notice=notices.append, finished=outcomes.append)
    workers = [Stranded("stranded", Share("GPU", 1), None), Sound()]
    Conveyor(UpscaleTask(None, None, None), [FileJob(Path("a"))], str, workers, listener).run()
    assert [outcome.lines for outcome in outcomes] == [["a"]]
    assert not any("again" in notice for notice in notices)


@pytest.mark.parametrize(
    ("listens", "prelude", "expected", "message"),
    [
        (False, "", 1, "cannot reach a Ray cluster at 127.0.0.1"),
        (True, "import convolt.batch.cluster as c; c.JOIN_SECONDS = 1", 1, "did not answer as a Ray cluster"),
        (
            False,
            "import importlib.util; importlib.util.find_spec = lambda name: None",
            2,
            "pip install '.[ray]'",
        ),
    ],
)
def test_no_cluster_is_one_line(listens, prelude, expected, message, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if listens:
            deaf.listen()
        address, environment = f"127.0.0.1:{deaf.getsockname()[1]}", quiet_environment(tmp_path)
        with started(address, environment, *make_photos("a.png"), script=prelude + SCRIPT) as process:
            status, out, err = finish(process)
    assert (status, out, err.count("\n")) == (expected, [], 1)
    assert message in err


def test_workers_are_one_for_each_gpu_or_else_for_each_machine():
    def machine(alive=True, **resources):
        return {"Alive": alive, "Resources": resources}

    plain = [machine(), machine(CPU=4.0), machine(False, CPU=64.0, GPU=8.0)]
    assert shares(plain, "auto") == [Share("CPU", 4)]
    mixed = [*plain, machine(CPU=8.0, GPU=2.0)]
    assert shares(mixed, "auto") == [Share("GPU", 1)] * 2
    assert shares(mixed, "cpu") == [Share("CPU", 8), Share("CPU", 4)]


def test_each_worker_takes_the_gpu_that_ray_gave_it(monkeypatch):
    gpus = [convolt.DeviceInfo(f"vulkan:{index}", "Card", "discrete", "", 1) for index in (1, 2)]
    monkeypatch.setattr(actor, "real_gpus", lambda: gpus)
    assert [actor.own_device(ids) for ids in ([], [0], ["1"])] == ["cpu", "vulkan:1", "vulkan:2"]
    for unknown in 2, "GPU-3f2a":
        with pytest.raises(convolt.DeviceError, match="convolt finds 2"):
            actor.own_device([unknown])


def test_a_packed_model_has_all_its_files():
    sent = actor.pack(str(COMPACT[4]))
    assert sorted(Path(name).suffix.lower() for name in {name.lower() for name in sent.files}) == [
        ".bin",
        ".param",
    ]
