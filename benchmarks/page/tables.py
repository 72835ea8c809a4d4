"""Writes the Markdown for each section's stored result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from stored import Row, Stored

from convolt.harness.reporting import one_line
from page import figures

NO_FIGURE = "none"


class Column(NamedTuple):
    title: str
    cell: Callable[[Row], str]
    is_text: bool = False


def table(columns: Sequence[Column], rows: Iterable[Row]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(map(_escaped, cells)) + " |"

    rule = "|" + "".join("---|" if column.is_text else "--:|" for column in columns)
    body = (line(column.cell(row) for column in columns) for row in rows)
    return "\n".join([line(column.title for column in columns), rule, *body])


def section(name: str, result: Stored | None) -> str:
    if result is None:
        return "Not measured."
    return "\n\n".join([_setting(result), *_BODIES[name](result), *_problems(result["rows"])])


def _escaped(text: str) -> str:
    return one_line(text).replace("|", r"\|").replace("<", "&lt;")


def _setting(result: Stored) -> str:
    versions = [f"{name} {version}" for name, version in result["versions"].items() if name != "convolt"]
    machine = f"{result['threads']} threads" if result["kind"] == "cpu" else f"driver {result['driver']}"
    facts = [result["card"], machine, f"{result['precision']} precision", *versions, result.get("date")]
    rounded = " Only these rounded figures were kept." if result.get("rounded") else ""
    return f"`{result['command']}`\n\n{_escaped('; '.join(filter(None, facts)))}.{rounded}"


def _problems(rows: Sequence[Row]) -> list[str]:
    lines = []
    for row in rows:
        own = {"convolt": f"{row['status']}: {row['reason']}"} if row["status"] != "ok" else {}
        for who, problem in (own | row.get("peer_problems", {})).items():
            lines.append(_escaped(f"- No figure for {who} on {figures.label(row)} ({problem})."))
    return ["\n".join(lines)] if lines else []


_OP = Column("Op", figures.op_of, is_text=True)
_CASE = Column("Case", figures.label, is_text=True)


def _time(title: str, peer: str | None = None, unit: float = 1) -> Column:
    def cell(row: Row) -> str:
        value = (
            row.get("peers", {}).get(peer) if peer else row.get("time_us") if row["status"] == "ok" else None
        )
        return NO_FIGURE if value is None else figures.time_text(value if unit == 1 else value / unit)

    return Column(title, cell)


def _ratio(title: str, peer: str) -> Column:
    def cell(row: Row) -> str:
        if (value := figures.ratio(row, peer)) is None:
            return NO_FIGURE
        text = figures.ratio_text(row["ratios"][peer])
        return f"**{text}**" if value < 1 else text

    return Column(f"× {title}", cell)


def _compared(rows: Sequence[Row], peers: Mapping[str, str], unit: float = 1) -> list[Column]:
    timed = [peer for peer in peers if any(peer in row.get("peers", {}) for row in rows)]
    times = [_time(peers[peer], peer, unit) for peer in timed]
    return [_time("convolt", unit=unit), *times, *(_ratio(title, peer) for peer, title in peers.items())]


def _means(rows: Sequence[Row], peers: Mapping[str, str]) -> list[str]:
    sentences = []
    for peer, title in peers.items():
        if found := figures.ratios(rows, peer):
            mean, losses = figures.ratio_text(figures.mean_ratio(rows, peer)), sum(each < 1 for each in found)
            outcome = f"slower in {losses} of {len(found)}" if losses else f"slower in none of {len(found)}"
            sentences.append(f"Against {title}: geometric mean {mean}×, {outcome}.")
    return [" ".join(sentences)] if sentences else []


def _against(**peers: str) -> Callable[[Stored], list[str]]:
    def body(result: Stored) -> list[str]:
        rows = result["rows"]
        return [*_means(rows, peers), table([_CASE, *_compared(rows, peers)], rows)]

    return body


def _shares(result: Stored, amount: str, unit: str) -> list[Column]:
    def rate(row: Row) -> str:
        value = figures.rate(row, amount)
        return figures.time_text(value / 1e12) if value else NO_FIGURE

    def share(row: Row) -> str:
        value = figures.share(result, row, amount)
        return f"{value:.0%}" if value else NO_FIGURE

    return [Column(unit, rate), Column("Of the ceiling", share)]


def _ceiling(result: Stored, key: str, sentence: str) -> str:
    if "ceilings" not in result:
        return "No ceiling was measured in this run."
    return sentence.format(figures.time_text(result["ceilings"][key] / 1e12))


def _matrix(result: Stored) -> list[str]:
    rows = result["rows"]
    columns = [_OP, _CASE, *_compared(rows, {"ggml": "ggml"}), *_shares(result, "flops", "TFLOPS")]
    return [_ceiling(result, "flops_per_second", "The matrix ceiling was {} TFLOPS."), table(columns, rows)]


def _ops(result: Stored) -> list[str]:
    rows = result["rows"]
    parts = [table([_OP, _CASE, *_compared(rows, {"ggml": "ggml"})], rows)]
    parts.append(_ceiling(result, "bytes_per_second", "A plain copy moved {} TB/s, read plus written."))
    if "ceilings" in result:
        moved = Column("MB", lambda row: f"{row['nbytes'] / 1e6:.0f}")
        streaming = [row for row in rows if figures.op_of(row) in figures.STREAMING_OPS]
        parts.append(table([_OP, _CASE, moved, *_shares(result, "nbytes", "TB/s")], streaming))
    return parts


def _networks(**peers: str) -> Callable[[Stored], list[str]]:
    def body(result: Stored) -> list[str]:
        rows = result["rows"]
        size = Column("Input", lambda row: row["record"]["size"], is_text=True)
        return [table([_CASE._replace(title="Network"), size, *_compared(rows, peers, unit=1e3)], rows)]

    return body


def _compiled(result: Stored) -> list[str]:
    peers, parts = {"torch_compile": "torch.compile", "torch_cuda_graph": "cuDNN"}, []
    for title, is_drawn in ("Profiled network (batch)", False), ("Drawn network (batch)", True):
        rows = [row for row in result["rows"] if row["drawn"] == is_drawn]
        parts += [
            *_means(rows, peers),
            table([_CASE._replace(title=title), *_compared(rows, peers, 1e3)], rows),
        ]
    return parts


def _startup(result: Stored) -> list[str]:
    columns = [_CASE._replace(title="Pipeline cache"), Column("Runs", lambda row: str(row["runs"]))]
    return [f"Weights: {result['weights']}.", table([*columns, _time("Seconds", unit=1e6)], result["rows"])]


def _video(result: Stored) -> list[str]:
    def speed(title: str, time_us: Callable[[Row], float]) -> Column:
        return Column(title, lambda row: f"{1e6 * row['frames'] / time_us(row):.1f}")

    rows = [row for row in result["rows"] if row["status"] == "ok"]
    clip = [_CASE._replace(title="Clip"), Column("Frames", lambda row: str(row["frames"]))]
    times = [
        *(speed(n.title(), lambda row, n=n: row["stages_us"][n]) for n in ("decode", "network", "encode")),
        speed("All together", lambda row: row["time_us"]),
        Column("Time over the slowest stage's", lambda row: f"{row['ratios']['slowest_stage']:.2f}"),
    ]
    peaks = [
        Column("Peak, MB", lambda row: f"{row['peak_bytes'][0] / 1e6:.0f}"),
        Column("Ten times as long, MB", lambda row: f"{row['peak_bytes'][1] / 1e6:.0f}"),
        Column("Ratio", lambda row: f"{row['ratios']['shorter_clip']:.2f}"),
    ]
    parts = {"time": times, "memory": peaks}
    return [table(clip + more, (row for row in rows if row["part"] == part)) for part, more in parts.items()]


def _specialisation(result: Stored) -> list[str]:
    loads = [
        Column("Work", lambda load: load["work"], is_text=True),
        Column("Kernels", lambda load: load["side"], is_text=True),
        Column("Pipelines", lambda load: str(load["pipelines"])),
        Column("Cold load, s", lambda load: f"{load['cold_seconds']:.2f}"),
        Column("Cached load, s", lambda load: f"{load['cached_seconds']:.3f}"),
    ]
    parts, peers = (
        [f"Pipelines compile on {result['threads']} threads.", table(loads, result["loads"])],
        {"twin": "twin"},
    )
    cases, layers, whole = (
        [row for row in result["rows"] if row["part"] == part] for part in ("case", "layer", "network")
    )
    parts += [*_means(cases, {"twin": "the twin"}), table([_CASE, *_compared(cases, peers)], cases)]
    count = Column("Layers", lambda row: str(row.get("count", "all")))
    columns = [_CASE._replace(title="In ResNet-50"), count, *_compared(whole + layers, peers)]
    return [*parts, table(columns, layers + whole)]


def _planning(result: Stored) -> list[str]:
    rows = result["rows"]
    return [
        table([_CASE._replace(title="Network"), *_compared(rows, {"released": "the release"}, 1e3)], rows)
    ]


def _planning_depth(result: Stored) -> list[str]:
    growth = Column("× the first", lambda row: f"{row['growth']:.1f}")
    return [table([_CASE._replace(title="Network"), _time("ms", unit=1e3), growth], result["rows"])]


def _pictures(result: Stored) -> list[str]:
    rows, peers = result["rows"], {"released": "the release", "torch": "PyTorch", "ncnn": "ncnn"}
    sizes = [
        f"The PNG file has {row['bytes'] / 1e6:.1f} MB, and the release's {row['released_bytes'] / 1e6:.1f}."
        for row in rows
        if "bytes" in row
    ]
    return [table([_CASE._replace(title="Work"), *_compared(rows, peers, 1e3)], rows), *sizes]


def _ggml_graphs(result: Stored) -> list[str]:
    def first(title: str, key: str) -> Column:
        return Column(title, lambda row: f"{row['first_seconds'][key]:.2f}")

    def ahead(title: str, key: str) -> Column:
        return Column(title, lambda row: str(figures.runs_until_ahead(row, key) or "never"))

    rows, graph = result["rows"], _CASE._replace(title="Graph")
    memory = [
        Column("ggml reserves, MiB", lambda row: f"{row['ggml_reserved_mib']:.0f}"),
        Column("`--max-memory`", lambda row: row["max_memory"] or "", is_text=True),
    ]
    firsts = [first("Cold", "cold"), first("Cached", "cached")]
    firsts += [ahead("Ahead from run, cold", "cold"), ahead("Ahead from run, cached", "cached")]
    return [
        table([graph, *_compared(rows, {"ggml": "ggml"}, 1e3), *memory], rows),
        "The first run of a fresh process, in seconds:",
        table([graph, *firsts], rows),
    ]


_GPU_NETWORKS = _networks(
    torch_eager="eager", torch_cuda_graph="CUDA graph", torch_eager_numpy="eager, from NumPy"
)
_BODIES: dict[str, Callable[[Stored], list[str]]] = {
    "conv2d-gpu": _against(ggml="ggml", torch="cuDNN"),
    "random-gpu": _against(ggml="ggml"),
    "quantised-gpu": _against(ggml="ggml"),
    "dense-gpu": _against(released="the release"),
    "compiled-gpu": _compiled,
    "matrix-gpu": _matrix,
    "no-matrix-gpu": _against(ggml="ggml"),
    "ops-gpu": _ops,
    "networks-gpu": _GPU_NETWORKS,
    "other-networks-gpu": _GPU_NETWORKS,
    "specialisation-gpu": _specialisation,
    "startup-gpu": _startup,
    "ggml-graphs-gpu": _ggml_graphs,
    "pictures-gpu": _pictures,
    "calls-gpu": _against(replay="its bare replay"),
    "video-gpu": _video,
    "released-gpu": _against(released="the release"),
    "imported-gpu": _against(torch_eager="eager PyTorch"),
    "onnx-cpu": _against(onnxruntime="onnxruntime"),
    "planning-host": _planning,
    "planning-depth-host": _planning_depth,
    "conv2d-cpu": _against(ggml="ggml", torch="PyTorch"),
    "networks-cpu": _networks(torch_eager="PyTorch"),
}
SECTIONS = tuple(_BODIES)
