"""Naming and fetching models, from a stand-in server through the hub's own client."""

import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import constants, hf_hub_download, hf_hub_url, save_torch_state_dict, scan_cache_dir
from safetensors.numpy import save_file
from support import ROOT, autoencoders
from support.upscalers import COMPACT, nearest_tensors

import convolt
from convolt.models.locating import locate
from convolt.models.weights import Weights

both_servers = pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror"])


def refusal(source):
    with pytest.raises(convolt.FileError) as caught:
        convolt.load(source, "cpu")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def scale_of(source):
    return convolt.load(source, "cpu").upscale(np.zeros((1, 1, 3), np.uint8)).shape[0]


def assert_decodes_as_diffusers(source, tolerance=1e-4):
    latents = autoencoders.latents_for("flux", 1)  # whose groups of 8 only its config.json tells
    expected = autoencoders.decoded("flux", latents)
    np.testing.assert_allclose(convolt.load(source, "cpu").decode(latents), expected, atol=tolerance)


@pytest.fixture
def upscalers(hub):
    """Fills a repository whose files are told apart by their scales."""
    save_file(nearest_tensors(2), hub.folder("some/upscalers") / "x2.safetensors")
    save_file(nearest_tensors(3), hub.folder("some/upscalers") / "x3 (new).sft")
    save_file(nearest_tensors(4), hub.folder("some/upscalers/large") / "x4.safetensors")
    save_file(nearest_tensors(5), hub.folder("some/upscalers@v1") / "x2.safetensors")
    save_file(nearest_tensors(6), hub.folder("spaces/some/upscalers") / "x2.safetensors")


@pytest.mark.parametrize(
    ("source", "scale"),
    [
        ("some/upscalers/x2.safetensors", 2),
        ("some/upscalers/x3 (new).sft", 3),
        ("some/upscalers/large/x4.safetensors", 4),
        ("some/upscalers/large/", 4),
        ("some/upscalers@v1", 5),
        ("hf://some/upscalers@v1/x2.safetensors", 5),
        ("https://huggingface.co/some/upscalers/blob/main/x2.safetensors", 2),
        ("https://huggingface.co/some/upscalers/resolve/main/x3%20(new).sft?download=true", 3),
        (" https://www.huggingface.co/some/upscalers/tree/main/large\n", 4),
        ("huggingface.co/some/upscalers/tree/v1#files", 5),
        ("https://hf.co/spaces/some/upscalers/", 6),
        ("https://huggingface.co/spaces/some/upscalers/blob/main/x2.safetensors", 6),
    ],
)
def test_a_name_or_an_address_picks_one_file_once(hub, upscalers, source, scale):
    assert scale_of(source) == scale
    assert len(hub.downloads()) == 1
    hub.requests.clear()
    assert (scale_of(source), hub.requests) == (scale, [])


@both_servers
def test_the_address_that_the_client_gives_a_file_names_it(hub, upscalers, is_mirror):
    hub.is_mirror = is_mirror
    assert scale_of(hf_hub_url("some/upscalers", "x3 (new).sft")) == 3
    assert not scan_cache_dir(hub.cache / "hub").warnings


def test_several_candidates_are_listed_whatever_is_cached(hub, upscalers):
    assert scale_of("some/upscalers/x2.safetensors") == 2
    for source in "some/upscalers", "some/upscalers/x9.pth":
        assert "large/x4.safetensors, x2.safetensors, x3 (new).sft" in refusal(source)
    assert hub.downloads() == ["x2.safetensors"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("some/other", "neither a folder nor a model"),
        ("some/other/x2.pth", "neither a file nor a model"),
        ("some/upscalers@v9", "has no revision v9"),
        ("some/upscalers/x2.onnx", "has no x2.onnx; it has large/x4"),
        ("some/upscalers/../../x2.pth", "no such file or folder"),
        ("https://huggingface.co/some", "not the address of a model"),
        ("https://huggingface.co/some/upscalers/discussions/3", "not the address of a model"),
        ("http://127.0.0.1/releases/download/x4.pth", "download the file and name that"),
    ],
)
def test_a_wrong_name_is_explained(hub, upscalers, source, message):
    assert message in refusal(source)
    assert not hub.downloads()


def test_a_missing_file_of_a_folder_is_not_sought_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/esrgan").mkdir(parents=True)
    assert "no such file or folder" in refusal("models/esrgan/x4.pth")
    assert not hub.requests


@both_servers
def test_both_files_of_an_ncnn_pair_are_fetched(hub, is_mirror):
    hub.is_mirror = is_mirror
    for suffix in ".param", ".bin":
        shutil.copy(COMPACT[2].with_suffix(suffix), hub.folder("some/ncnn/models") / f"x2{suffix}")
    assert scale_of("some/ncnn/models/x2.param" if is_mirror else "some/ncnn") == 2


