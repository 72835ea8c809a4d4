"""What all commands on many files share, seen through `upscale`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support.commands import run_command
from support.folders import assert_doubled, files_in, make_photos
from support.upscalers import nearest_tensors

import convolt
from convolt.batch import pipeline, task, workers
from convolt.cli import progress
from convolt.cli.upscale import UpscaleTask

PATIENCE = 30  # seconds; only a failing test waits so long


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    save_file(nearest_tensors(2), tmp_path / "x2.safetensors")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def upscale(capsys):
    def run(*arguments):
        words = ["upscale", "-b", "cpu", "-m", "../x2.safetensors", *arguments]
        status, out, err = run_command(capsys, *words)
        return status, out.splitlines(), err

    return run


@pytest.fixture
def before(monkeypatch):
    """`before("compute", hook)` calls the hook with that method's arguments, ahead of the method."""

    def install(name, hook):
        method = getattr(UpscaleTask, name)

        def hooked(self, *arguments):
            hook(*arguments)
            return method(self, *arguments)

        monkeypatch.setattr(UpscaleTask, name, hooked)

    return install


def gpu_info(name, description="Card", kind="discrete", driver="driver"):
    return convolt.DeviceInfo(name, description, kind, driver, 2**30)


@pytest.fixture
def two_gpus(monkeypatch):
    """Each is the CPU underneath. Gives the name that each model was loaded for."""
    names, load = {}, task.load_model

    def load_on_cpu(source, device, *rest):
        model = load(source, "cpu", *rest)
        names[model] = device
        return model

    monkeypatch.setattr(workers, "devices", lambda: [gpu_info("vulkan:0"), gpu_info("vulkan:1")])
    monkeypatch.setattr(task, "load_model", load_on_cpu)
    return names


def test_a_recursive_pattern_keeps_subfolders(upscale):
    names = ["2.png", "10.png", "a/2.png", "a/b/2.png"]
    make_photos(*(f"trip [2020]/{name}" for name in [*names, ".hidden/1.png", "c.bmp"]))
    assert upscale("trip [2020]/**/*.png", "-o", "out/")[:2] == (0, [f"out/{name}" for name in names])
    for name in names:
        assert_doubled(f"trip [2020]/{name}", f"out/{name}")


def test_a_pattern_may_match_folders_and_other_files(upscale):
    make_photos("in/a/1.png", "in/b/1.png", "in/b/deeper/2.png")
    Path("in/notes.txt").touch()
    status, out, err = upscale("in/*", "-o", "out/")
    assert (status, out) == (0, ["out/a/1.png", "out/b/1.png"])
    assert "skipping in/notes.txt" in err


def test_a_name_with_brackets_is_that_file(upscale):
    make_photos("a[1].png", "a1.png", "b1.png")
    assert upscale("a[1].png", "b[1].png", "-o", "out/")[:2] == (0, ["out/a[1].png", "out/b1.png"])


def test_a_file_given_twice_is_done_once(upscale):
    make_photos("in/a.png")
    assert upscale("in", "in/*.png", "in/../in/a.png", str(Path("in/a.png").absolute()), "-o", "b.png")[
        :2
    ] == (0, ["b.png"])


def test_a_pattern_that_matches_nothing_stops_all(upscale):
    make_photos("a.png")
    assert upscale("a.png", "*.jpg") == (1, [], "convolt: *.jpg matches no pictures or videos\n")


def test_a_rerun_does_only_what_is_left_and_then_needs_no_model(upscale):
    make_photos("in/a.png", "in/b.png", "in/c.png")
    assert upscale("in/a.png", "-o", "out/")[0] == 0
    Path("out/b.png").touch()  # as a power cut can leave it
    assert upscale("in", "-o", "out/", "--skip-existing")[:2] == (0, ["out/b.png", "out/c.png"])
    status, out, err = upscale("in", "-o", "out/", "--skip-existing", "-m", "absent.pth")
    assert (status, out) == (0, [])
    assert "done already" in err


@pytest.mark.parametrize(
    ("first", "second", "results"),
    [
        (".", ".", ["a-upscaled.png", "b-upscaled.png"]),
        ("a.png", "a-upscaled.png a.png b.png", ["a-upscaled.png", "b-upscaled.png"]),  # a shell's *.png
        ("**/*.png -o out/", "**/*.png -o out/", ["out/a.png", "out/b.png"]),
    ],
)
def test_a_rerun_does_not_feed_on_its_results(upscale, first, second, results):
    make_photos("a.png")
    assert upscale(*first.split())[0] == 0
    make_photos("b.png")
    status, _, err = upscale(*second.split())
    assert status == 2
    assert "--skip-existing" in err
    assert upscale(*second.split(), "--skip-existing")[:2] == (0, results[1:])
    assert files_in(".") == sorted(["a.png", "b.png", *results])


