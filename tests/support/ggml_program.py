"""Plays the program and the plugin for an engine in this process, with ggml's own library and CPU backend."""

import ctypes
import functools
import math
import os
import sys
from collections import Counter
from ctypes import c_bool, c_int, c_int64, c_size_t
from pathlib import Path

import numpy as np
import pytest

from convolt.formats.codecs import decode, encode
from convolt.formats.dtypes import dtype_named
from convolt.frontends.ggml.description import GgmlGraph, GgmlTensor
from convolt.frontends.ggml.engine import GraphEngine
from convolt.frontends.ggml.translation import Translator
from convolt.graph.host_bytes import HostBytes
from convolt.harness.ggml_cases.engines.ggml_library import ContextParameters, GgmlLibrary, Pointer
from convolt.runtime.devices import open_device
from convolt.runtime.plan import plan_graph
from support import ROOT, nmse, uniform

sys.path.insert(0, str(ROOT / "benchmarks"))
from ggml_replay import OUTPUT_FLAG, Replay, TensorFields, open_backend  # noqa: F401

_GRAPH_SIZE = c_size_t(20000)


@functools.cache
def _ggml(folder):
    library = GgmlLibrary(Path(folder))
    return library, open_backend(library, "CPU", threads=1)


def ggml():
    """ggml's library and its CPU backend; skips the test without them."""
    return _ggml(os.environ.get("CONVOLT_GGML") or pytest.skip("CONVOLT_GGML is not set"))


class HostGraph:
    """A graph of ggml's as the plugin describes it, and as the engine's `ProgramMemory`."""

    def __init__(self, graph, weights=()):
        self._library, self._backend = ggml()
        call = self._library.call
        count = call("ggml_graph_n_nodes", graph, returns=c_int)
        self._nodes = [call("ggml_graph_node", graph, at).value for at in range(count)]
        self._addresses = list(self._nodes)
        self._indices = {address: index for index, address in enumerate(self._nodes)}
        self._read = {s for node in self._nodes for s in TensorFields.from_address(node).src if s != node}
        tensors = [
            self._describe(index, at, weights) for index, at in enumerate(self._addresses)
        ]  # which grows
        self.description = GgmlGraph(tuple(tensors), tuple(range(count)))
        self._identity = object()
        self.versions, self.uploaded, self.host_ranges, self.descriptions = Counter(), set(), [], 0

    def compute_with(self, engine):
        def describe():
            self.descriptions += 1
            return self.description

        engine.compute(repr((self._identity, self.versions)).encode(), describe, self)

    def index_of(self, tensor):
        return self._indices[tensor.value]

    def bytes_of(self, tensor):
        return bytes_of(Pointer(self._addresses[tensor]))

    def version_of(self, tensor):
        return self._identity, tensor, self.versions[tensor]

    def mark_written(self, tensor):
        self.versions[tensor] += 1

    def mark_uploaded(self, tensor):
        self.uploaded.add(tensor)

    def run_on_host(self, nodes):
        self.host_ranges.append(nodes)
        call = self._library.call
        context = call("ggml_init", ContextParameters(2**22, None, True))
        part = call("ggml_new_graph_custom", context, _GRAPH_SIZE, False)
        for position in nodes:
            call("ggml_graph_add_node", part, Pointer(self._nodes[position]))
        assert call("ggml_backend_graph_compute", self._backend, part, returns=c_int) == 0
        call("ggml_free", context)

    def _index(self, address):
        if address is not None and address not in self._indices:
            self._indices[address] = len(self._addresses)
            self._addresses.append(address)
        return self._indices.get(address)

    def _describe(self, index, address, weights):
        fields, is_node = TensorFields.from_address(address), index < len(self._nodes)
        return GgmlTensor(
            self._library.text("ggml_op_desc", Pointer(address)) if is_node else "NONE",
            self._library.text("ggml_type_name", fields.type),
            tuple(fields.ne),
            tuple(fields.nb),
            bytes(fields.params),
            tuple(map(self._index, fields.src)) if is_node else (),
            self._index(fields.view_src),
            fields.view_offs,
            is_node and (bool(fields.flags & OUTPUT_FLAG) or address not in self._read),
            address in weights,
        )


def fields_of(tensor):
    return TensorFields.from_address(tensor.value)


def bytes_of(tensor):
    if not (nbytes := ggml()[0].call("ggml_nbytes", tensor, returns=c_size_t)):
        return np.empty(0, "u1")
    return np.frombuffer((ctypes.c_char * nbytes).from_address(fields_of(tensor).data), "u1")


def values_of(tensor):
    """Every value in a tensor's bytes as a flat copy, so with whatever lies between a view's elements."""
    dtype = dtype_named(ggml()[0].text("ggml_type_name", fields_of(tensor).type))
    data = bytes_of(tensor)
    return (
        (data.view(dtype.numpy) if dtype.numpy else decode(data.reshape(-1, dtype.block_bytes), dtype))
        .astype("f8")
        .ravel()
    )


