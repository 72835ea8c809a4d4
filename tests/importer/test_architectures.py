"""Forty architectures from torchvision, timm, transformers and spandrel import with no fallback."""

import json
from pathlib import Path

import pytest
from support.oracles import run_oracle

SCRIPT = f"""
sys.path.insert(0, {str(Path(__file__).parent)!r})
import architectures
architectures.main(sys.argv[1].split(), sys.argv[2:])
"""


def assert_all_match(names, count, gpu, folder):
    lines = run_oracle(SCRIPT, folder, f"cpu {gpu}", *names).splitlines()
    outcomes = dict(json.loads(line).popitem() for line in lines if line.startswith("{"))
    assert len(outcomes) == count
    for name, found in outcomes.items():
        assert isinstance(found, dict), f"{name}: {found}"
        # The second bound shows that the result follows the input.
        assert max(found["cpu"], found[gpu]) < min(1e-8, 1e-4 * found["another input"]), name


def test_two_that_pytorch_cannot_export_as_they_are(gpu, tmp_path):
    assert_all_match(["span", "encodec"], 2, gpu, tmp_path)


@pytest.mark.slow
def test_all_forty(gpu, tmp_path):
    assert_all_match([], 40, gpu, tmp_path)
