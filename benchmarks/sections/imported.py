"""Times imported networks beside the runtimes that they come from, from an array on the host to another.

The networks come from packages that `./test` installs into `CONVOLT_ORACLES`, and from transformers.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from stored import Row, Stored

import convolt
from convolt.cores import thread_count
from convolt.harness.timing import measure
from convolt.models.locating import locate
from sections.run import Run, in_new_process
from sections.seeded_modules import reach_oracles

_MAX_ERROR = {"f32": 1e-6, "f16": 1e-3}  # mean squared, over the peer's variance
_TEXT_DETECTOR = "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
_NETWORKS = ("SPAN", "SwinIR", "RAFT", "BERT", "EnCodec's decoder")


def onnx_models(run: Run, result: Stored) -> Iterator[Row]:
    result["versions"]["onnxruntime"] = version("onnxruntime")
    for name in "PP-OCRv4's detector", "all-MiniLM-L6-v2":
        yield in_new_process(_beside_onnxruntime, name, run, timeout=run.timeout)


def pytorch_networks(run: Run, result: Stored) -> Iterator[Row]:
    result["versions"]["torch"] = version("torch")
    for name in _NETWORKS:
        yield in_new_process(_beside_pytorch, name, run, timeout=5 * run.timeout)


def _oracles() -> Path:
    if "CONVOLT_ORACLES" not in os.environ:
        raise convolt.Error("set CONVOLT_ORACLES to .tools/oracles, which ./test fills")
    return Path(os.environ["CONVOLT_ORACLES"])


def _beside_onnxruntime(name: str, run: Run) -> Row:
    import onnxruntime

    random = np.random.default_rng(0)
    if name.startswith("PP-OCR"):
        from PIL import Image, ImageDraw

        page = Image.new("RGB", (96, 96) if run.small else (640, 640), "white")
        ImageDraw.Draw(page).text((6, 10), "Cats sit on mats\n" * 12, "black", font_size=26)
        path = _oracles() / _TEXT_DETECTOR
        arrays = [np.ascontiguousarray(np.asarray(page, np.float32).transpose(2, 0, 1)[None]) / 127.5 - 1]
    else:
        tokens = random.integers(1000, 20000, (1, 8) if run.small else (8, 128))
        path, arrays = locate(f"Xenova/{name}"), [tokens, np.ones_like(tokens), np.zeros_like(tokens)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options)
    named = {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)}
    program: Any = convolt.load(path, run.device.name, run.precision)
    case = f"{name}, {list(arrays[0].shape)}"
    return _compared(case, lambda: program(*arrays), "onnxruntime", lambda: session.run(None, named)[0], run)


def _beside_pytorch(name: str, run: Run) -> Row:
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    network, inputs = _network(name, run.small)
    program = convolt.from_torch(
        network, *inputs, device=run.device.name, precision=run.precision, fallback=False
    )
    place = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(place)
    torch.backends.cudnn.benchmark = True

    def theirs() -> Any:
        with torch.autocast(place, torch.float16, enabled=place == "cuda"):
            return network(*(x.to(place) for x in inputs)).float().cpu().numpy()

    arrays = [x.numpy() for x in inputs]
    return _compared(f"{name}, {list(inputs[0].shape)}", lambda: program(*arrays), "torch_eager", theirs, run)


def _network(name: str, small: bool) -> tuple[Any, list[Any]]:
    """Returns a network at its published size with seeded weights, which gives one tensor, and its inputs."""
    import torch

    reach_oracles()
    import transformers
    from spandrel.architectures import SPAN, SwinIR
    from torchvision.models.optical_flow import raft_large

    class First(torch.nn.Module):
        def __init__(self, network: Any, *options: Any) -> None:
            super().__init__()
            self.network, self._options = network, options

        def forward(self, *inputs: Any) -> Any:
            return self.network(*inputs, *self._options)[0 if name == "BERT" else -1]

    def picture(side: int, least: int = 16) -> Any:
        return torch.rand(1, 3, *[least if small else side] * 2)

    if name == "SPAN":
        return SPAN.SPAN(num_in_ch=3, num_out_ch=3, upscale=4, norm=False).eval(), [picture(512)]
    if name == "SwinIR":
        layers = {"embed_dim": 180, "depths": [6] * (1 if small else 6), "num_heads": [6] * 6, "mlp_ratio": 2}
        return SwinIR.SwinIR(**layers, window_size=8, upscale=4, upsampler="pixelshuffle").eval(), [
            picture(128)
        ]
    if name == "RAFT":
        return First(raft_large(), 1 if small else 12).eval(), [picture(512, 128), picture(512, 128)]
    if name == "BERT":
        tokens = torch.randint(1000, 20000, (1, 8) if small else (8, 128))
        config = transformers.BertConfig(num_hidden_layers=1 if small else 12)
        return First(transformers.BertModel(config)).eval(), [tokens, torch.ones_like(tokens)]
    decoder = transformers.EncodecModel(transformers.EncodecConfig()).decoder
    return decoder.eval(), [torch.randn(1, 128, 8 if small else 150)]


def _compared(case: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], run: Run) -> Row:
    expected = theirs()
    if not (error := np.square(ours() - expected).mean() / expected.var()) < _MAX_ERROR[run.precision]:
        return {"case": case, "status": "fail", "reason": f"the result differs by {error:.1e}"}
    own_time, peer_time = (
        measure(lambda count, call=call: lambda: [call() for _ in range(count)]).microseconds
        for call in (ours, theirs)
    )
    return {
        "case": case,
        "status": "ok",
        "time_us": own_time,
        "peers": {peer: peer_time},
        "ratios": {peer: peer_time / own_time},
    }
