import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import shared_data

from convolt.errors import FileError, UsageError
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.kinds import KINDS, OPS
from convolt.harness.ggml_cases.selection import select_cases

BUILT_IN = [case for kind in KINDS for case in (*kind.sweep(), *kind.benchmarks())]
ROWS = "GET_ROWS(type=q4_0,n=256,m=5,r=4,be1=1,be2=1,v=0)"
SCALE = "UPSCALE(type=f32,ne=[2,5,7,11],ne_tgt=[5,7,11,13],mode=bilinear|align_corners)"


def test_built_in_cases_print_and_parse_back():
    assert [parse(str(case)) for case in BUILT_IN] == BUILT_IN
    for timed in False, True:
        assert {case.op for case in select_cases(None, None, None, timed)} == set(OPS)


@pytest.mark.parametrize("name", [*(f"ggml-cases/{op}.txt" for op in OPS), "im2col-metal-report.txt"])
def test_ggmls_cases_parse_and_print_back(name):
    lines = shared_data(name).read_text().split()
    assert [str(parse(line)) for line in lines] == lines


def test_perf_runs_ggmls_conv_2d_benchmark():
    expected = shared_data("conv2d-benchmark.txt").read_text().split()
    assert list(map(str, select_cases("CONV_2D", None, None, timed=True))) == expected


@pytest.mark.parametrize("name", ["ptq1_0", "pq2_0", "tq1_0"])
def test_the_sweep_has_the_ternary_types(name):
    patterns = [
        f"type_src={name},type_dst=f32",
        f"type_src=f32,type_dst={name}",
        f"^type={name}",
        f"_a={name}",
    ]
    found = [{case.op for case in select_cases(None, pattern, None, False)} for pattern in patterns]
    assert found == [{"CPY"}, {"CPY"}, {"GET_ROWS"}, {"MUL_MAT"}]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" get_rows".upper() + "(type=Q4_0, n=256, m=5, r=4)\n", ROWS),
        ("GET_ROWS(type=q4_0,n=256,m=5,r=4,b=1,v=0)", ROWS),
        (
            "CPY(type_src=f32,type_dst=f16,ne=[256,4,4,4],permute=[0,2,1,3])",
            "CPY(type_src=f32,type_dst=f16,ne_src=[256,4,4,4],permute_src=[0,2,1,3],permute_dst=[0,0,0,0],"
            "_src_transpose=0)",
        ),
    ],
)
def test_shortened_and_older_spellings(text, meant):
    assert str(parse(text)) == meant


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("CONV_2D", "looks like"),
        ("SOFT_MAX(type=f32)", "unknown op"),
        (ROWS.replace("q4_0", "q9_9"), "unknown type"),
        (ROWS.replace("n=256", "n=250"), "whole q4_0 blocks"),
        (ROWS.replace("n=256", "n=-256"), "sizes"),
        (ROWS.replace("n=256", "n=0x100"), "whole number"),
        (ROWS.replace("n=256,", ""), "n is missing"),
        (ROWS.replace("m=5", "n=256"), "given twice"),
        (ROWS.replace("v=0", "w=0"), "no field w"),
        (ROWS.replace("v=0", "v=2"), "0 or 1"),
        (ROWS.replace("m=5", "m=" + "9" * 30), "over the limit"),
        (ROWS.replace("m=5", "m=" + "9" * 5000), "limit of 1,000 characters"),
        (SCALE.replace("bilinear", "lanczos"), "mode is one of"),
        (SCALE.replace("[2,5,7,11]", "[2,5,7]"), "4 numbers"),
        ("CONV_2D(ne_input=[9,9,3,1],ne_kernel=[3,3,4,1])", "channels"),
        ("CONV_2D(ne_input=[2,2,3,1],ne_kernel=[3,3,3,1])", "larger than the padded input"),
        ("CONV_2D(ne_input=[9,9,3,1],ne_kernel=[3,3,3,1],stride0=0)", "must be positive"),
        ("CPY(type_src=f32,type_dst=f32,ne_src=[2,2,2,2],permute_src=[0,1,1,3])", "not an order"),
        ("CPY(type_src=f32,type_dst=f32,ne_src=[2,2,2,2],ne_dst=[3,1,1,1])", "element counts"),
        ("MUL_MAT(type_a=f32,type_b=f32,m=1,n=1,k=1,o=100000)", "o must be"),
    ],
    ids=lambda value: value[:40],
)
def test_a_wrong_case_gets_one_line(text, problem):
    with pytest.raises(UsageError, match=problem) as raised:
        parse(text)
    assert "\n" not in str(raised.value)


