"""Whatever a GPU accepts must build, stay inside its output and agree with the CPU, however little it has.

The CPU kernels are checked against PyTorch in tests/ops. CONVOLT_TEST_ROUNDS=10 searches ten times as long.
"""

import os

import pytest
from support.gpu import restricted
from support.step_errors import allowed_error
from support.steps import KINDS, random_step, run_step

from convolt.backends.base import Refusal
from convolt.backends.gpu.library import library
from convolt.runtime.devices import open_device

ROUNDS = int(os.environ.get("CONVOLT_TEST_ROUNDS", 1))
# For each profile. These kinds compile a pipeline for every step; the others run 4.
STEPS_TO_RUN = {"conv": 2, "matmul": 2, "attention": 2}
STEPS_TO_RUN |= dict.fromkeys(["depthwise", "planes", "conv_transpose", "deform_conv"], 1)

FAMILIES = sorted({kernel.family for kernel in library()})

BASELINE = frozenset({"int16", "storage16"})
PROFILES = {
    "as it is": {},
    "64 lanes": {"lanes": 64},
    "no matrices": {"matrix_sizes": frozenset()},
    "no float16": {"features": BASELINE},
    "least": {
        "features": BASELINE,
        "matrix_sizes": frozenset(),
        "shared_bytes": 16384,
        "max_threads": 128,
        "max_buffer_bytes": 2**22,
        "cores": 1,
    },
}

DECODED = {"q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs"}
DECODED |= {"mxfp4", "tq1_0", "tq2_0", "q1_0", "q2_0", "pq2_0", "ptq1_0"}
QUANTISED = {"q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "pq2_0", "ptq1_0"}


def is_promised(step):
    """Only the block types outside the documented lists may be declined."""
    read, written = {view.dtype.name for view in step.inputs if view.dtype.is_blocked}, step.output.dtype
    return read <= DECODED and (not written.is_blocked or written.name in QUANTISED | read)


def check_accepted(device, kind, seed, count, precisions=("f16", "f32")):
    """Runs steps until `count` were accepted, and returns the ones that were declined on the way."""
    declined = []
    for number in range(1000):
        step, memory = random_step(kind, f"{seed} {number}")
        precision = precisions[number % len(precisions)]
        try:
            result = run_step(device, step, memory, precision)
        except Refusal:
            declined.append(step)
            continue
        expected = run_step(open_device("cpu"), step, memory)
        assert (abs(result - expected) <= allowed_error(step, expected, precision)).all(), (number, step)
        if number + 1 - len(declined) == count * ROUNDS:
            return declined
    pytest.fail(f"{len(declined)} of 1000 steps were declined")


@pytest.mark.slow(but="as it is|least")
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("kind", KINDS)
def test_what_is_accepted_runs_and_matches(gpu, kind, profile):
    declined = check_accepted(restricted(gpu, **PROFILES[profile]), kind, profile, STEPS_TO_RUN.get(kind, 4))
    assert not any(map(is_promised, declined))


@pytest.mark.slow("gemm|halo")
@pytest.mark.parametrize("family", [name for name in FAMILIES if name.startswith(("conv_", "matmul_"))])
def test_what_one_family_accepts_runs_and_matches(gpu, family):
    """Steps this small would seldom get the kernels with large tiles, were there a choice."""
    op = family.split("_")[0]
    device = restricted(gpu, lambda kernel: kernel.family == family or not kernel.family.startswith(op))
    if all(device.capabilities.lacks(kernel) for kernel in device.kernels if kernel.family == family):
        pytest.skip("this device has no matrix units")
    kind = next((each for each in ("depthwise", "planes") if each in family), op)
    check_accepted(device, kind, family, 2, ["f16"])


@pytest.fixture(scope="module")
def steps():
    return [random_step(kind, seed)[0] for kind in KINDS for seed in range(30)]


def selected(device, step, precision="f16"):
    """The kernels that a step gets, or the reason why it gets none."""
    try:
        return {launch.variant for launch in device.select(step, precision)}, ""
    except Refusal as refusal:
        return set(), str(refusal)


@pytest.mark.parametrize("profile", PROFILES)
def test_every_op_gets_kernels_that_the_device_can_run(gpu, steps, profile):
    device = restricted(gpu, **PROFILES[profile])
    has = device.capabilities
    for step in filter(is_promised, steps):
        kernels, reason = selected(device, step)
        assert kernels, (reason, step)
        for kernel in kernels:
            assert set(kernel.features) <= has.features
            assert kernel.shared_bytes <= has.shared_bytes and kernel.threads <= has.max_threads
            assert not kernel.matrix_size or (kernel.matrix_size in has.matrix_sizes and has.lanes <= 32)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_does_without_a_removed_family_or_is_declined(gpu, steps, family):
    device = restricted(gpu, lambda kernel: kernel.family != family)
    for step in filter(is_promised, steps):
        kernels, reason = selected(device, step)
        assert family not in {kernel.family for kernel in kernels}
        assert kernels or family in reason


# The peak kernels serve no step: test_ceilings.py removes those. No step needs Winograd's.
@pytest.mark.parametrize(
    "prefix", sorted({family.split("_")[0] for family in FAMILIES} - {"peak", "winograd"})
)
def test_removing_a_kernel_and_its_rivals_makes_its_steps_unsupported(gpu, steps, prefix):
    whole, device = open_device(gpu), restricted(gpu, lambda kernel: not kernel.name.startswith(prefix))
    users = [step for step in steps if any(k.name.startswith(prefix) for k in selected(whole, step)[0])]
    assert any(prefix in selected(device, step)[1] for step in users)


def test_an_empty_library_supports_nothing(gpu, steps):
    device = restricted(gpu, lambda kernel: False)
    assert all(selected(device, step)[1] for step in steps)
