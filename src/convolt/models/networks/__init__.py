"""Lists the networks, which have a module each. To add one, write its module and list it here."""

from __future__ import annotations

from typing import Protocol

from convolt.models.model import Model, ModelTarget
from convolt.models.networks import (
    birefnet,
    depth_anything,
    gemma3,
    mobile_sam,
    ncnn_graph,
    resnet,
    rrdbnet,
    sd_vae,
    siglip,
    srvgg,
    taesd,
    timm_resnet,
    wan_vae,
    whisper,
)
from convolt.models.weights import Weights


class Network(Protocol):
    NAME: str

    def recognises(self, weights: Weights) -> bool:
        """Says whether the weights are this network's.

        It looks at a few names only, so that `build` gets to say what is wrong with a damaged file.
        """

    def build(self, weights: Weights, target: ModelTarget) -> Model: ...


NETWORKS: tuple[Network, ...] = (
    resnet,
    timm_resnet,
    rrdbnet,
    srvgg,
    gemma3,
    siglip,
    whisper,
    wan_vae,
    sd_vae,
    taesd,
    depth_anything,
    mobile_sam,
    birefnet,
    ncnn_graph,
)
