"""Runs the 16x16 variants on lavapipe, which has only 8x8 matrices, to check their tiles and indices.

The kernels' sources are compiled again with quarters.slang for their fragments, or with smaller blocks in
stacked ones. A driver's own 16x16 matrices
are not tested by this.
"""

from pathlib import Path

import pytest
from support.rewritten import RewritingHost

import convolt
from convolt.backends.gpu.device import GpuDevice
from convolt.runtime.devices import open_device

HERE = Path(__file__).parent


def on_8x8(stem, text):
    if stem == "stacked_fragments":
        assert "WIDTH = 16" in text
        return text.replace("WIDTH = 16", "WIDTH = 8")
    return (HERE / "quarters.slang").read_text("utf-8") if stem == "fragments" else text


@pytest.fixture(scope="session")
def rebuilt(tmp_path_factory):
    found = [info.name for info in convolt.devices() if info.kind == "software" and info.matrix_size == 8]
    if not found:
        pytest.skip("this needs lavapipe with matrix units")
    # As NVIDIA's. Lavapipe states less shared memory, but allocates whatever a kernel asks for.
    limits = {"matrix_sizes": frozenset({16}), "shared_bytes": 48 * 2**10}
    host = open_device(found[0]).host
    return {
        is_stacked: GpuDevice(
            RewritingHost(
                host, tmp_path_factory.mktemp("wide"), on_8x8, has_stacked_matrices=is_stacked, **limits
            )
        )
        for is_stacked in (False, True)
    }


@pytest.fixture
def gpu(rebuilt, request):
    """The device with the kind of matrices that the test's variant has in its name."""
    return rebuilt["s16" in request.node.name]
