"""Runs cases in PyTorch as a peer, on f32 NCHW tensors. On an NVIDIA GPU that means cuDNN with TF32."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from convolt.backends.base import DeviceInfo, Precision
from convolt.errors import UnsupportedError
from convolt.harness.ggml_cases.accuracy import CaseProblem
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.engines.base import Description, Engine, EngineTarget, Output
from convolt.harness.hardware import open_torch
from convolt.harness.timing import Repeater


class TorchEngine(Engine):
    def __init__(self, target: EngineTarget) -> None:
        assert isinstance(target.device, DeviceInfo)
        self._device, versions = open_torch(target.device)
        self._torch = importlib.import_module("torch")
        self.description = Description(target.device, versions, (None,))

    def select(self, case: Case, precision: Precision | None) -> str:
        for operand in case.operands():
            if operand.dtype.is_blocked:
                raise UnsupportedError(f"PyTorch has no type {operand.dtype}")
        shapes = [self._torch.empty(operand.shape, device="meta") for operand in case.operands()]
        try:
            case.torch(self._torch.nn.functional, shapes)
        except (RuntimeError, NotImplementedError) as error:
            raise UnsupportedError(f"PyTorch: {error}") from None
        return ""

    def prepare(self, problem: CaseProblem, precision: Precision | None) -> tuple[Output, Repeater]:
        torch = self._torch
        operands = [torch.from_numpy(np.array(each)).to(self._device) for each in problem.operands()]
        once = functools.partial(problem.case.torch, torch.nn.functional, operands)
        values = once().cpu().numpy().reshape(problem.case.result().shape)  # cuDNN tunes itself in this run
        repeated = self._replayed if self._device.startswith("cuda") else self._looped
        return Output(values), functools.partial(repeated, once)

    def _looped(self, once: Callable[[], Any], repeats: int) -> Callable[[], None]:
        def run() -> None:
            for _ in range(repeats):
                once()
            if self._device == "mps":
                self._torch.mps.synchronize()

        return run

    def _replayed(self, once: Callable[[], Any], repeats: int) -> Callable[[], None]:
        """Captures the repeats in a CUDA graph, so that Python's time is not charged to cuDNN."""
        cuda = self._torch.cuda
        stream, graph = cuda.Stream(), cuda.CUDAGraph()
        cuda.synchronize()
        with cuda.stream(stream):  # a stream's workspaces must exist before it is captured
            once()
        cuda.synchronize()
        with cuda.graph(graph, stream=stream):
            for _ in range(repeats):
                once()

        def run(keep_operands: object = once) -> None:
            graph.replay()
            cuda.synchronize()

        return run
