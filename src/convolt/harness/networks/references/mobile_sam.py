"""Builds MobileSAM's reference from kornia. It turns a picture into the logits of one point's four masks."""

# mypy: allow-subclassing-any

from __future__ import annotations

import importlib
from pathlib import Path

import torch
from torch import Tensor, nn

from convolt.harness.networks.references import Reference, normal
from convolt.harness.networks.runners import prompt_point
from convolt.models.networks.mobile_sam import IMAGE_SIZE


class OnePoint(nn.Module):
    """Runs MobileSAM with one fixed point as its prompt.

    The prompt is embedded once: kornia's code for it waits for the GPU, and so cannot be in a CUDA graph.
    """

    def __init__(self, sam: nn.Module, side: int) -> None:
        super().__init__()
        self.encoder, self.decoder = sam.image_encoder, sam.mask_decoder
        point = torch.from_numpy(prompt_point(side)).float()
        sparse, dense = sam.prompt_encoder((point[None], torch.ones(1, 1)), None, None)
        for name, tensor in ("sparse", sparse), ("dense", dense), ("grid", sam.prompt_encoder.get_dense_pe()):
            self.register_buffer(name, tensor.detach().contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        masks, _ = self.decoder.predict_masks(self.encoder(pixels), self.grid, self.sparse, self.dense)
        return masks[0].permute(1, 2, 0)


def one_point(folder: Path, small: bool) -> Reference:
    side, path = 128 if small else IMAGE_SIZE, folder / "mobile_sam.pt"
    sam = importlib.import_module("kornia.models.sam").Sam.from_name("mobile_sam")
    if small:
        tiny_vit = importlib.import_module("kornia.models.tiny_vit").TinyViT
        sam.image_encoder = tiny_vit.from_config("5m", img_size=side, mobile_sam=True)
        sam.prompt_encoder.input_image_size = (side, side)
        sam.prompt_encoder.image_embedding_size = (side // 16, side // 16)
    for name, tensor in sam.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.75, 1.25) if name.endswith(("weight", "running_var")) else (-0.1, 0.1)))
        elif tensor.ndim > 1:
            is_matrix = name.endswith("weight") and len(tensor) > 4
            tensor.normal_(0, tensor[0].numel() ** -0.5 if is_matrix else 1)
    torch.save(sam.state_dict(), path)
    return Reference(f"{side}x{side}", OnePoint(sam, side), path, normal(1, 3, side, side))