@pytest.mark.parametrize(("orphan", "call"), [("gone-upscaled.png", "."), ("out/sub/gone.png", "** -o out/")])
def test_results_of_photos_that_are_gone_are_no_inputs(upscale, orphan, call):
    make_photos("a.png", orphan)
    status, out, err = upscale(*call.split())
    assert (status, len(out)) == (0, 1)
    assert f"skipping {orphan}: taken for results of an earlier run" in err


def test_skipping_does_not_excuse_an_output_that_is_its_input(upscale):
    make_photos("a.png")
    assert upscale("a.png", "-o", ".", "--skip-existing")[:2] == (2, [])


def test_bad_files_are_listed_at_the_end_and_the_rest_go_on(upscale, before):
    faults = {"2.png": MemoryError(), "3.png": convolt.OutOfMemoryError("needs 2 GiB"), "4.png": KeyError(7)}

    def fail(model, data, job, progress):
        if job.source.name in faults:
            raise faults[job.source.name]

    before("compute", fail)
    make_photos(*(f"in/{number}.png" for number in range(8)))
    Path("in/1.png").write_bytes(Path("in/1.png").read_bytes()[:60])
    Image.new("L", (9000, 1)).save("in/5.png")
    Path("out/6.webp").mkdir(parents=True)
    status, out, err = upscale("in", "-o", "out/", "--format", "webp")
    assert (status, out, files_in("out")) == (1, ["out/0.webp", "out/7.webp"], ["0.webp", "7.webp"])
    heading, *listed = err.splitlines()[-7:]
    assert heading == "convolt: 2 of 8 done, 6 failed:"
    reasons = "cannot read", "not enough memory", "needs 2 GiB", "KeyError", "16383 pixels", "cannot write"
    for number, (line, reason) in enumerate(zip(listed, reasons, strict=True), 1):
        assert f"in/{number}.png" in line
        assert reason in line


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--scale 0", 2),
        ("--precision f8", 2),
        ("--trace 0.png", 2),
        ("-m absent.pth", 1),
        ("-b tpu", 2),
        ("--max-memory lots", 2),
    ],
)
def test_a_wrong_call_or_model_stops_at_once(upscale, options, expected):
    status, out, err = upscale(*make_photos("0.png", "1.png", "2.png"), *options.split())
    assert (status, out, err.count("\n")) == (expected, [], 1)


def test_a_file_past_the_memory_limit_does_not_stop_smaller_ones(upscale):
    names = make_photos("large.png", side=256) + make_photos("small.png")
    status, out, err = upscale(*names, "--tile", "256", "--max-memory", "256K")
    assert (status, out) == (1, ["small-upscaled.png"])
    assert "256.0 KiB" in err
    assert upscale("large.png", "--max-memory", "256K", "-o", "tiled.png")[0] == 0
    assert_doubled("large.png", "tiled.png")


def test_a_lost_device_is_not_used_again(upscale, before):
    tried = []

    def lose(model, data, job, progress):
        tried.append(job.source.name)
        if job.source.name == "1.png":
            raise convolt.DeviceError("the device was lost")

    before("compute", lose)
    status, out, err = upscale(*make_photos(*(f"{number}.png" for number in range(9))), "-o", "out/")
    assert (status, out, files_in("out"), tried) == (1, ["out/0.png"], ["0.png"], ["0.png", "1.png"])
    assert err.splitlines()[-2:] == [
        "convolt: 1 of 9 done, 7 not tried as no device was left, 1 failed:",
        "convolt:   1.png: the device was lost",
    ]


def test_reading_and_saving_overlap_the_work_on_the_main_thread(upscale, before):
    meeting, threads = threading.Barrier(3, timeout=PATIENCE), set()

    def compute(model, data, job, progress):
        threads.add(threading.current_thread())
        if job.source.name == "1.png":
            meeting.wait()

    before("encode", lambda result, job: job.source.name == "0.png" and meeting.wait())
    before("compute", compute)
    before("read", lambda source: source.name == "2.png" and meeting.wait())
    assert upscale(*make_photos("0.png", "1.png", "2.png"))[0] == 0
    assert threads == {threading.main_thread()}


