"""Builds the references for Real-ESRGAN's two networks, which run on one tile.

Their own packages need torchvision, OpenCV and more, so the references are written out here in PyTorch.
The tests compare with ncnn, on real weights.
"""

# mypy: allow-subclassing-any

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from convolt.harness.networks.references import Reference, uniform


def conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def leaky(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.2, inplace=True)


class DenseBlock(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__({f"conv{n + 1}": conv(64 + 32 * n, 32 if n < 4 else 64) for n in range(5)})

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self.values()
        parts = [x]
        for layer in growing:
            parts.append(leaky(layer(torch.cat(parts, 1) if len(parts) > 1 else x)))
        return last(torch.cat(parts, 1)) * 0.2 + x


class ResidualInResidual(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__({f"rdb{n}": DenseBlock() for n in (1, 2, 3)})

    def forward(self, x: Tensor) -> Tensor:
        return self.rdb3(self.rdb2(self.rdb1(x))) * 0.2 + x


class RRDBNet(nn.Module):
    def __init__(self, blocks: int, scale: int = 4) -> None:
        super().__init__()
        self.unshuffle = 4 // scale
        self.conv_first, self.conv_last = conv(3 * self.unshuffle**2, 64), conv(64, 3)
        self.body = nn.Sequential(*(ResidualInResidual() for _ in range(blocks)))
        self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (conv(64, 64) for _ in range(4))

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels.permute(2, 0, 1)[None]
        x = self.conv_first(functional.pixel_unshuffle(x, self.unshuffle) if self.unshuffle > 1 else x)
        x = self.conv_body(self.body(x)) + x
        for layer in self.conv_up1, self.conv_up2:
            x = leaky(layer(functional.interpolate(x, scale_factor=2)))
        return self.conv_last(leaky(self.conv_hr(x)))[0].permute(1, 2, 0)


class Compact(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        layers = [part for inputs in [3, *[64] * hidden] for part in (conv(inputs, 64), nn.PReLU(64))]
        self.body = nn.Sequential(*layers, conv(64, 48))

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels.permute(2, 0, 1)[None]
        enlarged = functional.pixel_shuffle(self.body(x), 4) + functional.interpolate(x, scale_factor=4)
        return enlarged[0].permute(1, 2, 0)


def rrdbnet(folder: Path, small: bool, scale: int = 4) -> Reference:
    return _seeded(RRDBNet(1 if small else 23, scale), 1.0, folder, small)


rrdbnet_x2, rrdbnet_x1 = partial(rrdbnet, scale=2), partial(rrdbnet, scale=1)


def srvgg(folder: Path, small: bool) -> Reference:
    return _seeded(Compact(16), 1.37, folder, small)


def _seeded(network: nn.Module, gain: float, folder: Path, small: bool) -> Reference:
    """Draws the network's filters and saves its weights. `gain` keeps the activations in range."""
    for tensor in network.state_dict().values():
        if tensor.ndim == 4:
            tensor.normal_(0, gain / tensor[0].numel() ** 0.5)
    side, path = 24 if small else 256, folder / "model.safetensors"
    save_file(network.state_dict(), path)
    return Reference(f"{side}x{side}", network, path, uniform(side, side, 3))
