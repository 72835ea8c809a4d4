"""Executes each Metal variant in the manifest, on the first problem for which it can be forced."""

import functools
import itertools
import random

import numpy as np
import pytest
from metal.kernels import METAL_KERNELS, source
from support import nmse, uniform
from support.gpu import restricted, run_watched

from convolt import UnsupportedError, ops
from convolt.frontends.composites.exact import floor, less, where, wrapped
from convolt.frontends.composites.scattering import put
from convolt.graph.definitions.pixels import U8, FromPixels, ToPixels, as_argument
from convolt.graph.host_array import host_array
from convolt.graph.tensor import apply
from convolt.graph.trace import TensorType, trace
from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.graphs import case_graph
from convolt.harness.ggml_cases.jobs import CaseJob
from convolt.harness.ggml_cases.kinds import KINDS
from convolt.runtime.inspection.self_check import taking_way
from convolt.runtime.placement import place


class HarnessProblem:
    def __init__(self, case):
        self._case = case

    @functools.cached_property
    def graph(self):
        weights = {each.name: each.zeros() for each in self._case.allocations() if each.use == "weight"}
        return case_graph(self._case, weights)

    def check(self, device):
        result = CaseJob(EngineTarget("convolt", lambda: device), ["f16"]).test(self._case)
        assert result.status == "ok", f"{self._case}: {result.reason}"


class OpProblem:
    """For the ops that the harness has no cases of."""

    def __init__(self, function, *shapes):
        self._function, self._arrays = function, [uniform(*shape, seed=i) for i, shape in enumerate(shapes)]
        self.graph = trace(function, [TensorType(a.shape, host_array(a).dtype) for a in self._arrays]).graph

    def check(self, device):
        (result,), _ = run_watched(device, self._function, *self._arrays, precision="f16")
        (expected,), _ = run_watched("cpu", self._function, *self._arrays)
        assert nmse(result, expected) < 1e-6


class PixelProblem:
    """Turns pixels into floats and back, in an odd number of bytes."""

    pixels = np.arange(7 * 13 * 3).reshape(7, 13, 3).astype(np.uint8)

    @staticmethod
    def inverted(pixels):
        return apply(ToPixels(U8), 1 - apply(FromPixels(), pixels).permute(2, 0, 1))

    def __init__(self):
        self.graph = trace(self.inverted, [TensorType(self.pixels.shape, U8)]).graph

    def check(self, device):
        (result,), _ = run_watched(device, self.inverted, as_argument(self.pixels))
        np.testing.assert_array_equal(result, 255 - self.pixels, strict=True)


@functools.cache
def problems():
    """The kinds take turns, so that a fitting problem comes early."""
    pools = [
        [case for case in kind.sweep() if case.result().size > 200 and case.nbytes < 2**19] for kind in KINDS
    ]
    turns = itertools.zip_longest(*(random.Random(0).sample(pool, len(pool)) for pool in pools))
    others = [
        OpProblem(lambda x: ops.softmax(x, -1), (5, 300)),
        OpProblem(lambda x: ops.softmax(x, 0), (5, 300)),
        OpProblem(lambda x, w: ops.layer_norm(x, 300, w), (5, 300), (300,)),
        OpProblem(lambda x: ops.group_norm(x, 3), (2, 12, 50, 50)),
        OpProblem(
            lambda q, k, v, mask: ops.scaled_dot_product_attention(q, k, v, mask * 30),
            *((2, 70, 20), (2, 75, 20), (2, 75, 40), (70, 75)),
        ),
        OpProblem(lambda x: ops.conv2d(x, uniform(9, 1, 5, 5), padding=2, groups=9), (1, 9, 19, 24)),
        OpProblem(
            lambda x: ops.conv2d(ops.cast(x, "f16").permute(0, 3, 1, 2), uniform(40, 1, 3, 3), groups=40),
            (1, 19, 24, 40),
        ),
        OpProblem(lambda x: wrapped(ops.cast(x * 600, "i32"), np.dtype("int8")), (40, 9)),
        OpProblem(lambda x: ops.argmax(x, 1), (40, 90)),
        OpProblem(lambda x, y: put(x, ops.cast(ops.abs(y[:, 0]) * 5, "i32"), y, 0, "add"), (5, 9), (30, 9)),
        OpProblem(lambda x, a, b: x[..., :1] * a + x[..., 1:] * b, (3, 5, 6, 2), (5, 6, 2), (5, 6, 2)),
        OpProblem(lambda x, y: where(less(x, y), floor(x * 9), y), (5, 30), (30,)),
        PixelProblem(),
        OpProblem(ops.deform_conv2d, (1, 8, 6, 7), (1, 18, 4, 5), (8, 8, 3, 3)),
    ]
    return others + [HarnessProblem(case) for turn in turns for case in turn if case]


def forced(gpu, kernel, problem):
    """Takes the selector's favourites away until it turns to the kernel; None if it never does."""
    kept = {each for each in METAL_KERNELS if each is kernel or each.family != kernel.family}
    while True:
        device = restricted(gpu, kept.__contains__)
        try:
            launches = [
                launch for step in place(problem.graph, device, "f16").steps for launch in step.launches
            ]
        except UnsupportedError:
            return None
        if any(launch.variant is kernel for launch in launches):
            return device
        if not launches:
            return None
        kept -= {each for each in kept if each.family == launches[-1].variant.family}


# No op selects the kernels that measure ceilings; test_ceilings.py executes those.
OP_KERNELS = [kernel for kernel in METAL_KERNELS if not kernel.family.startswith(("peak_", "winograd"))]


def test_winograds_transforms_only_work_together(mac, gpu):
    problem = OpProblem(lambda x: ops.relu(ops.conv2d(x, uniform(40, 32, 3, 3), padding=1)), (2, 32, 13, 11))
    device = taking_way(restricted(gpu), "by Winograd", lambda each: place(problem.graph, each, "f16"))
    mac.executed.clear()
    problem.check(device)
    executed = [source(kernel) in mac.executed for kernel in METAL_KERNELS if kernel.family == "winograd"]
    assert executed == [True] * 3


@pytest.mark.parametrize("kernel", OP_KERNELS, ids=lambda kernel: kernel.name)
def test_it_is_executed_and_right(mac, gpu, kernel):
    for problem in problems():
        if device := forced(gpu, kernel, problem):
            mac.executed.clear()
            problem.check(device)
            was_executed = source(kernel) in mac.executed
            assert was_executed
            return
    pytest.fail("no problem reaches this kernel: add one to `problems`")
