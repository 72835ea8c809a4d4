"""Selection on GPUs with fewer registers than NVIDIA's, and on drivers that report spills."""

import logging
from dataclasses import replace

import pytest
from support import nmse, uniform
from support.gpu import planned, restricted
from support.oracle import reference
from typer.testing import CliRunner

import convolt
from convolt import ops
from convolt.backends.base import RegisterUse
from convolt.backends.gpu import pipeline_store
from convolt.backends.gpu.device import GpuDevice
from convolt.cli import report
from convolt.cli.main import app
from convolt.formats.dtypes import F16
from convolt.runtime.devices import open_device

X, WEIGHT = uniform(1, 32, 24, 24), uniform(64, 32, 3, 3)
NVIDIA = {"matrix_sizes": frozenset({16}), "lanes": 32, "cores": 48, "shared_bytes": 48 * 2**10}


def layer(x):
    return ops.conv2d(x, WEIGHT, padding=1)


class Reporting:
    """A host whose driver says that some kernels spill, and how much."""

    def __init__(self, host, spills_of):
        self._host, self._spills_of, self.compiled = host, spills_of, []
        self.capabilities = replace(host.capabilities, reports_spills=True)

    def __getattr__(self, name):
        return getattr(self._host, name)

    def create_pipeline(self, kernel, constants):
        self.compiled.append(kernel.name)
        pipeline = self._host.create_pipeline(kernel, constants)
        pipeline.register_use = RegisterUse(123, self._spills_of(kernel.name), 4)
        return pipeline


@pytest.fixture
def reporting(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVOLT_CACHE_DIR", str(tmp_path))
    return lambda spills_of: GpuDevice(Reporting(open_device(gpu).host, spills_of))


def chosen(device):
    program = convolt.compile(layer, device, fallback=False)
    assert nmse(program(X), reference(lambda o, x, w: o.conv2d(x, w, padding=1), X, WEIGHT)) < 1e-10
    (name,) = {word.strip(",") for word in program.explain(X).split() if word.startswith("conv_")}
    return name


def test_a_variant_that_spills_gives_way_and_is_not_compiled_again(reporting):
    favourite = chosen(reporting(lambda name: 0))
    for is_known in False, True:
        device = reporting(lambda name: 7 * (name == favourite))
        assert chosen(device) != favourite
        assert (favourite in device.host.compiled) != is_known


def test_where_all_spill_the_least_is_taken(reporting):
    device = reporting(lambda name: {"conv_tiled_128x32": 9, "conv_tiled_32x32": 2}.get(name, 0))
    kept = "conv_tiled_128x32", "conv_tiled_32x32", "pack_weights"
    device.kernels = [kernel for kernel in device.kernels if kernel.name in kept]
    assert chosen(device) == "conv_tiled_32x32"


def test_a_profile_and_a_report_show_registers_and_spills(reporting, monkeypatch):
    device = reporting(lambda name: 0)
    lines = [line.split() for line in str(convolt.compile(ops.relu, device).profile(X)).splitlines()]
    assert lines[lines.index(["kernel", "registers", "spills", "occupancy"]) + 1] == ["map", "123", "0", "4"]
    monkeypatch.setattr(report, "_sweep", lambda *_: True)
    monkeypatch.setattr(report, "_timed_cases", lambda: report._checked_cases()[:1])
    monkeypatch.setattr(report, "open_device", lambda name: device)
    output = CliRunner().invoke(app, ["report", "-b", device.info.name], catch_exceptions=False).stdout
    assert ["123", "0", "4"] in [
        line.split()[1:] for line in output.partition("registers on")[2].splitlines()
    ]


@pytest.mark.parametrize(
    ("traits", "precision", "spilling"),
    [  # as Mesa's compilers report them
        ({"registers": 256, "operand_copies": 2}, "f16", {"m16_8x16x64_w2", "m16_16x16x32", "m16_8x16x128"}),
        ({"registers": 128}, "f32", {"128x64", "128x128"}),
    ],
    ids=["RDNA3", "Xe and Apple"],
)
def test_tiles_that_are_known_to_spill_are_not_tried(gpu, traits, precision, spilling):
    def tiles(device):
        found = set()
        for outputs in 32, 64, 128:
            weight = uniform(outputs, 64, 3, 3)
            launches = planned(
                device,
                lambda x, w=weight: ops.conv2d(x, w),
                (1, 64, 258, 258),
                dtype=F16,
                precision=precision,
            )
            found |= {each.kernel.split("_", 2)[2] for each in launches if each.kernel.startswith("conv_")}
        return found

    assert tiles(restricted(gpu, **NVIDIA, **traits)).isdisjoint(spilling)
    roomy = tiles(restricted(gpu, **NVIDIA))
    assert roomy & spilling and not any("lean" in name for name in roomy)


def test_without_matrix_units_f16_halves_the_weights(gpu):
    device, matrix = (
        restricted(gpu, lambda k: k.family != "conv_direct", matrix_sizes=frozenset()),
        uniform(64, 24),
    )

    def network(o, x, weight, matrix):
        return o.linear(o.conv2d(x, weight, padding=1), matrix)

    def ours(x):
        return network(ops, x, WEIGHT, matrix)

    def weight_bytes(precision):
        running = [each for each in planned(device, ours, X.shape, precision=precision) if not each.is_setup]
        return sum(view.storage.nbytes for each in running for view in each.reads if view.is_constant)

    assert weight_bytes("f16") == weight_bytes("f32") / 2
    result = convolt.compile(ours, device, "f16", fallback=False)(X)
    assert nmse(result, reference(network, X, WEIGHT, matrix)) < 1e-6


def test_a_long_compile_tells_how_far_it_is(reporting, monkeypatch, caplog):
    device = reporting(lambda name: 0)
    device.host.info = replace(device.info, kind="discrete")
    monkeypatch.setattr(pipeline_store, "PATIENCE_SECONDS", 0)
    with caplog.at_level(logging.WARNING):
        convolt.compile(layer, device)(X)
    assert "needed only once: 1 of" in caplog.text
