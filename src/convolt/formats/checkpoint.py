"""The contents of a weight file, in the one form that the reader of every format gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from convolt.formats.quantized import Quantized
from convolt.input_limits import AXES, NAME_LENGTH

Weight = TypeVar("Weight")


class StoredTensor(NamedTuple):
    """A tensor in a file. Its shape comes from the header, so a network is recognised before any is read.

    `read` gives a fresh array at each call and keeps nothing in memory. The file is held open, so on POSIX
    the values stay the same after it is deleted, renamed or replaced. If it is changed in place, `read`
    raises `FileError` or gives other values.
    """

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any] | Quantized]


@dataclass(frozen=True)
class Layer(Generic[Weight]):
    """One layer of a file that stores a graph, as ncnn's files do. Settings have numbers for names."""

    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: dict[int, tuple[float, ...]]
    weights: list[Weight] = field(default_factory=list)  # each has one axis

    def number(self, key: int, default: float = 0) -> float:
        return (self.settings.get(key) or (default,))[0]

    def integer(self, key: int, default: int = 0) -> int:
        return int(self.number(key, default))

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.kind})"


def is_size(number: object) -> bool:
    return type(number) is int and 0 <= number < 2**63


def check_entry(path: Path, name: str, axes: int = 0) -> None:
    NAME_LENGTH.check(len(name), path)
    AXES.check(axes, f"{path}: tensor {name!r}")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)
    layers: Sequence[Layer[StoredTensor]] = ()  # ncnn stores a graph, with nameless weights in its layers
    metadata: Mapping[str, Any] = field(default_factory=dict)  # only GGUF files have any
    has_ggml_shapes: bool = False  # such shapes lack leading 1s, and fold five axes into four
