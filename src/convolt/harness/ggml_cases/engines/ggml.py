"""Runs cases on one of ggml's devices."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import DeviceInfo, DeviceKind, Precision
from convolt.cores import thread_count
from convolt.errors import DeviceError, UnsupportedError, UsageError
from convolt.formats.dtypes import F32
from convolt.graph.view import Storage, View
from convolt.harness.ggml_cases.accuracy import CaseProblem
from convolt.harness.ggml_cases.case import Case, Data
from convolt.harness.ggml_cases.engines.base import Description, Engine, EngineTarget, Output
from convolt.harness.ggml_cases.engines.ggml_library import (
    ContextParameters,
    GgmlLibrary,
    Pointer,
    TensorHead,
    matrix_cores,
)
from convolt.harness.ggml_cases.operand import Allocation, Operand
from convolt.harness.stored_values import decoded
from convolt.harness.timing import Repeater
from convolt.runtime.inspection.measure import GUARD_BYTES, POISON

_CONTEXT_BYTES = 2**27  # for tensor headers and graphs; untouched pages cost nothing
_MAX_NODES = 256
_VIEW_OPS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_KINDS: dict[int, DeviceKind] = {0: "cpu", 2: "integrated"}


class GgmlEngine(Engine):
    def __init__(self, target: EngineTarget) -> None:
        assert isinstance(target.device, str | DeviceInfo)
        ggml = self._ggml = GgmlLibrary(target.ggml_folder)
        wanted = target.device
        self._is_peer = isinstance(wanted, DeviceInfo)
        if isinstance(wanted, DeviceInfo) and wanted.kind == "software":
            # ggml passes over a software driver unless it is named.
            os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", wanted.name.partition(":")[2])
        registry, path = ggml.backend(wanted if isinstance(wanted, str) else wanted.name.partition(":")[0])
        count = ggml.call("ggml_backend_reg_dev_count", registry, returns=c_size_t)
        handles = [ggml.call("ggml_backend_reg_dev_get", registry, c_size_t(i)) for i in range(count)]
        devices = {self._info(handle): handle for handle in handles}
        info = next((info for info in devices if _is_wanted(info, wanted)), None)
        if info is None:
            listed = ", ".join(f"{each.name} ({each.description})" for each in devices) or "none"
            name = wanted if isinstance(wanted, str) else wanted.description
            raise UsageError(f"ggml has no device {name!r}; {path} has {listed}")

        self._backend = ggml.call("ggml_backend_dev_init", devices[info], None)
        if not self._backend:
            raise DeviceError(f"{info.name} did not start")
        setter = ggml.call("ggml_backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads")
        if setter:
            ctypes.CFUNCTYPE(None, c_void_p, c_int)(setter.value)(self._backend, thread_count())
        versions = {"ggml": ggml.version, "ggml library": str(path)}
        if cores := matrix_cores.get(info.name.removeprefix("ggml:")):
            versions["ggml matrix cores"] = cores
        self.description = Description(info, versions, (None,))

    def _info(self, device: Pointer) -> DeviceInfo:
        ggml, free, total = self._ggml, c_size_t(), c_size_t()
        ggml.call("ggml_backend_dev_memory", device, ctypes.byref(free), ctypes.byref(total), returns=None)
        kind = _KINDS.get(ggml.call("ggml_backend_dev_type", device, returns=c_int), "discrete")
        name = f"ggml:{ggml.text('ggml_backend_dev_name', device)}"
        return DeviceInfo(name, ggml.text("ggml_backend_dev_description", device), kind, "", total.value)

    def _graph(self, case: Case) -> _Graph:
        graph = _Graph(self._ggml, self._backend, case, case.ggml)
        if self._is_peer and not graph.is_supported():
            graph = _Graph(self._ggml, self._backend, case, case.ggml_composed)
        if not graph.is_supported():
            raise UnsupportedError("ggml's supports_op declines it")
        return graph

    def select(self, case: Case, precision: Precision | None) -> str:
        graph = self._graph(case)
        names = [self._ggml.text("ggml_op_desc", node) for node in graph.nodes]
        return "+".join(names) if len(names) > 1 else ""

    def prepare(self, problem: CaseProblem, precision: Precision | None) -> tuple[Output, Repeater]:
        graph = self._graph(problem.case)
        graph.load(problem.data)
        graph.repeated(1)()
        return graph.output(), graph.repeated


def _is_wanted(info: DeviceInfo, wanted: str | DeviceInfo) -> bool:
    if isinstance(wanted, str):
        name = wanted.lower().replace("metal", "mtl")
        return info.name.lower().replace("metal", "mtl") in (f"ggml:{name}", f"ggml:{name}0")
    return wanted.kind == "cpu" or info.description == wanted.description.strip()


class _Graph:
    """A case in a ggml context of its own, with a guard tensor around every allocation."""

    def __init__(self, ggml: GgmlLibrary, backend: Pointer, case: Case, build: Callable[..., Any]) -> None:
        self._ggml, self._backend, self._case = ggml, backend, case
        self._context = ggml.call("ggml_init", ContextParameters(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, ggml.call, "ggml_free", self._context, returns=None)
        self._allocated: dict[Allocation, Pointer] = {}
        self._guards: list[Pointer] = []
        for operand in (*case.operands(), case.result()):
            if not ggml.knows(operand.dtype):
                raise UnsupportedError(f"this ggml has no type {operand.dtype}")
        self._guard()
        self._result = build(self._node, [self._tensor(operand) for operand in case.operands()])
        graph = self._expanded(_MAX_NODES)
        count = ggml.call("ggml_graph_n_nodes", graph, returns=c_int)
        every = [ggml.call("ggml_graph_node", graph, index) for index in range(count)]
        self.nodes = [node for node in every if ggml.text("ggml_op_desc", node) not in _VIEW_OPS]

    def is_supported(self) -> bool:
        call = self._ggml.call
        return all(
            call("ggml_backend_supports_op", self._backend, node, returns=c_bool) for node in self.nodes
        )

    def _expanded(self, capacity: int) -> Any:
        graph = self._make("new_graph_custom", c_size_t(capacity), False)
        self._ggml.call("ggml_build_forward_expand", graph, self._result, returns=None)
        return graph

    def _make(self, function: str, *arguments: Any) -> Any:
        if not self._ggml.has(f"ggml_{function}"):
            raise UnsupportedError(f"this ggml has no ggml_{function}")
        return self._ggml.call(f"ggml_{function}", self._context, *arguments)

    def _guard(self) -> None:
        self._guards.append(self._make("new_tensor_1d", F32, c_int64(GUARD_BYTES // F32.block_bytes)))

    def _node(self, function: str, *arguments: Any) -> Any:
        passed = [self._tensor(each) if isinstance(each, Operand) else each for each in arguments]
        node = self._make(function, *passed)
        self._guard()
        return node

    def _tensor(self, operand: Operand) -> Any:
        allocation = operand.allocation
        if allocation not in self._allocated:
            ne = map(c_int64, allocation.shape[::-1])
            self._allocated[allocation] = self._make("new_tensor_4d", allocation.dtype, *ne)
            self._guard()
        tensor = self._allocated[allocation]
        sizes = tuple(kept.stop - kept.start for kept in operand.window)
        if sizes != allocation.shape:
            offsets = (*_head(tensor).nb[1:], allocation.dtype.nbytes(operand.window[-1].start))
            tensor = self._make("view_4d", tensor, *map(c_int64, sizes[::-1]), *map(c_size_t, offsets))
        if operand.axes != (0, 1, 2, 3):
            tensor = self._make("permute", tensor, *(3 - operand.axes.index(3 - axis) for axis in range(4)))
        return tensor

    def load(self, data: Data) -> None:
        call = self._ggml.call
        buffer = call("ggml_backend_alloc_ctx_tensors", self._context, self._backend)
        if not buffer:
            raise DeviceError("ggml could not allocate the case's tensors")
        weakref.finalize(self, call, "ggml_backend_buffer_free", buffer, returns=None)
        for tensor in self._guards + self.nodes:  # buffer_clear would set only every fourth byte on Vulkan
            self._transfer("set", tensor, np.full(self._nbytes(tensor), POISON, np.uint8))
        for allocation in self._case.allocations():
            self._transfer("set", self._allocated[allocation], np.ascontiguousarray(data[allocation.name]))

    def _transfer(self, direction: str, tensor: Pointer, array: NDArray[Any]) -> None:
        span = (c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes))
        self._ggml.call(f"ggml_backend_tensor_{direction}", tensor, *span, returns=None)

    def _nbytes(self, tensor: Pointer) -> int:
        return int(self._ggml.call("ggml_nbytes", tensor, returns=c_size_t))

    def _bytes(self, tensor: Pointer) -> NDArray[np.uint8]:
        memory = np.empty(self._nbytes(tensor), np.uint8)
        self._transfer("get", tensor, memory)
        return memory

    def repeated(self, repeats: int) -> Callable[[], None]:
        call = self._ggml.call
        graph = self._expanded(_MAX_NODES + len(self.nodes) * repeats)
        for node in self.nodes * (repeats - 1):
            call("ggml_graph_add_node", graph, node, returns=None)

        def compute() -> None:
            if status := call("ggml_backend_graph_compute", self._backend, graph, returns=c_int):
                raise DeviceError(f"ggml's graph_compute failed with status {status}")

        return compute

    def output(self) -> Output:
        dtype, head, memory = self._case.result().dtype, _head(self._result), self._bytes(self._result)
        shape = tuple(head.ne[::-1])
        strides = tuple(step // dtype.block_bytes * dtype.block_size for step in head.nb[::-1])
        elements = View(Storage(memory.nbytes), dtype, shape, strides).array(memory)
        data = elements if dtype.numpy else elements.reshape(dtype.byte_shape(shape))
        guards = enumerate(map(self._bytes, self._guards))
        stray = [f"stray write in guard {number}" for number, guard in guards if guard.min() != POISON]
        return Output(decoded(data, dtype), stray)


def _head(tensor: Pointer) -> TensorHead:
    return ctypes.cast(tensor, ctypes.POINTER(TensorHead)).contents
