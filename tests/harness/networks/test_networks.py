"""Both sides of every cut-down network, in this process."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import torch
from support import ROOT
from support.gpu import restricted

from convolt import UnsupportedError
from convolt.backends.cpu.machine import cpu_info
from convolt.harness import timing
from convolt.harness.networks import pytorch
from convolt.harness.networks.catalogue import NETWORKS, select_networks
from convolt.harness.networks.ours import TimedCall
from convolt.runtime import devices


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "SAMPLING_SECONDS", 0)
    monkeypatch.setattr(timing, "MIN_SAMPLES", 2)
    monkeypatch.setattr(timing, "BATCH_SECONDS", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def prepared(name, folder):
    (network,) = select_networks(f"^{re.escape(name)}$")
    return pytorch.prepare(network, True, folder, cpu_info(), threads=1).subject


def reference_of(subject):
    return pytorch._seeded(subject.network, subject.small, subject.folder)


@pytest.mark.slow(but="resnet-50|x4plus")
@pytest.mark.parametrize("name", [network.name for network in NETWORKS])
def test_ours_and_the_gpus_form_of_the_peer_match_the_reference(name, tmp_path):
    subject = prepared(name, tmp_path)
    assert TimedCall(subject, "cpu", "f32").error() < 1e-4

    reference = reference_of(subject)
    pytorch._lay_out(reference.module.half(), "channels_last")
    with torch.inference_mode():
        result = pytorch._eager(reference, "cpu", torch.float16).numpy()
    assert result.dtype == np.float32 and result.flags.c_contiguous
    assert 1e-5 < subject.error_of(result) < 0.03


def test_every_network_is_in_the_manual():
    manual = (ROOT / "docs/harness.md").read_text("utf-8")
    assert [network.name for network in NETWORKS if f"`{network.name}`" not in manual] == []


def test_an_error_is_relative_and_the_worst_of_its_results(tmp_path):
    subject = prepared("real-esrgan-compact", tmp_path)
    expected = np.load(tmp_path / "expected.npy")
    assert subject.error_of(expected, expected * 1.5) == pytest.approx(0.5)
    assert subject.error_of(expected[1:]) == subject.error_of(expected * np.nan) == np.inf


def test_counts_are_those_of_the_network(gpu, tmp_path):
    task = TimedCall(prepared("real-esrgan-compact", tmp_path), gpu, "f32")
    weights = 9 * 64 * (3 + 16 * 64 + 48)
    counts = task.counts()
    assert counts.flops == pytest.approx(2 * weights * 24 * 24, rel=1e-3)
    assert 4 * weights < counts.peak_memory_bytes < 8 * weights
    assert 1 < counts.pipelines < 18 <= counts.launches
    assert f"{counts.launches} launches" in str(task.profile())


def test_a_fallback_never_counts(gpu, tmp_path, monkeypatch):
    monkeypatch.setitem(devices._opened, gpu, restricted(gpu, lambda kernel: kernel.family != "pool"))
    with pytest.raises(UnsupportedError, match="declines max_pool2d"):
        TimedCall(prepared("resnet-50", tmp_path), gpu, "f32").error()


def test_a_peer_with_a_wrong_result_is_marked(tmp_path):
    subject = prepared("real-esrgan-compact", tmp_path)
    assert pytorch.time_peer("torch_eager", subject, cpu_info()).status == "ok"
    reference_of(subject).module.body[-1].bias += 1
    assert pytorch.time_peer("torch_eager", subject, cpu_info()).status == "fail"


def test_a_graph_is_captured_once_and_every_replay_is_waited_for(tmp_path):
    """CUDA's calls are stand-ins with the real signatures."""
    subject, calls = prepared("real-esrgan-compact", tmp_path), mock.Mock()
    reference = reference_of(subject)
    reference.module.register_forward_hook(lambda *_: calls.forward() and None)
    with contextlib.ExitStack() as stack:
        for name in ("Stream", "CUDAGraph", "graph", "stream", "synchronize"):
            calls.attach_mock(stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True)), name)
        replayed = pytorch._replayed(reference, "cpu", torch.float32)
        replayed.resident()
        assert subject.error_of(replayed.numpy()) < 1e-6
    names = " ".join(name.rpartition(".")[2].strip("_") for name, *_ in calls.mock_calls)
    assert names.endswith("synchronize graph enter forward exit replay synchronize replay")
    assert names.count("forward") == 2
