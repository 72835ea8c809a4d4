"""The performance pages say what the stored results say."""

import json
from xml.etree import ElementTree

import publish
import pytest
import stored
from page import chart, model_times, tables, targets
from sections import CPU_SECTIONS, GPU_SECTIONS, HOST_SECTIONS
from sections.networks import as_row

from convolt import Error
from convolt.harness.networks.catalogue import NETWORKS

CONV = "CONV_2D(ne_input=[9,7,8,2],ne_kernel=[3,3,8,16],type_kernel=f16,stride0=2,stride1=2)"
COPY = "CPY(type_src=f32,type_dst=f16,ne_src=[1000,1000,1,1])"


def result(*rows, **fields):
    setting = {
        "card": "Card",
        "driver": "1",
        "threads": 4,
        "precision": "f16",
        "versions": {},
        "command": "c",
    }
    return {"format": 1, "section": "conv2d", "kind": "gpu", **setting, **fields, "rows": list(rows)}


def row(ours, theirs, case=CONV, **fields):
    figures = {"time_us": ours, "peers": {"ggml": theirs}, "ratios": {"ggml": theirs / ours}}
    return {"case": case, "status": "ok", **figures, **fields}


@pytest.mark.parametrize("path", publish.PAGES, ids=lambda path: path.name)
def test_the_tables_are_those_of_the_stored_results(path):
    page = path.read_text("utf-8")
    assert page == publish.PAGES[path](page, stored.read_all()), "run python benchmarks/publish.py"


def test_the_model_table_has_every_networks_stored_time():
    page = publish.MODELS.read_text("utf-8")
    assert sorted(model_times.MARKED.findall(page)) == sorted(network.name for network in NETWORKS)


def test_a_network_without_a_stored_time_says_so():
    timed = {"case": "a", "time_us": 1500, "peers": {"torch_eager": 30000}}
    page = model_times.rewritten(
        "<!-- a --><!-- end -->, <!-- b -->1<!-- end -->", {"networks-gpu": result(timed)}
    )
    assert page == "<!-- a -->1.50 / 30.0<!-- end -->, <!-- b -->not run<!-- end -->"


def test_the_chart_is_that_of_the_stored_results():
    described = ElementTree.parse(publish.CHART).find(".//{*}description").text
    assert described == chart.description(stored.read_all()), "run python benchmarks/publish.py"


def test_the_chart_is_the_same_each_time(tmp_path):
    for name in "a.svg", "b.svg":
        chart.draw({"conv2d-gpu": result(row(1, 3), row(2, 1))}, tmp_path / name)
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()


def test_every_section_has_its_place_on_the_page():
    measured = [f"{name}-gpu" for name in GPU_SECTIONS] + [f"{name}-cpu" for name in CPU_SECTIONS]
    measured += [f"{name}-host" for name in HOST_SECTIONS]
    assert set(measured) == set(tables.SECTIONS) >= {target.section for target in targets.TARGETS}
    page = publish.TABLES.read_text("utf-8")
    with pytest.raises(Error, match="random-gpu"):
        publish.with_tables(page.replace("results: random-gpu", "other"), {})
    with pytest.raises(Error, match="unheard-of"):
        publish.with_tables(page, {"unheard-of": result()})


def test_a_loss_shows():
    results = {"random-gpu": result(row(1, 4), row(2, 1))}
    text = tables.section("random-gpu", results["random-gpu"])
    assert "geometric mean 1.41×, slower in 1 of 2" in text
    assert "| [9,7,8,2], 3×3, stride 2, f16, to 16 | 2.00 | 1.00 | **0.50** |" in text
    assert "| ≥ 1.70× | 1.41× | **missed** |" in targets.targets(results)
    assert "| met |" not in targets.targets(results)


def test_a_case_that_failed_keeps_its_target_from_being_met():
    failed = {"case": CONV, "status": "fail", "reason": "ERR | <big>", "time_us": None, "ratios": {}}
    results = {"random-gpu": result(row(1, 4), failed)}
    assert "| 4.00× | **incomplete**: 1 of 2 cases |" in targets.targets(results)
    assert r"(fail: ERR \| &lt;big>)" in tables.section("random-gpu", results["random-gpu"])


def test_shares_are_of_the_ceilings_of_the_same_run():
    ceilings = {"flops_per_second": 400e12, "bytes_per_second": 4e12}
    rows = row(10, 20, flops=3e9, nbytes=1e6), row(2, 20, COPY, flops=1e6, nbytes=6e6)
    assert "| 300 | 75% |" in tables.section("matrix-gpu", result(rows[0], ceilings=ceilings))
    assert "| 6 | 3.00 | 75% |" in tables.section("ops-gpu", result(*rows, ceilings=ceilings))
    assert "| ≥ 60% | 75% | met |" in targets.targets({"ops-gpu": result(*rows, ceilings=ceilings)})
    assert "| ≥ 60% |  | not measured |" in targets.targets({"ops-gpu": result(*rows)})


def test_a_peer_with_a_wrong_result_gives_no_ratio():
    def timed(status, resident, numpy):
        return {
            "status": status,
            "reason": "why",
            "resident": {"time_us": resident},
            "numpy": {"time_us": numpy},
        }

    peers = {"torch_eager": timed("ok", 6000, 8000), "torch_cuda_graph": timed("fail", 1, 1)}
    network = as_row({"network": "resnet-50", "size": "224", **timed("ok", 2000, 4000), "peers": peers})
    text = tables.section("networks-gpu", result(network))
    assert "| resnet-50 | 224 | 2.00 | 6.00 | 3.00 | none | 2.00 |" in text
    assert "No figure for torch_cuda_graph on resnet-50 (fail: why)" in text
    assert "resnet-50 against eager PyTorch | ≥ 1.50× | 3.00× | met" in targets.targets(
        {"networks-gpu": result(network)}
    )


@pytest.mark.parametrize("fields", [{"small": True}, {"kind": "software"}, {"format": 2}])
def test_trial_runs_and_other_formats_are_refused(tmp_path, fields):
    (tmp_path / "a.json").write_text(json.dumps(result(**fields)))
    with pytest.raises(Error, match=r"a\.json is"):
        stored.read_all(tmp_path)
