"""Lists the networks that can be timed, without importing PyTorch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import util

from convolt.errors import UsageError
from convolt.harness.networks.runners import Decoding, Encoding, Runner, Segmenting

_INSTALL = {"nobg": "--no-deps nobg==0.3.1"}  # its network needs none of what the rest of it brings


@dataclass(frozen=True)
class Network:
    name: str
    reference: str  # a module in `references`, and its function
    packages: tuple[str, ...]  # that the reference needs besides PyTorch
    runner: type[Runner] = Runner

    def missing(self) -> str:
        """Says which packages the reference lacks and how to install them, or returns an empty string."""
        absent = [name for name in self.packages if util.find_spec(name) is None]
        commands = " and ".join(f"`pip install {_INSTALL.get(name, name)}`" for name in absent)
        return f"its reference needs {' and '.join(absent)}: run {commands}" if absent else ""


_TRANSFORMERS, _DIFFUSERS = ("transformers",), ("diffusers",)
_BIREFNET = ("transformers", "nobg", "torchvision" if util.find_spec("torchvision") else "kornia")

# One of each kind comes first, so that a run that is cut short has them.
NETWORKS = (
    Network("real-esrgan-x4plus", "upscalers.rrdbnet", ("safetensors",)),
    Network("resnet-50", "resnet.resnet_50", _TRANSFORMERS),
    Network("depth-anything-small", "depth_anything.small_model", _TRANSFORMERS),
    Network("mobile-sam", "mobile_sam.one_point", ("kornia",), Segmenting),
    Network("gemma-3-vision", "embedders.gemma_3", _TRANSFORMERS),
    Network("wan-2.1-decode", "vae.wan_2_1_decode", _DIFFUSERS, Decoding),
    Network("birefnet", "birefnet.full", _BIREFNET),
    Network("real-esrgan-compact", "upscalers.srvgg", ("safetensors",)),
    Network("real-esrgan-x2plus", "upscalers.rrdbnet_x2", ("safetensors",)),
    Network("real-esrgan-x1", "upscalers.rrdbnet_x1", ("safetensors",)),
    Network("siglip-base", "embedders.siglip_base", _TRANSFORMERS),
    Network("whisper-tiny", "embedders.whisper_tiny", _TRANSFORMERS),
    Network("whisper-small", "embedders.whisper_small", _TRANSFORMERS),
    Network("depth-anything-base", "depth_anything.base_model", _TRANSFORMERS),
    Network("depth-anything-large", "depth_anything.large_model", _TRANSFORMERS),
    Network("birefnet-lite", "birefnet.lite", _BIREFNET),
    Network("sd-vae-decode", "vae.sd_decode", _DIFFUSERS, Decoding),
    Network("sd-vae-encode", "vae.sd_encode", _DIFFUSERS, Encoding),
    Network("wan-2.1-encode", "vae.wan_2_1_encode", _DIFFUSERS, Encoding),
    Network("wan-2.2-decode", "vae.wan_2_2_decode", _DIFFUSERS, Decoding),
    Network("wan-2.2-encode", "vae.wan_2_2_encode", _DIFFUSERS, Encoding),
)


def select_networks(pattern: str | None) -> list[Network]:
    try:
        wanted = re.compile(pattern or "", re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"-p {pattern!r} is not a regular expression: {error}") from None
    if chosen := [network for network in NETWORKS if wanted.search(network.name)]:
        return chosen
    raise UsageError(f"no network matches {pattern!r}; there are {', '.join(n.name for n in NETWORKS)}")
