"""Networks written by others import unchanged."""

import re
from functools import cache

import diffusers
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from support import nmse, uniform

import convolt
from convolt.frontends.pytorch.exporting import ImportedModule
from convolt.harness.networks.references.upscalers import RRDBNet

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
AUDIO = {"conv_dim": (8, 16), "conv_kernel": (10, 3), "conv_stride": (5, 2)}

NETWORKS = {
    "resnet": lambda: tf.ResNetForImageClassification(
        tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=9)
    ),
    "convnext": lambda: tf.ConvNextModel(
        tf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "mobilenet_v2": lambda: tf.MobileNetV2Model(
        tf.MobileNetV2Config(depth_multiplier=0.05, finegrained_output=False)
    ),
    "efficientnet": lambda: tf.EfficientNetModel(
        tf.EfficientNetConfig(
            width_coefficient=1.0,
            depth_coefficient=1.0,
            kernel_sizes=[3, 5],
            in_channels=[32, 8],
            out_channels=[8, 16],
            strides=[1, 2],
            num_block_repeats=[1, 2],
            expand_ratios=[1, 2],
            hidden_dim=1280,
        )
    ),
    "segformer": lambda: tf.SegformerForSemanticSegmentation(
        tf.SegformerConfig(
            num_encoder_blocks=2,
            depths=[1, 1],
            sr_ratios=[2, 1],
            hidden_sizes=[8, 16],
            patch_sizes=[7, 3],
            strides=[4, 2],
            num_attention_heads=[1, 2],
            mlp_ratios=[2, 2],
            decoder_hidden_size=8,
            num_labels=5,
        )
    ),
    "vit": lambda: tf.ViTModel(tf.ViTConfig(image_size=32, patch_size=8, **TRANSFORMER)),
    "wav2vec2": lambda: tf.Wav2Vec2Model(
        tf.Wav2Vec2Config(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, **AUDIO, **TRANSFORMER)
    ),
    "unet": lambda: diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    ),
}


def seeded(network):
    """Every weight is drawn anew: fresh norms are identities, and small weights hide whole branches."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in network.state_dict().items():
            if tensor.ndim > 1:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            elif tensor.ndim == 1:
                tensor.uniform_(*((0.8, 1.4) if name.endswith(("weight", "running_var")) else (-0.2, 0.2)))
    return network.eval()


def inputs_of(name, seed):
    shape = {"wav2vec2": (1, 200), "unet": (1, 3, 8, 8)}.get(name, (1, 3, 32, 32))
    return [3 * torch.from_numpy(uniform(*shape, seed=seed)), *[torch.tensor([7 + seed])] * (name == "unet")]


def assert_matches(program, network, inputs):
    with torch.no_grad():
        references = list(network(*inputs).values())
    results = program(*inputs)
    for result, reference in zip(results if len(references) > 1 else [results], references, strict=True):
        assert reference.std() > 0.05
        assert nmse(result, reference) < 1e-8
    return references[0]


@cache
def imported(name):
    """The network and its function over our ops. Exporting is slow, so the devices share it."""
    network = seeded(NETWORKS[name]())
    return network, ImportedModule(network, inputs_of(name, 0))


@pytest.mark.slow("mobilenet|efficientnet|unet|segformer")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_cut_down_network_matches_pytorch(name, device):
    network, function = imported(name)
    program = convolt.compile(function, device, fallback=False)
    first, second = (assert_matches(program, network, inputs_of(name, seed)) for seed in (1, 2))
    assert nmse(first, second) > 1e-5  # so the input matters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "hub_id", "shape"),
    [
        ("ResNetForImageClassification", "microsoft/resnet-50", (1, 3, 224, 224)),
        ("Dinov2Model", "facebook/dinov2-small", (1, 3, 56, 70)),
        ("ViTForImageClassification", "google/vit-base-patch16-224", (1, 3, 224, 224)),
        ("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", (1, 4000)),
    ],
)
def test_real_weights_match_pytorch(kind, hub_id, shape, device):
    network, x = getattr(tf, kind).from_pretrained(hub_id), torch.from_numpy(uniform(*shape))
    assert_matches(convolt.from_torch(network, x, device=device, fallback=False), network, [x])


@pytest.mark.slow
def test_a_unet_with_real_weights_matches_pytorch(device):
    network = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    inputs = [torch.from_numpy(uniform(1, 3, 32, 32)), torch.tensor([500])]
    assert_matches(convolt.from_torch(network, *inputs, device=device, fallback=False), network, inputs)


def launches(program, x):
    return int(re.search(r"(\d+) launches, 0 fallbacks", program.explain(x))[1])


def assert_as_many_launches(network, source, x, gpu):
    function = convolt.from_torch(network, x, device=gpu)._compiled.function
    for precision in "f32", "f16":
        ours = launches(convolt.load(source, gpu, precision)._program, x)
        theirs = launches(convolt.compile(function, gpu, precision), x)
        assert theirs == pytest.approx(ours, rel=0.1)


@pytest.mark.slow
def test_resnet_50_launches_as_many_kernels_as_our_own(gpu):
    network = tf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_as_many_launches(network, "microsoft/resnet-50", uniform(1, 3, 224, 224), gpu)


def test_rrdbnet_launches_as_many_kernels_as_our_own(gpu, tmp_path):
    network = RRDBNet(2)
    save_file(network.state_dict(), tmp_path / "rrdb.safetensors")
    assert_as_many_launches(network, tmp_path / "rrdb.safetensors", uniform(64, 64, 3), gpu)