@pytest.mark.parametrize(("budget", "most"), [(2**29, 8 + 1 + 8), (1, 4 + 1 + 1)])
def test_a_slow_disk_holds_up_reading(upscale, before, monkeypatch, budget, most):
    monkeypatch.setattr(pipeline, "thread_count", lambda: 8)
    monkeypatch.setattr(pipeline, "MAX_UNSAVED_BYTES", budget)
    monkeypatch.setattr(pipeline, "MAX_UNCOMPUTED_BYTES", budget)
    read, counts, ran_ahead = [], [], threading.Event()

    def stall(result, job):
        if not counts:
            ran_ahead.wait(0.5)
            counts.append(len(read))

    before("read", lambda source: read.append(source) or (len(read) > most and ran_ahead.set()))
    before("encode", stall)
    assert upscale(*make_photos(*(f"{number}.png" for number in range(30))))[0] == 0
    assert 1 <= counts[0] <= most


def test_all_gpus_share_the_files_and_results_stay_in_order(upscale, before, two_gpus):
    names, done_by, last_began = make_photos(*(f"{number}.png" for number in range(8))), {}, threading.Event()

    def slow_first(model, data, job, progress):
        done_by[job.source.name] = two_gpus[model]
        if job.source.name == "7.png":
            last_began.set()
        assert job.source.name != "0.png" or last_began.wait(PATIENCE)

    before("compute", slow_first)
    assert upscale(*names, "-b", "all", "-o", "out/")[:2] == (0, [f"out/{name}" for name in names])
    assert list(done_by.values()).count(done_by["0.png"]) == 1
    for name in names:
        assert_doubled(name, f"out/{name}")


def test_the_other_gpus_go_on_when_one_is_lost(upscale, before, two_gpus):
    def lose(model, data, job, progress):
        if job.source.name == "0.png":
            raise convolt.DeviceError("the device was lost")

    before("compute", lose)
    names = make_photos(*(f"{number}.png" for number in range(8)))
    assert upscale(*names, "-b", "all", "-o", "out/")[0] == 1
    assert files_in("out") == names[1:]


def test_a_card_counts_once_and_twins_twice(monkeypatch):
    found = [
        gpu_info("metal:0", "Apple M2", "integrated", "macOS 15"),
        gpu_info("vulkan:0", "Apple M2", "integrated", "MoltenVK 1.3"),
        gpu_info("vulkan:1", "llvmpipe", "software"),
        gpu_info("vulkan:2"),
        gpu_info("vulkan:3"),
        gpu_info("cpu", "Processor", "cpu"),
    ]
    monkeypatch.setattr(workers, "devices", lambda: found)
    assert [info.name for info in workers.real_gpus()] == ["vulkan:2", "vulkan:3", "metal:0"]


def start(*arguments, script="", **options):
    code = f"{script}\nfrom convolt.cli.main import main\nmain()"
    command = [sys.executable, "-c", code, "upscale", "-m", "../x2.safetensors", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | options)


def test_all_with_no_gpu_is_the_cpu_with_a_notice():
    script = "import convolt.runtime.devices as found; found.survey = lambda: found.Survey([], [])"
    out, err = start(*make_photos("a.png"), "-b", "all", script=script).communicate(timeout=PATIENCE)
    assert out == "a-upscaled.png\n"
    assert "running on the CPU: no usable GPU" in err


