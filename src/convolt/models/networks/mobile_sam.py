"""MobileSAM (Zhang et al., 2023): TinyViT before the prompt encoder and mask decoder of Segment Anything."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import ModelTarget
from convolt.models.networks.layers import ConvTranspose2d, LayerNorm, Linear
from convolt.models.networks.tiny_vit import REDUCTION, LayerNorm2d, TinyViT
from convolt.models.tasks.segmenter import Mark, Prompt, Segmenter
from convolt.models.weights import Weights

NAME = "MobileSAM"
IMAGE_SIZE = 1024

_HEADS = 8
_MASKS = 4
_EPSILON = 1e-5
_GGUF_ABBREVIATIONS = {
    r"^enc\.": "image_encoder.",
    r"^dec\.": "mask_decoder.",
    r"_i2t\.": "_image_to_token.",
    r"_t2i\.": "_token_to_image.",
}


def recognises(weights: Weights) -> bool:
    return any("patch_embed.seq.0.c.weight" in weights[encoder] for encoder in ("image_encoder", "enc"))


def build(weights: Weights, target: ModelTarget, size: int | None = None) -> Segmenter:
    """Builds the model. No weight file states its input `size`, so the default is the published one."""
    weights = weights.with_pytorch_kernels(
        always=["local_conv"], never=["output_upscaling", "mask_downscaling"]
    )
    weights = weights.renamed(_spelt_out)
    network = MobileSam(weights, size or IMAGE_SIZE)
    weights.require_all_used(NAME)
    return Segmenter(NAME, network, target)


def _spelt_out(name: str) -> str:
    for short, long in _GGUF_ABBREVIATIONS.items():
        name = re.sub(short, long, name)
    return name


class PromptEncoder:
    """Turns a prompt's points into tokens, on the host: that is little work, and f16 would blur them."""

    def __init__(self, weights: Weights, width: int) -> None:
        def row(*name: str | int) -> NDArray[Any]:
            return weights[name].array("weight", [1, width]).reshape(width)

        self.frequencies = weights.array("pe_layer.positional_encoding_gaussian_matrix", [2, width // 2])
        self.marks = np.stack([row("point_embeddings", mark.value) for mark in Mark])
        self.not_a_point, self.no_mask = row("not_a_point_embed"), row("no_mask_embed")
        weights.ignore("mask_downscaling.")  # for masks as prompts

    def positions(self, fractions: NDArray[Any]) -> NDArray[np.float32]:
        """Encodes positions `[..., (x, y)]`, each from 0 to 1, as sines and cosines."""
        angles = 2 * np.pi * (2 * fractions - 1) @ self.frequencies
        return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1).astype(np.float32)

    def __call__(self, prompt: Prompt, size: int) -> NDArray[np.float32]:
        tokens = self.positions((prompt.points + 0.5) / size) + self.marks[prompt.marks]
        return tokens if Mark.BOX_START in prompt.marks else np.vstack([tokens, self.not_a_point])


class Attention:
    def __init__(self, weights: Weights, width: int, inner: int) -> None:
        self.inputs = [Linear(weights[f"{name}_proj"], width, inner) for name in "qkv"]
        self.output = Linear(weights["out_proj"], inner, width)

    def __call__(self, *sources: Tensor) -> Tensor:
        query, key, value = (
            linear(x).reshape(x.shape[0], _HEADS, -1).transpose(0, 1)
            for linear, x in zip(self.inputs, sources, strict=True)
        )
        mixed = ops.scaled_dot_product_attention(query, key, value).transpose(0, 1)
        return self.output(mixed.reshape(mixed.shape[0], -1))


class TwoWayBlock:
    def __init__(self, weights: Weights, width: int, is_first: bool) -> None:
        self.among_tokens = Attention(weights["self_attn"], width, width)
        self.to_image = Attention(weights["cross_attn_token_to_image"], width, width // 2)
        self.to_tokens = Attention(weights["cross_attn_image_to_token"], width, width // 2)
        self.lin1 = Linear(weights["mlp.lin1"], width)
        self.lin2 = Linear(weights["mlp.lin2"], self.lin1.outputs, width)
        self.norms = [LayerNorm(weights[f"norm{n}"], width, _EPSILON) for n in (1, 2, 3, 4)]
        self.is_first = is_first

    def __call__(
        self, tokens: Tensor, image: Tensor, prompt: Tensor, positions: NDArray[Any]
    ) -> tuple[Tensor, Tensor]:
        norm1, norm2, norm3, norm4 = self.norms
        if self.is_first:
            tokens = norm1(self.among_tokens(tokens, tokens, tokens))
        else:
            placed = tokens + prompt
            tokens = norm1(self.among_tokens(placed, placed, tokens) + tokens)
        placed_image = image + positions
        tokens = norm2(self.to_image(tokens + prompt, placed_image, image) + tokens)
        tokens = norm3(self.lin2(ops.relu(self.lin1(tokens))) + tokens)
        return tokens, norm4(self.to_tokens(placed_image, tokens + prompt, tokens) + image)


class Mlp:
    def __init__(self, weights: Weights, inputs: int, outputs: int) -> None:
        self.first = Linear(weights["layers.0"], inputs)
        self.second = Linear(weights["layers.1"], self.first.outputs)
        self.third = Linear(weights["layers.2"], self.second.outputs, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.third(ops.relu(self.second(ops.relu(self.first(x)))))


class MaskDecoder:
    def __init__(self, weights: Weights, width: int) -> None:
        self.output_tokens = np.vstack(
            [
                weights.array("iou_token.weight", [1, width]),
                weights.array("mask_tokens.weight", [_MASKS, width]),
            ]
        ).astype(np.float32)
        transformer, upscaling = weights["transformer"], weights["output_upscaling"]
        self.blocks = [TwoWayBlock(transformer["layers", n], width, n == 0) for n in (0, 1)]
        self.to_image = Attention(transformer["final_attn_token_to_image"], width, width // 2)
        self.norm = LayerNorm(transformer["norm_final_attn"], width, _EPSILON)
        self.up1 = ConvTranspose2d(upscaling[0], width, width // 4, factor=2)
        self.up_norm = LayerNorm2d(upscaling[1], width // 4)
        self.up2 = ConvTranspose2d(upscaling[3], width // 4, width // 8, factor=2)
        self.mask_heads = [
            Mlp(weights["output_hypernetworks_mlps", n], width, width // 8) for n in range(_MASKS)
        ]
        self.score_head = Mlp(weights["iou_prediction_head"], width, _MASKS)
        weights.ignore("dense_positional_embedding")  # vision.cpp's copy of `positions`

    def __call__(self, embedding: Tensor, points: Tensor, positions: NDArray[Any]) -> tuple[Tensor, Tensor]:
        rows, columns, width = embedding.shape
        prompt = ops.cat([self.output_tokens, points])
        tokens, image = prompt, embedding.reshape(-1, width)
        for block in self.blocks:
            tokens, image = block(tokens, image, prompt, positions)
        tokens = self.norm(self.to_image(tokens + prompt, image + positions, image) + tokens)

        image = image.reshape(1, rows, columns, width).permute(0, 3, 1, 2)
        pixels = ops.gelu(self.up2(ops.gelu(self.up_norm(self.up1(image)))))[0].permute(1, 2, 0)
        filters = ops.cat([head(tokens[n : n + 1]) for n, head in enumerate(self.mask_heads, 1)])
        return ops.linear(pixels, filters), self.score_head(tokens[:1])[0]


class MobileSam:
    def __init__(self, weights: Weights, size: int) -> None:
        self.size = size
        self.encoder = TinyViT(weights["image_encoder"])
        width = self.encoder.outputs
        if width % (2 * _HEADS):
            raise weights.error(f"{NAME}'s {width} channels cannot be shared among {_HEADS} heads")
        self.embedding_shape: tuple[int, ...] = (self.size // REDUCTION, self.size // REDUCTION, width)
        self.prompt_encoder = PromptEncoder(weights["prompt_encoder"], width)
        self.decoder = MaskDecoder(weights["mask_decoder"], width)

    def embed_image(self, x: Tensor) -> Tensor:
        return self.encoder(x)[0].permute(1, 2, 0) + self.prompt_encoder.no_mask

    def embed_prompt(self, prompt: Prompt) -> NDArray[np.float32]:
        return self.prompt_encoder(prompt, self.size)

    def decode(self, embedding: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        side = embedding.shape[0]
        centres = (np.indices((side, side))[::-1].reshape(2, -1).T + 0.5) / side
        return self.decoder(embedding, points, self.prompt_encoder.positions(centres))
