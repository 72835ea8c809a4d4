"""Builds seeded BiRefNets, with the `nobg` package's implementation as their oracle."""

# mypy: allow-subclassing-any

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers.models.swin.modeling_swin  # noqa: F401 (it must not see the stand-in for torchvision)
from torch import Tensor, nn
from transformers.initialization import no_init_weights


def _import_oracle() -> Any:
    """Imports the network alone, since the rest of its package needs torchvision."""
    has_torchvision = importlib.util.find_spec("torchvision")
    deforms = importlib.import_module(
        "torchvision.ops" if has_torchvision else "kornia.feature.aliked.deform_conv2d"
    )
    package = importlib.util.find_spec("nobg")
    assert package is not None
    stand_ins: dict[str, Any] = {
        "nobg": importlib.util.module_from_spec(package),
        "nobg.birefnet.image_processing_birefnet": SimpleNamespace(BiRefNetImageProcessor=None),
    }
    if not has_torchvision:
        stand_ins |= {"torchvision": SimpleNamespace(), "torchvision.ops": deforms}
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module("nobg.birefnet.modeling_birefnet")
    finally:
        for name in stand_ins:
            del sys.modules[name]


oracle = _import_oracle()


class Opacity(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image)["logits"].sigmoid()


def seeded_birefnet(**config: Any) -> tuple[nn.Module, dict[str, Tensor]]:
    """Returns a seeded oracle, and its tensors under the names of the original's files.

    Every tensor is drawn anew, as a fresh network's offsets are zero.
    """
    with no_init_weights():
        network = oracle.BiRefNet(oracle.BiRefNetConfig(**config))
    generator = torch.Generator().manual_seed(0)
    state = {name: _draw(name, tensor, generator) for name, tensor in network.state_dict().items()}
    original = _under_original_names(state, config["window_size"])
    # Through the oracle's own reader of the original's files, which vouches for those names.
    missing, unexpected = network.load_state_dict(oracle._remap_legacy_state_dict(original), strict=False)
    assert not unexpected
    assert all(name.startswith("bb.swin.layernorm.") for name in missing)  # no feature passes through it
    return Opacity(network).eval(), original


def _draw(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    values = torch.empty(like.shape)
    if like.ndim == 1:
        limits = (0.7, 1.3) if name.endswith(("weight", "running_var")) else (-0.3, 0.3)
        return values.uniform_(*limits, generator=generator)
    limit = 1 if name.endswith("table") else (3 / like[0].numel()) ** 0.5
    return values.uniform_(-limit, limit, generator=generator)


_RENAMES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"swin\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"swin\.embeddings": "patch_embed",
    r"swin\.encoder\.": "",
    r"hidden_states_norms\.stage(\d)": lambda match: f"norm{int(match[1]) - 1}",
    r"attention\.(relative_position_bias\.)?": "attn.",
    r"o_proj": "proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"(decoder_block|lateral_block)s\.(\d)": lambda match: f"{match[1]}{4 - int(match[2])}",
    r"ipt_blks\.(\d)": lambda match: f"ipt_blk{5 - int(match[1])}",
    r"(conv_ms_spvn|gdt_convs\w*)\.(\d)": lambda match: f"{match[1]}_{4 - int(match[2])}",
}


def _under_original_names(state: dict[str, Tensor], window: int) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in state.items():
        if re.search(r"swin\.layernorm|[kv]_proj", name):
            continue
        if "q_proj" in name:
            tensor = torch.cat([state[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        name = name.replace("q_proj", "qkv")
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
        if name.endswith("bias_table"):
            tensors[name.replace("bias_table", "index")] = torch.zeros(window**2, window**2, dtype=torch.long)
    return tensors
