"""A forked child gets an error from a GPU, never a hang. Each test runs in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest
from metal.stand_in.compiler import CLANG
from support import ROOT

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")

PRELUDE = """
import gc, os, signal, sys, threading
from dataclasses import replace
import numpy as np
import pytest
import convolt
from convolt.runtime import devices

gpu, x = sys.argv[1], np.ones(8, np.float32)

def double(device):
    return convolt.compile(lambda x: x * np.full(1, 2.0), device)

def refused(call, *arguments):
    with pytest.raises(convolt.DeviceError, match='fork.*"spawn".*device="cpu"'):
        call(*arguments)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(30)  # which ends a child that hangs
        work()
        sys.exit(7)  # with every finaliser and exit handler
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""


def run(script, gpu="cpu"):
    source = PRELUDE + textwrap.dedent(script)
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", source, gpu]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT / "tests")
    assert done.returncode == 0 and not done.stderr, done.stderr


USE_ON_BOTH_SIDES = """
program, on_cpu = double(gpu), double("cpu")
kept, listed = program(x, keep=True), convolt.devices()
on_cpu(x)

def child():
    global program, kept
    refused(program, x)
    refused(program, x[:3])
    refused(program.profile, x)
    refused(double, gpu)
    refused(np.asarray, kept)
    refused(on_cpu, kept)
    assert convolt.devices() == listed
    assert (on_cpu(x) == 2).all() and (double("cpu")(x[:3]) == 2).all()
    del program, kept
    gc.collect()

in_child(child)
assert (program(kept) == 4).all() and (program(x[:3]) == 2).all()
"""


def test_the_child_keeps_the_cpu_and_the_parent_keeps_vulkan(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # Mesa starts a thread to fill an empty cache
    spy = """
import vulkan
parent = os.getpid()
def watched(function):
    return lambda *arguments: function(*arguments) if os.getpid() == parent else os._exit(3)
for name in dir(vulkan):
    if name.startswith(("vkDestroy", "vkFree")):
        setattr(vulkan, name, watched(getattr(vulkan, name)))
"""
    run(spy + USE_ON_BOTH_SIDES, gpu)


@pytest.mark.skipif(sys.platform != "linux" or CLANG is None, reason="the stand-in needs Linux and clang")
def test_the_child_keeps_the_cpu_and_the_parent_keeps_metal():
    stand_in = """
from metal.stand_in.mac import Mac
from metal.stand_in.objects import NSObject
from convolt.runtime.inspection import self_check
parent, mac = os.getpid(), Mac().running()
NSObject.__del__ = lambda _, pid=os.getpid, leave=os._exit, parent=parent: pid() == parent or leave(3)
self_check.self_check = lambda *_: None
mac.__enter__()
"""
    run(stand_in + USE_ON_BOTH_SIDES, "metal")


def test_auto_does_not_pass_over_a_gpu_that_was_only_listed(gpu):
    script = """
    found = [each._replace(info=replace(each.info, kind="discrete")) for each in devices.survey().adapters]
    devices.survey = lambda: devices.Survey(found, [])
    in_child(lambda: (refused(double, "auto"), refused(double, gpu)))
    assert (double("auto")(x) == 2).all()
    in_child(lambda: refused(double, "auto"))
    """
    run(script, gpu)


def test_a_child_forked_before_any_gpu_call_can_use_one(gpu):
    script = """
    double("cpu")(x)
    in_child(lambda: np.testing.assert_equal(double(gpu)(x), 2))
    """
    run(script, gpu)


def test_a_fork_while_another_thread_opens_a_device(gpu):
    script = """
    reached, forked, find = threading.Event(), threading.Event(), devices._INTERFACES[-1]
    def slowly():
        found = find()
        reached.set()
        forked.wait()
        return found
    devices._INTERFACES = (slowly,)
    threading.Thread(target=double, args=["auto"], daemon=True).start()
    reached.wait()
    in_child(lambda: (refused(convolt.devices), refused(double, "auto"), double("cpu")(x)))
    """
    run(script, gpu)


def test_a_fork_while_other_threads_are_in_calls(gpu):
    script = """
    from convolt.backends.cpu.device import CpuDevice
    from convolt.backends.vulkan.pipelines import PipelineFactory

    parent, reached = os.getpid(), threading.Semaphore(0)
    def stall(kind, name):
        method = getattr(kind, name)
        def stalled(*arguments):
            if os.getpid() == parent:
                reached.release()
                forked.wait()
            return method(*arguments)
        setattr(kind, name, stalled)

    forked, on_gpu, on_cpu = threading.Event(), double(gpu), double("cpu")
    for program, kind, name in (on_gpu, PipelineFactory, "create"), (on_cpu, CpuDevice, "allocate"):
        stall(kind, name)
        threading.Thread(target=program, args=[x]).start()
        reached.acquire()
    try:
        in_child(lambda: (refused(on_gpu, x), np.testing.assert_equal(on_cpu(x), 2)))
    finally:
        forked.set()
    """
    run(script, gpu)
