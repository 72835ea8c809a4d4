"""Opens the engines, which are the libraries that can run a case."""

from __future__ import annotations

import functools
from collections.abc import Callable

from convolt.harness.ggml_cases.engines.base import Engine, EngineTarget
from convolt.harness.ggml_cases.engines.ggml import GgmlEngine
from convolt.harness.ggml_cases.engines.native import NativeEngine
from convolt.harness.ggml_cases.engines.torch import TorchEngine

_ENGINES: dict[str, Callable[[EngineTarget], Engine]] = {
    "convolt": NativeEngine,
    "ggml": GgmlEngine,
    "torch": TorchEngine,
}


@functools.cache
def open_engine(target: EngineTarget) -> Engine:
    return _ENGINES[target.library](target)
