import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import nmse
from support.preprocessing import preprocessed
from support.upscalers import CAT
from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetForImageClassification

import convolt
from convolt.models.preprocessing import ConvNextPreprocessor
from convolt.models.weights import Settings

HUB_ID = "microsoft/resnet-50"
MAX_RELATIVE_ERROR = {"f32": 1e-4, "f16": 1e-2}


def reference_logits(network, processor):
    with Image.open(CAT) as image, torch.no_grad():
        return network.eval()(**processor(image, return_tensors="pt")).logits[0]


@pytest.fixture(scope="module")
def resnet_50():
    """transformers' logits for the cat, and its labels."""
    network = ResNetForImageClassification.from_pretrained(HUB_ID)
    return reference_logits(
        network, ConvNextImageProcessorPil.from_pretrained(HUB_ID)
    ), network.config.id2label


def save_seeded(folder, **config):
    """Every parameter and statistic is drawn anew: fresh batch norms are identities, and hide mistakes."""
    config = {"embedding_size": 8, "hidden_sizes": [8, 24, 32], "depths": [2, 1, 2], "num_labels": 7} | config
    torch.manual_seed(0)
    network = ResNetForImageClassification(ResNetConfig(**config))
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "running_var")) else (-0.3, 0.3)))
    processor = ConvNextImageProcessorPil(size={"shortest_edge": 50})
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return reference_logits(network, processor)


def test_resnet_50_matches_transformers(resnet_50):
    model = convolt.load(HUB_ID, "cpu")
    assert model.name == "ResNet-50"
    assert nmse(model.logits(CAT), resnet_50[0]) ** 0.5 < MAX_RELATIVE_ERROR["f32"]


def test_resnet_18_matches_transformers():
    name = "microsoft/resnet-18"
    network = ResNetForImageClassification.from_pretrained(name)
    expected = reference_logits(network, ConvNextImageProcessorPil.from_pretrained(name))
    assert nmse(convolt.load(name, "cpu").logits(CAT), expected) ** 0.5 < MAX_RELATIVE_ERROR["f32"]


@pytest.mark.slow("f16")
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_resnet_50_matches_transformers_on_the_gpu(gpu, precision, tmp_path):
    """On a small picture, for a software driver's sake."""
    network = ResNetForImageClassification.from_pretrained(HUB_ID)
    processor = ConvNextImageProcessorPil.from_pretrained(HUB_ID, size={"shortest_edge": 32})
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model, reference = convolt.load(tmp_path, gpu, precision), reference_logits(network, processor)
    assert (model.device, model.precision) == (gpu, precision)
    assert reference.std() > 0.5
    assert nmse(model.logits(CAT), reference) ** 0.5 < MAX_RELATIVE_ERROR[precision]
    assert " 0 fallbacks" in model.explain(CAT)


def test_labels_and_probabilities_match_transformers(resnet_50):
    logits, labels = resnet_50
    best = logits.softmax(0).topk(3)
    predictions = convolt.load(HUB_ID, "cpu").classify(CAT, top=3)
    assert [label for label, _ in predictions] == [labels[index] for index in best.indices.tolist()]
    assert [p.probability for p in predictions] == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {"layer_type": "basic"},
        {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "silu"},
        {"layer_type": "bottleneck", "downsample_in_bottleneck": True, "hidden_act": "gelu"},
    ],
    ids=str,
)
def test_other_configurations_match_transformers(config, tmp_path):
    reference = save_seeded(tmp_path, **config)
    assert reference.std() > 0.1
    for source in tmp_path, str(tmp_path / "model.safetensors"):
        assert nmse(convolt.load(source, "cpu").logits(CAT), reference) ** 0.5 < MAX_RELATIVE_ERROR["f32"]


def test_multi_label_scores_are_independent(tmp_path):
    reference = save_seeded(tmp_path, problem_type="multi_label_classification")
    scores = [p.probability for p in convolt.load(tmp_path, "cpu").classify(CAT, top=100)]
    assert scores == pytest.approx(sorted(reference.sigmoid().tolist(), reverse=True), abs=1e-4)


def test_weights_alone_load_with_a_notice(tmp_path, caplog):
    save_seeded(tmp_path)
    for settings in tmp_path.glob("*.json"):
        settings.unlink()
    assert convolt.load(tmp_path, "cpu").classify(CAT)[0].label.startswith("class ")
    assert "no config.json or preprocessor_config.json" in caplog.text


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"hidden_act": "mish"}, "cannot use hidden_act = 'mish'"),
        ("config.json", {"depths": [2, 2, 2]}, r"stages\.1\.layers\.1.* is missing"),
        ("config.json", {"depths": [1, 1, 2]}, r"stages\.0\.layers\.1.* has no place"),
        ("config.json", {"id2label": 3}, "cannot use id2label"),
        ("preprocessor_config.json", {"size": {"height": 9}}, "cannot use size"),
        ("preprocessor_config.json", {"image_std": [1, 2]}, "cannot use image_std"),
        ("preprocessor_config.json", {"image_processor_type": "ViTImageProcessor"}, "ViTImageProcessor"),
    ],
)
def test_unusable_settings_are_named(file, change, message, tmp_path):
    save_seeded(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(convolt.FileError, match=message):
        convolt.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    "settings", [{"size": 224, "image_mean": [0.4, 0.5, 0.6]}, {"size": 384, "resample": 2}]
)
@pytest.mark.parametrize(
    ("height", "width"), [(1792, 1792), (14, 512), (301, 451), (451, 301), (1, 1), (1, 520)]
)
def test_preprocessing_matches_the_models_own(settings, height, width, tmp_path):
    checkerboard = np.indices((height, width)).sum(0)[..., None] % 2
    pixels = (checkerboard * np.random.default_rng(0).integers(128, 256, (height, width, 3))).astype(np.uint8)
    expected = ConvNextImageProcessorPil(**settings)(
        Image.fromarray(pixels), return_tensors="np"
    ).pixel_values
    result = preprocessed(ConvNextPreprocessor(Settings(tmp_path, settings)), pixels)
    one_level, is_resized_in_part = 1 / 255 / 0.5, width > 512 * height
    np.testing.assert_allclose(result, expected, atol=1e-6 + one_level * is_resized_in_part)
