"""Saved programs: one GGUF file of traced graphs and their weights. docs/saved-programs.md has the format."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convolt.atomic import atomic_file
from convolt.backends.base import Precision
from convolt.errors import FileError, UsageError
from convolt.formats.checkpoint import Checkpoint
from convolt.formats.gguf_file import read_gguf, read_gguf_checkpoint
from convolt.formats.gguf_writer import write_gguf
from convolt.formats.json_file import parse_json
from convolt.graph.host_array import HostArray, host_array
from convolt.graph.node import Graph, Node
from convolt.graph.stored.nodes import ConstantTable, Json, decode_graph, encode_graph
from convolt.graph.stored.values import decode, encode
from convolt.graph.tensor import Tensor, from_file, node_of
from convolt.graph.trace import TensorType, Trace

ARCHITECTURE = "convolt"
FORMAT_VERSION = 1

# How Python, or a shape rule, reacts to a value of the wrong kind, length or size.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class SavedGraph(NamedTuple):
    """The graph for one signature: a `TensorType` for each array, and the static arguments."""

    signature: Sequence[object]
    graph: Graph
    returns_tuple: bool


@dataclass(frozen=True)
class SavedFunction:
    """Stands in for the function that was saved, so that a `Program` can trace it."""

    variants: Sequence[SavedGraph]
    precision: Precision
    is_upscaler: bool = False  # it was saved as one, and so loads as a model

    def __call__(self, *arguments: object) -> Tensor | tuple[Tensor, ...]:
        tensors = [node_of(item) for item in arguments if isinstance(item, Tensor)]
        variant = self._variant(
            [TensorType(a.shape, node_of(a).dtype) if isinstance(a, Tensor) else a for a in arguments]
        )
        results = tuple(map(Tensor, variant.graph.outputs_for(tensors)))
        return results if variant.returns_tuple else results[0]

    def _variant(self, signature: Sequence[object]) -> SavedGraph:
        for variant in self.variants:
            if describe(variant.signature) == describe(signature):
                return variant
        raise self.not_saved_for(signature)

    def not_saved_for(self, signature: Sequence[object]) -> UsageError:
        saved = " and ".join(describe(variant.signature) for variant in self.variants)
        return UsageError(f"this program was saved for {saved}, not for {describe(signature)}")


def describe(signature: Sequence[object]) -> str:
    """Two signatures are the same if this is."""

    def word(item: object) -> str:
        if isinstance(item, TensorType):
            return f"{item.dtype}{list(item.shape)}"
        return repr(item.item() if isinstance(item, np.generic) else item)

    return f"({', '.join(map(word, signature))})"


def write_program(
    path: Path,
    traces: Iterable[tuple[Sequence[object], Trace]],
    precision: Precision,
    is_upscaler: bool = False,
) -> None:
    weights = ConstantTable()
    graphs = [
        {"arguments": list(map(_encode_argument, signature)), "returns_tuple": returns_tuple}
        | encode_graph(graph, weights)
        for signature, (graph, returns_tuple) in traces
    ]
    text = json.dumps(graphs, separators=(",", ":"), allow_nan=False)
    _decode_variants(text, weights.nodes)  # better to fail now than to leave a file that does not load
    metadata: dict[str, str | int] = {
        "general.architecture": ARCHITECTURE,
        "convolt.format_version": FORMAT_VERSION,
        "convolt.precision": precision,
        "convolt.graphs": text,
        "convolt.crc32": checksum(text, weights.tensors),
    }
    if is_upscaler:
        metadata["convolt.task"] = "upscale"
    with atomic_file(path) as file:
        write_gguf(file, metadata, weights.tensors)


def holds_program(path: Path) -> bool:
    """Raises `FileError` for a damaged GGUF file, whatever it holds."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
    except OSError:
        return False
    return is_gguf and read_gguf(path).metadata.get("general.architecture") == ARCHITECTURE


def read_program(path: Path) -> SavedFunction:
    file = read_gguf_checkpoint(path)
    try:
        return _decode_file(file)
    except FileError as error:
        raise FileError(f"{path}: {error}") from None
    except _MALFORMED as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileError(f"{path}: the saved program is damaged: {problem!s:.500}") from None


def checksum(text: str, tensors: Mapping[str, HostArray]) -> int:
    value = zlib.crc32(text.encode())
    for data, _, dtype in tensors.values():
        value = zlib.crc32(data.data, zlib.crc32(dtype.name.encode(), value))
    return value


def _decode_file(file: Checkpoint) -> SavedFunction:
    metadata = file.metadata
    if metadata.get("general.architecture") != ARCHITECTURE:
        raise FileError("this GGUF file is not a saved program")
    version = decode(metadata["convolt.format_version"], int)
    if not 1 <= version <= FORMAT_VERSION:
        raise FileError(
            f"it has format version {version}, and this convolt reads up to {FORMAT_VERSION}; upgrade convolt"
        )
    tensors = {name: stored.read() for name, stored in file.tensors.items()}
    text = decode(metadata["convolt.graphs"], str)
    if (
        checksum(text, {name: host_array(each) for name, each in tensors.items()})
        != metadata["convolt.crc32"]
    ):
        raise ValueError("its checksum does not match")
    nodes = {
        name: node_of(from_file(each, file.tensors[name].read, file.path)) for name, each in tensors.items()
    }
    precision = decode(metadata["convolt.precision"], Precision)
    return SavedFunction(_decode_variants(text, nodes), precision, metadata.get("convolt.task") == "upscale")


def _decode_variants(text: str, tensors: Mapping[str, Node]) -> list[SavedGraph]:
    variants = [_decode_variant(stored, tensors) for stored in parse_json(text, "the graph")]
    if not variants:
        raise ValueError("it holds no graph")
    return variants


def _decode_variant(stored: Json, tensors: Mapping[str, Node]) -> SavedGraph:
    graph, arguments = decode_graph(stored, tensors), stored["arguments"]
    returns_tuple = decode(stored["returns_tuple"], bool)
    if arguments.count("array") != len(graph.inputs) or (len(graph.outputs) > 1 and not returns_tuple):
        raise ValueError("a graph does not fit its signature")
    arrays = (TensorType(node.shape, node.dtype) for node in graph.inputs)
    signature = [next(arrays) if item == "array" else _decode_static(item) for item in arguments]
    return SavedGraph(signature, graph, returns_tuple)


_STATIC_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float, "str": str}


def _encode_argument(item: object) -> Any:
    if isinstance(item, TensorType):
        return "array"
    for name, kind in _STATIC_TYPES.items():
        if isinstance(item, kind):
            return {name: encode(item, kind)}
    return None


def _decode_static(stored: Json | None) -> object:
    if stored is None:
        return None
    ((name, value),) = stored.items()
    return decode(value, _STATIC_TYPES[name])
