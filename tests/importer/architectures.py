"""Forty architectures by others, cut down. As a script, it imports some and prints how each did, as JSON."""

import json
import warnings

import timm
import torch
import transformers as tf
from spandrel.architectures import DAT, HAT, PLKSR, SAFMN, SPAN, OmniSR, RealCUGAN, SwinIR
from torch import nn
from torch.nn import functional
from torchvision import models
from torchvision.models.detection import fcos, retinanet
from torchvision.models.optical_flow import raft

import convolt

TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1, 1, 1, 1]}
WINDOWS = {"embed_dim": 12, "depths": [2], "num_heads": [2], "upscale": 2}


class Calling(nn.Module):
    """Calls a network in its own way."""

    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def pictures(*shape, count=1):
    return lambda: [torch.rand(1, *shape) for _ in range(count)]


def padded_text():
    lengths = torch.randint(3, 12, (2, 1))
    mask = (torch.arange(12) < lengths).long()
    return [torch.randint(2, 50, (2, 12)) * mask + (1 - mask), mask]


def masked(network):
    return Calling(network, lambda net, ids, mask: net(input_ids=ids, attention_mask=mask).last_hidden_state)


def from_timm(name, side=64, **options):
    return lambda: timm.create_model(name, num_classes=10, **options), pictures(3, side, side)


def resnet_backbone(*stages):
    return tf.ResNetConfig(**RESNET, out_features=[f"stage{stage}" for stage in stages])


def heads(head):
    return Calling(head, lambda net, x: net([x, functional.max_pool2d(x, 2)]))


def warped(flow_network, first, second):
    """Warps a frame by a predicted flow, as RIFE and its kin do."""
    flow = flow_network(first, second, num_flow_updates=1)[-1].permute(0, 2, 3, 1)
    grid = functional.affine_grid(torch.eye(2, 3)[None], list(first.shape), align_corners=True)
    return functional.grid_sample(second, grid + flow / 64, padding_mode="border", align_corners=True)


def coded(codec, audio):
    codes = codec.encode(audio)
    return codes.audio_codes, codec(audio).audio_values