STALL = """
import contextlib, hashlib, sys, time
from convolt.batch import pipeline
from convolt.cli import batches, upscale

def stall(*_):
    print("stalled", flush=True)
    time.sleep(600)

def in_c(*_):
    print("stalled", flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # minutes, deaf to signals as a driver is

def second_tile(self, job, done, total):
    if (done, total) == (2, 9):
        stall()

@contextlib.contextmanager
def slow_disk(path, atomic_file=pipeline.atomic_file):
    class Slow:
        def write(self, data):
            print("stalled", flush=True)
            time.sleep(0.2)

    with atomic_file(path):
        yield Slow()

class Processor:
    name = "cpu"

batches.real_gpus = lambda: [Processor, Processor]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize(
    ("device", "stall"),
    [
        ("cpu", "batches._Report.stepped = second_tile"),
        ("all", "batches._Report.stepped = second_tile"),
        ("cpu", "upscale.UpscaleTask.compute = in_c"),
        ("cpu", "upscale.UpscaleTask.read = stall"),
        ("cpu", "upscale.UpscaleTask.encode = stall"),
        ("all", "pipeline.atomic_file, pipeline._WRITE_BYTES = slow_disk, 1"),
    ],
)
def test_ctrl_c_waits_for_nothing_and_leaves_nothing(device, stall, upscale):
    call = *make_photos("a.png", "b.png", side=24), "--tile", "8", "-o", "out/"
    with start(*call, "-b", device, script=STALL + stall) as process:
        try:
            assert process.stdout.readline().startswith("stalled")
            process.send_signal(signal.SIGINT)
            err = process.communicate(timeout=PATIENCE)[1]
        finally:
            process.kill()
    assert (process.returncode, files_in("out")) == (130, [])
    assert err.endswith("convolt: interrupted, with 0 of 2 done\n")
    assert "Traceback" not in err
    assert upscale(*call, "--skip-existing")[:2] == (0, ["out/a.png", "out/b.png"])


def test_a_closed_pipe_ends_the_command_quietly():
    with start(*make_photos("a.png", "b.png"), "-b", "cpu") as process:
        process.stdout.close()
        assert process.stderr.read().count("\n") == 1  # what ran where
    assert process.returncode == 1


def test_progress_without_a_terminal_is_plain_lines(upscale, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    err = upscale(*make_photos("a.png", "b.png", side=24), "--tile", "8")[2]
    assert "convolt: 0/2 files, 3/9 tiles of a.png\n" in err
    assert err.endswith("convolt: 2/2 files\n")


def test_bars_on_a_terminal_leave_a_piped_stdout_alone():
    terminal, other_end = pytest.importorskip("pty").openpty()
    names, drawn = make_photos("[red]a.png", "b.png"), b""
    with start(*names, "-b", "cpu", stderr=other_end, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(other_end)
        with os.fdopen(terminal, "rb", buffering=0) as screen, pytest.raises((OSError, EOFError)):
            while chunk := screen.read(4096):
                drawn += chunk
            raise EOFError
        assert process.stdout.read() == "[red]a-upscaled.png\nb-upscaled.png\n"
    assert all(part in drawn for part in (b"2/2", b"files", b"[red]a.png", b"tiles"))


def test_a_trace_covers_every_file(upscale):
    def slices(*names):
        status, _, err = upscale(*names, "--trace", "new/t.json")
        assert (status, err.count("\n")) == (0, 1)
        return sum(event["ph"] == "X" for event in json.loads(Path("new/t.json").read_text())["traceEvents"])

    make_photos("a.png", "b.png")
    assert slices("a.png", "b.png") == 2 * slices("a.png") > 0


def test_error_lines_cannot_steer_the_terminal(upscale):
    assert upscale("\x1b[2J*")[2] == "convolt: \\x1b[2J* matches no pictures or videos\n"


def test_running_out_of_memory_while_loading_is_one_line(upscale, monkeypatch):
    monkeypatch.setattr(task, "load_model", lambda *_: np.empty(2**60, np.uint8))
    assert upscale(*make_photos("a.png")) == (1, [], "convolt: there is not enough memory\n")


@pytest.mark.parametrize("seed", range(20))
def test_every_job_has_one_outcome_whatever_workers_do(seed):
    random, outcomes = Random(seed), []

    class Flaky(workers.FileWorker):
        name, lanes, attempts = "flaky", 2, 3

        def prepare(self):
            if random.random() < 0.02 and outcomes:
                raise convolt.DeviceError("retired")

        def process(self, job, data, progress, is_retry):
            time.sleep(random.random() / 1000)
            if random.random() < 0.3:
                raise random.choice([convolt.DeviceError, convolt.Error, workers.UnpreparedError])("failed")
            return workers.Computed([data], None)

    def read(source):
        return source.name if random.random() < 0.9 else int("unreadable")

    jobs = [task.FileJob(Path(str(number))) for number in range(60)]
    listener = SimpleNamespace(notice=len, finished=outcomes.append)
    pipeline.Conveyor(UpscaleTask(None, None, None), jobs, read, [Flaky() for _ in range(3)], listener).run()
    assert sorted(outcome.place for outcome in outcomes) == list(range(60))
    done = [outcome for outcome in outcomes if outcome.was_tried and not outcome.error]
    assert [outcome.lines for outcome in done] == [[str(outcome.place)] for outcome in done]
