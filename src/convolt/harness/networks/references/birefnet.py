"""Builds the references for BiRefNet and its lite form."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from convolt.harness.networks.references import Reference, normal
from convolt.harness.networks.references.birefnet_oracle import seeded_birefnet

_LITE = {"embed_dim": 96, "depths": [2, 2, 6, 2], "num_heads": [3, 6, 12, 24], "window_size": 7}
_FULL = {"embed_dim": 192, "depths": [2, 2, 18, 2], "num_heads": [6, 12, 24, 48], "window_size": 12}
_CUT_DOWN = {"embed_dim": 16, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 4, 8], "dec_channels_inter": 8}


def full(folder: Path, small: bool) -> Reference:
    return _seeded(_FULL, folder, small)


def lite(folder: Path, small: bool) -> Reference:
    return _seeded(_LITE, folder, small)


def _seeded(config: dict[str, Any], folder: Path, small: bool) -> Reference:
    side, path = 64 if small else 1024, folder / "model.safetensors"
    network, tensors = seeded_birefnet(**config | (_CUT_DOWN if small else {}))
    save_file(tensors, path)
    return Reference(f"{side}x{side}", network, path, normal(1, 3, side, side))
