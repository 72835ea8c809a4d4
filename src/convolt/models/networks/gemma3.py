"""Gemma-3's vision encoder: a SigLIP tower, and a projector to the language model's width."""

from __future__ import annotations

import math
from functools import partial

from PIL import Image

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks import siglip
from convolt.models.networks.transformer import EncoderLayer, LayerNames, LayerSpec, count_in
from convolt.models.preprocessing import SquarePreprocessor
from convolt.models.tasks.embedders import ImageEmbedder
from convolt.models.weights import Settings, Weights

NAME = "Gemma-3 vision"

_PROJECTION = "multi_modal_projector.mm_input_projection_weight"
_MMPROJ_LAYER = LayerNames("ln1", "ln2", "ffn_up", "ffn_down", "attn_q", "attn_k", "attn_v", "attn_out")
_OLD_MMPROJ_LAYER = _MMPROJ_LAYER._replace(up="ffn_down", down="ffn_up")


def recognises(weights: Weights) -> bool:
    return _is_mmproj(weights) or _PROJECTION in weights or _PROJECTION in weights["model"]


def build(weights: Weights, target: ModelTarget) -> Model:
    tower, projector, processor = (_from_mmproj if _is_mmproj(weights) else _from_transformers)(weights)
    preprocess = SquarePreprocessor(processor, tower.size, Image.Resampling.BILINEAR)
    return ImageEmbedder(NAME, tower, projector, preprocess, target)


class Projector:
    """Averages `pool` by `pool` neighbouring tokens, normalises them and projects them."""

    def __init__(self, tower: siglip.Tower, pool: int, gain: Tensor, projection: Tensor) -> None:
        self.grid, self.eps = tower.grid, tower.spec.eps
        self.pool, self.gain = pool, gain
        self.weight = projection.transpose(0, 1)  # both kinds of file keep it as [inputs, outputs]

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        planes = x.reshape(1, self.grid, self.grid, width).permute(0, 3, 1, 2)
        pooled = ops.avg_pool2d(planes, self.pool).permute(0, 2, 3, 1).reshape(1, -1, width)
        return ops.linear(ops.rms_norm(pooled, [width], self.gain, self.eps), self.weight)


def _is_mmproj(weights: Weights) -> bool:
    return "v.patch_embd.weight" in weights and weights.metadata.get("general.architecture", "") == "clip"


def _from_transformers(weights: Weights) -> tuple[siglip.Tower, Projector, Settings]:
    """Reads the tower, the projector and their settings, but not the language model in the same files."""
    root = weights if _PROJECTION in weights else weights["model"]
    config = siglip.required_config(weights)
    tower = siglip.read_tower(siglip.tower_in(root["vision_tower"]), config)
    width = tower.spec.width
    pool = tower.grid // math.isqrt(count_in(config, "mm_tokens_per_image", 256))
    if not pool:
        raise config.unusable("mm_tokens_per_image")
    gain = 1 + root.tensor("multi_modal_projector.mm_soft_emb_norm.weight", [width])
    projector = Projector(tower, pool, gain, root.tensor(_PROJECTION, [width, None]))
    return tower, projector, siglip.processor_settings(weights)


def _from_mmproj(weights: Weights) -> tuple[siglip.Tower, Projector, Settings]:
    keys = weights.metadata
    kind = keys.get("clip.projector_type", keys.get("clip.vision.projector_type", "mlp"))
    if kind != "gemma3":
        raise weights.error(f"its projector is {kind!r}; convolt reads only Gemma-3's mmproj files")

    width = weights.shape("v.patch_embd.bias", [None])[0]
    heads = count_in(keys, "clip.vision.attention.head_count", 0, dividing=width)
    eps = keys.get("clip.vision.attention.layer_norm_epsilon", 1e-6)
    spec = LayerSpec(width, heads, partial(ops.gelu, approximate="tanh"), eps)
    # The first converter swapped these two names, and only the shapes tell.
    is_old = weights.shape("v.blk.0.ffn_down.weight", [None, None])[0] != width
    layers = [
        EncoderLayer(weights["v.blk", index], _OLD_MMPROJ_LAYER if is_old else _MMPROJ_LAYER, spec)
        for index in range(count_in(keys, "clip.vision.block_count", 0))
    ]
    size = count_in(keys, "clip.vision.image_size", 0)
    patches, positions, norm = weights["v.patch_embd"], weights["v.position_embd"], weights["v.post_ln"]
    tower = siglip.Tower(patches, positions, layers, norm, spec, size)

    pool = count_in(keys, "clip.vision.projector.scale_factor", 4, dividing=tower.grid)
    gain = weights.tensor("mm.soft_emb_norm.weight", [width])  # the converter has added the 1
    projector = Projector(tower, pool, gain, weights.tensor("mm.input_projection.weight", [width, None]))
    weights.require_all_used(NAME)
    processor = {key: keys.values.get(f"clip.vision.{key}") for key in ("image_mean", "image_std")}
    return tower, projector, Settings(keys.path, processor)
