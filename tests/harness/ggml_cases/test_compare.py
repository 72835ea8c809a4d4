import json

import pytest

ROWS = "GET_ROWS(type=q4_0,n=256,m=5,r=4,be1=1,be2=1,v=0)"
SCALE = "UPSCALE(type=f32,ne=[2,5,7,11],ne_tgt=[5,7,11,13],mode=bilinear|align_corners)"
OTHER = "SOFT_MAX(type=f32,ne=[16,16,1,1])"


def logged(case, time):
    return f"  {case}:     8191 runs - {time:8.2f} us/run -  4 kB/run - \x1b[1;34m  1.00 GB/s\x1b[0m"


def saved(case, time, spread=0.0, **fields):
    """A line of format 1, which must stay readable."""
    record = {"format": 1, "mode": "perf", "case": case, "status": "ok", "time_us": time, "spread_us": spread}
    return json.dumps(record | fields)


@pytest.fixture
def compare(convolt_cli, tmp_path):
    def run(before, after, *options):
        for name, lines in ("before", before), ("after", after):
            (tmp_path / name).write_bytes("\r\n".join(lines).encode())
        return convolt_cli("compare", tmp_path / "before", tmp_path / "after", *options)

    return run


def test_two_ggml_logs(compare):
    before = ["Backend 1/2: Vulkan0", logged(SCALE, 80), logged(OTHER, 10), logged(ROWS, 1)]
    after = [logged(OTHER, 10.2).replace(": ", ": ggml_vulkan: compiling\n", 1), logged(SCALE, 20)]
    status, out, _ = compare(before, after)
    assert status == 0
    assert out.splitlines() == [
        "| Case | Before (us) | After (us) | Speed-up | Noise | Change |",
        "|---|---|---|---|---|---|",
        "| `" + SCALE.replace("|", r"\|") + "` | 80.00 | 20.00 | 4.00x |  | faster |",
        f"| `{OTHER}` | 10.00 | 10.20 | 0.98x |  |  |",
        "| Geometric mean |  |  | 1.98x |  |  |",
        "",
        "0 of 2 cases regressed.",
        "1 more ran only before.",
    ]


@pytest.mark.parametrize(
    ("after", "options", "status", "shown"),
    [
        ([saved(ROWS, 110)], [], 1, "| 0.91x | 0.0% | slower |"),
        ([saved(ROWS, 110)], ["--threshold", 15], 0, "| 0.91x | 0.0% |  |"),
        ([saved(ROWS, 110, 22)], [], 0, "| 0.91x | 20.0% |  |"),
        ([saved(ROWS, time) for time in (99, 121, 110)], [], 0, "| 0.91x | 20.0% |  |"),
        ([saved(ROWS, None, status="crashed")], [], 1, "no longer runs"),
        ([f"  {ROWS}: not supported"], [], 1, "no longer runs"),
        ([logged("GET_ROWS(type=q4_0,n=256,m=5,r=4,b=1,v=0)", 50)], [], 0, "| 2.00x |"),
    ],
)
def test_regressions(compare, after, options, status, shown):
    code, out, _ = compare([saved(ROWS, 100)], after, *options)
    assert code == status
    assert shown in out


@pytest.mark.parametrize(
    ("after", "status", "problem"),
    [
        ([], 2, "holds no results"),
        ([saved(SCALE, 1)], 2, "no timed case in common"),
        ([saved(ROWS, None, mode="test")], 2, "has no times"),
        ([saved(ROWS, 1, format=2)], 1, "needs a newer convolt"),
        ([saved(ROWS, 1)[:-20]], 1, "line 1: not a whole result"),
        ([saved(ROWS, "fast")], 1, "not a whole result"),
        ([saved(ROWS, 0)], 1, "not a whole result"),
    ],
)
def test_what_cannot_be_compared(compare, after, status, problem):
    code, out, err = compare([saved(ROWS, 100)], after)
    assert (code, out) == (status, "")
    assert problem in err


@pytest.mark.parametrize(
    "after",
    [
        ["Backend 1/2: Vulkan0", logged(ROWS, 1), "Backend 2/2: Vulkan1", logged(ROWS, 9)],
        [saved(ROWS, 1, device="Vulkan0"), saved(ROWS, 9, device="Vulkan1")],
    ],
)
def test_the_times_of_two_devices_are_not_pooled(compare, after):
    skipping = ["Backend 1/2: Vulkan0", logged(ROWS, 1), "Backend 2/2: CPU", "  Skipping CPU backend"]
    assert compare(skipping, skipping)[0] == 0
    code, _, err = compare(skipping, after)
    assert code == 2
    assert "both 'Vulkan0' and 'Vulkan1'" in err


def ggml_log(card, time, free=11000):
    """A whole log, as `test-backend-ops perf -b Vulkan0` prints it."""
    return [
        "ggml_vulkan: Found 1 Vulkan devices:",
        f"ggml_vulkan: 0 = {card} (NVIDIA) | uma: 0 | fp16: 1",
        "Testing 2 devices",
        "",
        "Backend 1/2: Vulkan0",
        f"  Device description: {card}",
        f"  Device memory: 12282 MB ({free} MB free)",
        "",
        logged(ROWS, time),
        f"  {OTHER}: not supported",
        "  Backend Vulkan0: \x1b[1;32mOK\x1b[0m",
        "Backend 2/2: CPU",
        "  Skipping",
        "2/2 backends passed",
        "\x1b[1;32mOK\x1b[0m",
    ]


