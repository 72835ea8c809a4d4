"""Runs cases through the harness's `perf`, which checks each result before it times it."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence

from stored import Row, Stored

from convolt.errors import Error
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.reports.records import JsonReport
from convolt.harness.ggml_cases.sweep import CaseSweep, PeerName, SweepSettings
from sections.devices import Gpu
from sections.pipelines import load_cases
from sections.run import Run, in_new_process

_STORED_ONCE = ("format", "mode", "device", "description", "precision", "versions")
_SMALL = [
    "CONV_2D(ne_input=[18,18,16,1],ne_kernel=[3,3,16,32],type_kernel=f16)",
    "CONV_2D_DW(ne_input=[32,32,8,1],ne_kernel=[3,3,1,8])",
    "CONV_3D(N=1,IC=8,ID=4,IH=6,IW=6,OC=8,KD=3,KH=3,KW=3,type_kernel=f16)",
    "CPY(type_src=f32,type_dst=q8_0,ne_src=[256,16,1,1])",
    "IM2COL(type_input=f32,type_kernel=f16,dst_type=f16,ne_input=[16,16,8,1],ne_kernel=[3,3,8,8])",
    "MUL_MAT(type_a=f16,type_b=f32,m=64,n=64,k=64)",
]


def sized(run: Run, cases: Sequence[Case]) -> Sequence[Case]:
    """Returns the cases to time. With `--small`, one small case stands in for all those of its op."""
    ops = {case.op for case in cases}
    return [case for case in map(parse, _SMALL) if case.op in ops] if run.small else cases


def compile_ahead(run: Run, cases: Sequence[Case], gpu: Gpu | None = None) -> None:
    """Fills the pipeline cache on every core. What goes wrong here, the sweep will report for its case."""
    if run.device.kind != "cpu":
        try:
            in_new_process(load_cases, gpu or Gpu(run.device.name), run.precision, cases)
        except Error as error:
            print(f"not compiled ahead: {error}", file=sys.stderr)


def timed(
    run: Run, result: Stored, cases: Sequence[Case], peers: Sequence[PeerName] = (), gpu: Gpu | None = None
) -> Iterator[Row]:
    """Yields the records of `perf --output json`, each with the `ratios` of its peers' times to ours."""
    target = EngineTarget("convolt", gpu or run.device.name, run.ggml)
    settings = SweepSettings("perf", target, run.precision, timeout=run.timeout, peers=peers)
    with CaseSweep(settings, cases) as sweep, contextlib.closing(sweep.results()) as outcomes:
        result["versions"] |= {k: v for k, v in sweep.versions.items() if k not in ("driver", "ggml library")}
        for outcome in outcomes:
            (record,) = map(json.loads, JsonReport(sweep).case(*outcome))
            row = {key: value for key, value in record.items() if key not in _STORED_ONCE}
            if row["status"] == "ok":
                absent = [peer for peer in peers if peer not in outcome[1].peers]
                row["peer_problems"] |= dict.fromkeys(absent, "not installed, or not for this device")
            yield row | {"ratios": {peer: time / row["time_us"] for peer, time in row["peers"].items()}}
