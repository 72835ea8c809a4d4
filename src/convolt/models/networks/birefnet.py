"""BiRefNet (Zheng et al., 2024): a Swin backbone at two scales, and a decoder of deformable convolutions."""

from __future__ import annotations

from typing import NamedTuple

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import BatchNorm, Conv2d
from convolt.models.networks.swin import Swin
from convolt.models.tasks.matting import Matting
from convolt.models.weights import Weights

NAME = "BiRefNet"

_LITE_WIDTH = 96


class Dialect(NamedTuple):
    """How a file names and stores its layers. vision.cpp's converter shortens names and folds batch norms."""

    block: str
    deformable: str
    offset: str
    modulator: str
    regular: str
    is_folded: bool


_ORIGINAL = Dialect("decoder_block", "atrous_conv", "offset_conv", "modulator_conv", "regular_conv", False)
_VISION_CPP = Dialect("block", "conv", "offset", "modulator", "conv", True)


def recognises(weights: Weights) -> bool:
    return "bb.patch_embed.proj.weight" in weights and bool(weights["squeeze_module"].names())


def build(weights: Weights, target: ModelTarget) -> Model:
    weights = weights.with_pytorch_kernels(always=["patch_embed"])
    network = BiRefNet(weights, _VISION_CPP if weights["decoder.block1"].names() else _ORIGINAL)
    weights.require_all_used(NAME)
    name = f"{NAME} lite" if network.backbone.widths[0] == _LITE_WIDTH else NAME
    return Matting(name, network, weights, target)


def resized(x: Tensor, like: Tensor) -> Tensor:
    return ops.interpolate(x, like.shape[2:], mode="bilinear", align_corners=True)


class ConvNorm:
    def __init__(
        self, conv: Weights, norm: Weights, dialect: Dialect, inputs: int, outputs: int | None, kernel: int
    ) -> None:
        self.conv = Conv2d(conv, inputs, outputs, kernel, bias=kernel > 1 or dialect.is_folded)
        self.outputs = self.conv.outputs
        self.norm = None if dialect.is_folded else BatchNorm(norm, self.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)) if self.norm else self.conv(x)


