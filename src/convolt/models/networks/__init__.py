"""Lists the networks, which have a module each. To add one, write its module and list it here."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import Protocol, cast

from convolt.models.model import Model, ModelTarget
from convolt.models.weights import Weights


class Network(Protocol):
    NAME: str

    def recognises(self, weights: Weights) -> bool:
        """Says whether the weights are this network's.

        It looks at a few names only, so that `build` gets to say what is wrong with a damaged file.
        """

    def build(self, weights: Weights, target: ModelTarget) -> Model: ...


_MODULES = (
    *("resnet", "timm_resnet", "rrdbnet", "srvgg", "gemma3", "siglip", "whisper", "wan_vae", "sd_vae"),
    *("taesd", "depth_anything", "mobile_sam", "birefnet", "ncnn_graph"),
)


def networks() -> Iterator[Network]:
    """Imports each network as it is reached, so that a start pays only for those that it asks."""
    return (cast(Network, import_module(f"{__name__}.{name}")) for name in _MODULES)
