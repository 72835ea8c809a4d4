"""`from_torch`: a PyTorch module as a program. PyTorch is imported by the first call."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from convolt.backends.base import Precision
from convolt.errors import UsageError
from convolt.frontends.int64_watch import WatchedProgram
from convolt.graph.trace import trace
from convolt.runtime.compiled_function import split_arguments
from convolt.runtime.devices import open_device
from convolt.runtime.program import Program, compiled_of, precision_named
from convolt.runtime.workspace import Workspace

if TYPE_CHECKING:
    from convolt.frontends.pytorch.exporting import ImportedModule


def from_torch(
    module: Any, *example_inputs: Any, device: str = "auto", precision: str = "f32", fallback: bool = True
) -> Program:
    """Compiles a copy of a `torch.nn.Module`, in evaluation mode. The options are those of `compile`.

    The program takes the positional arguments of `forward`, in any size, and returns an array or a flat
    tuple of them. If ops are missing, one `UnsupportedError` lists them all.
    """
    if find_spec("torch") is None:
        raise UsageError("from_torch needs PyTorch: install convolt[torch]")
    from convolt.frontends.pytorch.exporting import ImportedModule

    function, chosen = ImportedModule(module, example_inputs), precision_named(precision)
    return imported_program(function, example_inputs, Workspace(open_device(device)), chosen, fallback)


def imported_program(
    function: ImportedModule,
    examples: Sequence[Any],
    workspace: Workspace,
    precision: Precision,
    fallback: bool,
) -> Program:
    signature, _ = split_arguments(examples)
    trace(function, signature)  # which shows whether it computes with int64
    kind = WatchedProgram if function.computes_int64 else Program
    compiled = compiled_of(program := kind(function, workspace, precision, fallback))
    compiled.plan(signature)  # so that whatever is unsupported is reported now
    compiled.remember(signature)
    return program
