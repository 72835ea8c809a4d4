"""Runs the 16x16 variants on lavapipe, which has only 8x8 matrices, to check their tiles and indices.

The kernels' sources are compiled again with quarters.slang for their fragments. A driver's own 16x16 matrices
are not tested by this.
"""

from pathlib import Path

import pytest
from support.rewritten import RewritingHost

from convolt.backends.gpu.device import GpuDevice
from convolt.runtime.devices import open_device

HERE = Path(__file__).parent


def quartered(stem, text):
    text = text.replace("linalg.coopMatMulAdd<float, false>", "multiplyAdd")
    if stem != "matrix_tile":
        return text
    start, end = text.index("public typealias Left"), text.index("// Says where a tile's sums")
    return text[:start] + (HERE / "quarters.slang").read_text("utf-8") + text[end:]


@pytest.fixture(scope="session")
def gpu(gpu, tmp_path_factory):
    host = open_device(gpu).host
    if host.info.kind != "software" or host.capabilities.matrix_size != 8:
        pytest.skip("this needs lavapipe with matrix units")
    # As NVIDIA's. Lavapipe states less shared memory, but allocates whatever a kernel asks for.
    limits = {"matrix_sizes": frozenset({16}), "shared_bytes": 48 * 2**10}
    return GpuDevice(RewritingHost(host, tmp_path_factory.mktemp("quartered"), quartered, **limits))