def test_a_mirror_may_answer_a_bare_404_for_an_optional_file(hub):
    hub.is_mirror = True
    autoencoders.seeded("flux").save_pretrained(hub.folder("some/vae"))
    assert_decodes_as_diffusers("some/vae")
    hub.requests.clear()
    assert_decodes_as_diffusers("some/vae")
    assert not hub.requests


def test_a_mirror_that_cannot_list_asks_for_the_file(hub, upscalers):
    hub.is_mirror = True
    assert "give some/upscalers/FILE" in refusal("some/upscalers")


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "fp16"},
        {"variant": "ema"},
        {"max_shard_size": "2MB"},
        {"variant": "fp16", "max_shard_size": "2MB"},
        {"safe_serialization": False},
        {"safe_serialization": False, "variant": "fp16"},
        {"safe_serialization": False, "max_shard_size": "2MB"},
    ],
    ids=str,
)
def test_a_pipelines_vae_loads_however_diffusers_saved_it(hub, options):
    pipeline = hub.folder("some/pipeline")
    autoencoders.seeded("flux").save_pretrained(pipeline / "vae", **options)
    (hub.folder("some/pipeline/unet") / "diffusion_pytorch_model.safetensors").touch()
    (pipeline / "whole.ckpt").touch()
    assert ("max_shard_size" in options) == any(pipeline.glob("vae/*-of-*"))
    for source in pipeline, pipeline / "vae", "some/pipeline", max(pipeline.glob("vae/diffusion*")):
        assert_decodes_as_diffusers(source)
    assert all(file.startswith("vae/") for file in hub.downloads())


def test_the_most_exact_variant_is_taken_and_training_state_is_not(tmp_path):
    names = ["model.safetensors", "model.fp16.safetensors", "pytorch_model.bin"]
    for name in *names, "optimizer.pt", "rng_state.pth", "training_args.bin":
        (tmp_path / name).touch()
    for name in names:
        assert locate(tmp_path).name == name
        (tmp_path / name).unlink()


@both_servers
@pytest.mark.parametrize(("first", "fetched"), [("model.vision_tower.weight", 1), ("encoder.weight", 2)])
def test_a_language_models_shards_stay_on_the_hub(hub, is_mirror, first, fetched):
    hub.is_mirror, tensors = is_mirror, {first: torch.randn(100), "text.weight": torch.randn(100)}
    save_torch_state_dict(tensors, hub.folder("some/name"), max_shard_size=400)
    np.testing.assert_array_equal(Weights.read(locate("some/name")).array(first, [100]), tensors[first])
    assert sum("-of-" in name for name in hub.downloads()) == fetched


def test_what_another_program_cached_is_completed(hub):
    autoencoders.seeded("flux").save_pretrained(hub.folder("some/vae"))
    hf_hub_download("some/vae", "diffusion_pytorch_model.safetensors")
    assert_decodes_as_diffusers("some/vae")
    assert hub.downloads() == ["config.json", "diffusion_pytorch_model.safetensors"]


def test_what_another_program_cached_loads_offline(hub, upscalers, monkeypatch, caplog):
    hf_hub_download("some/upscalers", "x2.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert scale_of("some/upscalers/x2.safetensors") == 2
    assert "taking what is cached" in caplog.text


@pytest.mark.parametrize("record", [None, "", "[]", '{"format": 1, "names": {"x2.safetensors": 3}}'])
def test_a_damaged_cache_is_fetched_again(hub, upscalers, record):
    weights = locate("some/upscalers/x2.safetensors")
    if record is None:
        weights.resolve().unlink()
    else:
        next(hub.cache.glob("hub/*/.convolt*")).write_text(record)
    assert scale_of("some/upscalers/x2.safetensors") == 2


def test_a_cached_model_loads_without_the_clients_slow_imports(hub, upscalers):
    locate("some/upscalers/large")
    code = "import sys, convolt; convolt.load('some/upscalers/large', 'cpu'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"huggingface_hub.file_download", "huggingface_hub.hf_api", "tqdm"}.intersection(modules)


@pytest.mark.parametrize(
    ("answer", "message"),
    [((403, "GatedRepo"), "is gated"), ((403, ""), "cannot be fetched"), ((503, ""), "cannot be fetched")],
)
def test_a_hub_that_refuses_is_explained(hub, answer, message):
    hub.refusal = answer
    assert message in refusal("some/name")


def test_an_unreachable_hub_is_one_line(hub):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        command = [sys.executable, "-m", "convolt", "classify", "examples/cat.png", "-b", "cpu"]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Download model.safetensors, config.json, preprocessor_config.json from" in result.stderr
