"""Times single ops against peers and against the device's ceilings."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from stored import Row, Stored

from convolt.errors import Error
from convolt.graph.work import work_of
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.selection import select_cases
from convolt.harness.ggml_cases.sweep import PeerName
from convolt.runtime.devices import open_device
from convolt.runtime.inspection.ceilings import ceilings
from convolt.runtime.plan import plan_graph
from sections import layers
from sections.devices import Gpu, GpuWithoutMatrices
from sections.pipelines import graph_of
from sections.run import Run, environment, in_new_process
from sections.sweeps import compile_ahead, sized, timed

# Beside the built-in cases, some of which nearly fit a large GPU's cache.
_FAR_PAST_THE_CACHE = (
    "IM2COL(type_input=f32,type_kernel=f16,dst_type=f16,ne_input=[512,512,64,1],ne_kernel=[3,3,64,32],p0=1,p1=1),"
    "CPY(type_src=f32,type_dst=f16,ne_src=[8192,8192,1,1])"
)


def built_in(ops: str) -> list[Case]:
    return select_cases(ops, None, None, timed=True)


def conv2d(run: Run, result: Stored) -> Iterator[Row]:
    return _against(run, result, built_in("CONV_2D"), ["ggml", "torch"])


def random_layers(run: Run, result: Stored) -> Iterator[Row]:
    result["layer_seed"] = layers.SEED
    return _against(run, result, layers.random_layers(), ["ggml"])


def quantised_products(run: Run, result: Stored) -> Iterator[Row]:
    """Times products with quantised weights, at the sizes of diffusion transformers and at ggml's own."""
    sizes = [*((columns, 4096) for columns in (512, 1024, 2048, 4096)), (512, 14336)]
    cases = [
        parse(f"MUL_MAT(type_a={name},type_b=f32,m=4096,n={columns},k={depth})")
        for name in ("q8_0", "q4_0", "q4_K", "q6_K")
        for columns, depth in sizes
    ]
    return _against(run, result, cases, ["ggml"])


def without_matrices(run: Run, result: Stored) -> Iterator[Row]:
    with environment(GGML_VK_DISABLE_COOPMAT="1", GGML_VK_DISABLE_COOPMAT2="1"):
        yield from _against(run, result, built_in("CONV_2D"), ["ggml"], GpuWithoutMatrices(run.device.name))
    if (cores := result["versions"].get("ggml matrix cores")) != "none":
        raise Error(f"ggml did not say that its matrix units were off (matrix cores: {cores})")


def matrix_shares(run: Run, result: Stored) -> Iterator[Row]:
    """Times each op's case with the most arithmetic. Of two such, it takes the one with f16 weights."""
    largest = [
        max(reversed(built_in(op)), key=lambda case: case.flops) for op in ("CONV_2D", "MUL_MAT", "CONV_3D")
    ]
    return _with_work(run, result, largest)


def other_ops(run: Run, result: Stored) -> Iterator[Row]:
    cases = built_in(f"CONV_2D_DW,CONV_3D,IM2COL,IM2COL_3D,CPY,{_FAR_PAST_THE_CACHE}")
    return _with_work(run, result, sorted(cases, key=lambda case: case.op))


def _against(
    run: Run, result: Stored, cases: Sequence[Case], peers: Sequence[PeerName], gpu: Gpu | None = None
) -> Iterator[Row]:
    cases = sized(run, cases)
    compile_ahead(run, cases, gpu)
    yield from timed(run, result, cases, peers, gpu)


def _with_work(run: Run, result: Stored, cases: Sequence[Case]) -> Iterator[Row]:
    """Times cases against ggml, and adds the work and the ceilings that turn each time into a share."""
    try:
        result["ceilings"] = in_new_process(ceilings, run.device.name, run.precision)._asdict()
    except Error as error:
        print(f"going on without ceilings: {error}", file=sys.stderr)
    work = [least_work(case) for case in sized(run, cases)]  # now, and not beside a timing
    for row, least in zip(_against(run, result, cases, ["ggml"]), work, strict=True):
        yield row | least


def least_work(case: Case) -> dict[str, int]:
    """Counts a case's FLOPs and bytes, as if each operand were read once and the result written once."""
    (placed,) = plan_graph(graph_of(case), open_device("cpu"), "f32").placement.steps
    return work_of(placed.step)._asdict()
