"""Saves cut-down, seeded weights in the forms, and under the names, of the commands' default models."""

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetForImageClassification

from convolt.harness.networks.references.birefnet_oracle import seeded_birefnet
from convolt.models import defaults
from support import autoencoders, dense, embedders, upscalers


def save_default(default, root):
    """Saves a default model's file or folder below `root`, and returns its path."""
    path = root / default.source
    (path if default.files else path.parent).mkdir(parents=True, exist_ok=True)
    _SAVERS[default](path)
    return path


def rrdb_state(folder):
    param = upscalers.seeded_rrdb(folder / "x4.param")
    tensors = upscalers.named_tensors(param, upscalers.rrdb_layer_names(1, 2, "basicsr"))
    return {name: torch.tensor(values) for name, values in tensors.items()}


def _resnet():
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=7)
    return ResNetForImageClassification(config), ConvNextImageProcessorPil(size={"shortest_edge": 32})


def _pretrained(make):
    return lambda folder: [part.save_pretrained(folder) for part in make()]


def _birefnet(folder):
    sizes = {"embed_dim": 16, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 4, 8], "dec_channels_inter": 8}
    save_file(seeded_birefnet(**sizes, window_size=7)[1], folder / "model.safetensors")


_SAVERS = {
    defaults.CLASSIFY: _pretrained(_resnet),
    defaults.UPSCALE: lambda path: save_file(rrdb_state(path.parent), path),
    defaults.EMBED_PICTURES: _pretrained(embedders.siglip),
    defaults.EMBED_SOUNDS: _pretrained(embedders.whisper),
    defaults.DEPTH: dense.save_depth_anything,
    defaults.SEGMENT: lambda path: dense.sam_gguf(dense.small_sam(1024), path, "whcn", np.float16),
    defaults.MATTE: _birefnet,
    defaults.VAE: _pretrained(lambda: [autoencoders.seeded("sd")]),
}
