"""The real Metal host on the stand-in. With CONVOLT_REQUIRE_GPU set, a missing clang is a failure."""

import contextlib
import math
import os
import sys

import pytest
from metal.kernels import open_on
from metal.stand_in.compiler import CLANG
from metal.stand_in.mac import Mac

from convolt.backends import metal
from convolt.backends.gpu import pipeline_store
from convolt.runtime import devices


@pytest.fixture(scope="session", autouse=True)
def clang():
    if sys.platform != "linux":
        pytest.skip("the Metal stand-in needs Linux")
    if CLANG is None:
        (pytest.fail if os.environ.get("CONVOLT_REQUIRE_GPU") else pytest.skip)("clang is not on PATH")


@pytest.fixture(autouse=True)
def no_word_of_slow_compiles(monkeypatch):
    monkeypatch.setattr(pipeline_store, "PATIENCE_SECONDS", math.inf)


@pytest.fixture(scope="session")
def mac():
    return Mac()


@pytest.fixture(scope="session")
def gpu(mac):
    """In place of the Vulkan device, so that the tests in tests/gpu can be run here too."""
    return open_on(mac)


@pytest.fixture(scope="session")
def device(gpu):
    return gpu


@pytest.fixture
def use_mac(monkeypatch):
    """Until the test ends, the runtime finds this Mac's GPU and no other."""
    with contextlib.ExitStack() as stack:
        monkeypatch.setattr(devices, "_INTERFACES", (metal.adapters,))
        monkeypatch.setattr(devices, "_opened", {})
        devices.survey.cache_clear()
        stack.callback(devices.survey.cache_clear)
        yield lambda **traits: stack.enter_context(Mac(**traits).running())
