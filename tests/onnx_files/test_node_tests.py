"""ONNX's own tests of its ops. Each is right or refused, and the manual has the counts."""

import functools
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from support import ROOT

import convolt
from convolt.frontends.onnx.rules.table import RULES

PAGE = (ROOT / "docs/onnx.md").read_text("utf-8")


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def arrays(values):
    return [numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]


def is_right(case, run):
    for inputs, outputs in case.data_sets:
        returned = run(*arrays(inputs))
        for result, expected in zip(
            returned if isinstance(returned, tuple) else [returned], arrays(outputs), strict=True
        ):
            is_alike = (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if not (is_alike and np.allclose(result, expected, case.rtol, case.atol, equal_nan=True)):
                return False
    return True


def outcome(case, device, folder, caplog):
    onnx.save(case.model, path := folder / "model.onnx")
    try:
        found = "right" if is_right(case, convolt.load(path, device, "f32")) else "wrong"
    except convolt.UnsupportedError:
        return "refused"
    assert "runs on the CPU" not in caplog.text, case.name
    return found


def test_each_is_right_or_refused_as_the_manual_counts(tmp_path, caplog):
    outcomes = {case.name: outcome(case, "cpu", tmp_path, caplog) for case in cases()}
    assert [name for name, each in outcomes.items() if each == "wrong"] == []
    counts = Counter(outcomes.values())
    assert f"| {counts['right']} | {counts['refused']} | {counts['wrong']} |" in PAGE


@pytest.mark.parametrize("every", [40, pytest.param(1, marks=pytest.mark.slow)])
def test_none_is_wrong_on_a_gpu(gpu, every, tmp_path, caplog):
    chosen = cases()[::every]
    outcomes = {case.name: outcome(case, gpu, tmp_path, caplog) for case in chosen}
    assert [name for name, each in outcomes.items() if each == "wrong"] == []
    assert Counter(outcomes.values())["right"] > len(chosen) / 2


def test_the_manual_lists_every_op():
    listed = PAGE.partition("<!-- ops -->")[2].partition("<!-- end -->")[0]
    assert re.findall(r"\w+", listed) == sorted(RULES), ", ".join(sorted(RULES))
