"""The graph fuzzer: seeded random graphs against PyTorch, on each device and at each precision."""

import os
import random

import numpy as np
import pytest
from graph.random_graph import RandomGraph
from graph.random_moves import normalise_by_hand

import convolt
from convolt.backends.base import Refusal
from convolt.backends.cpu.device import CpuDevice
from convolt.runtime.inspection.check import Check

ROUNDS = os.environ.get("CONVOLT_FUZZ_ROUNDS")
FIRST_SEED = int(os.environ.get("CONVOLT_FUZZ_SEED", "0"))
IMAGES = [(4, 4), (5, 8), (8, 3), (1, 7), (6, 6)]


class PickyDevice(CpuDevice):
    """Is planned for as a GPU is, with f16 activations, but is quick to run. It declines some ops."""

    narrows_activations = True
    folds_upsampling = True

    def __init__(self, seed):
        super().__init__()
        names = ["conv2d", "copy", "pad", "max_pool2d", "softmax", "matmul", "mean"]
        self.declined = random.Random(seed).sample(names, seed % 3)

    def select(self, step, precision, familiar=()):
        if step.op.name in self.declined:
            raise Refusal("declined for the test")
        return super().select(step, precision)


def arrays_of(graph):
    return [value.array for value in graph.inputs]


def mismatch(seed, device, precision):
    """Runs one program at two input sizes, and then at the first again. Describes what went wrong."""
    graphs = {image: RandomGraph(seed, precision, image) for image in random.Random(seed).sample(IMAGES, 2)}
    is_picky = isinstance(device, PickyDevice)
    program = convolt.compile(lambda x, y: graphs[x.shape[2:]](x, y), device, precision, fallback=is_picky)
    for graph in [*graphs.values(), *graphs.values()][:3]:
        try:
            problem = graph.mismatch(program(*arrays_of(graph)))
        except Exception as error:  # so that a crash names its seed too
            problem = repr(error)
        if problem:
            return f"CONVOLT_FUZZ_SEED={seed} CONVOLT_FUZZ_ROUNDS=1: {problem}\n{graph}"
    return None


@pytest.mark.parametrize(
    ("target", "precision", "rounds"),
    [("cpu", "f32", 60), ("picky", "f32", 20), ("picky", "f16", 80), ("gpu", "f32", 6), ("gpu", "f16", 6)],
    ids=["cpu-f32", "picky-f32", "picky-f16", "gpu-f32", "gpu-f16"],
)
def test_random_graphs_match_pytorch(target, precision, rounds, request):
    name = request.getfixturevalue("gpu") if target == "gpu" else "cpu"
    seeds = range(FIRST_SEED, FIRST_SEED + int(ROUNDS or rounds))
    found = (mismatch(seed, PickyDevice(seed) if target == "picky" else name, precision) for seed in seeds)
    if problems := list(filter(None, found)):
        pytest.fail("\n\n".join([f"{len(problems)} of {len(seeds)} graphs differ", *problems]), pytrace=False)


@pytest.mark.parametrize(("precision", "error"), [("f32", 2.0**-11), ("f16", 0.1)])
def test_the_bound_is_tight_enough_to_show_a_small_error(precision, error):
    graphs = [RandomGraph(seed, precision, IMAGES[0]) for seed in range(20)]
    for graph in graphs:
        exact = [output.exact.float().numpy() for output in graph.outputs]
        assert graph.mismatch(exact) is None
        assert graph.mismatch([each * np.float32(1 + error) for each in exact])


def test_the_squares_of_a_large_convolution_are_within_the_bound_at_f16(gpu):
    graph = RandomGraph(0, "f16", IMAGES[0])
    x = graph.inputs[0]
    weight = graph.constant(8, 8, 1, 1, scale=300 / float(x.exact.max()))
    y = graph.step("conv2d", lambda o, x, w: o.conv2d(x, w), x, weight, kind="product")
    graph.outputs = [normalise_by_hand(graph, y)]
    assert 600 < y.exact.abs().max() < 1200
    assert graph.mismatch(convolt.compile(graph, gpu, "f16", fallback=False)(*arrays_of(graph))) is None


def test_a_check_raises_no_false_alarm_and_changes_no_result():
    check = Check("picky")
    with check.watching():
        assert [mismatch(seed, PickyDevice(seed), "f16") for seed in range(20)] == [None] * 20
    assert "agree with the CPU" in check.verdict()


def test_random_graphs_survive_saving(tmp_path):
    for seed in range(40):
        graph = RandomGraph(seed, "f32", IMAGES[1])
        convolt.compile(graph, "cpu").save(tmp_path / "saved", *arrays_of(graph))
        assert graph.mismatch(convolt.load(tmp_path / "saved", "cpu")(*arrays_of(graph))) is None, seed
