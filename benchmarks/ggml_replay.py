"""Rebuilds recorded ggml graphs in ggml's own library, with seeded weights, and runs them on a ggml device.

    python benchmarks/ggml_replay.py LIBRARY_FOLDER DEVICE GRAPH.json.gz... [--matrices q8_0] [--save FOLDER]

DEVICE is CPU, Vulkan0, or convolt under `convolt ggml`. As in stable-diffusion.cpp there is no scheduler.
A run sets the inputs, computes and reads the result. Every device gets the same numbers, and each run other
inputs, so the arrays that --save writes, of the last run, can be compared between devices. It prints one
JSON object for each graph.
"""

import argparse
import ctypes
import gzip
import json
import math
import os
import statistics
import time
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from convolt.formats.dtypes import dtype_named
from convolt.harness.ggml_cases.engines.ggml_library import ContextParameters, GgmlLibrary, Pointer

VIEWS = {"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}
OUTPUT_FLAG = 2
WEIGHTS_USAGE = 1


class TensorFields(ctypes.Structure):
    """The leading fields of `struct ggml_tensor`."""

    _fields_ = (
        *(("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4), ("op", c_int)),
        *(("params", c_int * 16), ("flags", c_int), ("src", c_void_p * 10), ("view_src", c_void_p)),
        *(("view_offs", c_size_t), ("data", c_void_p)),
    )


def open_backend(library, device, threads=None):
    """Starts a device of ggml's own, or else one that a plugin in GGML_BACKEND_PATH registers."""
    if device == "CPU" or device.startswith("Vulkan"):
        registry, _ = library.backend(device)
        index = c_size_t(int(device.removeprefix("CPU").removeprefix("Vulkan") or 0))
        backend = library.call(
            "ggml_backend_dev_init", library.call("ggml_backend_reg_dev_get", registry, index), None
        )
        if setter := library.call(
            "ggml_backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads"
        ):
            ctypes.CFUNCTYPE(None, c_void_p, c_int)(setter.value)(backend, threads or os.cpu_count())
        return backend
    loader = ctypes.CDLL(str(library.path.with_name(library.path.name.replace("-base", ""))))
    loader.ggml_backend_load_all()
    loader.ggml_backend_init_by_name.restype = Pointer
    if not (backend := loader.ggml_backend_init_by_name(device.encode(), None)):
        raise SystemExit(f"ggml has no device {device}")
    return backend


class Replay:
    """A recorded graph. `matrices` is the type of its weight matrices. It has no memory until `load`."""

    def __init__(self, library, path, matrices="f16"):
        self.name = path.name.split(".")[0]
        self._library, self._call = library, library.call
        self._tensors = json.loads(gzip.decompress(path.read_bytes()))["tensors"]
        self._readers = _first_readers(self._tensors)
        self._noise = np.random.default_rng(0).standard_normal(1_000_003, "f4")
        room = ContextParameters(1024 * len(self._tensors) + 2**22, None, True)
        self._contexts = {role: self._call("ggml_init", room) for role in ("weight", "input", None)}
        self._made = [self._new_tensor(index, matrices) for index in range(len(self._tensors))]
        self.graph = self._call(
            "ggml_new_graph_custom", self._contexts[None], c_size_t(2 * len(self._made)), False
        )
        for tensor, pointer in zip(self._tensors, self._made, strict=True):
            if "op" in tensor:
                self._add_node(tensor, pointer)

    def addresses(self, role):
        """Where the structs of the weights, or of the inputs, lie."""
        return {self._made[index].value for index in self._indices(role)}

    def load(self, backend):
        """Allocates everything in the backend's buffers, and fills the weights."""
        self._backend = backend
        self._buffers = [
            self._call("ggml_backend_alloc_ctx_tensors", self._contexts[role], backend)
            for role in ("weight", "input")
        ]
        self._call("ggml_backend_buffer_set_usage", self._buffers[0], WEIGHTS_USAGE)
        for index in self._indices("weight"):
            self._send(index, self._data(index, index))
        self._allocator = self._call(
            "ggml_gallocr_new", self._call("ggml_backend_get_default_buffer_type", backend)
        )
        if not self._call("ggml_gallocr_alloc_graph", self._allocator, self.graph, returns=c_bool):
            raise SystemExit(f"{self.name}: there is no room for its graph")
        self.reserved_bytes = self._call("ggml_gallocr_get_buffer_size", self._allocator, 0, returns=c_size_t)
        self._result = np.zeros(self._tensors[-1]["ne"][::-1], "f4")

    def run(self, seed, compute=None):
        """Returns the result, in an array that the next run reuses, and the seconds that the run took.

        `compute` is called with the graph in place of the backend.
        """
        inputs = {index: self._data(index, index + seed) for index in self._indices("input")}
        start = time.perf_counter()
        for index, array in inputs.items():
            self._send(index, array)
        if compute:
            compute(self.graph)
        elif self._call("ggml_backend_graph_compute", self._backend, self.graph, returns=c_int):
            raise SystemExit(f"{self.name}: the compute failed")
        self._call("ggml_backend_tensor_get", self._made[-1], *_span(self._result))
        return self._result, time.perf_counter() - start

    def unload(self):
        self._call("ggml_gallocr_free", self._allocator)
        for buffer in self._buffers:
            self._call("ggml_backend_buffer_free", buffer)

    def _indices(self, role):
        return [index for index, tensor in enumerate(self._tensors) if tensor.get("role") == role]

    def _new_tensor(self, index, matrices):
        tensor = self._tensors[index]
        op, position, operand = self._readers.setdefault(index, ("", 0, tensor))
        if tensor.get("role") == "weight" and (op, position) == ("MUL_MAT", 0) and operand is tensor:
            tensor["type"] = matrices if matrices == "f32" or tensor["ne"][0] % 256 == 0 else "f16"
        context = self._contexts[tensor.get("role")]
        return self._call(
            "ggml_new_tensor_4d", context, dtype_named(tensor["type"]), *map(c_int64, tensor["ne"])
        )

    def _add_node(self, tensor, pointer):
        node = TensorFields.from_address(pointer.value)
        node.op, node.nb[:] = self._number("op", tensor["op"]), tensor["nb"]
        node.flags = OUTPUT_FLAG * ("output" in tensor)
        node.params[: len(tensor["params"])] = tensor["params"]
        if "unary" in tensor:
            node.params[0] = self._number("unary_op", tensor["unary"])
        node.src[: len(tensor["src"])] = [
            None if at is None else self._made[at].value for at in tensor["src"]
        ]
        if "view" in tensor:
            node.view_src, node.view_offs = self._made[tensor["view"]].value, tensor["offset"]
        self._call("ggml_build_forward_expand", self.graph, pointer)

    def _number(self, kind, name):
        """Ops' numbers differ between versions. The name must exist, as ggml reads past its table."""
        return next(
            number for number in range(200) if self._library.text(f"ggml_{kind}_name", number) == name
        )

    def _data(self, index, seed):
        tensor = self._tensors[index]
        values = _values(tensor, self._readers[index], np.roll(self._noise, seed * 7919))
        dtype = dtype_named(tensor["type"])
        values = np.resize(values.astype(dtype.numpy or "f4", copy=False), math.prod(tensor["ne"]))
        if dtype.numpy:
            return values
        packed, width = np.empty(dtype.nbytes(values.size), "u1"), tensor["ne"][0]
        rows = map(c_int64, (0, values.size // width, width))
        self._call("ggml_quantize_chunk", dtype, _span(values)[0], _span(packed)[0], *rows, None)
        return packed

    def _send(self, index, array):
        self._call("ggml_backend_tensor_set", self._made[index], *_span(array))


def _span(array):
    return c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes)


def _first_readers(tensors):
    """For each leaf, the first op that reads it through any views, with the operand and its position."""
    readers = {}
    for node in (tensor for tensor in tensors if tensor.get("op", "VIEW") not in VIEWS):
        for position, index in enumerate(node["src"]):
            reads_only_shape = node["op"] in ("IM2COL", "IM2COL_3D") and position == 0
            if index is not None and not reads_only_shape:
                leaf = tensors[index].get("view", index) if tensors[index].get("op") in VIEWS else index
                readers.setdefault(leaf, (node["op"], position, tensors[index]))
    return readers


def _values(tensor, reader, noise):
    """Gives values to repeat. Weights are scaled for their reader, so that activations keep their size."""
    count, (op, _, operand) = math.prod(tensor["ne"]), reader
    x = noise[:count]
    if tensor["type"] == "i32":
        return (np.abs(x) * 8).astype("i4") % 32
    if tensor["role"] == "input":
        return np.ones(1, "f4") if count == 1 else x
    if op in ("MUL_MAT", "CONV_2D"):
        return x * np.float32(math.prod(operand["ne"][: 3 if op == "CONV_2D" else 1]) ** -0.5)
    return x if op == "GET_ROWS" else x * np.float32(0.1) + np.float32(op == "MUL")


def measure(library, backend, path, matrices, runs, wait=False, warm=False):
    """Returns the figures of one graph, and its last result."""
    replay = Replay(library, path, matrices)
    replay.load(backend)
    if warm:
        replay.run(0)
    if wait:
        input("loaded\n")
    results, seconds = zip(*(replay.run(seed) for seed in range(runs)), strict=True)
    replay.unload()
    figures = {
        "graph": replay.name,
        "matrices": matrices,
        "first_s": round(seconds[0], 3),
        "steady_ms": round(statistics.median(seconds[runs // 2 :]) * 1e3, 2),
        "reserved_mib": replay.reserved_bytes >> 20,
        "spread": float(results[-1].std()),
    }
    return figures, results[-1]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("libraries", type=Path)
    parser.add_argument("device")
    parser.add_argument("graphs", nargs="+", type=Path)
    parser.add_argument("--matrices", default="f16", help="the type of weight matrices")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--save", type=Path, help="a folder for each graph's last result")
    parser.add_argument(
        "--wait", action="store_true", help="once a graph is loaded, wait for a line on stdin"
    )
    parser.add_argument("--warm", action="store_true", help="run once, untimed, as part of loading")
    options = parser.parse_args()
    library = GgmlLibrary(options.libraries)
    backend = open_backend(library, options.device)
    for path in options.graphs:
        figures, result = measure(
            library, backend, path, options.matrices, options.runs, options.wait, options.warm
        )
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            np.save(options.save / f"{figures['graph']}.npy", result)
        print(json.dumps({"device": options.device} | figures), flush=True)


if __name__ == "__main__":
    main()
