import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from support import nmse
from support.embedders import TEXT_WIDTH, cat_pixels, gemma3, gemma3_tokens, save_mmproj, siglip
from support.preprocessing import preprocessed
from support.upscalers import CAT

import convolt
from convolt.models.preprocessing import SquarePreprocessor
from convolt.models.weights import Settings

HUB_ID = "google/siglip-base-patch16-224"
MAX_RELATIVE_ERROR = {"f32": 1e-4, "f16": 1e-2}


def assert_matches(model, expected, **options):
    assert expected.std(0).mean() > 0.1  # the tokens differ from each other
    tokens = model.embed(CAT, **options)
    assert tokens.dtype == np.float32
    assert nmse(tokens, expected) ** 0.5 < MAX_RELATIVE_ERROR[model.precision]
    assert " 0 fallbacks" in model.explain(CAT)


def save(folder, network, processor, **options):
    network.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def last_hidden_state(network, processor):
    return network(cat_pixels(processor)).last_hidden_state[0]


@pytest.fixture(scope="module")
def siglip_base():
    network = transformers.SiglipVisionModel.from_pretrained(HUB_ID)
    return last_hidden_state(network, transformers.SiglipImageProcessorPil.from_pretrained(HUB_ID))


@pytest.mark.slow
def test_siglip_base_matches_transformers(siglip_base):
    model = convolt.load(HUB_ID, "cpu")
    assert (model.name, siglip_base.shape) == ("SigLIP", (196, 768))
    assert_matches(model, siglip_base)


@pytest.mark.parametrize("changes", [{}, {"image_size": 62, "hidden_act": "gelu"}], ids=str)
def test_plain_towers_match_transformers(changes, tmp_path):
    network, processor = siglip(**changes)
    model = convolt.load(save(tmp_path, network, processor), "cpu")
    assert_matches(model, last_hidden_state(network, processor))


@pytest.mark.slow("gpu-f16")
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_gemma3_matches_transformers(device, precision, tmp_path):
    network, processor = gemma3()
    model = convolt.load(save(tmp_path, network, processor), device, precision)
    after = gemma3_tokens(network, processor)[1]
    assert (model.name, after.shape) == ("Gemma-3 vision", (4, TEXT_WIDTH))
    assert_matches(model, after)


def test_gemma3_loads_from_bf16_shards_and_gives_tokens_before_the_projector(tmp_path):
    network, processor = gemma3(tokens=16)
    save(tmp_path, network.bfloat16(), processor, max_shard_size="1MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    before, after = gemma3_tokens(network.float(), processor)
    model = convolt.load(tmp_path, "cpu")
    assert_matches(model, before, projector=False)
    assert_matches(model, after)


@pytest.mark.parametrize("tower", ["vision_tower.vision_model.", "model.vision_tower.vision_model."])
def test_gemma3_loads_under_earlier_transformers_names(tower, tmp_path):
    network, processor = gemma3()
    save(tmp_path, network, processor)
    root = tower.partition("vision_tower")[0]
    parts = {
        tower: network.model.vision_tower,
        f"{root}multi_modal_projector.": network.model.multi_modal_projector,
    }
    tensors = {prefix + name: t for prefix, part in parts.items() for name, t in part.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(convolt.load(tmp_path, "cpu"), gemma3_tokens(network, processor)[1])


@pytest.mark.parametrize(("old_names", "tokens"), [(False, 4), (True, 16)])
@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16", "Q8_0"])
def test_mmproj_files_match_transformers(dtype, old_names, tokens, tmp_path):
    network, processor = gemma3(tokens)
    save_mmproj(tmp_path / "mmproj.gguf", network, processor, dtype, old_names)
    assert_matches(convolt.load(tmp_path / "mmproj.gguf", "cpu"), gemma3_tokens(network, processor)[1])


def test_a_quantised_mmproj_runs_on_the_gpu(gpu, tmp_path):
    network, processor = gemma3()
    save_mmproj(tmp_path / "mmproj.gguf", network, processor, "Q8_0")
    assert_matches(convolt.load(tmp_path / "mmproj.gguf", gpu, "f32"), gemma3_tokens(network, processor)[1])


def test_wrong_mmproj_files_are_named(tmp_path):
    path = tmp_path / "mmproj.gguf"
    save_mmproj(path, *gemma3(), projector="idefics3")
    with pytest.raises(convolt.FileError, match="its projector is 'idefics3'"):
        convolt.load(path, "cpu")
    save_mmproj(path, *gemma3())
    path.write_bytes(path.read_bytes().replace(b"v.blk.1.attn_k.bias", b"v.blk.1.attn_x.bias"))
    with pytest.raises(convolt.FileError, match=r"'v\.blk\.1\.attn_k\.bias' is missing"):
        convolt.load(path, "cpu")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"num_attention_heads": 5}, "cannot use num_attention_heads = 5"),
        ("config.json", {"num_hidden_layers": 1}, r"layers\.1.* has no place"),
        ("config.json", {"image_size": 224}, r"position_embedding.* has shape \[64, 288\]"),
        ("config.json", {"hidden_act": "quick_gelu"}, "cannot use hidden_act"),
        ("config.json", {"model_type": "idefics3_vision"}, "cannot use model_type"),
        ("preprocessor_config.json", {"size": {"height": 9, "width": 9}}, "cannot use size"),
        ("preprocessor_config.json", {"do_pan_and_scan": True}, "cannot use do_pan_and_scan"),
    ],
)
def test_unusable_settings_are_named(file, change, message, tmp_path):
    save(tmp_path, *siglip())
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(convolt.FileError, match=message):
        convolt.load(tmp_path, "cpu")


