"""The `Program` that `convolt.load` gives for an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from convolt.backends.base import Precision
from convolt.frontends.int64_watch import WatchedProgram
from convolt.frontends.onnx.function import OnnxFunction, as_static
from convolt.frontends.onnx.values import NeedsValues
from convolt.runtime.inspection.profile import Profile
from convolt.runtime.workspace import Workspace


class OnnxProgram(WatchedProgram):
    """Takes the model's inputs in order, and gives its outputs in the types that it declares."""

    def __init__(
        self, function: OnnxFunction, workspace: Workspace, precision: Precision, fallback: bool
    ) -> None:
        super().__init__(function, workspace, precision, fallback)
        self._result_types = function.result_types
        self._static: frozenset[int] = frozenset()  # the inputs that have proved to decide a shape

    def __call__(self, *arguments: Any, keep: bool = False) -> Any:
        returned, types = self._on(arguments, partial(super().__call__, keep=keep)), self._result_types
        if keep:
            return returned
        if len(types) == 1:
            return returned.astype(types[0], copy=False)
        return tuple(x.astype(dtype, copy=False) for x, dtype in zip(returned, types, strict=True))

    def explain(self, *arguments: Any) -> str:
        return str(self._on(arguments, super().explain))

    def profile(self, *arguments: Any) -> Profile:
        profile: Profile = self._on(arguments, super().profile)
        return profile

    def save(self, path: str | os.PathLike[str], *examples: Any) -> None:
        self._on(examples, partial(super().save, path))

    def _on(self, arguments: Sequence[Any], method: Callable[..., Any]) -> Any:
        arrays = [np.asarray(each) if isinstance(each, int | float | str) else each for each in arguments]
        while True:
            try:
                return method(*(as_static(x) if at in self._static else x for at, x in enumerate(arrays)))
            except NeedsValues as error:
                self._static |= error.positions
