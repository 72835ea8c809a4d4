"""Enough of ggml's own library, through ctypes, to write small programs that load the plugin."""

import ctypes
import os
from pathlib import Path

import numpy as np

F32, WEIGHTS_USAGE, CPU_DEVICE = 0, 1, 0


class _Context(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Ggml:
    """`ggml.add(context, a, b)` calls `ggml_add`. Results are addresses, unless `result` says otherwise."""

    def __init__(self, scope=ctypes.RTLD_LOCAL):
        self.library = ctypes.CDLL(str(Path(os.environ["GGML_FOLDER"], "libggml.so")), scope)

    def __getattr__(self, name):
        def call(*arguments, result=ctypes.c_void_p):
            function = self.library[f"ggml_{name}"]
            function.restype = result
            return function(*(ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments))

        return call

    def context(self, tensors=256):
        return self.init(_Context(tensors * 1024 + 2**20, None, True))

    def convolt(self):
        self.backend_load_all()
        return self.backend_init_by_name(b"convolt", None)

    def device_names(self):
        devices = map(self.backend_dev_get, range(self.backend_dev_count()))
        return [self.backend_dev_name(device, result=ctypes.c_char_p).decode() for device in devices]

    def set(self, tensor, array):
        self.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)

    def get(self, tensor):
        array = np.empty(self.nbytes(tensor) // 4, np.float32)
        self.backend_tensor_get(tensor, array.ctypes.data, 0, array.nbytes)
        return array

    def graph(self, context, *results, size=128):
        graph = self.new_graph_custom(context, size, 0)
        for result in results:
            self.build_forward_expand(graph, result)
        return graph

    def compute(self, backend, graph):
        return self.backend_graph_compute(backend, graph, result=ctypes.c_int)


class Layer:
    """relu(weights @ x), with its weights in a buffer of their own."""

    def __init__(self, ggml, backend, width=32, seed=0):
        self.ggml, self.backend, self.width = ggml, backend, width
        self.random = np.random.default_rng(seed)
        weights_context, self.context = ggml.context(), ggml.context()
        self.weights = ggml.new_tensor_2d(weights_context, F32, width, width)
        self.weights_buffer = ggml.backend_alloc_ctx_tensors(weights_context, backend)
        self.set_weights()
        ggml.backend_buffer_set_usage(self.weights_buffer, WEIGHTS_USAGE)
        self.x = ggml.new_tensor_2d(self.context, F32, width, 16)
        self.product = ggml.mul_mat(self.context, self.weights, self.x)
        self.y = ggml.relu(self.context, self.product)
        self.graph = ggml.graph(self.context, self.y)
        ggml.backend_alloc_ctx_tensors(self.context, backend)

    def set_weights(self):
        self.matrix = self.random.integers(-2, 3, (self.width, self.width)).astype(np.float32)
        self.ggml.set(self.weights, self.matrix)

    def compute(self):
        """Returns ggml's status, for a new input. Small integers make the result exact."""
        x = self.random.integers(-2, 3, (16, self.width)).astype(np.float32)
        self.ggml.set(self.x, x)
        self.expected = np.maximum(x @ self.matrix.T, 0).ravel()
        return self.ggml.compute(self.backend, self.graph)

    def check(self):
        assert self.compute() == 0
        np.testing.assert_array_equal(self.ggml.get(self.y), self.expected)
