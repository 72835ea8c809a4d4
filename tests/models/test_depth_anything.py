import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file
from support import nmse
from support.dense import depth_anything_gguf, depth_processor, save_depth_anything
from support.preprocessing import preprocessed
from support.upscalers import CAT
from transformers import Dinov2Backbone

import convolt
from convolt.models.locating import locate
from convolt.models.networks.dinov2 import Dinov2
from convolt.models.preprocessing import DptPreprocessor
from convolt.models.weights import Settings, Weights

DINOV2 = "facebook/dinov2-small"
MAX_RELATIVE_ERROR = {"f32": 1e-4, "f16": 1e-2}
PHOTO = np.asarray(Image.open(CAT).convert("RGB"))


@torch.no_grad()
def reference_depth(network, processor, pixels):
    outputs = network(**processor(Image.fromarray(pixels), return_tensors="pt"))
    depth = processor.post_process_depth_estimation(outputs, [pixels.shape[:2]])[0]["predicted_depth"].numpy()
    assert depth.std() > 0.05 * np.abs(depth).mean() > 0
    return depth


@pytest.fixture(scope="module")
def dinov2_small():
    """An input that is not square, and transformers' features of it."""
    pixels = depth_processor(56)(Image.fromarray(PHOTO), return_tensors="pt").pixel_values
    with torch.no_grad():
        features = Dinov2Backbone.from_pretrained(DINOV2, out_indices=[3, 6, 9, 12])(pixels).feature_maps
    return pixels.numpy(), features


@pytest.mark.slow("gpu")
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_the_backbone_matches_transformers_with_real_weights(device, precision, dinov2_small):
    pixels, expected = dinov2_small
    weights = Weights.read(locate(DINOV2))
    backbone = Dinov2(weights)
    weights.require_all_used("DINOv2")
    run = convolt.compile(
        lambda x: tuple(backbone.features(x, [2, 5, 8, 11])), device, precision, fallback=False
    )
    for result, reference in zip(run(pixels), expected, strict=True):
        assert nmse(result, reference) ** 0.5 < MAX_RELATIVE_ERROR[precision]


def test_depth_matches_transformers(device, tmp_path):
    expected = reference_depth(*save_depth_anything(tmp_path), PHOTO)
    model = convolt.load(tmp_path, device, "f32")
    depth = model.depth(CAT)
    assert depth.dtype == np.float32
    assert nmse(depth, expected) ** 0.5 < MAX_RELATIVE_ERROR["f32"]
    assert " 0 fallbacks" in model.explain(CAT)


@pytest.mark.parametrize("shape", [(56, 56), (71, 45), (14, 60)], ids=str)
@pytest.mark.parametrize(
    "config",
    [{"neck_hidden_sizes": [4, 8, 12, 20]}, {"depth_estimation_type": "metric", "max_depth": 20}],
    ids=str,
)
def test_other_shapes_and_configurations_match_transformers(config, shape, tmp_path):
    pixels = PHOTO[100 : 100 + shape[0], 100 : 100 + shape[1]]
    expected = reference_depth(*save_depth_anything(tmp_path, **config), pixels)
    assert nmse(convolt.load(tmp_path, "cpu").depth(pixels), expected) ** 0.5 < MAX_RELATIVE_ERROR["f32"]


@pytest.mark.parametrize(("layout", "precision"), [("whcn", "f32"), ("cwhn", "f32"), ("whcn", "f16")])
def test_gguf_files_match_transformers(layout, precision, tmp_path):
    network, processor = save_depth_anything(tmp_path / "hub", size=518)
    strip = np.tile(PHOTO[100:142], (1, 2, 1))[:, :500]
    path = depth_anything_gguf(tmp_path / "hub", tmp_path / "depth.gguf", layout, "float" + precision[1:])
    error = nmse(convolt.load(path, "cpu").depth(strip), reference_depth(network, processor, strip)) ** 0.5
    assert error < MAX_RELATIVE_ERROR[precision]


def test_weights_alone_are_taken_for_v2_with_a_notice(tmp_path, caplog):
    backbone = {
        "hidden_size": 64,
        "num_attention_heads": 1,
        "num_hidden_layers": 12,
        "out_indices": [3, 6, 9, 12],
    }
    network, processor = save_depth_anything(tmp_path, 518, backbone)
    for settings in tmp_path.glob("*.json"):
        settings.unlink()
    strip = PHOTO[100:128]
    depth = convolt.load(tmp_path, "cpu").depth(strip)
    assert nmse(depth, reference_depth(network, processor, strip)) ** 0.5 < MAX_RELATIVE_ERROR["f32"]
    assert "no config.json" in caplog.text


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"head_in_index": 2}, "cannot use head_in_index = 2"),
        ("config.json", {"model_type": "prompt_depth_anything"}, "cannot use model_type"),
        ("config.json", {"depth_estimation_type": "other"}, "cannot use depth_estimation_type"),
        ("config.json", {"backbone_config": {"num_attention_heads": 3}}, "among 3 heads"),
        (
            "config.json",
            {"backbone_config": {"num_attention_heads": 2, "out_indices": [1, 2, 3, 9]}},
            "out_indices",
        ),
        ("preprocessor_config.json", {"ensure_multiple_of": 32}, "cannot use ensure_multiple_of"),
        ("preprocessor_config.json", {"do_pad": True}, "cannot use do_pad"),
    ],
)
def test_unusable_settings_are_named(file, change, message, tmp_path):
    save_depth_anything(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(convolt.FileError, match=message):
        convolt.load(tmp_path, "cpu")


def test_a_missing_tensor_is_named(tmp_path):
    save_depth_anything(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["neck.convs.2.weight"]
    save_file(tensors, tmp_path / "short.safetensors")
    with pytest.raises(convolt.FileError, match=r"'neck\.convs\.2\.weight' is missing"):
        convolt.load(tmp_path / "short.safetensors", "cpu")


@pytest.mark.parametrize(("height", "width"), [(1792, 1792), (14, 512), (301, 451), (1280, 720), (1, 1)])
def test_preprocessing_matches_the_models_own(height, width, tmp_path):
    checkerboard = np.indices((height, width)).sum(0)[..., None] % 2
    pixels = (checkerboard * np.random.default_rng(0).integers(128, 256, (height, width, 3))).astype(np.uint8)
    expected = depth_processor(518)(Image.fromarray(pixels), return_tensors="np").pixel_values
    result = preprocessed(DptPreprocessor(Settings(tmp_path, {}), patch=14), pixels)
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_strips_keep_a_row_of_patches_unless_they_are_endless(tmp_path):
    preprocess = DptPreprocessor(Settings(tmp_path, {}), patch=14)
    assert preprocessed(preprocess, np.zeros((1, 520), np.uint8)).shape == (1, 3, 14, 518)
    with pytest.raises(convolt.UsageError, match="too long and thin"):
        preprocessed(preprocess, np.zeros((300, 20000), np.uint8))