@settings(max_examples=600)
@given(st.sampled_from(KINDS), st.data())
def test_any_numbers_give_a_case_or_a_usage_error(kind, data):
    text = str(data.draw(st.sampled_from(list(kind.sweep()))))
    digits = [at for at, character in enumerate(text) if character.isdigit() and text[at - 1] in "=[,"]
    for at in sorted(data.draw(st.sets(st.sampled_from(digits), min_size=1, max_size=3)), reverse=True):
        text = text[:at] + data.draw(st.sampled_from(["0", "1", "-1", "3", "64"])) + text[at + 1 :]
    try:
        case = parse(text)
    except UsageError:
        return
    assert parse(str(case)) == case


def test_ops_and_cases_mix_in_one_list():
    cases = select_cases(f"{ROWS},pool_2d, {SCALE},{ROWS}", None, None, False)
    assert list(map(str, cases[:2])) == [ROWS, SCALE]
    assert {case.op for case in cases[2:]} == {"POOL_2D"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pasted_log(tmp_path, caplog, encoding):
    lines = [
        "ggml_metal_init: found device (name=Apple M3 Max) \N{CHECK MARK}",
        "```",
        f"> \x1b[0m{ROWS}: \x1b[1;32mOK\x1b[0m",
        "  SOFT_MAX(type=f32,ne=[16,16,1,1]): not supported [Metal] ",
        f"[UPSCALE] NMSE = 0.5 > 0.0000001   {SCALE}: \x1b[1;31mFAIL\x1b[0m",
        "Failing tests:",
        f"  {SCALE}",
        "  CPY(type_src=f32,type_dSegmentation fault (core dumped)",
    ]
    log = tmp_path / "report.txt"
    log.write_bytes("\r\n".join(lines).encode(encoding))
    assert list(map(str, select_cases(None, None, log, False))) == [ROWS, SCALE]
    assert "left out 1 cases of other ops: SOFT_MAX" in caplog.text
    assert list(map(str, select_cases("UPSCALE", None, log, False))) == [SCALE]
    assert list(map(str, select_cases(None, "q4_[01]", log, False))) == [ROWS]


def test_a_wrong_list_is_named(tmp_path):
    with pytest.raises(FileError, match=r"cannot read .*absent"):
        select_cases(None, None, tmp_path / "absent", False)
    (tmp_path / "list").write_text(f"{ROWS}\n{ROWS.replace('256', '7')}\n")
    with pytest.raises(UsageError, match="list, line 2"):
        select_cases(None, None, tmp_path / "list", False)


@pytest.mark.parametrize("typed", [ROWS.lower(), ROWS.replace("(", " ("), ROWS.replace("r=4", "\nr=4")])
def test_a_mistyped_or_wrapped_case_is_not_dropped_silently(tmp_path, caplog, typed):
    (tmp_path / "list").write_text(f"{SCALE}\n")
    select_cases(None, None, tmp_path / "list", False)
    assert not caplog.text
    (tmp_path / "list").write_text(f"{SCALE}\n{typed}\n")
    assert list(map(str, select_cases(None, None, tmp_path / "list", False))) == [SCALE]
    assert "left out 1 cases that are cut" in caplog.text
    assert "on line 2" in caplog.text
