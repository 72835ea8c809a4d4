"""ggml as the device under test and as a peer, when CONVOLT_GGML names the folder of its libraries."""

import json
import random

import pytest

from convolt.harness.ggml_cases.kinds import KINDS, OPS

# What ggml's CPU backend claims and then aborts on, or gets wrong (a batch of CONV_TRANSPOSE_2D).
GGML_FAULTS = {
    "CONV_2D": lambda c: c.cwhn or c.type_kernel.name == "bf16",
    "CONV_2D_DW": lambda c: c.type_kernel.name == "f16",
    "CONV_TRANSPOSE_2D": lambda c: c.ne_input[3] > 1,
    "IM2COL": lambda c: (c.type_input.name, c.type_kernel.name) != ("f32", "f16"),
    "IM2COL_3D": lambda c: (c.type_input.name, c.type_kernel.name) != ("f32", "f16"),
    "CPY": lambda c: (
        "f32" not in (c.type_src.name, c.type_dst.name) or (c.type_dst.is_blocked and any(c.permute_dst))
    ),
}


def test_ggml_agrees_with_our_reading_of_every_op(convolt_cli, ggml_folder, tmp_path):
    cases = []
    for kind in KINDS:
        sound = [case for case in kind.sweep() if not GGML_FAULTS.get(kind.op, lambda _: False)(case)]
        cases += random.Random(0).sample(sound, min(len(sound), 40))
    (tmp_path / "cases").write_text("\n".join(map(str, cases)))
    options = ("--ggml", ggml_folder, "--cases", tmp_path / "cases", "--output", "json")
    _, out, _ = convolt_cli("test", "-b", "ggml:CPU", *options)
    records = list(map(json.loads, out.splitlines()))
    assert [record for record in records if record["status"] not in ("ok", "unsupported")] == []
    assert {record["case"].split("(")[0] for record in records if record["status"] == "ok"} == set(OPS)
    assert "ggml-cpu" in records[0]["versions"]["ggml library"]


def test_a_peer_that_aborts_or_declines_costs_only_its_own_figure(convolt_cli, ggml_folder):
    cases = [
        "CPY(type_src=q4_0,type_dst=q8_0,ne_src=[256,4,1,1])",
        "GET_ROWS(type=ptq1_0,n=256,m=5,r=4)",
        "CONV_2D(ne_input=[19,19,8,2],ne_kernel=[4,4,8,16],type_kernel=f16)",
    ]
    options = ("--ggml", ggml_folder, "--vs", "ggml", "--output", "json")
    status, out, _ = convolt_cli("perf", "-b", "cpu", "-o", ",".join(cases), *options)
    aborted, declined, timed = map(json.loads, out.splitlines())
    assert status == 0
    assert "SIGABRT" in aborted["peer_problems"]["ggml"]
    assert "no type ptq1_0" in declined["peer_problems"]["ggml"]
    assert min(aborted["time_us"], declined["time_us"], timed["peers"]["ggml"]) > 0
    assert timed["versions"]["ggml"]


@pytest.mark.slow
def test_ggml_on_the_same_vulkan_device(convolt_cli, ggml_folder, gpu):
    cases = [
        "CONV_2D(ne_input=[9,9,8,2],ne_kernel=[3,3,8,16],type_kernel=f16)",
        "CONV_3D(N=1,IC=8,ID=4,IH=6,IW=6,OC=8,KD=3,KH=3,KW=3,type_kernel=f16)",
    ]
    options = ("--ggml", ggml_folder, "--vs", "ggml", "--output", "json")
    status, out, _ = convolt_cli("perf", "-b", gpu, "-o", ",".join(cases), *options)
    records = list(map(json.loads, out.splitlines()))
    assert status == 0
    assert [list(record["peers"]) for record in records] == [["ggml"], ["ggml"]]
    assert "ggml-vulkan" in records[0]["versions"]["ggml library"]
