"""What users stored with a release opens whole: saved programs, the harness's JSON, and tuning files."""

import json
from dataclasses import replace

import numpy as np
import pytest
from released.snapshot import AS_JSON, HARNESS_RUNS, RELEASES
from support import nmse
from support.commands import run_command
from support.gpu import restricted
from support.saved import ARRAYS, FIXTURES, STATICS

import convolt
from convolt.harness.tuning.race import choices_made
from convolt.runtime.devices import open_device


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


def calls_of(release):
    """Returns the arguments and the joined results of each signature in the release's saved program."""
    with np.load(release / "program.npz") as stored:
        count = len(stored) // 3
        return [((stored[f"x{n}"], stored[f"gain{n}"].item()), stored[f"results{n}"]) for n in range(count)]


def records_in(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.gguf")), ids=lambda path: path.stem)
def test_every_stored_op_gives_its_results(path, device):
    results = convolt.load(path, device)(*ARRAYS, *STATICS)
    with np.load(path.with_suffix(".npz")) as pinned:
        errors = [nmse(result, wanted) for result, wanted in zip(results, pinned.values(), strict=True)]
    assert np.max(errors) < 1e-10


def test_every_signature_of_a_saved_program_gives_its_results(release, device):
    program, calls = convolt.load(release / "program.gguf", device), calls_of(release)
    assert len(calls) > 1
    for arguments, wanted in calls:
        assert nmse(np.concatenate([result.ravel() for result in program(*arguments)]), wanted) < 1e-10


def test_compare_reads_every_record_of_a_perf_run(release, tmp_path, capsys):
    records = records_in((release / "perf.jsonl").read_text())
    assert {record["status"] for record in records} == {"ok", "unsupported"}
    log = tmp_path / "today.log"
    log.write_text("".join(f"{record['case']}: 9 runs - 0.001 us/run\n" for record in records))
    status, out, _ = run_command(capsys, "compare", release / "perf.jsonl", log)
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in out.splitlines() if "`" in line]
    assert status == 0
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        (each["case"], f"{each['time_us']:.2f}", "faster")
        if each["time_us"]
        else (each["case"], "", "now runs")
        for each in records
    ]


def fields_of(value, path=""):
    """Yields the path and the JSON type of every field that is not null, however deep it lies."""
    if value is not None:
        yield path, "number" if type(value) in (int, float) else type(value).__name__
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from fields_of(inner, f"{path}/{name}")


@pytest.mark.parametrize(
    "mode", ["test", "support", *(pytest.param(each, marks=pytest.mark.slow) for each in ("perf", "models"))]
)
def test_a_script_that_reads_a_releases_json_finds_its_fields_in_todays(release, mode, capsys):
    status, out, _ = run_command(capsys, *HARNESS_RUNS[mode], *AS_JSON)
    assert status == 0
    for old, new in zip(records_in((release / f"{mode}.jsonl").read_text()), records_in(out), strict=True):
        assert set(fields_of(old)) - set(fields_of(new)) == set()
        assert all(old.get(name) == new.get(name) for name in ("format", "mode", "case", "network"))


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_every_entry_of_a_tuning_file_decides_its_kernel(release, precision, gpu, monkeypatch):
    """The device poses as the lavapipe that was tuned. It only plans, so any GPU can."""
    ((section, entries),) = json.loads((release / "tuning.json").read_text())["devices"].items()
    winners = {layer: entry["kernel"] for layer, entry in entries.items() if f" at {precision}," in layer}
    host, (description, _, driver) = open_device(gpu).host, section.rpartition(", ")
    monkeypatch.setattr(host, "info", replace(host.info, description=description, driver=driver))

    def unused_winners(tuning):
        monkeypatch.setenv("CONVOLT_TUNING", str(tuning))
        features = frozenset({"int16", "float16", "storage16", "memory_model", "matrices"})
        device = restricted(gpu, matrix_sizes=frozenset({8}), lanes=8, features=features, shared_bytes=2**15)
        chosen, select = set(), device.select

        def watched(*arguments):
            launches = select(*arguments)
            chosen.update(launch.choice for launch in launches)
            return launches

        monkeypatch.setattr(device, "select", watched)
        with choices_made(device) as choices:
            for arguments, _ in calls_of(release):
                convolt.load(release / "program.gguf", device, precision).explain(*arguments)
        return {f"{choices[layer].layer}: {kernel}" for layer, kernel in winners.items()} - chosen

    assert not unused_winners(release / "tuning.json")
    assert unused_winners("off"), "the estimates choose the same kernels, so the file proves nothing"
