"""Gets a module's graph from `torch.export`, once for each input shape."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from convolt.errors import UnsupportedError, UsageError
from convolt.frontends.int64_watch import peak
from convolt.frontends.pytorch.exportable import Exportable, frozen_copy
from convolt.frontends.pytorch.interpreter import Interpreted, interpret
from convolt.frontends.pytorch.translations import TRANSLATIONS, name_of
from convolt.frontends.pytorch.weights import ModuleWeights
from convolt.graph.tensor import Tensor

_MAX_EXPORTED_SHAPES = 8


class _Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class ImportedModule:
    """A function over `convolt.ops` that computes what a module did when it was given."""

    def __init__(self, module: Any, examples: Sequence[Any], name: str = "") -> None:
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"from_torch needs a torch.nn.Module, not {type(module).__name__}")
        if not examples:
            raise UsageError("from_torch needs an example of each input: from_torch(module, x)")
        self._name = name or type(module).__name__
        self._dtypes = [_integer_dtype(example) for example in examples]
        self._module = Exportable(frozen_copy(module))
        self._constants: dict[str, Tensor] = {}  # those of the latest trace
        self.computes_int64: bool | None = None  # as the first trace shows
        self._exported = lru_cache(_MAX_EXPORTED_SHAPES, typed=True)(self._export)

    def __call__(self, *arguments: Any) -> Any:
        results = self._interpreted(arguments).results
        return results[0] if len(results) == 1 else tuple(results)

    def watched(self, *arguments: Any) -> tuple[Tensor, ...]:
        results, int64_as_floats = self._interpreted(arguments)
        return *results, peak(int64_as_floats)

    def _interpreted(self, arguments: Sequence[Any]) -> Interpreted:
        if len(arguments) != len(self._dtypes):
            raise UsageError(
                f"{self._name} was imported with {len(self._dtypes)} inputs, not {len(arguments)}"
            )
        signature = [
            _exported_as(argument, dtype) if isinstance(argument, Tensor) else argument
            for argument, dtype in zip(arguments, self._dtypes, strict=True)
        ]
        exported = self._exported(*signature)
        weights = ModuleWeights(exported, self._constants)
        interpreted = interpret(exported, arguments, weights, self._name)
        self._constants = weights.constants
        if self.computes_int64 is None:
            self.computes_int64 = bool(interpreted.int64_as_floats)
        if interpreted.int64_as_floats and not self.computes_int64:
            raise UnsupportedError(f"{self._name} computes int64 at this size only; import it with this one")
        return interpreted

    def _export(self, *signature: Any) -> Any:
        inputs = tuple(
            torch.zeros(item.shape, dtype=item.dtype) if isinstance(item, _Input) else item
            for item in signature
        )
        try:
            with torch.no_grad(), warnings.catch_warnings():
                # Both are about PyTorch's own internals, which the caller cannot change.
                warnings.simplefilter("ignore", FutureWarning)
                warnings.filterwarnings("ignore", "The tensor attribute")
                exported = torch.export.export(self._module, inputs, strict=False)
                return exported.run_decompositions(_decompositions())
        except Exception as error:  # `forward` is the user's code, and may raise anything
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            shapes = [list(item.shape) for item in signature if isinstance(item, _Input)]
            raise UnsupportedError(
                f"torch.export cannot trace {self._name} with inputs {shapes}: {cause}"
            ) from error


def _integer_dtype(example: Any) -> Any:
    """Returns an example's type, or None if it holds floats or is static. Traced integers are all i32."""
    if example is None or isinstance(example, bool | int | float | str):
        return None
    if isinstance(example, torch.Tensor):
        return None if example.is_floating_point() else example.dtype
    if not hasattr(example, "shape"):
        raise UsageError(f"from_torch takes each input as one tensor or array, not {type(example).__name__}")
    return {"b": torch.bool, "i": torch.int64, "u": torch.int64}.get(np.asarray(example).dtype.kind)


def _exported_as(argument: Tensor, integer_dtype: Any) -> _Input:
    is_integer = integer_dtype is not None and argument.dtype == "i32"
    return _Input(argument.shape, integer_dtype if is_integer else torch.float32)


def _decompositions() -> Any:
    """Returns the rules by which PyTorch rewrites in-place ops, and those that we lack, in simpler ones."""
    table = torch.export.default_decompositions()
    for op in list(table.keys()):
        if name_of(op) in TRANSLATIONS:
            table.pop(op)
    return table
