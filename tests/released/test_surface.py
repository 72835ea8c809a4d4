"""A program that was written against a release's functions, classes, arguments or flags keeps working."""

import json

import pytest
from released.snapshot import RELEASES
from released.surface import breaks, surface

EITHER = "POSITIONAL_OR_KEYWORD"


def surface_of(release):
    return json.loads((release / "surface.json").read_text())


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_today_accepts_all_that_a_release_did(release):
    assert breaks(surface_of(release), json.loads(json.dumps(surface()))) == []


def parameters(surface, name):
    return surface[name]["parameters"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: s.pop("ops.conv2d"), "ops.conv2d is gone"),
        (lambda s: s.pop("convolt vae decode -o"), "decode -o is gone"),
        (lambda s: s["UsageError"]["bases"].remove("ValueError"), "no longer a ValueError"),
        (lambda s: s.update({"Model.name": s["Model.depth"]}), "between an attribute and a method"),
        (lambda s: parameters(s, "load").reverse(), "source cannot be passed"),
        (lambda s: parameters(s, "load").append(["new", "KEYWORD_ONLY"]), "new is new and required"),
        (lambda s: parameters(s, "load")[1].pop(), "default of device"),
        (lambda s: parameters(s, "Model.classify").pop(), "top cannot be passed"),
        (lambda s: parameters(s, "from_torch").insert(1, ["new", EITHER, "0"]), "example_inputs cannot"),
        (lambda s: s["convolt perf --output"]["takes"].remove("sql"), "now takes"),
        (lambda s: s["convolt perf --small"].update(takes="text"), "now takes"),
        (lambda s: s["convolt perf --timeout"].update(default=60), "default is no longer 300"),
        (lambda s: s["convolt perf -j"].update(most=8), "over 8"),
        (lambda s: s["convolt perf -j"].update(least=2), "under 2"),
        (lambda s: s["convolt perf -j"].update(required=True), "now required"),
        (lambda s: s["convolt run -o"].pop("repeats"), "no longer be repeated"),
        (lambda s: s.update({"convolt perf --new": s["convolt run -o"]}), "--new is new and required"),
    ],
)
def test_a_break_is_found(change, cause):
    old, new = surface_of(RELEASES[0]), surface_of(RELEASES[0])
    change(new)
    assert cause in "\n".join(breaks(old, new))


def test_additions_are_no_break():
    old = surface_of(RELEASES[0])
    new = surface_of(RELEASES[0]) | {"convolt new": {}, "convolt new -o": old["convolt run -o"]}
    parameters(new, "load").append(["new", EITHER, "None"])
    new["convolt perf --output"]["takes"].append("xml")
    assert breaks(old, new) == []
