"""A worker whose engine runs every node on the host, logs what it is told, and fails when `FAULT` asks."""

import json
import os
import signal
import time
import zlib
from pathlib import Path

from convolt.errors import DeviceError, OutOfMemoryError
from convolt.frontends.ggml.worker.server import serve
from convolt.notices import notices

FAULTS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "lost": lambda: _raise(DeviceError("the device\nwas lost")),
    "full": lambda: _raise(OutOfMemoryError("the device is full")),
    "bug": lambda: [][0],
    "busy": lambda: (log(event="busy"), time.sleep(600)),
    "notice": lambda: notices.warning("convolt: a notice"),
}


def _raise(error):
    raise error


def log(**event):
    with Path(os.environ["WORKER_LOG"]).open("a") as file:
        file.write(json.dumps(event | {"pid": os.getpid()}) + "\n")


class HostEngine:
    def __init__(self, settings):
        self.graphs, self.count = {}, 0
        log(event="open", settings=repr(settings))

    def supports(self, graph):
        op = graph.tensors[graph.nodes[0]].op
        log(event="supports", op=op)
        return op != "RELU"

    def compute(self, key, describe, memory):
        if self.count and "FAULT" in os.environ:  # after one good compute
            FAULTS[os.environ["FAULT"]]()
        graph = self.graphs[key] = self.graphs.get(key) or describe()
        weights = [index for index, tensor in enumerate(graph.tensors) if tensor.is_weight]
        log(
            event="compute",
            key=key.hex(),
            tensors=[tensor._asdict() | {"params": tensor.params.hex()} for tensor in graph.tensors],
            nodes=graph.nodes,
            versions=[repr(memory.version_of(index)) for index in weights],
            checksums=[zlib.crc32(memory.bytes_of(index)) for index in weights],
        )
        for position in range(len(graph.nodes)):
            memory.run_on_host(range(position, position + 1))
        for index in weights:
            (memory.mark_written if index in graph.nodes else memory.mark_uploaded)(index)
        self.count += 1

    def forget_weights(self):
        log(event="forget")

    def report(self):
        return {"device": "none", "graphs": self.count, "declines": {"a test": self.count}}


if __name__ == "__main__":
    serve(HostEngine)
