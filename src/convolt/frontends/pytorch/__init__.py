"""`from_torch`: a PyTorch module as a program. PyTorch is imported by the first call."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from convolt.errors import UsageError
from convolt.runtime.compiled_function import split_arguments
from convolt.runtime.program import Program, compile, compiled_of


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

    program = compile(ImportedModule(module, example_inputs), device, precision, fallback)
    compiled, (signature, _) = compiled_of(program), split_arguments(example_inputs)
    compiled.plan(signature)  # so that whatever is unsupported is reported now
    compiled.remember(signature)
    return program
