"""The built library and its manifest."""

import subprocess

import pytest

from convolt.backends.gpu import sources
from convolt.backends.gpu.build.reflection import Module
from convolt.backends.gpu.build.slang import compile_kernel
from convolt.backends.gpu.library import library
from convolt.backends.gpu.spirv import Opcode, instructions
from convolt.errors import DeviceError

KERNELS = library()


def test_every_module_is_valid_for_vulkan_1_2(gpu):
    for kernel in KERNELS:
        check = subprocess.run(
            ["spirv-val", "--target-env", "vulkan1.2", "-"], input=kernel.code("spv"), capture_output=True
        )
        assert check.returncode == 0, f"{kernel.name}: {check.stderr.decode()}"


def test_no_module_has_the_copy_that_older_mesa_cannot_parse():
    for kernel in KERNELS:
        assert Opcode.COPY_LOGICAL not in dict(instructions(kernel.code("spv"))), kernel.name


def test_every_portable_kernel_is_metal_source_too():
    for kernel in KERNELS:
        is_portable = kernel.matrix_size != 16 and "matrix_conversions" not in kernel.features
        assert ("metal" in kernel.languages) == is_portable, kernel.name
        if "metal" in kernel.languages:
            assert b"[[kernel]]" in kernel.code("metal")
            assert kernel.shared_bytes <= 32 * 1024, kernel.name


def test_kernels_without_matrices_fit_the_least_vulkan_device():
    for kernel in KERNELS:
        if not kernel.matrix_size:
            assert set(kernel.features) <= {"int16", "storage16"}, kernel.name
            family = [other for other in KERNELS if other.family == kernel.family]
            assert any(other.shared_bytes <= 16 * 1024 and other.threads <= 128 for other in family), (
                kernel.name
            )


def test_argument_blocks_fit_the_range_that_the_host_binds(gpu):
    from convolt.backends.vulkan.commands import ARGUMENT_RANGE

    assert max(kernel.argument_bytes for kernel in KERNELS) <= ARGUMENT_RANGE


PROBE = """
[vk::constant_id(3)] const int SCALE = 1;
struct Pair { int2 ends; float weight; }
struct Arguments { TYPE* data; uint count; Pair pairs[2]; }
ConstantBuffer<Arguments> args;
groupshared float4 tile[10];
[numthreads(96, 1, 1)] void run(uint thread: SV_GroupIndex)
{
    tile[thread % 10] = args.pairs[1].weight;
    GroupMemoryBarrierWithGroupSync();
    args.data[thread] = args.data[0] * TYPE(tile[args.count].x * SCALE);
}
"""


def probe(folder, element):
    (folder / "probe.slang").write_text(PROBE.replace("TYPE", element))
    return Module(compile_kernel(folder / "probe.slang", {}, "spirv")).describe()


def test_the_manifest_is_read_from_the_code(tmp_path):
    entry = probe(tmp_path, "half")
    assert (entry["threads"], entry["shared_bytes"], entry["matrix_size"]) == (96, 160, 0)
    assert entry["features"] == ["float16", "storage16"]
    assert entry["constants"] == {"SCALE": 3}
    assert entry["arguments"] == {
        "data": (0, "Q"),
        "count": (8, "I"),
        "pairs.0.ends": (16, "ii"),
        "pairs.0.weight": (24, "f"),
        "pairs.1.ends": (32, "ii"),
        "pairs.1.weight": (40, "f"),
    }


def test_a_capability_that_no_host_enables_fails_the_build(tmp_path):
    with pytest.raises(DeviceError, match="capability 10"):
        probe(tmp_path, "double")


def test_a_change_makes_only_the_kernels_that_import_it_stale(tmp_path, monkeypatch):
    (tmp_path / "modules").mkdir()
    files = {
        "modules/inner": "",
        "modules/outer": "import inner;",
        "user": "//! variant small: N=1\n//! variant large: N=2\nimport outer;",
        "loner": "",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.slang").write_text(text)
    monkeypatch.setattr(sources, "SOURCE_FOLDER", tmp_path)
    before = sources.variants()
    (tmp_path / "modules/inner.slang").write_text("// changed")
    stale = [
        new.name for old, new in zip(before, sources.variants(), strict=True) if old.digest != new.digest
    ]
    assert stale == ["user_small", "user_large"]
