"""The `Program` that `convolt.load` gives for an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from convolt.backends.base import Precision
from convolt.errors import UnsupportedError
from convolt.frontends.onnx.function import OnnxFunction, as_static
from convolt.frontends.onnx.values import NeedsValues
from convolt.runtime.inspection.profile import Profile
from convolt.runtime.program import Program, compiled_of
from convolt.runtime.workspace import Workspace


class OnnxProgram(Program):
    """Takes the model's inputs in order, and gives its outputs in the types that it declares."""

    def __init__(
        self, function: OnnxFunction, workspace: Workspace, precision: Precision, fallback: bool
    ) -> None:
        super().__init__(function.watched, workspace, precision, fallback)
        self._function = function
        self._static: frozenset[int] = frozenset()  # the inputs that have proved to decide a shape

    def __call__(self, *arguments: Any, keep: bool = False) -> Any:
        returned, types = (
            self._on(arguments, partial(super().__call__, keep=keep)),
            self._function.result_types,
        )
        results, peaks = returned[: len(types)], returned[len(types) :]
        if any(np.asarray(peak) >= 2**31 for peak in peaks):
            raise UnsupportedError("the model computes an int64 that does not fit in convolt's 32 bits")
        if not keep:
            results = tuple(x.astype(dtype, copy=False) for x, dtype in zip(results, types, strict=True))
        return results[0] if len(results) == 1 else results

    def explain(self, *arguments: Any) -> str:
        return str(self._on(arguments, super().explain))

    def profile(self, *arguments: Any) -> Profile:
        profile: Profile = self._on(arguments, super().profile)
        return profile

    def save(self, path: str | os.PathLike[str], *examples: Any) -> None:
        """The saved program gives integers as int32, and does not watch them."""
        compiled = compiled_of(self)
        plain = Program(self._function, compiled.workspace, compiled.precision, fallback=True)
        for signature in compiled.signatures():
            compiled_of(plain).remember(signature)
        self._on(examples, partial(plain.save, path))

    def _on(self, arguments: Sequence[Any], method: Callable[..., Any]) -> Any:
        arrays = [np.asarray(each) if isinstance(each, int | float | str) else each for each in arguments]
        while True:
            try:
                return method(*(as_static(x) if at in self._static else x for at, x in enumerate(arrays)))
            except NeedsValues as error:
                self._static |= error.positions
