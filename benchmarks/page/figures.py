"""Derives ratios, rates and shares from stored rows, and formats them and their cases."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from stored import Row, Stored

from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.kinds.convolution import Conv2d, Conv2dDepthwise, Conv3d
from convolt.harness.ggml_cases.kinds.copy import Cpy
from convolt.harness.ggml_cases.kinds.im2col import Unfolding
from convolt.harness.ggml_cases.kinds.matrix import MulMat
from convolt.harness.ggml_cases.references import Window

STREAMING_OPS = ("IM2COL", "CPY", "CONV_2D_DW")


def ratio(row: Row, peer: str) -> float | None:
    value = row.get("ratios", {}).get(peer)
    return None if value is None else float(value)


def ratios(rows: Sequence[Row], peer: str) -> list[float]:
    return [value for row in rows if (value := ratio(row, peer)) is not None]


def mean_ratio(rows: Sequence[Row], peer: str) -> float:
    return statistics.geometric_mean(ratios(rows, peer))


def rate(row: Row, amount: str) -> float | None:
    """Returns a row's `flops` or `nbytes` for each second, or None if it has no time."""
    return row[amount] / row["time_us"] * 1e6 if amount in row and row["status"] == "ok" else None


def share(result: Stored, row: Row, amount: str) -> float | None:
    ceiling = result.get("ceilings", {}).get(
        {"flops": "flops_per_second", "nbytes": "bytes_per_second"}[amount]
    )
    reached = rate(row, amount)
    return reached / ceiling if reached and ceiling else None


def runs_until_ahead(row: Row, start: str) -> int | None:
    """Returns the first run after which a recorded graph has taken less time in all than it has with ggml."""
    behind = row["first_seconds"][start] - row["peers"]["ggml"] / 1e6
    gain = (row["peers"]["ggml"] - row["time_us"]) / 1e6
    return 1 if behind < 0 else 2 + int(behind / gain) if gain > 0 else None


def op_of(row: Row) -> str:
    return str(row["case"]).partition("(")[0]


def time_text(value: float | str) -> str:
    """Formats a figure with three digits or more. A string is already rounded, and stays as it is."""
    return value if isinstance(value, str) else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def ratio_text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.{1 if value >= 10 else 2}f}"


def label(row: Row) -> str:
    """Names a row's case in a few words, without its op. A row that is no case keeps its name."""
    return ", ".join(filter(None, _words(parse(row["case"])))) if "=" in row["case"] else row["case"]


def _words(case: Case) -> list[str]:
    match case:
        case Conv2d():
            return [
                _sizes(case.ne_input),
                _window(case.window),
                f"{case.type_kernel}",
                f"to {case.ne_kernel[3]}",
            ]
        case Conv2dDepthwise():
            return [_sizes(case.ne_input), _window(case.window), "channels last" * case.cwhn]
        case Conv3d():
            return [_sizes(case.operands()[1].ne), _window(case.window), f"to {case.OC}"]
        case Unfolding():
            return [_sizes(case.ne_input), _window(case.window), f"to {case.dst_type}"]
        case Cpy():
            return [_sizes(case.ne_src), f"{case.type_src} to {case.type_dst}"]
        case MulMat():
            return [f"{case.m}×{case.n}×{case.k}", f"{case.type_a} by {case.type_b}"]
    return [case.parameters]


def _sizes(ne: Sequence[int]) -> str:
    return f"[{','.join(map(str, ne))}]"


def _window(window: Window) -> str:
    taps, stride = "×".join(map(str, window.kernel[::-1])), max(window.stride)
    taps += " taps" * (len(window.kernel) == 1)
    return f"{taps}, stride {stride}" if stride > 1 else taps
