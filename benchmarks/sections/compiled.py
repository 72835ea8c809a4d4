"""Times networks that `from_torch` imports beside `torch.compile` and cuDNN, with inputs on the device.

The peers run at f16 and channels-last, under a CUDA graph. All networks compile at once, each in a process of
its own, and are then timed one after another.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

import numpy as np
from stored import Row, Stored

import convolt
from convolt.cores import thread_count
from convolt.harness.networks.results import ERROR_LIMITS, PEER_ERROR_LIMIT
from convolt.harness.networks.subject import time_calls
from convolt.harness.worker import WorkerProcess
from sections.run import Run
from sections.seeded_modules import DRAWN, PROFILED, SEED, Module, seeded


def against_torch_compile(run: Run, result: Stored) -> Iterator[Row]:
    result["versions"]["torch"], result["network_seed"] = version("torch"), SEED
    modules = [*PROFILED, *DRAWN]
    jobs = run.jobs or thread_count()
    for start in range(0, len(modules), jobs):
        yield from _together(modules[start : start + jobs], run)


def _together(modules: list[Module], run: Run) -> Iterator[Row]:
    def called(worker: WorkerProcess, function: Callable[..., Row], module: Module) -> Row:
        try:
            return worker.call(function, module, run)
        except convolt.Error as error:
            return {"status": "crashed", "reason": str(error)}

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(modules)) as threads:
        workers = [WorkerProcess(10 * run.timeout, threads=2) for _ in modules]
        for worker in workers:
            stack.callback(worker.close)
        checked = list(threads.map(called, workers, [_check] * len(modules), modules))
        for worker, module, row in zip(workers, modules, checked, strict=True):
            if row["status"] == "ok":
                row |= called(worker, _time, module)
            worker.interrupt()  # PyTorch has nothing to save, and is slow to exit
            yield {"case": str(module), "drawn": module in DRAWN, **row}


class _Contest:
    """One network, compiled by both sides, with the result that PyTorch gives at f32."""

    def __init__(self, module: Module, run: Run) -> None:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")  # the other networks compile too
        import torch

        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        network, inputs = seeded(module, run.small)
        device = run.device.name
        self._program = convolt.from_torch(
            network, *inputs, device=device, precision=run.precision, fallback=False
        )
        upload = convolt.compile(lambda x: x, device)
        self._arrays = [upload(x.numpy(), keep=True) for x in inputs]
        self.result = np.asarray(self.ours())

        self.on_cuda = torch.cuda.is_available()
        place, dtype = ("cuda", torch.float16) if self.on_cuda else ("cpu", torch.float32)
        self._expected = network.to(place)(*(x.to(place) for x in inputs)).cpu().numpy().astype(np.float64)
        network.to(dtype, memory_format=torch.channels_last)
        self.inputs = [
            x.to(place, dtype, memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)
            for x in inputs
        ]
        self.peers = {"torch_compile": torch.compile(network, fullgraph=True), "torch_cuda_graph": network}
        self.peers["torch_compile"](*self.inputs)
        torch.cuda.empty_cache()

    def ours(self) -> Any:
        return self._program(*self._arrays, keep=True)

    def error_of(self, result: Any) -> float:
        return float(np.linalg.norm(result - self._expected) / np.linalg.norm(self._expected))


_contest = functools.cache(_Contest)


def _check(module: Module, run: Run) -> Row:
    contest = _contest(module, run)
    if not (error := contest.error_of(contest.result)) < ERROR_LIMITS[run.precision]:
        return {"status": "fail", "reason": f"its error is {error:.2g}"}
    return {"status": "ok", "error": error}


def _time(module: Module, run: Run) -> Row:
    contest = _contest(module, run)
    own = time_calls(contest.ours).microseconds
    row: Row = {"time_us": own, "peers": {}, "ratios": {}, "peer_problems": {}}
    # Each thread has its own record of cuDNN's choices, so a new one tunes now that the GPU is quiet.
    with ThreadPoolExecutor(1) as thread:
        for name in contest.peers:
            microseconds, error = thread.submit(_time_peer, contest, name).result()
            if error < PEER_ERROR_LIMIT:
                row["peers"][name], row["ratios"][name] = microseconds, microseconds / own
            else:
                row["peer_problems"][name] = f"its error is {error:.2g}"
    return row


def _time_peer(contest: _Contest, name: str) -> tuple[float, float]:
    """Returns a peer's microseconds and its error."""
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    forward = functools.partial(contest.peers[name], *contest.inputs)
    if not contest.on_cuda:
        return time_calls(forward).microseconds, contest.error_of(forward().numpy())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):  # a stream's workspaces must exist before it is captured
        forward()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = forward()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return time_calls(replay).microseconds, contest.error_of(result.float().cpu().numpy())
