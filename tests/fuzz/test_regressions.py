"""Inputs that once got past a parser. The files in faults/ are as the fuzzer left them."""

import json
from pathlib import Path

import pytest
from fuzz.outcomes import outcome_of

from convolt.harness.ggml_cases.compare import read_run
from convolt.media.frames import as_frames
from convolt.models.preprocessing import ConvNextPreprocessor
from convolt.models.weights import Settings

FAULTS = sorted((Path(__file__).parent / "faults").iterdir())


@pytest.mark.parametrize("path", FAULTS, ids=lambda path: path.name)
def test_a_damaged_picture_or_array_is_refused(path):
    outcome, details = outcome_of(lambda path: list(as_frames(path)), path)
    assert outcome == "refused"
    assert path.name in details


@pytest.mark.parametrize("number", [10**400, float("nan"), float("inf")], ids=["huge", "nan", "inf"])
@pytest.mark.parametrize("key", ["rescale_factor", "image_mean", "image_std"])
def test_a_setting_that_no_float_holds_is_refused(key, number):
    values = {key: number if key == "rescale_factor" else [0.5, number, 0.5]}
    outcome, details = outcome_of(lambda path: ConvNextPreprocessor(Settings(path, values)), Path("a.json"))
    assert outcome == "refused"
    assert f"cannot use {key}" in details


@pytest.mark.parametrize(
    "change",
    [
        {"time_us": 10**400},
        {"time_us": 1e-320},
        {"spread_us": []},
        {"mode": "a\nb\x1b"},
        {"case": "x" * 9000},
    ],
    ids=lambda change: str(change)[:20],
)
def test_an_impossible_result_is_refused(tmp_path, change):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"case": "ADD(n=1)", "time_us": 1.0} | change))
    assert outcome_of(read_run, path)[0] == "refused"
