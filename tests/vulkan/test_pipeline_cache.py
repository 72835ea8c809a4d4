"""The pipeline cache between processes and devices, and what compiling costs a profile."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import uniform
from support.gpu import restricted

import convolt
from convolt import ops
from convolt.backends.gpu import disk_cache
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.disk_cache import DiskCache

X = uniform(1, 2, 6, 6)
POOLED = X.reshape(1, 2, 3, 2, 3, 2).max((3, 5))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE_DIR", str(tmp_path))
    return tmp_path / "pipelines"


@pytest.fixture
def cold_run(gpu, monkeypatch):
    """Runs a pool on a newly opened device, and returns the cache data that its driver was given."""
    import vulkan

    from convolt.backends.vulkan.host import VulkanHost
    from convolt.backends.vulkan.physical import physical_devices

    create, given = vulkan.vkCreatePipelineCache, []

    def watched(device, info, allocator):
        if info.initialDataSize:
            given.append(bytes(vulkan.ffi.buffer(info.pInitialData, info.initialDataSize)))
        return create(device, info, allocator)

    def run(identity=b""):
        given.clear()
        (physical,) = (each for each in physical_devices() if each.info.name == gpu)
        physical.cache_id += identity
        program = convolt.compile(lambda x: ops.max_pool2d(x, 2), GpuDevice(VulkanHost(physical)))
        np.testing.assert_array_equal(program(X), POOLED)
        return list(given)

    monkeypatch.setattr(vulkan, "vkCreatePipelineCache", watched)
    return run


@pytest.mark.parametrize(
    "damage",
    [lambda good: b"", lambda good: good[: len(good) // 2], lambda good: good[:-1] + bytes([good[-1] ^ 1])],
    ids=["empty", "cut in half", "one byte flipped"],
)
def test_a_damaged_file_never_reaches_the_driver(cold_run, folder, damage):
    assert cold_run() == []
    for path in folder.iterdir():  # the pruned code, and what the driver made of it
        path.write_bytes(damage(path.read_bytes()))
    assert cold_run() == []
    (mended,) = cold_run()
    assert any(path.read_bytes().endswith(mended) for path in folder.iterdir())


def test_another_devices_file_never_reaches_the_driver(cold_run, folder):
    def file_left_by(identity):
        before = set(folder.iterdir())
        assert cold_run(identity) == []
        (added,) = set(folder.iterdir()) - before
        return added

    cold_run(b"a third device")  # which leaves the pruned code, as that serves all
    foreign, own = file_left_by(b"another device"), file_left_by(b"")
    assert cold_run() != []
    foreign.replace(own)
    assert cold_run() == []


def test_a_read_only_folder_is_read_and_changes_no_result(cold_run, folder, monkeypatch):
    """The refusal is injected, since permissions do not bind root."""

    def refuse(path, mode="r", *arguments, **options):
        if "r" not in mode:
            raise PermissionError(path)
        return real_open(path, mode, *arguments, **options)

    real_open = Path.open
    cold_run()
    monkeypatch.setattr(Path, "open", refuse)
    assert cold_run() != []
    assert cold_run(b"another device") == []
    assert len(list(folder.iterdir())) == 2


WRITER = """
import sys, numpy as np, convolt
from convolt.backends.gpu.disk_cache import DiskCache
program, cache = convolt.compile(lambda x: x * 2, sys.argv[1]), DiskCache()
contents = [letter * 50_000 for letter in (b"a", b"b")]
print("ready", flush=True)
input()
print(program(np.arange(3.0)))
for _ in range(100):
    cache.store(b"key", contents[int(sys.argv[2])])
    assert cache.load(b"key") in contents
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a file cannot be read while it is replaced")
def test_two_processes_write_together_and_never_see_half_a_file(gpu, folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", WRITER, gpu, "0"], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", WRITER, gpu, "1"], **pipes) as other,
    ):
        assert one.stdout.readline() == other.stdout.readline() == "ready\n"
        for writer in one, other:
            print(file=writer.stdin, flush=True)
        assert one.stdout.read() == other.stdout.read() == "[0. 2. 4.]\n"
    assert one.returncode == other.returncode == 0
    assert [path.suffix for path in folder.iterdir()] == [""] * 3


def test_one_process_keeps_the_cache_bounded_however_long_it_runs(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 8000)
    cache = DiskCache()
    for number in range(200):
        cache.store(b"%d" % number, bytes(100))
        os.utime(cache._path(b"%d" % number), (number, number))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 8000
    assert all(cache.load(b"%d" % number) for number in range(150, 200))


def test_compile_time_is_reported_apart_from_run_time(gpu, monkeypatch):
    """By a clock on which a pipeline takes an hour to build."""
    device, built = restricted(gpu), []
    clock, create = time.perf_counter, device.host.create_pipeline
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(built))
    monkeypatch.setattr(device.host, "create_pipeline", lambda *call: built.append(call) or create(*call))
    monkeypatch.setattr(
        "convolt.runtime.inspection.profile.ceilings",
        lambda *_: convolt.runtime.inspection.ceilings.Ceilings(1, 1),
    )
    program = convolt.compile(lambda x: ops.max_pool2d(x, 2), device)
    program(X)
    profile = str(program.profile(X))
    assert float(re.search(r"compile time: ([\d.]+) ms", profile)[1]) // 3.6e6 == len(built) == 1
    assert float(re.search(r"precision f32, ([\d.]+) [um]s", profile)[1]) < 3.6e6
