"""Which Macs are offered a Metal device, and the self-check that it must pass."""

import sys

import pytest
from metal.kernels import METAL_KERNELS, source, tamper
from metal.stand_in.objects import Enums
from support import ROOT
from typer.testing import CliRunner

import convolt
from convolt import ops
from convolt.cli.main import app

VIRTUAL = {"name": "Apple Paravirtual device", "families": (Enums.MTLGPUFamilyApple5, Enums.MTLGPUFamilyMac2)}
UNTRIED = "Metal has not yet run on Apple hardware"


def test_the_stand_in_is_never_offered(gpu):
    assert not [info for info in convolt.devices() if info.name.startswith("metal")]


def test_the_listing_says_that_metal_is_untried(use_mac):
    use_mac()
    first, second, *_ = CliRunner().invoke(app, ["devices"]).stdout.splitlines()
    assert first == "metal:0   Stand-in GPU (integrated, 5.0 GiB, macOS 14.0, 8x8 matrix units)"
    assert UNTRIED in second


@pytest.mark.parametrize("page", ["README.md", "docs/metal.md"])
def test_the_docs_say_so_too(page):
    assert UNTRIED in " ".join((ROOT / page).read_text("utf-8").split())


@pytest.mark.parametrize("name", ["auto", "metal", "Metal", "MTL0", "metal:0"])
def test_it_opens_by_each_name(use_mac, name):
    use_mac()
    assert convolt.compile(ops.relu, name).device == "metal:0"


@pytest.fixture
def checked_mac(use_mac, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVOLT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CONVOLT_SELF_CHECK")
    return use_mac()


def test_opening_it_checks_plain_and_matrix_kernels(checked_mac, caplog):
    convolt.compile(ops.relu, "metal")
    assert {kernel.matrix_size for kernel in METAL_KERNELS if source(kernel) in checked_mac.executed} == {
        0,
        8,
    }
    assert caplog.messages == []


@pytest.mark.slow(but="streamed")
@pytest.mark.parametrize(
    ("old", "new", "family"),
    [
        ("ulong2(0), (true))", "ulong2(0), (false))", "matmul_gemm"),
        ("8, ulong2(0), true)", "8, ulong2(0), false)", "conv_halo"),
    ],
    ids=["transposed", "streamed transposed"],
)
def test_a_broken_family_is_turned_off_with_a_notice(checked_mac, monkeypatch, caplog, old, new, family):
    tamper(monkeypatch, old, new)
    assert convolt.compile(ops.relu, "auto").device == "metal:0"
    assert f"{family} differs from the CPU" in caplog.text


@pytest.mark.slow
def test_if_nothing_compiles_auto_moves_on_and_says_why(checked_mac, monkeypatch, caplog):
    tamper(monkeypatch, "using namespace metal;", "")
    assert convolt.compile(ops.relu, "auto").device == "cpu"
    assert "passing over metal:0 (Stand-in GPU): metal:0 failed its self-check" in caplog.text
    assert "failed to compile" in caplog.text


@pytest.mark.parametrize(
    "traits",
    [
        {"macos": 12, "families": (Enums.MTLGPUFamilyApple7,)},
        {"name": "AMD Radeon Pro 5500M", "families": (Enums.MTLGPUFamilyMac2, Enums.MTLGPUFamilyMetal3)},
        {**VIRTUAL, "macos": 14},
    ],
    ids=["old system", "Intel Mac", "old virtual machine"],
)
def test_a_mac_that_cannot_run_the_kernels_is_told_what_it_needs(use_mac, traits):
    use_mac(**traits)
    with pytest.raises(convolt.UsageError, match="Metal needs Apple silicon and macOS 13"):
        convolt.compile(ops.relu, "metal")


def test_a_virtual_machine_runs_without_matrices(use_mac):
    use_mac(**VIRTUAL, macos=15)
    assert convolt.compile(ops.relu).device == "metal:0"
    assert (convolt.devices()[0].kind, convolt.devices()[0].matrix_size) == ("virtual", None)


def test_without_pyobjc_the_notice_names_the_package(use_mac, caplog):
    use_mac()
    sys.modules["Metal"] = None  # until the Mac is taken away
    assert convolt.compile(ops.relu).device == "cpu"
    assert "pip install pyobjc-framework-Metal" in caplog.text
