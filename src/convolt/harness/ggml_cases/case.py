"""Defines `Case`, which tells the harness all that it needs to know about an op."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from convolt.errors import UnsupportedError, UsageError
from convolt.formats.dtypes import DType
from convolt.graph.tensor import Tensor
from convolt.harness.ggml_cases.operand import Allocation, Operand

Data = Mapping[str, NDArray[Any]]  # each allocation's stored bytes, by name

# The most that the harness will hold in memory for one case.
MAX_ELEMENTS = 2**29


class ErrorLimits(NamedTuple):
    """The largest normalised mean squared error that passes: for us at each precision, and for ggml."""

    f32: float
    f16: float
    ggml: float


class GgmlCall(Protocol):
    def __call__(self, function: str, *arguments: Any) -> Any:
        """Returns the tensor that `ggml_<function>(context, *arguments)` makes."""


class Case:
    """One op on one set of shapes and types.

    A subclass is a frozen dataclass whose fields are those of ggml's case string, in its order. `build`,
    `reference`, `ggml` and `torch` each get the operands, as four-axis tensors of their own kind.
    """

    op: ClassVar[str]
    multiplies: ClassVar[bool] = False  # at f16 precision, its operands may be rounded to f16
    same_in_torch: ClassVar[bool] = False  # `build` works on `torch.nn.functional` too
    former_names: ClassVar[Mapping[str, str]] = {}  # of fields, in logs of older versions of ggml

    def operands(self) -> tuple[Operand, ...]:
        raise NotImplementedError

    def result(self) -> Operand:
        raise NotImplementedError

    def build(self, ops: Any, operands: list[Tensor]) -> Tensor:
        """Computes the result with `convolt.ops`, in any shape that has its elements in order."""
        raise NotImplementedError

    def reference(self, operands: list[NDArray[Any]]) -> NDArray[Any]:
        """Computes the result with NumPy from decoded operands, without rounding to its type."""
        raise NotImplementedError

    def ggml(self, call: GgmlCall, operands: list[Any]) -> Any:
        raise NotImplementedError

    def ggml_composed(self, call: GgmlCall, operands: list[Any]) -> Any:
        """Builds what ggml's users run where a backend lacks the op. Only a peer takes this way."""
        raise UnsupportedError("ggml's supports_op declines it")

    def torch(self, functional: Any, operands: list[Any]) -> Any:
        if not self.same_in_torch:
            raise UnsupportedError(f"PyTorch has no counterpart of this {self.op}")
        return self.build(functional, operands)

    @classmethod
    def sweep(cls) -> Iterator[Self]:
        """Yields the built-in cases of `test` and `support`."""
        return iter(())

    @classmethod
    def benchmarks(cls) -> Iterator[Self]:
        """Yields the built-in cases of `perf`."""
        return iter(())

    @property
    def limits(self) -> ErrorLimits:
        return ErrorLimits(1e-7, 1e-7, 1e-7)

    @property
    def flops(self) -> int:
        """The op's FLOPs as ggml counts them, or 0 for an op that is rated by its bytes."""
        return 0

    @property
    def nbytes(self) -> int:
        return sum(each.dtype.nbytes(each.size) for each in (*self.operands(), self.result()))

    @property
    def pipeline_key(self) -> Hashable:
        """A key shared by cases that are likely to share pipelines, and so are best run by one worker."""
        return self

    @property
    def matrix_cells(self) -> list[tuple[str, DType]]:
        """The cells of `support --matrix` that this case answers for, as a column and a type each."""
        return [(self.op, self.allocations()[0].dtype)]

    @property
    def parameters(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = ((field.name, getattr(self, field.name)) for field in fields)
        return ",".join(f"{name}={_printed(value)}" for name, value in values if value is not None)

    def __str__(self) -> str:
        return f"{self.op}({self.parameters})"

    @property
    def checksum(self) -> int:
        return zlib.crc32(str(self).encode())

    def allocations(self) -> list[Allocation]:
        """Lists the operands' allocations that hold data, without those that only give a shape."""
        every = dict.fromkeys(operand.allocation for operand in self.operands())
        return [allocation for allocation in every if allocation.use != "shape"]

    def random_data(self, seed: int) -> Data:
        """Draws the operands' data, which depends on the case and the seed alone."""
        rng = np.random.default_rng([seed, self.checksum])
        return {allocation.name: allocation.random(rng) for allocation in self.allocations()}


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise UsageError(problem)


def require_holdable(elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise UnsupportedError(f"the harness holds at most {MAX_ELEMENTS} elements a case, not {elements}")


def _printed(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(str, value))}]"
    return str(int(value) if isinstance(value, bool) else value)