ARCHITECTURES = {
    # Classification
    "regnet": (lambda: models.regnet_y_400mf(num_classes=10), pictures(3, 64, 64)),
    "shufflenet": (lambda: models.shufflenet_v2_x0_5(num_classes=10), pictures(3, 64, 64)),
    "densenet": (lambda: models.DenseNet(8, (2, 2), 16, num_classes=10), pictures(3, 32, 32)),
    "swin_v2": (
        lambda: models.SwinTransformer(
            [4, 4],
            16,
            [2, 2],
            [2, 2],
            [4, 4],
            num_classes=10,
            block=models.swin_transformer.SwinTransformerBlockV2,
            downsample_layer=models.swin_transformer.PatchMergingV2,
        ),
        pictures(3, 40, 40),
    ),
    "maxvit": (
        lambda: models.MaxVit((64, 64), 8, 4, [16, 16], [1, 1], 8, 0.0, num_classes=10),
        pictures(3, 64, 64),
    ),
    "convnext_v2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1)),
    "efficientvit": from_timm("efficientvit_b0"),
    "mobilevit": from_timm("mobilevit_xxs"),
    "eva02": from_timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "volo": (
        lambda: timm.models.VOLO(
            [1] * 4, 64, num_classes=10, embed_dims=[16, 32, 32, 32], num_heads=[2] * 4, stem_hidden_dim=8
        ),
        pictures(3, 64, 64),
    ),
    "nfnet": from_timm("test_nfnet"),
    # Segmentation and depth
    "lraspp": (
        lambda: models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=5),
        pictures(3, 64, 64),
    ),
    "deeplab_head": (
        lambda: models.segmentation.deeplabv3.DeepLabHead(16, 5, (2, 4, 6)),
        pictures(16, 16, 16),
    ),
    "upernet": (
        lambda: tf.UperNetForSemanticSegmentation(
            tf.UperNetConfig(
                backbone_config=resnet_backbone(1, 2, 3, 4), hidden_size=8, use_auxiliary_head=False
            )
        ),
        pictures(3, 64, 64),
    ),
    "mask2former": (
        lambda: Calling(
            tf.Mask2FormerForUniversalSegmentation(
                tf.Mask2FormerConfig(
                    backbone_config=resnet_backbone(1, 2, 3, 4),
                    feature_size=32,
                    mask_feature_size=32,
                    hidden_dim=32,
                    encoder_feedforward_dim=32,
                    dim_feedforward=32,
                    encoder_layers=1,
                    decoder_layers=2,
                    num_attention_heads=2,
                    num_queries=5,
                )
            ),
            lambda net, x: net(x).masks_queries_logits,
        ),
        pictures(3, 64, 64),
    ),
    "glpn": (
        lambda: tf.GLPNForDepthEstimation(
            tf.GLPNConfig(
                depths=[1] * 4,
                hidden_sizes=[8, 8, 16, 16],
                num_attention_heads=[1] * 4,
                decoder_hidden_size=8,
            )
        ),
        pictures(3, 64, 64),
    ),
    # Detection
    "retinanet_head": (lambda: heads(retinanet.RetinaNetHead(16, 3, 4)), pictures(16, 12, 12)),
    "fcos_head": (lambda: heads(fcos.FCOSHead(32, 1, 4, 2)), pictures(32, 12, 12)),
    "detr": (
        lambda: tf.DetrForObjectDetection(
            tf.DetrConfig(
                backbone_config=resnet_backbone(4),
                d_model=32,
                encoder_layers=1,
                decoder_layers=1,
                encoder_ffn_dim=32,
                decoder_ffn_dim=32,
                num_queries=5,
            )
        ),
        pictures(3, 96, 64),
    ),
    "rt_detr": (
        lambda: Calling(
            tf.RTDetrForObjectDetection(
                tf.RTDetrConfig(
                    backbone_config=resnet_backbone(2, 3, 4),
                    encoder_in_channels=[16] * 3,
                    encoder_hidden_dim=32,
                    encoder_ffn_dim=32,
                    d_model=32,
                    decoder_in_channels=[32] * 3,
                    decoder_ffn_dim=32,
                    decoder_layers=1,
                    num_queries=5,
                    num_denoising=0,
                )
            ),
            lambda net, x: [net(x)[name] for name in ("logits", "pred_boxes")],
        ),
        pictures(3, 64, 64),
    ),
    # Optical flow and frame warping
    "raft": (
        lambda: Calling(raft.raft_small(), lambda net, a, b: net(a, b, 2)),
        pictures(3, 128, 128, count=2),
    ),
    "raft_warp": (lambda: Calling(raft.raft_large(), warped), pictures(3, 128, 128, count=2)),
    # Video
    "r2plus1d": (
        lambda: models.video.VideoResNet(
            models.video.resnet.BasicBlock,
            [models.video.resnet.Conv2Plus1D] * 4,
            [1] * 4,
            models.video.resnet.R2Plus1dStem,
            10,
        ),
        pictures(3, 4, 32, 32),
    ),
    "swin3d": (
        lambda: models.video.SwinTransformer3d([2, 4, 4], 16, [2], [2], [2, 4, 4], num_classes=10),
        pictures(3, 8, 32, 32),
    ),
    "timesformer": (
        lambda: tf.TimesformerModel(tf.TimesformerConfig(image_size=32, patch_size=8, num_frames=3, **TEXT)),
        pictures(3, 3, 32, 32),
    ),
    # Super-resolution
    "span": (
        lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2, norm=False),
        pictures(3, 16, 20),
    ),
    "swinir": (
        lambda: SwinIR.SwinIR(**WINDOWS, window_size=8, upsampler="pixelshuffle"),
        pictures(3, 20, 24),
    ),
    "hat": (
        lambda: HAT.HAT(**WINDOWS, window_size=8, squeeze_factor=3, upsampler="pixelshuffle"),
        pictures(3, 16, 24),
    ),
    "dat": (
        lambda: DAT.DAT(embed_dim=32, depth=[4], num_heads=[2], split_size=[4, 8], upscale=2),
        pictures(3, 16, 24),
    ),
    "plksr": (
        lambda: PLKSR.RealPLKSR(dim=16, n_blocks=2, upscaling_factor=2, dysample=True),
        pictures(3, 20, 24),
    ),
    "real_cugan": (lambda: RealCUGAN.UpCunet2x(), pictures(3, 24, 28)),
    "omnisr": (lambda: OmniSR.OmniSR(num_feat=16, res_num=1, up_scale=2), pictures(3, 24, 24)),
    "safmn": (lambda: SAFMN.SAFMN(dim=16, n_blocks=2, upscaling_factor=2), pictures(3, 24, 20)),
    # Text encoders, with padding masks
    "bert": (lambda: masked(tf.BertModel(tf.BertConfig(vocab_size=50, **TEXT))), padded_text),
    "roberta": (lambda: masked(tf.RobertaModel(tf.RobertaConfig(vocab_size=50, **TEXT))), padded_text),
    "t5": (
        lambda: masked(
            tf.T5EncoderModel(
                tf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
            )
        ),
        padded_text,
    ),
    "clip_text": (
        lambda: tf.CLIPTextModel(tf.CLIPTextConfig(vocab_size=50, bos_token_id=0, eos_token_id=1, **TEXT)),
        padded_text,
    ),
    # Audio codecs and a vocoder
    "encodec": (
        lambda: Calling(
            tf.EncodecModel(
                tf.EncodecConfig(
                    hidden_size=8,
                    num_filters=4,
                    upsampling_ratios=[4, 2],
                    codebook_size=16,
                    target_bandwidths=[24.0],
                )
            ),
            coded,
        ),
        pictures(1, 100),
    ),
    "dac": (
        lambda: Calling(
            tf.DacModel(
                tf.DacConfig(
                    encoder_hidden_size=4,
                    downsampling_ratios=[2, 4],
                    decoder_hidden_size=16,
                    n_codebooks=2,
                    codebook_size=16,
                )
            ),
            coded,
        ),
        pictures(1, 96),
    ),
    "hifigan": (
        lambda: tf.SpeechT5HifiGan(
            tf.SpeechT5HifiGanConfig(
                model_in_dim=8, upsample_initial_channel=16, upsample_rates=[4], upsample_kernel_sizes=[8]
            )
        ),
        pictures(12, 8),
    ),
}


