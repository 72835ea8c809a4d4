"""The cost model against the stored times that it was fitted to. Nothing is timed here."""

import math

import fit_costs
from fitted_layers import layers
from support import ROOT


def test_the_cost_model_is_as_good_as_its_docstring_says():
    times, device = fit_costs.read(ROOT / "benchmarks" / "fitted_times.json")
    known = [layer for layer in layers() if layer.name in times]
    error, loss = map(math.expm1, fit_costs.score(known, times, device))
    assert (len(known), round(100 * error), round(100 * loss)) == (112, 10, 2)
