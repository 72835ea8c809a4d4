"""How much main memory the program's buffers take."""

import ctypes
import os
import re
import time
import zlib
from pathlib import Path

import numpy as np
from ggml.binding import F32, Ggml, Layer
from ggml.running import events, on_linux, wait_until

pytestmark = on_linux

WIDTH = 3072  # for weights of 36 MiB
WEIGHT_BYTES = 4 * WIDTH**2


def shared_bytes(process):
    return 1024 * int(re.search(r"RssShmem:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def worker():
    return wait_until(lambda: events("open"))[0]["pid"]


def reserves_more_than_there_is():
    ggml = Ggml()
    backend, context = ggml.convolt(), ggml.context()
    huge = ggml.new_tensor_1d(context, F32, 2**36)
    end = ggml.view_1d(context, huge, 4, 2**38 - 16)
    y = ggml.neg(context, end)
    assert ggml.backend_alloc_ctx_tensors(context, backend)
    ggml.set(end, np.float32([1, 2, 3, 4]))
    assert ggml.compute(backend, ggml.graph(context, y)) == 0
    assert ggml.get(y).tolist() == [-1, -2, -3, -4]
    assert shared_bytes("self") < 2**20
    assert not ggml.backend_alloc_buffer(backend, 2**62)


def test_buffers_are_mapped_lazily(run_as_program):
    (line,) = run_as_program(reserves_more_than_there_is)
    assert "no room for a buffer" in line


def loads_and_frees():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt(), WIDTH)
    wait_until(lambda: shared_bytes(worker()) >= WEIGHT_BYTES)
    layer.check()
    ggml.backend_buffer_free(layer.weights_buffer)
    wait_until(lambda: shared_bytes(worker()) + shared_bytes("self") < WEIGHT_BYTES / 4)


def test_the_worker_maps_weights_as_they_arrive_and_lets_go_of_them(run_as_program):
    run_as_program(loads_and_frees)


def idles_after_a_compute():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt(), WIDTH)
    layer.check()
    wait_until(lambda: shared_bytes(worker()) + shared_bytes("self") < WEIGHT_BYTES / 4)
    assert list(Path(os.environ["CONVOLT_CACHE_DIR"]).iterdir()) == []
    np.testing.assert_array_equal(ggml.get(layer.weights), layer.matrix.ravel())
    layer.check()
    assert events("compute")[0] == events("compute")[1]
    layer.set_weights()
    layer.check()
    assert events("compute")[2]["checksums"] == [zlib.crc32(layer.matrix)]


def test_uploaded_weights_leave_main_memory_and_keep_their_bytes(run_as_program):
    assert run_as_program(idles_after_a_compute, CONVOLT_GGML_RELEASE_AFTER="0") == []


def writes_while_weights_move():
    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt(), WIDTH)
    layer.check()
    for count in range(100):
        start = ctypes.c_float()
        ggml.backend_tensor_get(layer.weights, ctypes.byref(start), 0, 4)
        assert start.value == layer.matrix[0, 0]
        layer.matrix[0, 0] = count
        ggml.set(layer.weights, layer.matrix[0, :1])
        time.sleep(0.01)
    layer.check()


def test_a_write_during_the_move_is_kept(run_as_program):
    run_as_program(writes_while_weights_move, CONVOLT_GGML_RELEASE_AFTER="0")


def has_no_room_on_disk():
    import resource

    ggml = Ggml()
    layer = Layer(ggml, ggml.convolt(), WIDTH)
    resource.prlimit(worker(), resource.RLIMIT_FSIZE, (2**20, 2**20))
    layer.check()
    wait_until(Path(os.environ["CONVOLT_CACHE_DIR"]).exists)
    time.sleep(0.2)
    layer.check()
    assert shared_bytes("self") >= WEIGHT_BYTES


def test_a_full_disk_only_costs_memory(run_as_program):
    assert run_as_program(has_no_room_on_disk, CONVOLT_GGML_RELEASE_AFTER="0") == []
