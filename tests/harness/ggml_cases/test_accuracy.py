import numpy as np
import pytest
from support import nmse, uniform

from convolt.harness.ggml_cases.accuracy import CaseProblem, compare
from convolt.harness.ggml_cases.engines import open_engine
from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.references import FLOAT32_MAX
from convolt.harness.timing import MAX_REPEATS, WARM_UP_SECONDS, measure


def test_the_error_is_normalised_by_the_reference():
    expected = uniform(3, 100_000)
    values = expected + 1e-3 * uniform(3, 100_000, seed=1)
    error = nmse(values, expected)
    assert compare(values, expected, 1.01 * error).nmse == pytest.approx(error)
    assert not compare(values, expected, 1.01 * error).problem
    assert compare(values, expected, 0.99 * error).problem.startswith("ERR = ")


def test_one_wrong_element_among_millions_fails():
    expected = uniform(2000, 2000)
    values = expected.copy()
    values[1500, 3] += 0.2
    verdict = compare(values, expected, 1e-7)
    assert verdict.nmse < 1e-7
    assert verdict.problem.startswith("outlier at [3, 1500]")


@pytest.mark.parametrize(
    ("values", "expected", "passes"),
    [
        ([0, -0.0], [0, 0], True),
        ([0, 1e-30], [0, 0], False),
        ([1, np.nan], [1, np.nan], False),
        ([1, -np.inf], [1, -FLOAT32_MAX], True),
        ([1, np.inf], [1, -FLOAT32_MAX], False),
        ([1, 5], [1, np.inf], False),
        ([2, -FLOAT32_MAX], [1, -FLOAT32_MAX], False),
        ([1], [1, 1], False),
    ],
)
def test_special_values(values, expected, passes):
    assert (not compare(np.float32(values), np.float64(expected), 1e-7).problem) == passes


def test_operands_rounded_to_f16_pass_at_f16_alone():
    problem = CaseProblem(parse("CONV_2D_DW(ne_input=[9,9,8,1],ne_kernel=[3,3,1,8])"), 0)
    values = problem.case.reference([operand.astype(np.float16) for operand in problem.operands()])
    judge = open_engine(EngineTarget("convolt", "cpu")).judge
    assert not judge(problem, values, "f16").problem
    assert judge(problem, values, "f32").problem
    assert judge(problem, values * 1.002, "f16").problem


class FakeDevice:
    """Has a clock of its own, costs 50 us a submit, and is four times slower in its first 0.3 s."""

    def __init__(self, seconds_a_run):
        self.now, self.seconds_a_run, self.batches = 0.0, seconds_a_run, []

    def repeated(self, repeats):
        def run():
            self.now += 50e-6 + repeats * self.seconds_a_run * (4 if self.now < 0.3 else 1)
            self.batches.append(repeats)

        return run


@pytest.mark.parametrize("seconds", [3e-6, 1e-4, 5e-3, 0.2])
def test_timing_waits_for_warm_clocks_and_hides_the_submit(seconds):
    device = FakeDevice(seconds)
    timing = measure(device.repeated, lambda: device.now)
    assert timing.microseconds == pytest.approx(seconds * 1e6, rel=0.01)
    assert timing.spread == pytest.approx(0, abs=1e-3)
    assert WARM_UP_SECONDS < device.now < 1.5
    assert max(device.batches) <= MAX_REPEATS


def test_a_slow_case_runs_few_times():
    device = FakeDevice(20)
    assert measure(device.repeated, lambda: device.now).runs == 3
    assert device.batches == [1] * 4