class SmallGraph:
    """Builds a graph with ggml's functions, which are its methods without `ggml_` and the context.

    `build` is given this object, and returns the tensors to compute, in order. ggml's own allocator places
    them, so that addresses are reused as in a real program.
    """

    def __init__(self, build):
        self._library, self._backend = ggml()
        call, room = self._library.call, ContextParameters(2**22, None, True)
        self._context, self._kept_context = call("ggml_init", room), call("ggml_init", room)
        self._data, self._weights, self.kept = [], set(), []
        built = build(self)
        self.results = built if isinstance(built, list) else [built]
        self._graph = call("ggml_new_graph_custom", self._context, _GRAPH_SIZE, False)
        for result in self.results:
            call("ggml_set_output", result)
            call("ggml_build_forward_expand", self._graph, result)
        self._buffer = call("ggml_backend_alloc_ctx_tensors", self._kept_context, self._backend)
        self._allocator = call(
            "ggml_gallocr_new", call("ggml_backend_get_default_buffer_type", self._backend)
        )
        assert call("ggml_gallocr_alloc_graph", self._allocator, self._graph, returns=c_bool)
        self.host = HostGraph(self._graph, self._weights)

    def __getattr__(self, name):
        def call(*arguments):
            typed = (c_int64(each) if type(each) is int else each for each in arguments)
            return self._library.call(f"ggml_{name}", self._context, *typed)

        return call

    def input(self, *ne, type="f32", values=None):
        """A leaf whose address the allocator may give to a result."""
        tensor = self._leaf(self._context, ne, type, values)
        self._library.call("ggml_set_input", tensor)
        return tensor

    def cache(self, *ne, type="f32", values=None):
        """A leaf that outlives the graph."""
        self.kept.append(self._leaf(self._kept_context, ne, type, values))
        return self.kept[-1]

    def weight(self, *ne, type="f32", values=None):
        self._weights.add(self.cache(*ne, type=type, values=values).value)
        return self.kept[-1]

    def on_ggml(self):
        """The values of the results, and of the caches and weights afterwards."""
        return self._outcome(
            lambda: self._library.call("ggml_backend_graph_compute", self._backend, self._graph)
        )

    def on(self, engine):
        return self._outcome(lambda: self.host.compute_with(engine))

    def hold(self, tensor, values):
        """Changes what a leaf holds at the start of each run."""
        self._data.append((tensor, np.ascontiguousarray(values).reshape(-1).view("u1")))

    def _leaf(self, context, ne, type, values):
        dtype = dtype_named(type)
        tensor = self._library.call("ggml_new_tensor", context, dtype, len(ne), (c_int64 * len(ne))(*ne))
        given = (
            uniform(*ne[::-1], seed=len(self._data)) if values is None else np.broadcast_to(values, ne[::-1])
        )
        self.hold(
            tensor,
            given.astype(dtype.numpy)
            if dtype.numpy
            else encode(given.astype("f4").reshape(-1, dtype.block_size), dtype),
        )
        return tensor

    def _outcome(self, compute):
        for result in self.results:
            bytes_of(result)[:] = 0xFF  # so that nothing passes on what an earlier run left
        for tensor, data in self._data:
            bytes_of(tensor)[:] = data
        compute()
        return [values_of(tensor) for tensor in self.results + self.kept]

    def __del__(self):
        self._library.call("ggml_gallocr_free", self._allocator)
        self._library.call("ggml_backend_buffer_free", self._buffer)
        for context in self._context, self._kept_context:
            self._library.call("ggml_free", context)


def assert_same_values(results, expected, limit=1e-10):
    for result, reference in zip(results, expected, strict=True):
        is_number = np.isfinite(reference)
        np.testing.assert_array_equal(result[~is_number], reference[~is_number])
        assert nmse(result[is_number], reference[is_number]) <= limit


def assert_matches_ggml(build, device, limit=1e-10, precision="f32"):
    """With no node on the host, every result, cache and weight ends up as it does on ggml's CPU backend."""
    graph, engine = SmallGraph(build), GraphEngine(device, precision, None, fallback=False)
    assert_same_values(graph.on(engine), graph.on_ggml(), limit)
    assert engine.report()["repeats_at_f32"] == 0


def plan_of(description, device, precision="f16"):
    """The plan of a whole graph, whose weights are all ones. Nothing is allocated."""

    def weight(index):
        tensor = description.tensors[index]
        dtype, size = dtype_named(tensor.type), math.prod(tensor.ne)
        return HostBytes(("ones", dtype, size, index), dtype.nbytes(size), lambda: np.ones(size, dtype.numpy))

    translation = Translator(description, weight).translate(range(len(description.nodes)))
    assert not translation.reason
    return plan_graph(translation.graph, open_device(device), precision)
