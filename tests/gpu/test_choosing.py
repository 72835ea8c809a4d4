"""Which kernel runs a layer: the tuned one, one that is compiled already, or the best by estimate."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import uniform
from support.commands import run_command
from support.gpu import restricted
from support.upscalers import CAT, RRDB

import convolt
from convolt import ops
from convolt.backends.gpu.selectors import choosing
from convolt.formats.dtypes import F32
from convolt.graph.trace import TensorType, trace
from convolt.harness.tuning import race, rivals
from convolt.runtime.devices import open_device
from convolt.runtime.placement import place

SAVED = Path(__file__).with_name("tuning-version-1.json")
WEIGHT, X = uniform(16, 16, 3, 3), uniform(1, 16, 12, 12)


def layers(x):
    tokens = ops.linear(ops.conv2d(x, WEIGHT, padding=1).reshape(1, 36, 64), uniform(32, 64) / 32)
    return ops.scaled_dot_product_attention(tokens, tokens, tokens)


def kernels(device, precision="f32"):
    return convolt.compile(layers, device, precision).explain(X)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_TUNING", str(tmp_path / "new" / "tuning.json"))
    return tmp_path / "new" / "tuning.json"


@pytest.fixture
def tune(gpu, file, tmp_path, monkeypatch, capsys):
    """The command, on two kernels for each op and with a clock by which the second rival always wins."""
    device, order = open_device(gpu), {}
    monkeypatch.setattr(device, "winners", {})
    monkeypatch.setattr(race, "WARM_UP_SECONDS", 0)
    contenders = race._contenders
    monkeypatch.setattr(race, "_contenders", lambda choice: list(contenders(choice))[:2])
    monkeypatch.setattr(race, "WORTH_TRYING", 1000)
    monkeypatch.setattr(
        rivals.Bench, "batch", lambda self, launches: order.setdefault(launches[-1], len(order))
    )
    monkeypatch.setattr(rivals.Bench, "seconds", lambda self, batch: [2e-6, 1e-6][batch % 2])
    convolt.compile(layers, "cpu").save(tmp_path / "layers.gguf", X)

    def run(*arguments):
        return run_command(capsys, "tune", "-b", gpu, *arguments)

    return run


def test_winners_are_stored_and_chosen_by_a_device_that_opens_later(gpu, tune, tmp_path, file):
    untuned = kernels(restricted(gpu))
    status, out, err = tune("-m", tmp_path / "layers.gguf", "--output", "json")
    records = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and f"3 of 3 layers have a quicker kernel; saved in {file}" in err
    tuned = restricted(gpu)
    for record in records:
        assert record["winner"] == record["trials"][1]["kernel"] == tuned.winners[record["layer"]]
        assert record["winner"].split()[0] in kernels(tuned) != untuned
    np.testing.assert_allclose(
        convolt.compile(layers, tuned)(X), convolt.compile(layers, "cpu")(X), atol=1e-4
    )


def test_a_candidate_with_a_wrong_result_never_wins(gpu, tune, tmp_path, monkeypatch):
    contenders = race._contenders

    def with_the_second_cut_short(choice):
        first, (second, launches) = contenders(choice)
        return [first, (second, [*launches[:-1], replace(launches[-1], groups=(0, 1))])]

    monkeypatch.setattr(race, "_contenders", with_the_second_cut_short)
    monkeypatch.setattr(rivals.Bench, "seconds", lambda self, batch: 1e-6)
    untuned = kernels(restricted(gpu))
    status, _, err = tune("-m", tmp_path / "layers.gguf")
    assert status == 1 and err.count("its result differs") == 3
    assert kernels(restricted(gpu)) == untuned


def test_the_real_clock_times_every_candidate(gpu, monkeypatch):
    monkeypatch.setattr(race, "WARM_UP_SECONDS", 0)
    device = restricted(gpu, lambda kernel: kernel.family not in ("conv_gemm", "conv_halo", "conv_tiled"))
    with race.choices_made(device) as choices:
        kernels(device)
    outcome = race.tune(device, next(iter(choices.values())))
    assert len(outcome.trials) > 1 and all(trial.microseconds > 0 for trial in outcome.trials)


def test_cases_are_tuned_and_other_devices_keep_their_entries(tune, file):
    file.parent.mkdir()
    file.write_bytes(SAVED.read_bytes())
    case = "MUL_MAT(type_a=f16,type_b=f32,m=32,n=32,k=64,bs=[1,1],nr=[1,1])"
    status, out, _ = tune("-o", case, "--precision", "f32")
    assert status == 0 and out.startswith("matmul at f32, 64 ") and " -> " in out
    before, after = (json.loads(path.read_text())["devices"] for path in (SAVED, file))
    assert len(after) == len(before) + 1 and all(after[name] == entries for name, entries in before.items())


def as_saved_device(gpu, monkeypatch, driver="1.0"):
    host = open_device(gpu).host
    monkeypatch.setattr(host, "info", replace(host.info, description="Example GPU", driver=driver))
    everything = frozenset({"int16", "float16", "storage16", "memory_model", "matrices"})
    return restricted(gpu, matrix_sizes=frozenset({16}), lanes=32, features=everything, shared_bytes=2**16)


def test_a_file_of_format_1_still_chooses_its_kernels_on_its_own_driver_alone(gpu, monkeypatch):
    """The file is as a user has it: never write it again."""
    monkeypatch.setenv("CONVOLT_TUNING", str(SAVED))
    device = as_saved_device(gpu, monkeypatch)
    stored = [name.split()[0] for name in device.winners.values()]
    assert len(stored) == 3 and all(name in kernels(device, "f16") for name in stored)
    assert not any(name in kernels(as_saved_device(gpu, monkeypatch, "2.0"), "f16") for name in stored)


def test_a_winner_that_no_longer_exists_is_ignored(gpu):
    device = restricted(gpu)
    with race.choices_made(device) as choices:
        untuned = kernels(device)
    device.winners = dict.fromkeys(choices, "conv_retired")
    assert kernels(device) == untuned


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "damaged"), ("[]", "damaged"), ('{"format": 1, "devices": {"a": {"b": 3}}}', "damaged"),
     ('{"format": 2}', "has format 2")],
)  # fmt: skip
def test_an_unusable_file_costs_a_notice_and_is_never_written_over(gpu, tune, file, content, cause, caplog):
    file.parent.mkdir()
    file.write_text(content)
    assert restricted(gpu).winners == {} and cause in caplog.text
    status, _, err = tune("-o", "CONV_2D")
    assert (status, file.read_text()) == (1, content) and cause in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "takes a model"), ([CAT], "takes a model"), (["-m", RRDB[6]], "name a file"),
     (["-o", "CONV_2D", "-b", "cpu"], "only a GPU"), (["-o", "PAD"], "nothing was tuned")],
)  # fmt: skip
def test_a_wrong_call(tune, arguments, cause):
    status, _, err = tune(*arguments)
    assert status == 2 and cause in err


def test_a_new_image_size_compiles_no_convolution_again(gpu, monkeypatch):
    """Planned for a large GPU, whose best tiles do depend on the size."""
    device = as_saved_device(gpu, monkeypatch)
    device.capabilities = replace(device.capabilities, cores=132)
    network = convolt.load(RRDB[6], "cpu")._program.function

    def pipelines(size, familiar=frozenset()):
        graph = trace(network, [TensorType((*size, 3), F32)]).graph
        launches = [
            each for placed in place(graph, device, "f16", None, familiar).steps for each in placed.launches
        ]
        heavy = {device.pipeline_key(each) for each in launches if each.kernel.startswith("conv")}
        return heavy, {each.choice for each in launches}

    device.pace = device.pace._replace(budget=1e9)
    first, familiar = pipelines((256, 256))
    sizes = (320, 320), (192, 200), (301, 277), (160, 250)
    assert all(pipelines(size, familiar)[0] <= first for size in sizes)
    monkeypatch.setattr(choosing, "_LOYALTY", 0)
    assert not all(pipelines(size, familiar)[0] <= first for size in sizes)


def test_a_program_remembers_its_choices(gpu):
    device, seen = restricted(gpu), []
    select = device.select
    device.select = lambda step, precision, familiar: (
        seen.append(familiar) or select(step, precision, familiar)
    )
    program = convolt.compile(lambda x: ops.conv2d(x, WEIGHT), device)
    program(X), program(X[..., :11])
    assert not seen[0] and any(choice.startswith("conv at f32") for choice in seen[1])
