"""Lists the speeds that convolt aims for, and sets what was measured beside them."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sections import pictures
from stored import Row, Stored

from page import figures
from page.tables import Column, table

Values = Callable[[Stored], Sequence[float | None]]  # None for a row that has no figure


class SpeedTarget(NamedTuple):
    work: str
    section: str
    values: Values
    summary: Callable[[Sequence[float]], float]
    bar: float
    form: str = "{:.2f}×"
    is_limit: bool = False


def _ratios(peer: str, name: str = "") -> Values:
    return lambda result: [figures.ratio(row, peer) for row in result["rows"] if name in ("", row["case"])]


def _shares(amount: str, ops: Sequence[str]) -> Values:
    return lambda result: [
        figures.share(result, row, amount) for row in result["rows"] if figures.op_of(row) in ops
    ]


def _warm_start(result: Stored) -> list[float | None]:
    return [
        row["time_us"] / 1e6 if row["status"] == "ok" else None
        for row in result["rows"]
        if row["case"] == "warm"
    ]


def _growth(result: Stored) -> list[float | None]:
    return [row["growth"] for row in result["rows"]]


def _png_size(result: Stored) -> list[float | None]:
    return [row["bytes"] / row["released_bytes"] for row in result["rows"] if "bytes" in row]


def _pictures(case: str, bar: float) -> SpeedTarget:
    return SpeedTarget(f"{case}, against c786746", "pictures-gpu", _ratios("released", case), min, bar)


def _video(work: str, part: str, peer: str, bar: float) -> SpeedTarget:
    def values(result: Stored) -> list[float | None]:
        return [figures.ratio(row, peer) for row in result["rows"] if row["part"] == part]

    return SpeedTarget(work, "video-gpu", values, max, bar, is_limit=True)


def _graph(network: str, bar: float) -> SpeedTarget:
    def values(result: Stored) -> list[float | None]:
        return [figures.ratio(row, "ggml") for row in result["rows"] if row["network"] == network]

    return SpeedTarget(f"{network} through `convolt ggml`", "ggml-graphs-gpu", values, min, bar)


def _first_run_cost(result: Stored) -> list[float | None]:
    return [row["first_seconds"]["cached"] - row["time_us"] / 1e6 for row in result["rows"]]


def _over_replay(result: Stored) -> list[float | None]:
    return [row["time_us"] / row["peers"]["replay"] for row in result["rows"]]


def _against_torch_compile(*, is_drawn: bool) -> Values:
    return lambda result: [
        figures.ratio(row, "torch_compile") for row in result["rows"] if row["drawn"] == is_drawn
    ]


def _network(name: str, bar: float, peer: str = "torch_eager", kind: str = "gpu") -> SpeedTarget:
    work = f"{name} against {'eager PyTorch' if peer == 'torch_eager' else 'a CUDA graph'}"
    return SpeedTarget(
        f"CPU: {work}" if kind == "cpu" else work, f"networks-{kind}", _ratios(peer, name), min, bar
    )


_mean = statistics.geometric_mean
_PROFILED, _DRAWN = (_against_torch_compile(is_drawn=each) for each in (False, True))
_MATRIX_SHARES = _shares("flops", ("CONV_2D", "MUL_MAT", "CONV_3D"))
_COPY_SHARES = _shares("nbytes", figures.STREAMING_OPS)

TARGETS = (
    _graph("esrgan-tile", 8),
    _graph("sd-vae-decode", 5),
    _graph("wan-vae-decode", 7),
    _graph("gemma-3-tower", 2.5),
    _graph("sd-unet", 2.5),
    _graph("wan-dit-flash", 2),
    _graph("wan-dit-flash, q8_0", 1.7),
    SpeedTarget(
        "What such a graph's first run adds, cached, worst",
        "ggml-graphs-gpu",
        _first_run_cost,
        max,
        1.5,
        "{:.2f} s",
        is_limit=True,
    ),
    SpeedTarget("CONV_2D against ggml, mean", "conv2d-gpu", _ratios("ggml"), _mean, 2),
    SpeedTarget("CONV_2D against ggml, worst", "conv2d-gpu", _ratios("ggml"), min, 1.2),
    SpeedTarget("CONV_2D against cuDNN, mean", "conv2d-gpu", _ratios("torch"), _mean, 1.5),
    SpeedTarget("Random layers against ggml, mean", "random-gpu", _ratios("ggml"), _mean, 1.7),
    SpeedTarget(
        "Share of the matrix ceiling, worst of three", "matrix-gpu", _MATRIX_SHARES, min, 0.5, "{:.0%}"
    ),
    SpeedTarget("Without matrix units against ggml, mean", "no-matrix-gpu", _ratios("ggml"), _mean, 1.2),
    SpeedTarget("Share of the copy bandwidth, worst", "ops-gpu", _COPY_SHARES, min, 0.6, "{:.0%}"),
    SpeedTarget("Dense 3×3 layers at f32 against c786746, worst", "dense-gpu", _ratios("released"), min, 1.4),
    SpeedTarget("Quantised MUL_MAT against ggml, mean", "quantised-gpu", _ratios("ggml"), _mean, 1.15),
    SpeedTarget("Quantised MUL_MAT against ggml, worst", "quantised-gpu", _ratios("ggml"), min, 1),
    SpeedTarget("Nine networks against torch.compile, mean", "compiled-gpu", _PROFILED, _mean, 0.85),
    SpeedTarget("Nine networks against torch.compile, worst", "compiled-gpu", _PROFILED, min, 0.6),
    SpeedTarget("Six drawn networks against torch.compile, mean", "compiled-gpu", _DRAWN, _mean, 0.75),
    _network("gemma-3-vision", 0.85, "torch_cuda_graph"),
    _network("real-esrgan-x4plus", 1.5, "torch_cuda_graph"),
    *(_network(name, 1.5) for name in ("resnet-50", "depth-anything-small", "mobile-sam")),
    *(_network(name, 0.5) for name in ("gemma-3-vision", "wan-2.1-decode", "birefnet")),
    SpeedTarget(
        "First result of `classify`, warm", "startup-gpu", _warm_start, max, 2, "{:.2f} s", is_limit=True
    ),
    _pictures(pictures.START, 1 / 0.65),
    _pictures(pictures.FOLDER, 5),
    _pictures(pictures.ARRAYS["compact"], 7),
    _pictures(pictures.ARRAYS["x4plus"], 3),
    _pictures(pictures.TO_PNG, 10),
    SpeedTarget("That file's size over c786746's", "pictures-gpu", _png_size, max, 1.15, is_limit=True),
    SpeedTarget("The smallest call over its bare replay", "calls-gpu", _over_replay, max, 1.4, is_limit=True),
    SpeedTarget("Planning a new shape against c786746, worst", "planning-host", _ratios("released"), min, 8),
    SpeedTarget("Planning ten times the layers", "planning-depth-host", _growth, max, 12, is_limit=True),
    _video("A video's time over its slowest stage's, worst", "time", "slowest_stage", 1.3),
    _video("Peak memory for a video ten times as long", "memory", "shorter_clip", 1.1),
    SpeedTarget("CPU: CONV_2D against PyTorch, mean", "conv2d-cpu", _ratios("torch"), _mean, 1),
    *(_network(name, 0.8, kind="cpu") for name in ("resnet-50", "real-esrgan-x4plus")),
)


def targets(results: Mapping[str, Stored]) -> str:
    titles = {"Work": True, "Target": False, "Measured": False, "Outcome": True}
    columns = [Column(title, operator.itemgetter(title), is_text) for title, is_text in titles.items()]
    return table(columns, (_judged(target, results.get(target.section)) for target in TARGETS))


def _judged(target: SpeedTarget, result: Stored | None) -> Row:
    """Returns a target's row of the table. A target is not met while any of its cases lacks a figure."""
    row = {
        "Work": target.work,
        "Target": f"{'≤' if target.is_limit else '≥'} {target.form.format(target.bar)}",
    }
    values = target.values(result) if result else []
    if not (found := [value for value in values if value is not None]):
        return row | {"Measured": "", "Outcome": "not measured"}
    figure = target.summary(found)
    outcome = "met" if (figure <= target.bar if target.is_limit else figure >= target.bar) else "**missed**"
    if len(found) < len(values):
        outcome = f"**incomplete**: {len(found)} of {len(values)} cases"
    return row | {"Measured": target.form.format(figure), "Outcome": outcome}
