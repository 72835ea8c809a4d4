"""What a driver or a file calls something cannot act in a spreadsheet, a database, a table or a terminal."""

import csv
import json
import sqlite3
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from convolt.harness.ggml_cases.compare import Measurement, compare_runs
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.reports import REPORTS
from convolt.harness.ggml_cases.results import Result
from convolt.harness.timing import Timing

CASE = parse("UPSCALE(type=f32,ne=[2,5,7,11],ne_tgt=[5,7,11,13],mode=bilinear|align_corners)")
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1+1", "\r=1+1", " =1+1"]
PRINTABLE = ['a","b', "it's", "'); DROP TABLE test_backend_ops; --", "a\\", "a|b", r"a\|b", "显卡 é"]
MARKUP = ["<b>a</b>", "[a](b)", "**a**"]
CONTROLS = ["a\nb", "a\r\nb", "a\x1bb", "a\x9bb", "a\0b", "a\u2028b", "a\u202eb", "a\udcffb"]
SHOWN = [*((name, name) for name in PRINTABLE + MARKUP), *((name, "a b") for name in CONTROLS)]
every_name = pytest.mark.parametrize(("name", "shown"), SHOWN, ids=ascii)


def printed(output, name, mode="perf", status="ok"):
    """A report in which everything that comes from outside is called `name`."""
    device = SimpleNamespace(name=name, description=name, memory=0)
    settings = SimpleNamespace(mode=mode, seed=0, peers=["ggml"])
    sweep = SimpleNamespace(settings=settings, device=device, precisions=["f32"], versions={"ggml": name})
    timing = Timing(2.0, 0.1, 5) if status == "ok" else None
    peers = {"ggml": Result("ok", kernel=name, timing=timing), "torch": Result("fail", name)}
    report, result = REPORTS[output](sweep), Result(status, name, name, 0.0, timing, peers)
    lines = [*report.opening(), *report.case(CASE, result), *report.closing([(CASE, result)])]
    return "\n".join(lines).encode().decode()


@every_name
def test_csv(name, shown):
    (row,) = csv.DictReader(printed("csv", name, "support").splitlines(), strict=True)
    assert (row["backend_name"], row["op_params"], row["supported"]) == (shown, CASE.parameters, "1")


@pytest.mark.parametrize("name", FORMULAS, ids=ascii)
def test_no_csv_cell_is_a_formula(name):
    (row,) = csv.DictReader(printed("csv", name, "support").splitlines())
    assert row["backend_name"] == "'" + name.strip()
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in row.values())


@every_name
def test_sql(name, shown):
    database = sqlite3.connect(":memory:")
    database.executescript(printed("sql", name))
    query = "SELECT backend_name, device_description, build_commit, op_params, time_us FROM test_backend_ops"
    assert database.execute(query).fetchall() == [(shown, shown, shown, CASE.parameters, 2.0)]
    database.close()


@pytest.mark.parametrize("name", PRINTABLE + CONTROLS, ids=ascii)
def test_json_keeps_names_exactly(name):
    line = printed("json", name)
    assert line.isprintable()
    assert [json.loads(line)[key] for key in ("device", "reason", "kernel")] == [name] * 3


@pytest.mark.parametrize("status", ["ok", "unsupported", "fail", "crashed"])
@pytest.mark.parametrize("name", CONTROLS, ids=ascii)
def test_the_console(name, status):
    assert printed("console", name, status=status) == printed("console", "a b", status=status)


@pytest.mark.parametrize(("name", "shown"), [*SHOWN, ("a`<b>", "a <b>")], ids=ascii)
def test_markdown(name, shown):
    run = {name: Measurement(1.0)}
    tokens = MarkdownIt().enable("table").parse("\n".join(compare_runs(run, run, 0.05).lines))
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.children]
    assert cells[6:8] == [[("code_inline", shown)], [("text", "1.00")]]
