"""Writes a ResNet-50 with seeded weights into a folder, as transformers would save it."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def write_resnet(folder: Path, small: bool) -> Path:
    depths, width, size = ([1], 8, 64) if small else ([3, 4, 6, 3], 64, 224)
    rng = np.random.default_rng(0)
    tensors = {}

    def weight(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5)

    def layer(name: str, inputs: int, outputs: int, taps: int) -> None:
        tensors[f"{name}.convolution.weight"] = weight(outputs, inputs, taps, taps)
        for part, centre in ("weight", 1), ("bias", 0), ("running_var", 1), ("running_mean", 0):
            tensors[f"{name}.normalization.{part}"] = rng.uniform(centre - 0.3, centre + 0.3, outputs)

    layer("resnet.embedder.embedder", 3, width, 7)
    channels = width
    for stage, depth in enumerate(depths):
        narrow = width << stage
        layer(f"resnet.encoder.stages.{stage}.layers.0.shortcut", channels, 4 * narrow, 1)
        for block in range(depth):
            for index, (outputs, taps) in enumerate([(narrow, 1), (narrow, 3), (4 * narrow, 1)]):
                layer(f"resnet.encoder.stages.{stage}.layers.{block}.layer.{index}", channels, outputs, taps)
                channels = outputs
    tensors |= {"classifier.1.weight": weight(1000, channels), "classifier.1.bias": np.zeros(1000)}

    folder.mkdir()
    save_file({name: each.astype(np.float32) for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "resnet", "depths": depths}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    return folder
