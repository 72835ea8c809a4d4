"""`compile` and the programs that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from convolt.backends.base import Precision
from convolt.errors import UsageError
from convolt.graph.trace import trace
from convolt.runtime.compiled_function import CompiledFunction, split_arguments
from convolt.runtime.devices import open_device
from convolt.runtime.inspection.profile import Profile
from convolt.runtime.program_file import SavedFunction, describe, write_program
from convolt.runtime.sizes import memory_limit
from convolt.runtime.workspace import Workspace


def precision_named(name: str) -> Precision:
    match name.lower() if isinstance(name, str) else name:
        case "f16":
            return "f16"
        case "f32":
            return "f32"
    raise UsageError(f'precision is "f16" or "f32", not {name!r}')


class Program:
    """A compiled function. It is traced and recorded at the first call with each input shape."""

    def __init__(
        self, function: Callable[..., Any], workspace: Workspace, precision: Precision, fallback: bool
    ) -> None:
        self._compiled = CompiledFunction(function, workspace, precision, fallback)

    @property
    def device(self) -> str:
        return self._compiled.device

    @property
    def precision(self) -> str:
        return self._compiled.precision

    def __call__(self, *arguments: Any, keep: bool = False) -> Any:
        """Runs the function on arrays. With `keep`, the results are `DeviceArray`s."""
        return self._compiled(*arguments, keep=keep)

    def explain(self, *arguments: Any) -> str:
        """Lists each node's device, kernel and reason for any fallback, and the peak memory. Runs nothing."""
        return self._compiled.explain(*arguments)

    def profile(self, *arguments: Any) -> Profile:
        """Gives what `explain` does, with the time that each node takes when run by itself."""
        return self._compiled.profile(*arguments)

    def save(self, path: str | os.PathLike[str], *examples: Any) -> None:
        """Writes the graphs and weights as one GGUF file, for `convolt.load` and `convolt run`.

        It serves every input signature seen so far, and that of `examples`, the arguments of one more call.
        """
        if not isinstance(path, str | os.PathLike) or not Path(path).name:
            raise UsageError(f"save needs the name of a file first, not {path!r:.60}")
        compiled = self._compiled
        with compiled.workspace.lock:
            seen = [*compiled.signatures(), *([split_arguments(examples)[0]] if examples else [])]
            if not seen:
                raise UsageError("no input shape to save for: call the program first, or pass example inputs")
            signatures = {describe(signature): signature for signature in seen}.values()
            traces = ((signature, trace(compiled.function, signature)) for signature in signatures)
            write_program(Path(os.path.expanduser(path)), traces, compiled.precision)  # noqa: PTH111


def compiled_of(program: Program) -> CompiledFunction:
    """What lies behind a program, with the methods that are not for users."""
    return program._compiled


def compile(
    function: Callable[..., Any], device: str = "auto", precision: str = "f32", fallback: bool = True
) -> Program:
    """Compiles a function over `convolt.ops` that takes arrays and returns one or a tuple.

    Arrays that it closes over are constants, and Python scalars among its arguments are static. With
    `precision="f16"`, operands and activations may be f16, which matrix units need; sums stay f32. A node
    that the device declines runs on the CPU, or without `fallback` raises `UnsupportedError`.
    """
    if not callable(function):
        raise UsageError(f"compile needs a function, not {type(function).__name__}")
    chosen = precision_named(precision)
    return Program(function, Workspace(open_device(device)), chosen, fallback)


def saved_program(
    function: SavedFunction, device: str, precision: str | None, max_memory: int | str | None = None
) -> Program:
    chosen = precision_named(function.precision if precision is None else precision)
    program = Program(
        function, Workspace(open_device(device), memory_limit(max_memory)), chosen, fallback=True
    )
    for variant in function.variants:
        compiled_of(program).remember(variant.signature)
    return program
