"""SigLIP's vision tower (Zhai et al., 2023) as transformers saves it, without its pooling head."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import LayerNorm
from convolt.models.networks.transformer import EncoderLayer, LayerNames, LayerSpec, activation_in, count_in
from convolt.models.preprocessing import SquarePreprocessor
from convolt.models.tasks.embedders import ImageEmbedder
from convolt.models.weights import Settings, Weights
from convolt.notices import notices

NAME = "SigLIP"
PATCHES = "embeddings.patch_embedding"

_LAYER = LayerNames("layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2")


def recognises(weights: Weights) -> bool:
    tower = tower_in(weights)
    return f"{PATCHES}.bias" in tower and "post_layernorm.bias" in tower  # CLIP's patches have no bias


def build(weights: Weights, target: ModelTarget) -> Model:
    config = required_config(weights)
    if config.get("model_type", "siglip") not in ("siglip", "siglip_vision_model"):
        raise config.unusable("model_type")
    tower = read_tower(tower_in(weights), config)
    preprocess = SquarePreprocessor(processor_settings(weights), tower.size, Image.Resampling.BICUBIC)
    return ImageEmbedder(NAME, tower, None, preprocess, target)


def tower_in(weights: Weights) -> Weights:
    """Returns the tower's weights, which some versions of transformers save under `vision_model`."""
    return weights["vision_model"] if weights["vision_model"].names() else weights


def required_config(weights: Weights) -> Settings:
    config = weights.settings("config.json")
    if not config.values:
        raise weights.error("it needs its config.json beside it, for the number of attention heads")
    return config


def processor_settings(weights: Weights) -> Settings:
    settings = weights.settings("preprocessor_config.json")
    if not settings.values:
        notices.warning("convolt: no %s beside the weights; assuming the published one", settings.path.name)
    return settings


def read_tower(weights: Weights, config: Settings) -> Tower:
    """Builds the tower from its weights. Settings that config.json leaves out get transformers' defaults."""
    config = Settings(config.path, config.get("vision_config", dict(config.values)))
    width = weights[PATCHES].shape("bias", [None])[0]
    spec = LayerSpec(
        width,
        count_in(config, "num_attention_heads", 12, dividing=width),
        activation_in(config, "hidden_act", "gelu_pytorch_tanh"),
        config.get("layer_norm_eps", 1e-6),
    )
    depth = count_in(config, "num_hidden_layers", 12)
    layers = [EncoderLayer(weights["encoder.layers", index], _LAYER, spec) for index in range(depth)]
    weights["encoder"].require_all_used(NAME)
    return Tower(
        weights[PATCHES],
        weights["embeddings.position_embedding"],
        layers,
        weights["post_layernorm"],
        spec,
        count_in(config, "image_size", 224),
    )


class Tower:
    """Turns an image `[1, 3, size, size]` into tokens `[1, grid * grid, width]`."""

    def __init__(
        self,
        patches: Weights,
        positions: Weights,
        layers: Sequence[EncoderLayer],
        norm: Weights,
        spec: LayerSpec,
        size: int,
    ) -> None:
        self.spec, self.size, self.layers = spec, size, layers
        self.patch = patches.shape("weight", [spec.width, 3, None, None])[3]
        self.grid = size // self.patch  # so400m's 384 pixels leave six over, which it ignores
        self.kernel = patches.tensor("weight", [spec.width, 3, self.patch, self.patch])
        self.bias = patches.tensor("bias", [spec.width])
        self.positions = positions.tensor("weight", [self.grid**2, spec.width])
        self.norm = LayerNorm(norm, spec.width, spec.eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        patches = ops.conv2d(pixels, self.kernel, self.bias, stride=self.patch)
        x = patches.permute(0, 2, 3, 1).reshape(1, -1, self.spec.width) + self.positions
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)
