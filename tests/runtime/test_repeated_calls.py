"""A call like the one before takes short cuts, which must never serve another call."""

import numpy as np
import pytest
from support import uniform

import convolt
from convolt.backends.vulkan import queue
from convolt.runtime.devices import open_device
from convolt.runtime.program import compiled_of


def test_arguments_of_one_shape_and_many_kinds(device):
    program, x = convolt.compile(lambda x, factor=2: x * factor, device), np.arange(6, dtype=np.float32)
    kinds = [
        x,
        np.float16(x),
        np.float64(x),
        np.int32(x),
        x.astype(">f4"),
        x.tolist(),
        program(x, 1, keep=True),
    ]
    for argument in (each for kind in kinds for each in (kind, kind, x)):
        np.testing.assert_array_equal(program(argument), 2 * x)
    for factor in 3, 3, 4:
        np.testing.assert_array_equal(program(x, factor), factor * x)
    np.testing.assert_array_equal(program(x[::-1]), 2 * x[::-1])
    assert isinstance(program(x, keep=True), convolt.DeviceArray)


def test_functions_that_share_their_memory(device):
    first, x = compiled_of(convolt.compile(lambda x: x + 1, device)), uniform(9)
    second = first.beside(lambda x: x - 1)
    for _ in range(3):
        np.testing.assert_array_equal([first(x), first(x), second(x)], [x + 1, x + 1, x - 1])
        first.workspace.clear()


@pytest.mark.parametrize("polls", [False, True])
def test_more_arrays_on_the_device_than_submissions_are_kept_for(gpu, monkeypatch, polls):
    monkeypatch.setattr(open_device(gpu).host._queue, "_may_poll", polls)
    program, count = convolt.compile(lambda x: x + 1, gpu), queue._PREPARED_SUBMISSIONS + 3
    for start in 0, 100:  # the driver gives the first round's handles out again
        arrays = [program(np.full(5, start + n, np.float32), keep=True) for n in range(count)]
        for _ in range(2):
            results = [np.asarray(program(array, keep=True))[0] for array in arrays]
            assert results == list(range(start + 2, start + count + 2))


@pytest.mark.parametrize("last_wait", [0, 1e-4, 60], ids=["polls first", "wakes early", "ends early"])
def test_a_call_is_waited_for_however_long_the_last_one_took(gpu, monkeypatch, last_wait):
    program, x = convolt.compile(lambda x: x @ x, gpu, "f32"), np.ones((256, 256), np.float32)
    program(x)
    waiter = open_device(gpu).host._queue
    monkeypatch.setattr(queue, "_POLLED_SECONDS", 1e-5)
    monkeypatch.setattr(waiter, "_may_poll", True)
    monkeypatch.setattr(waiter, "_last_wait", last_wait)
    np.testing.assert_array_equal(program(2 * x), 4 * 256 * x)
    assert waiter._last_wait < 60
