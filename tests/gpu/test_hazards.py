"""Barriers stand wherever two launches touch one byte and either writes it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from convolt.backends.base import Buffer, Launch, Place
from convolt.backends.gpu.hazards import waits
from convolt.formats.dtypes import F16, F32
from convolt.graph.view import Storage, View

SHARED, OTHER, THIRD = (Storage(4096) for _ in range(3))
ARENA = Buffer()
PLACES = {storage: Place(ARENA, 4096 * at) for at, storage in enumerate([SHARED, OTHER, THIRD])}
ELSEWHERE, FURTHER = (View(storage, F32, (8,), (1,)) for storage in (OTHER, THIRD))


def launch(read, written):
    return Launch("kernel", (read,), (written,))


@st.composite
def views(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    strides = tuple(draw(st.integers(1, 24)) for _ in shape)
    return View(SHARED, draw(st.sampled_from([F16, F32])), shape, strides, draw(st.integers(0, 40)))


def touched(view):
    memory = np.zeros(SHARED.nbytes, np.uint8)
    view.array(memory)[..., None].view(np.uint8)[...] = 1
    return memory.astype(bool)


@given(views(), views())
def test_a_write_waits_exactly_if_an_earlier_launch_has_one_of_its_bytes(earlier, later):
    clash = bool((touched(earlier) & touched(later)).any())
    after_read = [launch(earlier, ELSEWHERE), launch(FURTHER, later)]
    after_write = [launch(ELSEWHERE, earlier), launch(FURTHER, later)]
    assert waits(after_read, PLACES) == waits(after_write, PLACES) == [True, clash]


def test_a_read_waits_for_a_write_and_not_for_a_read():
    view = View(SHARED, F32, (8,), (1,))
    assert waits([launch(ELSEWHERE, view), launch(view, FURTHER)], PLACES) == [True, True]
    assert waits([launch(view, ELSEWHERE), launch(view, FURTHER)], PLACES) == [True, False]


def test_a_write_waits_for_a_reader_of_the_storage_that_lay_there():
    view = View(SHARED, F32, (8,), (1,))
    reused = PLACES | {THIRD: PLACES[SHARED]}
    assert waits([launch(view, ELSEWHERE), launch(view, FURTHER)], reused) == [True, True]
