"""The stored format: old files stay readable, and damaged ones are refused."""

import importlib
import json
import pkgutil
from dataclasses import is_dataclass
from typing import get_args

import pytest
from support.saved import FIXTURES

import convolt
from convolt.formats.gguf_writer import write_gguf
from convolt.graph import definitions
from convolt.graph.definitions.convolution import PreciseConvTranspose
from convolt.graph.definitions.elementwise import BINARY, UNARY, MixPairs
from convolt.graph.definitions.leaves import Constant, Input
from convolt.graph.definitions.movement import ViewOp
from convolt.graph.definitions.pixels import FromPixels, ToPixels
from convolt.graph.host_array import host_array
from convolt.graph.node import Op
from convolt.graph.stored.names import OPS
from convolt.graph.stored.values import field_types
from convolt.runtime.program_file import checksum

SAVED = sorted(FIXTURES.glob("*.gguf"))
FIRST = FIXTURES / "version-1.gguf"


def test_every_op_class_has_a_stored_name():
    found, never_saved = set(), (FromPixels, ToPixels, MixPairs, PreciseConvTranspose)
    for module in pkgutil.iter_modules(definitions.__path__, f"{definitions.__name__}."):
        members = vars(importlib.import_module(module.name)).values()
        found |= {member for member in members if type(member) is type and issubclass(member, Op)}
    assert found - {Op, ViewOp, Input, Constant, *never_saved} == set(OPS.values())


def declared_fields(kind, prefix):
    if is_dataclass(kind) and kind.__module__.startswith(definitions.__name__):
        for name, field in field_types(kind).items():
            yield f"{prefix}.{name}"
            yield from declared_fields(field, f"{prefix}.{name}")
    for inner in get_args(kind):
        yield from declared_fields(inner, prefix)


def stored_fields(value, prefix):
    if isinstance(value, dict):
        for name, field in value.items():
            yield f"{prefix}.{name}"
            yield from stored_fields(field, f"{prefix}.{name}")
    if isinstance(value, list):
        for inner in value:
            yield from stored_fields(inner, prefix)


def test_the_fixtures_hold_every_op_field_and_function():
    """After adding one, use it in support/saved.py and pin a new fixture. Never replace an old one."""
    graphs = [
        graph for path in SAVED for graph in json.loads(convolt.read_gguf(path).metadata["convolt.graphs"])
    ]
    nodes = [node for graph in graphs for node in graph["nodes"]]
    assert {node["op"] for node in nodes} == {*OPS, "input", "constant", "elementwise"}
    assert {node["function"] for node in nodes if "function" in node} == {*UNARY, *BINARY}
    stored = {field for node in nodes for field in stored_fields(node.get("fields"), node["op"])}
    assert stored == {field for name, op in OPS.items() for field in declared_fields(op, name)}


@pytest.fixture
def load_changed(tmp_path):
    """Loads the first fixture after a change to its graph or metadata, with a checksum that fits."""

    def load(change=lambda graph: None, **keys):
        file = convolt.read_gguf(FIRST)
        graphs = json.loads(file.metadata["convolt.graphs"])
        change(graphs[0])
        text, tensors = json.dumps(graphs), {name: host_array(t) for name, t in file.tensors.items()}
        keys = {"graphs": text, "crc32": checksum(text, tensors), **keys}
        with (tmp_path / "changed.gguf").open("wb") as stream:
            write_gguf(stream, file.metadata | {f"convolt.{key}": v for key, v in keys.items()}, tensors)
        return convolt.load(tmp_path / "changed.gguf", "cpu")

    return load


def test_a_newer_version_asks_for_an_upgrade(load_changed):
    assert isinstance(load_changed(), convolt.Program)
    with pytest.raises(convolt.FileError, match=r"changed\.gguf: it has format version 2.*upgrade"):
        load_changed(format_version=2)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("conv", {"op": "warp"}, "unknown op 'warp'; a newer convolt"),
        ("conv", {"inputs": [0, 9999]}, "not defined before"),
        ("conv", {"inputs": [0, -1]}, "not defined before"),
        ("conv", {"inputs": [0]}, "damaged"),
        ("input", {"shape": [1, 5, 6, 6]}, "channels"),
        ("input", {"shape": [1, 4, -6, 6]}, "not a possible shape"),
        ("input", {"dtype": "f8"}, "unknown type"),
        ("input", {"dtype": "q4_0"}, "multiple of 32"),
        ("constant", {"shape": [400, 128]}, "cannot have the shape"),
        ("constant", {"tensor": "lost"}, "'lost' is missing"),
        ("elementwise", {"function": "eval"}, "unknown function"),
        ("elementwise", {"function": "add", "inputs": [0, 0, 0]}, "operands"),
        ("elementwise", {"function": "relu", "inputs": [0, 0]}, "operands"),
        ("attention", {"inputs": [0] * 5}, "does not suit"),
    ],
)
def test_a_damaged_node_is_refused(load_changed, op, change, message):
    with pytest.raises(convolt.FileError, match=message):
        load_changed(lambda graph: next(n for n in graph["nodes"] if n["op"] == op).update(change))


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("conv", {"mode": 1}, "unknown field 'mode'"),
        ("conv", {"groups": 2.0}, "expected int"),
        ("conv", {"stride": [0, 1]}, "stride must be positive"),
        ("conv_transpose", {"padding": [1, 1, 1]}, "does not suit"),
        ("concat", {"axis": -1}, "does not suit"),
        ("softmax", {"axis": 4}, "does not suit"),
        ("mean", {"axes": [-1]}, "does not suit"),
        ("pad", {"padding": [[0, 0], [0, 0], [0, 0], [-1, 2]]}, "does not suit"),
        ("pool", {"kind": "median"}, "unknown option"),
        ("resize", {"axes": [{"size": 5, "scale": -1.0}]}, "does not suit"),
        ("resize", {"axes": [{"size": 1, "scale": 1e-60}]}, "does not suit"),
        ("slice", {"ranges": [[0, 1, 1]]}, "does not suit"),
        *(
            ("slice", {"ranges": [[0, 1, 1], [0, 2, 1], [1, 6, 2], last]}, "does not suit")
            for last in ([3, 7, 1], [-1, 3, 1], [4, 0, -1])
        ),
    ],
)
def test_a_damaged_field_is_refused(load_changed, op, change, message):
    with pytest.raises(convolt.FileError, match=message):
        load_changed(lambda graph: next(n for n in graph["nodes"] if n["op"] == op)["fields"].update(change))


@pytest.mark.parametrize(
    "change", [{"outputs": []}, {"returns_tuple": False}, {"arguments": ["array"]}, {"nodes": 3}]
)
def test_a_damaged_graph_is_refused(load_changed, change):
    with pytest.raises(convolt.FileError, match="damaged"):
        load_changed(lambda graph: graph.update(change))


def test_a_truncated_file_or_a_changed_weight_is_refused(tmp_path):
    whole, path = FIRST.read_bytes(), tmp_path / "cut.gguf"
    for size in range(4, len(whole) - 32, 211):
        path.write_bytes(whole[:size])
        with pytest.raises(convolt.FileError, match="cut short"):
            convolt.load(path, "cpu")
    weight = convolt.read_gguf(FIRST).tensors["w0"].tobytes()
    path.write_bytes(whole.replace(weight, bytes(len(weight))))
    with pytest.raises(convolt.FileError, match="checksum"):
        convolt.load(path, "cpu")
