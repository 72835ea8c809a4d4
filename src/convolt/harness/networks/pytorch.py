"""Runs PyTorch's side of a network in a worker: first the reference at f32, and then the peers."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import DeviceInfo, Precision
from convolt.cores import thread_count
from convolt.errors import Error, UnsupportedError, UsageError
from convolt.harness.hardware import open_torch
from convolt.harness.networks.catalogue import Network
from convolt.harness.networks.references import Reference
from convolt.harness.networks.results import PEER_ERROR_LIMIT, PeerResult, Times
from convolt.harness.networks.subject import Subject, time_calls

Floats = NDArray[np.float32]


class Prepared(NamedTuple):
    subject: Subject
    versions: dict[str, str]
    peers: tuple[str, ...]  # the keys of `PEERS` to time


def prepare(network: Network, small: bool, folder: Path, ours: DeviceInfo, threads: int) -> Prepared:
    """Seeds the weights, and leaves them in the folder with the input and the expected result."""
    import torch

    try:
        hardware = _same_hardware(ours)
    except UnsupportedError:
        hardware = ""
    on_cuda = ours.kind != "cpu" and torch.cuda.is_available()
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    reference, device = _seeded(network, small, folder), "cuda" if on_cuda else "cpu"
    reference.module.to(device)
    with torch.inference_mode():
        expected = _eager(reference, device, torch.float32).numpy()
    if not expected.std() > 1e-3 * np.abs(expected).mean():
        raise Error("the reference's result has no spread, so it would prove nothing")
    subject = Subject(network, small, folder, reference.size, reference.weights)
    subject.store(reference.input, expected)

    versions = {"torch": str(torch.__version__)} | {name: _version(name) for name in network.packages}
    if on_cuda:
        torch.cuda.empty_cache()  # other networks are being prepared
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    # The graph is last, as a failed capture can leave CUDA unusable in its process.
    peers = ("torch_eager", "torch_cuda_graph") if hardware.startswith("cuda") else ("torch_eager",)
    return Prepared(subject, versions, peers)


def time_peer(name: str, subject: Subject, ours: DeviceInfo) -> PeerResult:
    """Times one of PyTorch's ways to run the network.

    A GPU runs it at f16 and channels-last. The CPU runs it at f32, in whichever layout is faster.
    """
    import torch

    device = _same_hardware(ours)
    torch.set_num_threads(thread_count())
    torch.backends.cudnn.benchmark = True  # it tunes in the first run, which is why that is not prepared
    if device != "cpu":
        return _time(name, subject, device, "f16", "channels_last")
    results = [_time(name, subject, device, "f32", layout) for layout in ("contiguous", "channels_last")]
    return min(results, key=lambda result: (result.status != "ok", result.times))


def _time(name: str, subject: Subject, device: str, precision: Precision, layout: str) -> PeerResult:
    import torch

    reference = _seeded(subject.network, subject.small, subject.folder)
    dtype = torch.float16 if precision == "f16" else torch.float32
    _lay_out(reference.module.to(device, dtype), layout)
    with torch.inference_mode():
        calls = PEERS[name](reference, device, dtype)
        error, peak = subject.error_of(calls.numpy()), None
        # A graph's replay allocates nothing, so the allocator's peak would say nothing of it.
        if device.startswith("cuda") and name == "torch_eager":
            torch.cuda.reset_peak_memory_stats()  # tuning took far more
            calls.resident()
            peak = int(torch.cuda.max_memory_allocated())
        times = Times(time_calls(calls.resident), time_calls(calls.numpy))
    reason = "" if error < PEER_ERROR_LIMIT else f"its error is {error:.2g}"
    return PeerResult("fail" if reason else "ok", reason, precision, layout, error, times, peak)


class _Calls(NamedTuple):
    """The two calls that are timed. Like ours, they go from f32 to dense f32 and wait for the device."""

    resident: Callable[[], object]
    numpy: Callable[[], Floats]


def _eager(reference: Reference, device: str, dtype: Any) -> _Calls:
    import torch

    x = torch.from_numpy(reference.input).to(device)
    waits: dict[str, Callable[[], None]] = {"cuda": torch.cuda.synchronize, "mps": torch.mps.synchronize}
    wait = waits.get(x.device.type, lambda: None)

    def resident() -> None:
        _forward(reference, x, dtype)
        wait()

    def numpy() -> Any:
        return _forward(reference, torch.from_numpy(reference.input).to(device), dtype).cpu().numpy()

    return _Calls(resident, numpy)


def _replayed(reference: Reference, device: str, dtype: Any) -> _Calls:
    import torch

    x = torch.from_numpy(reference.input).to(device, copy=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # a stream's workspaces must exist before it is captured
        _forward(reference, x, dtype)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        y = _forward(reference, x, dtype)

    def resident() -> None:
        graph.replay()
        torch.cuda.synchronize()

    def numpy() -> Any:
        x.copy_(torch.from_numpy(reference.input))
        graph.replay()
        return y.cpu().numpy()

    return _Calls(resident, numpy)


PEERS = {"torch_eager": _eager, "torch_cuda_graph": _replayed}


def _forward(reference: Reference, x: Any, dtype: Any) -> Any:
    return reference.module(x.to(dtype)).float().contiguous()


def _lay_out(module: Any, layout: str) -> None:
    """Puts the convolutions' weights in a memory layout, which their results then follow.

    `Module.to` cannot do this where 2D and 3D convolutions mix.
    """
    import torch

    last = {4: torch.channels_last, 5: torch.channels_last_3d}
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Conv3d):
            order = last[layer.weight.ndim] if layout == "channels_last" else torch.contiguous_format
            layer.weight.data = layer.weight.data.to(memory_format=order)


@functools.lru_cache(1)
def _seeded(network: Network, small: bool, folder: Path) -> Reference:
    """Builds the seeded network, and keeps it for the peers. A new worker gets the same weights."""
    import torch

    if "transformers" in network.packages:
        importlib.import_module("transformers.utils.logging").disable_progress_bar()
    module, function = network.reference.split(".")
    build = getattr(importlib.import_module(f"convolt.harness.networks.references.{module}"), function)
    torch.manual_seed(0)
    with torch.no_grad():
        reference: Reference = build(folder, small)
    reference.module.eval().requires_grad_(False)
    return reference


def _same_hardware(ours: DeviceInfo) -> str:
    """Makes our device's hardware PyTorch's current one, and returns PyTorch's name for it."""
    try:
        return open_torch(ours)[0]
    except UsageError as error:
        raise UnsupportedError(str(error)) from None


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