def seeded(network):
    """Draws the weights anew: fresh norms are identities, and those that start at zero hide branches."""
    weights = dict(network.named_parameters()) | {
        name: each
        for name, each in network.named_buffers()
        if name.endswith(("running_mean", "running_var", "embed"))
    }
    for name, tensor in weights.items():
        if name.endswith("codebook.embed"):  # as small as what it quantises, so that the codes differ
            tensor.normal_(0, 0.1)
        elif tensor.ndim > 1:
            tensor.normal_(0, max(tensor[0].numel(), 2) ** -0.5)
        elif tensor.is_floating_point():
            tensor.uniform_(*((0.8, 1.4) if name.endswith(("weight", "running_var")) else (-0.2, 0.2)))
    return network.eval()


def flattened(value):
    if torch.is_tensor(value):
        return [value]
    items = value.values() if isinstance(value, dict) else value or []
    return [tensor for item in items for tensor in flattened(item)]


def difference(results, references):
    """Returns the largest squared error of any result, over its reference's variance."""
    pairs = [(torch.as_tensor(a).double(), b.double()) for a, b in zip(results, references, strict=True)]
    assert all(a.shape == b.shape for a, b in pairs)
    return torch.stack([(a - b).square().mean() / b.var() for a, b in pairs]).max().item()


def outcome(name, devices):
    torch.manual_seed(0)
    build, inputs = ARCHITECTURES[name]
    network, example, other = seeded(build()), inputs(), inputs()
    expected = flattened(network(*other))
    found = {"another input": difference(flattened(network(*example)), expected)}
    for device in devices:
        results = convolt.from_torch(network, *example, device=device, fallback=False)(*other)
        found[device] = difference(results if isinstance(results, tuple) else [results], expected)
    return found


def main(devices, names):
    warnings.simplefilter("ignore")
    for name in names or ARCHITECTURES:
        try:
            print(json.dumps({name: outcome(name, devices)}), flush=True)
        except Exception as error:
            print(json.dumps({name: f"{type(error).__name__}: {error}"[:600]}), flush=True)
