"""Runs a function section by section, with the tensors between the sections held on the host."""

from __future__ import annotations

import shutil
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import OutOfMemoryError
from convolt.graph.layout import Layout, choose_layouts
from convolt.graph.narrowing import narrowable
from convolt.graph.node import Graph, Node
from convolt.graph.sections import GroupStatistics, sections, with_separate_statistics
from convolt.graph.trace import TensorType, trace
from convolt.runtime.compiled_function import CompiledFunction, Signature
from convolt.runtime.devices import open_device
from convolt.runtime.plan import collector_paused
from convolt.runtime.sizes import size_text
from convolt.runtime.tiled.sweeps import sweep_for

_HOST_SHARE = 0.5  # of the machine's memory. Tensors that need more go to temporary files.


class TiledFunction:
    """One signature of a compiled function. The device holds one section's weights and one tile at least.

    Making it allocates nothing.
    """

    @collector_paused()
    def __init__(self, program: CompiledFunction, signature: Signature) -> None:
        graph = with_separate_statistics(trace(program.function, signature).graph)
        self._graph, self._layouts = graph, _host_layouts(graph, program)
        self._sweeps = [sweep_for(section, self._layouts, program) for section in sections(graph)]
        self._last_readers = {node: sweep for sweep in self._sweeps for node in sweep.section.inputs}
        for node in graph.outputs:
            self._last_readers.pop(node, None)
        self.result_types = [TensorType(node.shape, node.dtype) for node in graph.outputs]
        # The least that the device must have room for, and the most that the host holds.
        self.footprint = max((sweep.least_footprint() for sweep in self._sweeps), key=lambda f: f.nbytes)
        self.host_bytes = self._peak_on_host()
        self.uses_files = self.host_bytes > _HOST_SHARE * open_device("cpu").free_bytes()

    def require_room_on_host(self) -> None:
        if not self.uses_files:
            return
        folder = tempfile.gettempdir()
        if (free := shutil.disk_usage(folder).free) < self.host_bytes:
            raise OutOfMemoryError(
                f"tiles need {size_text(self.host_bytes)} on the host, which is too much for its memory, "
                f"and {folder} has only {size_text(free)} free; set TMPDIR to a folder with more"
            )

    def __call__(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns the results. It empties `arrays`, so that each can be freed after its last use."""
        held = dict(zip(self._graph.inputs, arrays, strict=True))
        arrays.clear()
        for sweep in self._sweeps:
            held.update({node: self._allocate(node) for node in sweep.section.outputs})
            with np.errstate(all="ignore"):  # an overflow shows in the results, as it does on a device
                sweep.run(held)
            for node in sweep.section.inputs:
                if self._last_readers.get(node) is sweep:
                    del held[node]
        return [held[node] for node in self._graph.outputs]

    def _allocate(self, node: Node) -> NDArray[Any]:
        dtype, order = self._layouts[node]
        shape = tuple(node.shape[axis] for axis in order)
        assert dtype.numpy is not None
        if not self.uses_files:
            return np.empty(shape, dtype.numpy).transpose(np.argsort(order))
        with tempfile.TemporaryFile() as file:  # the mapping keeps it for as long as the array lives
            return np.asarray(np.memmap(file, dtype.numpy, "w+", shape=shape)).transpose(np.argsort(order))

    def _peak_on_host(self) -> int:
        def nbytes(node: Node) -> int:
            return self._layouts[node].dtype.nbytes(node.size)

        peak = held = sum(map(nbytes, self._graph.inputs))
        for sweep in self._sweeps:
            held += sum(map(nbytes, sweep.section.outputs))
            peak = max(peak, held)
            held -= sum(
                nbytes(node) for node in sweep.section.inputs if self._last_readers.get(node) is sweep
            )
        return peak


def _host_layouts(graph: Graph, program: CompiledFunction) -> dict[Node, Layout]:
    """The host holds a tensor as the device would have, so that tiles are neither converted nor reordered."""
    narrows = program.precision == "f16" and program.workspace.device.narrows_activations
    layouts = choose_layouts(graph, narrowable(graph) if narrows else set())
    statistics = [node for node in graph.nodes() if isinstance(node.op, GroupStatistics)]
    dense = (*graph.inputs, *graph.outputs, *statistics)
    return layouts | {node: Layout(node.dtype, tuple(range(len(node.shape)))) for node in dense}
