import json
import re

import pytest

from convolt.harness.ggml_cases.kinds import OPS

CONV = (
    "CONV_2D(ne_input=[19,19,8,16],ne_kernel=[4,4,8,128],type_kernel=f16,"
    "stride0=1,stride1=1,padding0=0,padding1=0,dilation0=1,dilation1=1,cwhn=0)"
)
ROWS = "GET_ROWS(type=q4_0,n=256,m=5,r=4,be1=1,be2=1,v=0)"
NO_QUANTISER = "CPY(type_src=f32,type_dst=q4_K,ne_src=[256,1,1,1])"


def test_test_prints_one_json_line_for_both_precisions(convolt_cli):
    status, out, _ = convolt_cli("test", "-b", "CPU", "-o", f"{CONV},{NO_QUANTISER}", "--output", "json")
    passed, declined = map(json.loads, out.splitlines())
    assert status == 0
    assert passed.items() >= {"format": 1, "device": "cpu", "case": CONV, "status": "ok"}.items()
    assert passed["precision"] == "f32,f16"
    assert passed["kernel"] and passed["versions"]["driver"]
    assert 0 < passed["nmse"] < 1e-9
    assert declined["status"] == "unsupported"
    assert "q4_K" in declined["reason"]


def test_perf_prints_ggmls_lines_and_compare_reads_them(convolt_cli, tmp_path, caplog):
    peers = ("--vs", "ggml,torch", "--ggml", tmp_path)
    status, out, _ = convolt_cli("perf", "-b", "cpu", "-o", f"{CONV},{ROWS}", *peers)
    assert status == 0
    assert "  Precision: f32\n" in out
    timed = r": +\d+ runs - +([\d.]+) us/run - "
    time, rate, prefix = re.search(
        re.escape(CONV) + timed + r"133.69 MFLOP/run - +([\d.]+) (.)FLOPS\n", out
    ).groups()
    assert float(rate) * 1000 ** "MGT".index(prefix) * float(time) == pytest.approx(133.69e6, rel=0.01)
    assert re.search(re.escape(ROWS) + timed + r" +4 kB/run - +[\d.]+ GB/s\n", out)
    theirs, ratio = re.search(r"torch ([\d.]+) us, spread [\d.]+%: ([\d.]+)x", out).groups()
    assert float(ratio) == pytest.approx(float(theirs) / float(time), abs=0.011)
    assert "torch unsupported: PyTorch has no type q4_0" in out
    assert f"geometric mean {ratio}x over 1 of 2 cases, worst {ratio}x on {CONV}" in out
    assert "conda install -c conda-forge llama.cpp" in caplog.text

    (tmp_path / "run.txt").write_text(out)
    status, table, _ = convolt_cli("compare", tmp_path / "run.txt", tmp_path / "run.txt")
    assert status == 0
    assert re.search(re.escape(f"| `{CONV}` | {time} | {time} | 1.00x | ") + r"[\d.]+%", table)


def test_support(convolt_cli):
    status, out, _ = convolt_cli("support", "-b", "cpu", "-o", f"{ROWS},{NO_QUANTISER}")
    assert status == 0
    assert f"  {ROWS}: SUPPORTED\n" in out
    assert re.search(r"CPY\(.*\): NOT SUPPORTED\n +.*no quantiser for q4_K", out)


def test_support_needs_no_data(convolt_cli):
    case = (
        "IM2COL(type_input=f32,type_kernel=f16,dst_type=f16,ne_input=[2048,2048,64,8],ne_kernel=[3,3,64,64])"
    )
    status, out, _ = convolt_cli("support", "-b", "cpu", "-o", case, "--output", "csv")
    assert status == 0
    assert out.endswith('"support","1","yes","cpu"\n')


def test_support_matrix(convolt_cli):
    _, out, _ = convolt_cli("support", "-b", "cpu", "--matrix")
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines())
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert {name.split()[0] for name in header[1:]} == set(OPS)
    assert set(table["f32"].values()) == {"f32", "yes"}
    assert (table["q4_K"]["CPY from"], table["q4_K"]["CPY to"], table["q4_K"]["CONV_2D"]) == ("yes", "no", "")
    assert table["ptq1_0"]["CPY to"] == "yes"


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [
        (["test", "-o", "CONV_9D"], 2, "unknown op"),
        (["test", "-o", CONV[:-1]], 2, "looks like"),
        (["test", "-o", ""], 2, "nothing was checked"),
        (["test", "-p", "no such thing"], 2, "nothing was checked"),
        (["test", "-p", "["], 2, "not a regular expression"),
        (["test", "--precision", "f8"], 2, "precision is"),
        (["test", "--cases", "absent.txt"], 1, "cannot read absent.txt"),
        (["support", "-b", "abacus"], 2, "there is no device 'abacus'"),
        (["support", "-b", "ggml"], 2, "name one of ggml's devices"),
        (["support", "-b", "ggml:CPU", "--ggml", "absent"], 2, "ggml was not found in absent"),
        (["perf", "--vs", "caffe"], 2, "--vs takes"),
        (["compare", "absent.txt", "absent.txt"], 1, "cannot read absent.txt"),
    ],
    ids=str,
)
def test_a_wrong_call_gets_one_line(convolt_cli, arguments, status, problem):
    code, out, err = convolt_cli(*arguments)
    assert (code, out) == (status, "")
    assert problem in err.splitlines()[-1]
    assert "Traceback" not in err
