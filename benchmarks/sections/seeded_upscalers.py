"""Writes Real-ESRGAN's two networks with seeded weights, each as a safetensors file and as ncnn's pair."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

_LEAKY = "9=2 -23310=1,0.2"


class _Network:
    """Collects layers for ncnn, and their weights under PyTorch's names."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._layers: list[tuple[str, tuple[str, ...], str, str]] = [("Input", (), "data", "")]
        self._rng = np.random.default_rng(0)

    def layer(self, kind: str, settings: str, *inputs: str) -> str:
        self._layers.append((kind, inputs, f"blob{len(self._layers)}", settings))
        return self._layers[-1][2]

    def conv(self, name: str, x: str, inputs: int, outputs: int, gain: float = 1, settings: str = "") -> str:
        weight = self._rng.standard_normal((outputs, inputs, 3, 3), np.float32) * (gain / (9 * inputs) ** 0.5)
        self.tensors |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(outputs, np.float32)}
        return self.layer("Convolution", f"0={outputs} 1=3 4=1 5=1 6={weight.size} {settings}", x)

    def save(self, stem: Path) -> None:
        save_file(self.tensors, stem.with_suffix(".safetensors"))
        with stem.with_suffix(".bin").open("wb") as file:
            for tensor in self.tensors.values():
                file.write(bytes(4 * (tensor.ndim == 4)) + tensor.tobytes())  # a filter's type comes first
        # ncnn wants each blob read once, so one with several readers is split.
        readers = Counter(name for _, inputs, _, _ in self._layers for name in inputs)
        copies, lines = {}, []
        for kind, inputs, blob, settings in self._layers:
            taken, count = " ".join(copies[name].pop() for name in inputs), readers[blob]
            lines.append(f"{kind} {blob} {len(inputs)} 1 {taken} {blob if count else 'output'} {settings}")
            copies[blob] = [f"{blob}_{n}" for n in range(count)] if count > 1 else [blob]
            if count > 1:
                lines.append(f"Split split_{blob} 1 {count} {blob} {' '.join(copies[blob])}")
        blobs = len(self._layers) + sum(count for count in readers.values() if count > 1)
        stem.with_suffix(".param").write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))


def write_compact(stem: Path, hidden: int) -> None:
    """Its results must compress as photos do, so it enlarges bilinearly, and the seeded part adds texture."""
    net, x, last = _Network(), "data", f"body.{2 * hidden + 2}"
    for index in range(hidden + 1):
        x = net.layer("PReLU", "0=64", net.conv(f"body.{2 * index}", x, 64 if index else 3, 64, 1.3))
        net.tensors[f"body.{2 * index + 1}.weight"] = np.full(64, 0.25, np.float32)
        carrying = net.tensors[f"body.{2 * index}.weight"][:3]  # three channels pass the picture on
        carrying[:] = 0
        carrying[range(3), range(3), 1, 1] = 1
    detail = net.layer("PixelShuffle", "0=4", net.conv(last, x, 64, 48, 0.004))
    net.layer("BinaryOp", "", detail, net.layer("Interp", "0=1 1=4.0 2=4.0", "data"))

    taps = np.maximum(1 - np.abs((np.arange(4)[:, None] - 1.5) / 4 - np.arange(-1, 2)), 0)
    bilinear = np.einsum("ay,bx->abyx", taps, taps).reshape(16, 3, 3)
    bilinear[:, 1, 1] -= 1  # the network adds the nearest pixel
    for colour in range(3):
        net.tensors[f"{last}.weight"][16 * colour : 16 * colour + 16, colour] = bilinear
    net.save(stem)


def write_rrdbnet(stem: Path, blocks: int) -> None:
    net = _Network()

    def residual(branch: str, x: str) -> str:
        return net.layer("Eltwise", "0=1 -23301=2,0.2,1.0", branch, x)

    def dense(name: str, x: str) -> str:
        parts = [x]
        for index in range(5):
            joined, grows = net.layer("Concat", "", *parts) if index else x, index < 4
            sizes = 64 + 32 * index, 32 if grows else 64
            parts.append(net.conv(f"{name}.conv{index + 1}", joined, *sizes, settings=_LEAKY * grows))
        return residual(parts[-1], x)

    first = x = net.conv("conv_first", "data", 3, 64)
    for block in range(blocks):
        deep = x
        for number in 1, 2, 3:
            deep = dense(f"body.{block}.rdb{number}", deep)
        x = residual(deep, x)
    x = net.layer("BinaryOp", "", net.conv("conv_body", x, 64, 64, 1.2**-blocks), first)  # undoes the growth
    for name in "conv_up1", "conv_up2":
        x = net.conv(name, net.layer("Interp", "0=1 1=2.0 2=2.0", x), 64, 64, settings=_LEAKY)
    net.conv("conv_last", net.conv("conv_hr", x, 64, 64, settings=_LEAKY), 64, 3, 0.5)
    net.tensors["conv_last.bias"][:] = 0.5
    net.save(stem)