@pytest.mark.parametrize(
    ("after", "named"),
    [
        (["4070", logged(ROWS, 100), "", "3090", logged(ROWS, 200)], "under '4070' and then under '3090'"),
        (["### A", "```", logged(ROWS, 100), "```", "### B", "```", logged(ROWS, 200)], "under '### B'"),
        ([logged(ROWS, 100), "GPU: 3090", logged(SCALE, 1), logged(ROWS, 200)], "under no heading"),
        (["4070", logged(ROWS, 100), "3090", f"  {ROWS}: not supported"], "under '3090'"),
        (["4070", logged(ROWS, 100), f"{OTHER}: not supported", "3090", logged(ROWS, 200)], "under '3090'"),
        (["4070" + logged(ROWS, 100), "3090" + logged(ROWS, 200)], "under '3090'"),
        (["4070", saved(ROWS, 100), "3090", saved(ROWS, 200)], "under '3090'"),
        (["left", *ggml_log("4070", 100), "right", *ggml_log("4070", 200)], "under 'right'"),
        ([*ggml_log("4070", 100), *ggml_log("3090", 200)], "on '4070' and then on '3090'"),
        ([saved(ROWS, 100, description="4070"), saved(ROWS, 200, description="3090")], "then on '3090'"),
        (
            [saved(ROWS, 100, precision="f16"), saved(ROWS, 200, precision="f32")],
            "at 'f16' and then at 'f32'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_case_that_is_repeated_for_another_card_is_named(compare, after, named):
    code, out, err = compare([logged(ROWS, 100)], after)
    assert (code, out) == (2, "")
    assert f"repeats {ROWS!r} on lines" in err
    assert named in err


@pytest.mark.parametrize(
    "after",
    [
        ["4070", logged(ROWS, 90), "", logged(ROWS, 110)],
        ["My results", "4070", logged(ROWS, 90), "---", "4070", logged(ROWS, 110)],
        [*ggml_log("4070", 90), *ggml_log("4070", 110, free=10500)],
        [
            f"2026-01-02T03:04:{n:02}.5Z {line}"
            for n, line in enumerate(ggml_log("A", 90) + ggml_log("A", 110))
        ],
        [logged(ROWS, 90), "ggml_metal_library_compile_pipeline: loaded", logged(ROWS, 110)],
        [logged(ROWS, 90), logged(ROWS, 110).replace(": ", ": a driver's\nmessage\n", 1)],
    ],
)
def test_repeats_on_one_card_are_pooled(compare, after):
    code, out, _ = compare([logged(ROWS, 100)], after)
    assert code == 0
    assert "| 100.00 | 100.00 | 1.00x | 20.0% |" in out


def test_our_own_console_output_may_be_appended(compare, convolt_cli):
    too_large = ROWS.replace("n=256,m=5,r=4", "n=1048576,m=5,r=4096")
    lines = convolt_cli("perf", "-b", "cpu", "-o", f"{too_large},{ROWS}")[1].splitlines()
    assert any("not supported" in line for line in lines)
    code, out, _ = compare(lines, lines * 2)
    assert code == 0
    assert "| 1.00x |" in out


@pytest.mark.parametrize("time", ["1234,50", "1.234,50", "1,234.50", "1\u202f234,5", "1'234.50", "1234,500"])
def test_times_are_read_in_any_locale(compare, time):
    after = [f"  {ROWS}: 8191 runs - {time} us/run - 1,00 GB/s", "      spread 1,5%; a kernel"]
    assert "| 2469.00 | 1234.50 | 2.00x | 1.5% |" in compare([logged(ROWS, 2469)], after)[1]


@pytest.mark.parametrize(("time", "problem"), [("1,234", "as 1234 or 1.234"), ("1,2,3", "is no number")])
def test_a_time_that_cannot_be_read_is_named(compare, time, problem):
    code, _, err = compare([logged(ROWS, 1)], [logged(SCALE, 1), f"{ROWS}: 9 runs - {time} us/run"])
    assert code == 1
    assert "line 2" in err
    assert problem in err


def test_a_decimal_comma_in_a_case_names_the_same_case(compare):
    before, after = (logged(f"NORM(ne=[1,100000],eps=0{mark}000001,v=0)", 1) for mark in ".,")
    assert "0 of 1 cases regressed" in compare([before], [after])[1]


@pytest.mark.parametrize(
    ("start", "encoding"),
    [
        ("\ufeff", "utf-16-le"),
        ("\ufeff", "utf-16-be"),
        ("", "utf-16-le"),
        ("", "cp1252"),
        ("\0" * 9, "utf-8"),
    ],
)
def test_a_log_is_read_however_it_was_saved(convolt_cli, tmp_path, start, encoding):
    (path := tmp_path / "a.log").write_bytes(f"{start}Radeon\u2122\r{logged(ROWS, 2)}\r\n".encode(encoding))
    assert "| 2.00 | 2.00 |" in convolt_cli("compare", path, path)[1]
