"""Depth-Anything (Yang et al., 2024) under transformers' names: DINOv2, then DPT's neck and head."""

from __future__ import annotations

from collections.abc import Callable

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.dinov2 import EPSILON, Dinov2
from convolt.models.networks.layers import Conv2d, ConvTranspose2d
from convolt.models.preprocessing import DptPreprocessor
from convolt.models.tasks.depth_estimator import DepthEstimator
from convolt.models.weights import Settings, Weights
from convolt.notices import notices

NAME = "Depth-Anything"

_SIZES = {384: "Small", 768: "Base", 1024: "Large"}
_V2_TAPS = {12: [2, 5, 8, 11], 24: [4, 11, 17, 23]}  # by the number of layers
# Settings that leave no trace in the weights, and that every published model has alike.
_ASSUMED = {"model_type": "depth_anything", "head_in_index": -1, "reassemble_factors": [4, 2, 1, 0.5]}
_ASSUMED_OF_BACKBONE = {"model_type": "dinov2", "hidden_act": "gelu", "apply_layernorm": True}


def recognises(weights: Weights) -> bool:
    return "backbone.embeddings.cls_token" in weights and "head.conv1.weight" in weights


def build(weights: Weights, target: ModelTarget) -> Model:
    if weights.metadata.values:
        network = _from_gguf(weights)
        settings = Settings(weights.checkpoint.path, {})
    else:
        network = _from_transformers(weights)
        settings = weights.settings("preprocessor_config.json")
    weights.require_all_used(NAME)
    preprocess = DptPreprocessor(settings, network.backbone.patch)
    name = f"{NAME} {_SIZES.get(network.backbone.width, '')}".strip()
    return DepthEstimator(name, network, preprocess, network.head.max_depth is not None, target)


def _from_gguf(weights: Weights) -> DepthAnything:
    metadata = weights.metadata
    if metadata.get("depthanything.image_size", DptPreprocessor.SIZE) != DptPreprocessor.SIZE:
        raise metadata.unusable("depthanything.image_size")
    weights = weights.with_pytorch_kernels(
        always=["patch_embeddings", *(f"reassemble_stage.layers.{n}.projection" for n in range(4))],
        never=["0.resize", "1.resize"],
    )
    backbone = Dinov2(weights["backbone"], metadata.get("dino.n_heads", None, int))
    return DepthAnything(weights, backbone, _taps(metadata, "depthanything.feature_layers", 0, backbone))


def _from_transformers(weights: Weights) -> DepthAnything:
    config = weights.settings("config.json")
    dino = Settings(config.path, config.get("backbone_config", {}))
    for settings, assumed in (config, _ASSUMED), (dino, _ASSUMED_OF_BACKBONE):
        for key, value in assumed.items():
            if settings.get(key, value) != value:
                raise settings.unusable(key)
    if not config.values:
        notices.warning("convolt: no config.json beside the weights; assuming V2 and relative depth")
    kind = config.get("depth_estimation_type", "relative")
    if kind not in ("relative", "metric"):
        raise config.unusable("depth_estimation_type")
    max_depth = config.get("max_depth", 1, (int, float))
    if not (max_depth > 0 if kind == "metric" else max_depth == 1):
        raise config.unusable("max_depth")

    heads, eps = dino.get("num_attention_heads", None, int), dino.get("layer_norm_eps", EPSILON)
    backbone = Dinov2(weights["backbone"], heads, eps)
    taps = _taps(dino, "out_indices", 1, backbone)
    return DepthAnything(weights, backbone, taps, max_depth if kind == "metric" else None)


def _taps(settings: Settings, key: str, first: int, backbone: Dinov2) -> list[int]:
    """Returns the indices of the four layers that feed the neck. The file counts them from `first`."""
    depth = len(backbone.layers)
    numbers = list(settings.get(key, [tap + first for tap in _V2_TAPS.get(depth, [])], (list, tuple)))
    taps = [index for index in range(depth) if index + first in numbers]
    if len(taps) != 4 or numbers != [tap + first for tap in taps]:
        raise settings.unusable(key)
    return taps


def _stretch(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return ops.interpolate(x, size, mode="bilinear", align_corners=True)


class Reassemble:
    """Brings tokens to 4, 2, 1 or ½ times their resolution, and to the neck's channels."""

    def __init__(self, neck: Weights, level: int, width: int, features: int) -> None:
        weights = neck["reassemble_stage.layers", level]
        self.projection = Conv2d(weights["projection"], width, kernel=1)
        channels = self.projection.outputs
        self.resize: Callable[[Tensor], Tensor] = lambda x: x
        if level < 2:
            self.resize = ConvTranspose2d(weights["resize"], channels, channels, factor=4 >> level)
        elif level == 3:
            self.resize = Conv2d(weights["resize"], channels, channels, stride=2)
        self.conv = Conv2d(neck["convs", level], channels, features, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(self.resize(self.projection(x)))


class ResidualUnit:
    def __init__(self, weights: Weights, features: int) -> None:
        self.conv1, self.conv2 = (Conv2d(weights[f"convolution{n}"], features, features) for n in (1, 2))

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv2(ops.relu(self.conv1(ops.relu(x)))) + x


class Fusion:
    def __init__(self, weights: Weights, features: int) -> None:
        self.unit1, self.unit2 = (ResidualUnit(weights[f"residual_layer{n}"], features) for n in (1, 2))
        self.projection = Conv2d(weights["projection"], features, features, kernel=1)

    def __call__(self, x: Tensor, coarser: Tensor | None, size: tuple[int, ...]) -> Tensor:
        if coarser is not None:
            x = self.unit1(x) + coarser
        # The original projects after stretching, which gives the same for four times the work.
        return _stretch(self.projection(self.unit2(x)), size)


class Head:
    def __init__(self, weights: Weights, features: int, max_depth: float | None) -> None:
        self.conv1 = Conv2d(weights["conv1"], features)
        self.conv2 = Conv2d(weights["conv2"], self.conv1.outputs)
        self.conv3 = Conv2d(weights["conv3"], self.conv2.outputs, 1, kernel=1)
        self.max_depth = max_depth

    def __call__(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        x = self.conv3(ops.relu(self.conv2(_stretch(self.conv1(x), size))))
        return ops.relu(x) if self.max_depth is None else ops.sigmoid(x) * self.max_depth


class DepthAnything:
    """Turns an image `[1, 3, height, width]` into depths `[height, width]`.

    Metric models have `max_depth`.
    """

    def __init__(
        self, weights: Weights, backbone: Dinov2, taps: list[int], max_depth: float | None = None
    ) -> None:
        neck = weights["neck"]
        features = neck["convs.0"].shape("weight", [None, None, 3, 3])[0]
        self.backbone, self.taps = backbone, taps
        self.reassembles = [Reassemble(neck, level, backbone.width, features) for level in range(4)]
        self.fusions = [Fusion(neck["fusion_stage.layers", level], features) for level in range(4)]
        self.head = Head(weights["head"], features, max_depth)

    def __call__(self, x: Tensor) -> Tensor:
        tokens = self.backbone.features(x, self.taps)
        maps = [reassemble(tapped) for reassemble, tapped in zip(self.reassembles, tokens, strict=True)][::-1]
        sizes = [*(finer.shape[2:] for finer in maps[1:]), tuple(2 * side for side in maps[-1].shape[2:])]
        fused = self.fusions[0](maps[0], None, sizes[0])
        for fusion, finer, size in zip(self.fusions[1:], maps[1:], sizes[1:], strict=True):
            fused = fusion(finer, fused, size)
        return self.head(fused, x.shape[2:])[0, 0]
