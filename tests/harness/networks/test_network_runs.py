"""`convolt perf --models`: the command, and what it makes of workers that fail."""

import json
import re
import tempfile
from dataclasses import replace
from typing import ClassVar

import pytest

from convolt.backends.cpu.machine import cpu_info
from convolt.errors import UnsupportedError
from convolt.harness.networks import catalogue, run, trial
from convolt.harness.networks.pytorch import Prepared
from convolt.harness.networks.results import Counts, PeerResult, Times
from convolt.harness.networks.subject import Subject
from convolt.harness.timing import Timing
from convolt.harness.worker import Crash


@pytest.mark.slow
def test_a_network_is_checked_timed_and_profiled_in_real_workers(convolt_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = ("-p", "compact", "--vs", "torch", "--profile", "--trace", tmp_path / "traces")
    status, out, err = convolt_cli("perf", "--models", "-b", "cpu", "--small", "--output", "json", *options)
    record = json.loads(out)
    assert status == 0
    expected = {
        "format": 1,
        "mode": "models",
        "network": "real-esrgan-compact",
        "status": "ok",
        "small": True,
    }
    assert record.items() >= expected.items()
    assert 0 < record["errors"]["f32"] < 1e-4
    assert {"convolt", "driver", "numpy", "torch"} <= record["versions"].keys()
    (peer,) = record["peers"].values()
    assert (peer["status"], peer["precision"]) == ("ok", "f32")
    assert all(side[boundary]["time_us"] > 0 for side in (record, peer) for boundary in ("resident", "numpy"))
    assert f"{record['launches']} launches" in err and "roofline" in err
    assert [path.name for path in tmp_path.glob("convolt-*")] == []
    assert json.loads((tmp_path / "traces/real-esrgan-compact.json").read_text())["traceEvents"]


def times(microseconds):
    return Times(Timing(microseconds, 1, 3), Timing(2 * microseconds, 1, 3))


class ScriptedWorker:
    """Answers for a GPU. `faults` has what some steps give or raise instead, each for one call."""

    faults: ClassVar[dict] = {}
    steps: ClassVar[list] = []

    def __init__(self, *_):
        pass

    def close(self):
        pass

    interrupt = close

    def call(self, function, *arguments, grace=0):
        match function.__name__, arguments:
            case "describe_device", _:
                gpu = replace(cpu_info(), name="vulkan:0", kind="discrete", matrix_size=16)
                return gpu, {"driver": "580"}
            case "prepare", (network, small, folder, *_):
                step, subject = "reference", Subject(network, small, folder, "8x8", folder)
                answer = Prepared(subject, {"torch": "2"}, ("torch_eager", "torch_cuda_graph"))
            case "time_peer", (step, subject, _):
                answer = PeerResult("ok", "", "f16", "channels_last", 1e-3, times(300))
            case name, _:
                subject, step = function.__self__.subject, f"{name} {function.__self__.precision}"
                answer = {"error": 1e-6, "times": times(100), "counts": Counts(1, 2, 3, 4)}.get(name)
        self.steps.append((subject.network.name, step))
        answer = self.faults.pop(self.steps[-1], answer)
        if isinstance(answer, Exception):
            raise answer
        return answer


@pytest.fixture
def scripted(convolt_cli, monkeypatch):
    """Runs ResNet-50, with the faults, and then MobileSAM."""
    for module in run, trial:
        monkeypatch.setattr(module, "WorkerProcess", ScriptedWorker)

    def command(faults, *options):
        ScriptedWorker.faults = {("resnet-50", step): fault for step, fault in faults.items()}
        ScriptedWorker.steps = []
        return convolt_cli("perf", "--models", "-p", "resnet|sam", "--vs", "torch", "-j", 2, *options)[:2]

    return command


def records(out):
    return {record["network"]: record for record in map(json.loads, out.splitlines())}


@pytest.mark.parametrize(
    ("step", "fault", "status", "reason", "is_timed"),
    [
        ("reference", Crash("no answer in 300 s"), "crashed", "the reference: no answer", False),
        ("error f16", 0.011, "fail", "at f16 the error is 0.011", False),
        ("error f16", float("inf"), "fail", "at f16 the error is inf", False),
        ("error f16", UnsupportedError("declines pad"), "unsupported", "at f16: declines pad", False),
        ("error f32", 1.1e-4, "fail", "at f32 the error is 0.00011", True),
        ("error f32", Crash("killed by SIGSEGV"), "crashed", "at f32: killed", True),
        ("times f16", Crash("killed by SIGSEGV"), "crashed", "timing at f16: killed", False),
        ("counts f16", Crash("KeyError"), "crashed", "KeyError", True),
    ],
)
def test_a_fault_is_reported_and_the_rest_go_on(scripted, step, fault, status, reason, is_timed):
    exit_status, out = scripted({step: fault}, "--output", "json")
    faulty, sound = records(out).values()
    assert exit_status == (status != "unsupported")
    assert faulty["status"] == status and reason in faulty["reason"]
    assert bool(faulty["resident"]) == bool(faulty["peers"]) == is_timed
    assert (sound["status"], sound["resident"]["time_us"], faulty.keys()) == ("ok", 100, sound.keys())
    assert f"resnet-50{', 8x8' * (step != 'reference')}: {status}\n" in scripted({step: fault})[1]


def test_a_peer_that_fails_loses_only_its_own_figure(scripted):
    status, out = scripted({"torch_eager": Crash("CUDA error\nat line 2")})
    assert status == 0
    assert "  torch_eager: crashed: CUDA error at line 2\n" in out
    assert len(re.findall(r"torch_cuda_graph +300.0 us \(3.00x\) +600.0 us \(3.00x\)", out)) == 2


def test_nothing_is_prepared_while_something_is_timed(scripted):
    scripted({})
    preparing, timing = ScriptedWorker.steps[:6], ScriptedWorker.steps[6:]
    assert {step for _, step in preparing} == {"reference", "error f32", "error f16"}
    assert [name for name, _ in timing] == ["resnet-50"] * 6 + ["mobile-sam"] * 6


def test_a_network_that_lacked_memory_runs_again_alone(scripted):
    status, out = scripted({"reference": Crash("CUDA out of memory")}, "--output", "json")
    assert (status, len(out.splitlines()), list(records(out))) == (0, 2, ["mobile-sam", "resnet-50"])


def test_one_precision_is_checked_and_timed_alone(scripted):
    record = records(scripted({}, "--precision", "f32", "--output", "json")[1])["resnet-50"]
    assert (record["precision"], list(record["errors"])) == ("f32", ["f32"])


def test_missing_packages_are_named_with_their_commands(scripted, convolt_cli, monkeypatch):
    monkeypatch.setattr(catalogue.util, "find_spec", lambda name: name == "torch" or None)
    status, out = scripted({})
    assert status == 2
    assert "`pip install transformers`" in out and "`pip install kornia`" in out
    monkeypatch.setattr(catalogue.util, "find_spec", lambda name: None)
    assert "`pip install torch`" in convolt_cli("perf", "--models")[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--models -p alexnet", "no network matches 'alexnet'; there are real-esrgan-x4plus"),
        ("--models -p (", "not a regular expression"),
        ("--models --vs ggml", "--vs ggml is for ops"),
        ("--models -o CONV_2D", "-o is for ops"),
        ("--models --output sql", "--output sql is for ops"),
        ("--models -b tpu", "there is no device 'tpu'"),
        ("--profile", "--profile needs --models"),
    ],
)
def test_a_wrong_call_is_named(convolt_cli, options, message):
    status, out, err = convolt_cli("perf", *options.split())
    assert (status, out) == (2, "")
    assert message in err
