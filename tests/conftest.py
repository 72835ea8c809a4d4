"""Devices for the tests. With CONVOLT_REQUIRE_GPU set, as in CI, a missing Vulkan device is a failure."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import convolt

pytest_plugins = ["support.sampling"]

os.environ["CONVOLT_TUNING"] = "off"  # a developer's own tuning must not choose the kernels under test
os.environ["CONVOLT_SELF_CHECK"] = "0"  # which would run in every test that has a cache of its own

# A background job ignores Ctrl-C, and nohup a hang-up. Programs under test inherit that, but not a handler.
for name in "SIGINT", "SIGHUP":
    if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpu():
    """The name of a Vulkan device: a real GPU if there is one, else a software driver."""
    found = [info for info in convolt.devices() if info.name.startswith("vulkan")]
    if not found:
        (pytest.fail if os.environ.get("CONVOLT_REQUIRE_GPU") else pytest.skip)("no Vulkan device")
    return min(found, key=lambda info: info.kind == "software").name


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty stand-in for the hub, and empty caches, for this process and those that it starts."""
    from support.hub import serving

    with serving(tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("cache")) as hub:
        hub.serve_this_process(monkeypatch)
        yield hub