class ScaleAndShift:
    """A batch norm whose statistics have been folded into its weight and bias."""

    def __init__(self, weights: Weights, channels: int) -> None:
        self.scale, self.shift = (weights.tensor(n, [channels])[:, None, None] for n in ("weight", "bias"))

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class DeformableBranch:
    def __init__(self, weights: Weights, dialect: Dialect, inputs: int, kernel: int) -> None:
        convs = weights[dialect.deformable]
        self.offset = Conv2d(convs[dialect.offset], inputs, 2 * kernel**2, kernel)
        self.modulator = Conv2d(convs[dialect.modulator], inputs, kernel**2, kernel)
        self.weight = convs[dialect.regular].tensor("weight", [None, inputs, kernel, kernel])
        self.outputs, self.padding = self.weight.shape[0], kernel // 2
        self.norm = (ScaleAndShift if dialect.is_folded else BatchNorm)(weights["bn"], self.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        mask = 2 * ops.sigmoid(self.modulator(x))
        x = ops.deform_conv2d(x, self.offset(x), self.weight, padding=self.padding, mask=mask)
        return ops.relu(self.norm(x))


class DeformablePyramid:
    """Joins deformable convolutions of several sizes and a global pool, as the original's ASPPDeformable."""

    def __init__(self, weights: Weights, dialect: Dialect, channels: int) -> None:
        kernels = {"aspp1": 1, "aspp_deforms.0": 1, "aspp_deforms.1": 3, "aspp_deforms.2": 7}
        self.branches = [DeformableBranch(weights[name], dialect, channels, k) for name, k in kernels.items()]
        pool = weights["global_avg_pool"]
        self.pooled = ConvNorm(pool[1], pool[2], dialect, channels, None, kernel=1)
        joined = sum(branch.outputs for branch in self.branches) + self.pooled.outputs
        self.join = ConvNorm(weights["conv1"], weights["bn1"], dialect, joined, channels, kernel=1)

    def __call__(self, x: Tensor) -> Tensor:
        pooled = ops.relu(self.pooled(ops.mean(x, (2, 3), keepdim=True)))
        parts = [*(branch(x) for branch in self.branches), resized(pooled, like=x)]
        return ops.relu(self.join(ops.cat(parts, 1)))


class DecoderBlock:
    def __init__(self, weights: Weights, dialect: Dialect, inputs: int, outputs: int) -> None:
        self.first = ConvNorm(weights["conv_in"], weights["bn_in"], dialect, inputs, None, kernel=3)
        inner = self.first.outputs
        self.pyramid = DeformablePyramid(weights["dec_att"], dialect, inner)
        self.last = ConvNorm(weights["conv_out"], weights["bn_out"], dialect, inner, outputs, kernel=3)

    def __call__(self, x: Tensor) -> Tensor:
        return self.last(self.pyramid(ops.relu(self.first(x))))


class ImageReference:
    """Shows the decoder the picture itself: cut into `cuts` pieces each way, stacked as channels."""

    def __init__(self, weights: Weights, cuts: int) -> None:
        self.first = Conv2d(weights["conv1"], 3 * cuts**2)
        self.last = Conv2d(weights["conv_out"], self.first.outputs)
        self.cuts, self.outputs = cuts, self.last.outputs

    def __call__(self, image: Tensor) -> Tensor:
        cuts, height, width = self.cuts, image.shape[2] // self.cuts, image.shape[3] // self.cuts
        pieces = image.reshape(3, cuts, height, cuts, width).permute(2, 4, 0, 1, 3)
        return self.last(self.first(pieces.reshape(1, height, width, -1).permute(0, 3, 1, 2)))


class Level:
    """Decodes one scale, weighs it by where it finds edges, and adds the backbone's next finer one."""

    def __init__(self, weights: Weights, dialect: Dialect, level: int, inputs: int) -> None:
        outputs, edges = inputs // 2, weights[f"gdt_convs_{level}"]
        self.reference = ImageReference(weights[f"ipt_blk{level + 1}"], cuts=2 << level)
        block = weights[f"{dialect.block}{level}"]
        self.block = DecoderBlock(block, dialect, inputs + self.reference.outputs, outputs)
        self.edges = ConvNorm(edges[0], edges[1], dialect, outputs, None, kernel=3)
        self.gate = Conv2d(weights[f"gdt_convs_attn_{level}", 0], self.edges.outputs, 1, kernel=1)
        self.lateral = Conv2d(weights[f"lateral_block{level}.conv"], outputs, outputs, kernel=1)

    def __call__(self, x: Tensor, finer: Tensor, image: Tensor) -> Tensor:
        x = self.block(ops.cat([x, self.reference(image)], 1))
        x = x * ops.sigmoid(self.gate(ops.relu(self.edges(x))))
        return self.lateral(finer) + resized(x, like=finer)


class Head:
    def __init__(self, weights: Weights, dialect: Dialect, inputs: int) -> None:
        self.reference = ImageReference(weights["ipt_blk2"], cuts=4)
        self.full_reference = ImageReference(weights["ipt_blk1"], cuts=1)
        width = inputs // 2
        self.block = DecoderBlock(
            weights[f"{dialect.block}1"], dialect, inputs + self.reference.outputs, width
        )
        mix = weights["conv_out1.0"].tensor("weight", [1, width + self.full_reference.outputs, 1, 1])
        self.coarse_mix, self.fine_mix = mix[:, :width], mix[:, width:]
        self.bias = weights["conv_out1.0"].tensor("bias", [1])

    def __call__(self, x: Tensor, image: Tensor) -> Tensor:
        """Returns the logits at the picture's size.

        The original enlarges, joins and then mixes. Mixing first leaves one channel to enlarge.
        """
        coarse = ops.conv2d(self.block(ops.cat([x, self.reference(image)], 1)), self.coarse_mix)
        return ops.conv2d(self.full_reference(image), self.fine_mix, self.bias) + resized(coarse, like=image)


class BiRefNet:
    """Turns a normalised image, whose sides are multiples of 32, into the logits of its foreground."""

    def __init__(self, weights: Weights, dialect: Dialect) -> None:
        self.backbone = Swin(weights["bb"])
        widths, decoder = [2 * width for width in self.backbone.widths], weights["decoder"]
        self.squeeze = DecoderBlock(weights["squeeze_module.0"], dialect, sum(widths), widths[-1])
        self.levels = [Level(decoder, dialect, level, widths[level - 1]) for level in (4, 3, 2)]
        self.head = Head(decoder, dialect, widths[0])
        decoder.ignore("conv_ms_spvn_", "gdt_convs_pred_")  # outputs for training

    def __call__(self, image: Tensor) -> Tensor:
        half = ops.interpolate(image, scale_factor=0.5, mode="bilinear", align_corners=True)
        pairs = zip(self.backbone(image), self.backbone(half), strict=True)
        *finer, x = (ops.cat([whole, resized(halved, like=whole)], 1) for whole, halved in pairs)
        x = self.squeeze(ops.cat([*(resized(feature, like=x) for feature in finer), x], 1))
        for level, feature in zip(self.levels, reversed(finer), strict=True):
            x = level(x, feature, image)
        return self.head(x, image)
