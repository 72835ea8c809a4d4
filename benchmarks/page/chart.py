"""Draws every stored ratio as a dot on one logarithmic axis, with a line for each comparison."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from stored import Stored

from page import figures

_COMPARISONS = (
    ("ggml-graphs-gpu", "ggml", "ggml's programs' graphs against ggml"),
    ("conv2d-gpu", "ggml", "CONV_2D against ggml"),
    ("conv2d-gpu", "torch", "CONV_2D against cuDNN"),
    ("random-gpu", "ggml", "Random layers against ggml"),
    ("no-matrix-gpu", "ggml", "No matrix units, against ggml"),
    ("quantised-gpu", "ggml", "Quantised products against ggml"),
    ("ops-gpu", "ggml", "Other ops against ggml"),
    ("networks-gpu", "torch_eager", "Networks against eager PyTorch"),
    ("networks-gpu", "torch_cuda_graph", "Networks against CUDA graphs"),
    ("other-networks-gpu", "torch_eager", "Other networks against eager PyTorch"),
    ("other-networks-gpu", "torch_cuda_graph", "Other networks against CUDA graphs"),
    ("compiled-gpu", "torch_compile", "Imported networks against torch.compile"),
    ("conv2d-cpu", "ggml", "CONV_2D against ggml"),
    ("conv2d-cpu", "torch", "CONV_2D against PyTorch"),
    ("networks-cpu", "torch_eager", "Networks against PyTorch"),
)
# Mid tones, on a clear background, stand out from both white and black.
_INK, _FASTER, _SLOWER = "#777f89", "#2b8ad6", "#e0702a"
_STYLE = {
    "svg.hashsalt": "convolt",
    "font.size": 10,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


class Line(NamedTuple):
    title: str
    card: str
    ratios: list[float]


def lines(results: Mapping[str, Stored]) -> list[Line]:
    return [
        Line(title, results[name]["card"], found)
        for name, peer, title in _COMPARISONS
        if name in results and (found := figures.ratios(results[name]["rows"], peer))
    ]


def description(results: Mapping[str, Stored]) -> str:
    """Says in words what the chart shows. The SVG carries this as its description."""
    return " ".join(
        f"{title} on {card}: {statistics.geometric_mean(ratios):.2f} times as fast, "
        f"{min(ratios):.2f} to {max(ratios):.2f}."
        for title, card, ratios in lines(results)
    )


def draw(results: Mapping[str, Stored], path: Path) -> None:
    import matplotlib.style
    from matplotlib.figure import Figure

    shown = lines(results)
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(8.6, 0.9 + 0.52 * len(shown)), layout="constrained")
        axes = figure.subplots()
        for y, line in enumerate(shown):
            ordered, mean = sorted(line.ratios), statistics.geometric_mean(line.ratios)
            heights = [y + 0.13 * (index % 3 - 1) for index in range(len(ordered))]
            colours = [_SLOWER if each < 1 else _FASTER for each in ordered]
            axes.scatter(ordered, heights, s=26, c=colours, alpha=0.85, linewidths=0, zorder=3)
            axes.plot([mean, mean], [y - 0.32, y + 0.32], color=_INK, linewidth=2, zorder=4)
            beside = axes.get_yaxis_transform()
            axes.text(1.01, y, f"{figures.ratio_text(mean)}×", transform=beside, va="center", weight="bold")

        every = [1, *(each for line in shown for each in line.ratios)]
        ticks = [
            2.0**n for n in range(math.floor(math.log2(min(every))), math.ceil(math.log2(max(every))) + 1)
        ]
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        axes.set_xlim(min(every) / 1.2, max(every) * 1.2)
        axes.set_yticks(range(len(shown)), [f"{line.title}\n{line.card}" for line in shown], parse_math=False)
        axes.set_ylim(len(shown) - 0.5, -0.5)
        axes.set_xlabel("convolt's speed over the peer's: a dot for each case, a bar at their geometric mean")
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="x", color=_INK, alpha=0.2)
        axes.axvline(1, color=_INK, linewidth=1)
        metadata = {"Date": None, "Creator": None, "Description": description(results)}
        figure.savefig(path, transparent=True, metadata=metadata if path.suffix == ".svg" else None)