def test_only_config_json_is_needed_beside_the_weights(tmp_path, caplog):
    network, processor = siglip()
    network.save_pretrained(tmp_path)
    assert_matches(convolt.load(tmp_path, "cpu"), last_hidden_state(network, processor))
    assert "no preprocessor_config.json" in caplog.text
    (tmp_path / "config.json").unlink()
    with pytest.raises(convolt.FileError, match=r"needs its config\.json"):
        convolt.load(tmp_path, "cpu")


def test_a_tower_under_another_projector_is_not_taken_for_gemma3(tmp_path):
    file = save(tmp_path, *gemma3()) / "model.safetensors"
    save_file(
        {name.replace("mm_input_projection_", "linear."): t for name, t in load_file(file).items()}, file
    )
    with pytest.raises(convolt.FileError, match="unknown network"):
        convolt.load(tmp_path, "cpu")


def test_what_is_for_audio_is_refused(tmp_path):
    model = convolt.load(save(tmp_path, *siglip()), "cpu")
    with pytest.raises(convolt.UsageError, match="SigLIP takes pictures"):
        model.embed(CAT, short_context=True)
    with pytest.raises(convolt.UsageError, match="SigLIP takes pictures"):
        model.embed((np.zeros(100), 16_000))


@pytest.mark.parametrize(
    ("kind", "size"), [("SiglipImageProcessorPil", 224), ("Gemma3ImageProcessorPil", 896)]
)
@pytest.mark.parametrize(("height", "width"), [(1792, 1792), (14, 512), (451, 301), (1, 1)])
def test_preprocessing_matches_the_models_own(kind, size, height, width, tmp_path):
    checkerboard = np.indices((height, width)).sum(0)[..., None] % 2
    pixels = (checkerboard * np.random.default_rng(0).integers(128, 256, (height, width, 3))).astype(np.uint8)
    processor = getattr(transformers, kind)(size={"height": size, "width": size})
    expected = processor(Image.fromarray(pixels), return_tensors="np").pixel_values
    settings = Settings(tmp_path, json.loads(processor.to_json_string()))
    result = preprocessed(SquarePreprocessor(settings, size, Image.Resampling.NEAREST), pixels)
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.slow
def test_gemma3_4b_gives_4096_tokens_of_1152_and_256_of_2560(tmp_path):
    """With the real widths and picture size, but one thin layer of the 27."""
    tower = {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 1, "image_size": 896}
    network, processor = gemma3(tokens=256, text_width=2560, **tower)
    model = convolt.load(save(tmp_path, network, processor), "cpu")
    before, after = gemma3_tokens(network, processor)
    assert (before.shape, after.shape) == ((4096, 1152), (256, 2560))
    assert_matches(model, before, projector=False)
    assert_matches(model, after)
