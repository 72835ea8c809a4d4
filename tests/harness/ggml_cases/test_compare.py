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
