"""A checkout on a machine that lacks Slang, or whose first Python is too old."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support import ROOT

from convolt.backends.gpu.build.archive import archived
from convolt.backends.gpu.build.builder import compile_variant
from convolt.backends.gpu.sources import variants

WITHOUT_SLANG = """
import sys; sys.modules["slangpy"] = None
import numpy as np, convolt
run = convolt.compile(lambda x: convolt.ops.conv2d(x, np.ones((1, 2, 3, 3))), sys.argv[1], fallback=False)
print(convolt.__file__, run(np.ones((1, 2, 3, 3))).item())
"""


def test_the_archive_matches_the_sources():
    stale = [variant.name for variant in variants() if archived(variant) is None]
    assert not stale, "run `python -m convolt.backends.gpu.build --archive`"


@pytest.mark.slow(but="pool|conv_gemm_m8_32x32")
@pytest.mark.parametrize("variant", variants(), ids=lambda variant: variant.name)
def test_the_archive_holds_what_slang_builds(variant):
    if find_spec("slangpy") is None:
        pytest.skip("Slang is not installed")
    assert archived(variant)[1] == compile_variant(variant)[1]


def test_a_checkout_without_slang_runs_a_convolution(gpu, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("library", "__pycache__"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_SLANG, gpu], env=environment, text=True)
    assert output.split() == [str(tmp_path / "src/convolt/__init__.py"), "18.0"]


def test_run_recovers_from_too_old_a_python(tmp_path):
    """Its Pythons are scripts: the old one fails, and the new one makes a `.venv` that only talks."""

    def script(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in "run", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)
    for name in "old", ".venv/bin/python", ".venv/bin/pip":
        script(tmp_path / name, "exit 1")
    script(tmp_path / "made/bin/python", 'echo "started $*"')
    script(tmp_path / "made/bin/pip", "true")
    script(tmp_path / "new", f'[ "$1" = -c ] || {{ rm -r "$4"; cp -R {tmp_path}/made "$4"; }}')

    def run(python):
        environment = os.environ | {"PYTHON": str(tmp_path / python)}
        return subprocess.run([tmp_path / "run", "devices"], env=environment, capture_output=True, text=True)

    refused = run("old")
    assert refused.returncode == 1 and "is not Python 3.11 or later" in refused.stderr
    assert run("new").stdout == "started -m convolt devices\n"
