"""Finding MoltenVK, with the Vulkan device at hand in its place."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates macOS with Linux's loader")

# As on macOS, a library's bare name finds nothing.
WITHOUT_SEARCH = """
import importlib.util, runpy, sys, types
(folder,) = importlib.util.find_spec("vulkan").submodule_search_locations
ffi = runpy.run_path(f"{folder}/_vulkancache.py")["ffi"]
class Ffi:
    def dlopen(self, name):
        return ffi.dlopen(name if "/" in name else "nothing-of-that-name")
    def __getattr__(self, name):
        return getattr(ffi, name)
sys.modules["vulkan._vulkancache"] = types.SimpleNamespace(ffi=Ffi())
"""
RUN = """
import convolt, numpy
print(convolt.compile(convolt.ops.relu, "vulkan")(numpy.float32([-1, 2])))
"""


def python(script, **environment):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def mapped(part):
    """The file of a library that this process has loaded."""
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if part in line)


def test_the_loader_is_found_in_the_sdks_folder(gpu, tmp_path):
    assert "no Vulkan loader is installed" in python(WITHOUT_SEARCH + RUN, VULKAN_SDK=str(tmp_path))
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libvulkan.1.dylib").symlink_to(mapped("/libvulkan.so"))
    assert "[0. 2.]" in python(WITHOUT_SEARCH + RUN, VULKAN_SDK=str(tmp_path))


def test_a_portability_driver_is_listed(gpu, tmp_path):
    if "libvulkan_lvp" not in Path("/proc/self/maps").read_text():
        pytest.skip("lavapipe is not among the drivers")
    driver = {"library_path": mapped("libvulkan_lvp"), "api_version": "1.3.0", "is_portability_driver": True}
    (tmp_path / "driver.json").write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    drivers = {"VK_DRIVER_FILES": str(tmp_path / "driver.json")}
    assert "[0. 2.]" in python(RUN, **drivers)
    not_asking = "import convolt.backends.vulkan.instance as p; p._PORTABLE_DRIVERS = None"
    assert "no Vulkan driver is installed" in python(not_asking + RUN, **drivers)


def test_the_portability_subset_is_enabled_where_it_is_offered(gpu, monkeypatch):
    import vulkan as vk

    from convolt.backends.vulkan.physical import physical_devices

    def enabled(handle, info, allocator):
        return [vk.ffi.string(info.ppEnabledExtensionNames[i]) for i in range(info.enabledExtensionCount)]

    monkeypatch.setattr(vk, "vkCreateDevice", enabled)
    physical = physical_devices()[0]
    assert b"VK_KHR_portability_subset" not in physical.create_device()[0]
    physical._offered.add("VK_KHR_portability_subset")
    assert b"VK_KHR_portability_subset" in physical.create_device()[0]
