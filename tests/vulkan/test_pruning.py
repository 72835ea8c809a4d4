"""Pruned kernels are valid and small. That they compute the same is shown by every other test on Vulkan."""

import random
import subprocess

import numpy as np
from support import uniform
from support.gpu import planned

from convolt import ops
from convolt.backends.gpu.build.slang import compile_kernel
from convolt.backends.gpu.library import library
from convolt.backends.gpu.spirv import Opcode, instructions
from convolt.backends.vulkan.pruning import pruned
from convolt.runtime.devices import open_device

PROBE = """
[vk::constant_id(0)] const int MODE = 0;
struct Arguments { int* data; }
ConstantBuffer<Arguments> args;
void mark(int mode, bool always) { if (mode == 1 || (always && mode < 0)) args.data[0] = 1001; }
void flip(inout bool flag) { flag = args.data[9] > 0; }
[numthreads(1, 1, 1)] void run()
{
    mark(MODE >> 4, true);
    switch (MODE & 15) { case 2: args.data[1] = 1002; break; default: args.data[1] = 1003; }
    bool later = false, passed = false;
    for (int i = 0; i < args.data[8]; i++) { if (later) args.data[2] = 1004; later = true; }
    flip(passed);
    if (passed) args.data[3] = 1005;
}
"""


def assert_valid(code, name):
    check = subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=code, capture_output=True)
    assert check.returncode == 0, f"{name}: {check.stderr.decode()}"


def test_it_drops_what_the_constants_rule_out_and_nothing_that_data_may_reach(gpu, tmp_path):
    (tmp_path / "probe.slang").write_text(PROBE)
    whole = compile_kernel(tmp_path / "probe.slang", {}, "spirv")
    for mode, expected in (0, {1003}), (0x12, {1001, 1002}), (-14, {1001, 1002}), (0x22, {1002}):
        assert_valid(code := pruned(whole, {0: mode}), mode)
        values = {words[1]: words[2] for opcode, words in instructions(code) if opcode == Opcode.CONSTANT}
        stored = {values.get(words[1], 0) for opcode, words in instructions(code) if opcode == Opcode.STORE}
        assert {value for value in stored if value > 1000} == expected | {1004, 1005}


def test_every_kernel_stays_valid_whatever_its_constants(gpu):
    draw = random.Random(0)
    for kernel in library():
        for _ in range(2):
            constants = {id_: draw.choice([0, 1, 1, 3, 5, 8, 32, 0x115]) for id_ in kernel.constants.values()}
            assert_valid(pruned(kernel.code("spv"), constants), (kernel.name, constants))


def inlined_size(code):
    """Counts the instructions that a driver has once it has inlined every call."""
    bodies = {}
    for opcode, words in instructions(code):
        if opcode == Opcode.ENTRY_POINT:
            entry = words[1]
        elif opcode == Opcode.FUNCTION:
            body = bodies[words[1]] = []
        elif bodies:
            body.append(words[2] if opcode == Opcode.FUNCTION_CALL else None)

    def size(function):
        return sum(size(callee) if callee else 1 for callee in bodies[function])

    return size(entry)


def test_a_convolution_shrinks_several_times(gpu):
    device, weight = open_device(gpu), uniform(64, 64, 3, 3)
    *_, launch = planned(device, lambda x: ops.relu(ops.conv2d(x, weight, np.ones(64))), (1, 64, 40, 40))
    kernel, constants = device.pipeline_key(launch)
    assert inlined_size(pruned(kernel.code("spv"), dict(constants))) < inlined_size(kernel.code("spv")) / 2
