from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import nmse
from support.dense import sam_gguf, small_sam
from support.upscalers import CAT
from transformers import SamImageProcessorPil, SamProcessor

import convolt
from convolt.media.reading import as_picture
from convolt.models.networks import mobile_sam
from convolt.models.tasks.segmenter import Mark, make_prompt

SMALL = 128  # in place of 1024, which no file states
PHOTO = np.asarray(Image.open(CAT).convert("RGB"))
POINT = {"points": [(200, 150)]}


def sam_processor(size):
    square = {"height": size, "width": size}
    return SamProcessor(SamImageProcessorPil(size={"longest_edge": size}, pad_size=square))


@torch.no_grad()
def reference(network, pixels, points=(), exclude=(), box=None):
    """kornia's network inside transformers' processor: the mask's logits, then the raw outputs."""
    processor, marked = sam_processor(network.image_encoder.img_size), [*points, *exclude]
    given = {"input_points": [[list(map(list, marked))]]} if marked else {}
    given |= {"input_boxes": [[list(box)]]} if box else {}
    inputs = processor(Image.fromarray(pixels), return_tensors="pt", **given)
    labels = torch.tensor([[1] * len(points) + [0] * len(exclude)])
    sparse, dense = network.prompt_encoder(
        (inputs["input_points"][0].float(), labels) if marked else None,
        inputs["input_boxes"][0].float() if box else None,
        None,
    )
    embedding, positions = (
        network.image_encoder(inputs["pixel_values"]),
        network.prompt_encoder.get_dense_pe(),
    )
    masks, scores = network.mask_decoder.predict_masks(embedding, positions, sparse, dense)
    best = 1 + scores[0, 1:].argmax() if len(marked) == 1 and not box else 0
    sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
    logits = processor.post_process_masks([masks], *sizes, binarize=False)[0][0, best].numpy()
    assert 0.02 < (logits > 0).mean() < 0.98
    return logits, masks[0].permute(1, 2, 0).numpy(), scores[0].numpy()


def check(model, network, pixels, prompt, limit=1e-4):
    logits, *expected = reference(network, pixels, **prompt)
    with mock.patch.object(model, "decoder", wraps=model.decoder) as decoder:
        mask = model.segment(pixels, **prompt)
    for result, raw in zip(model.decoder(*decoder.call_args.args), expected, strict=True):
        assert nmse(result, raw) ** 0.5 < limit
    assert (mask.shape, mask.dtype) == (pixels.shape[:2], bool)
    is_clear = np.abs(logits) > 10 * limit * logits.std()
    np.testing.assert_array_equal(mask[is_clear], logits[is_clear] > 0)


@pytest.fixture
def network(monkeypatch, tmp_path):
    monkeypatch.setattr(mobile_sam, "IMAGE_SIZE", SMALL)
    network = small_sam(SMALL)
    torch.save(network.state_dict(), tmp_path / "sam.pt")
    return network


@pytest.fixture
def model(network, tmp_path):
    return convolt.load(tmp_path / "sam.pt", "cpu")


def test_a_point_matches_kornia(device, network, tmp_path):
    model = convolt.load(tmp_path / "sam.pt", device, "f32")
    check(model, network, PHOTO, POINT)
    assert model.explain(PHOTO).count(" 0 fallbacks") == 2


@pytest.mark.parametrize(
    "prompt",
    [
        {"points": [(20, 30), (400.5, 290)]},
        {"points": [(20, 30)], "exclude": [(100, 200)]},
        {"box": (-5, 40, 300, 250)},
        {"points": [(90, 90)], "exclude": [(10, 10), (0, 299)], "box": (50, 40, 300, 250)},
    ],
    ids=str,
)
def test_other_prompts_match_kornia(prompt, model, network):
    check(model, network, PHOTO, prompt)


def test_an_upright_picture_at_the_true_size_matches_kornia(tmp_path):
    network, pixels = small_sam(1024), np.asarray(Image.fromarray(PHOTO).resize((720, 1280)))
    torch.save(network.state_dict(), tmp_path / "sam.pt")
    model = convolt.load(tmp_path / "sam.pt", "cpu")
    check(model, network, pixels, {"points": [(700, 60)]})

    prompt = make_prompt(as_picture(pixels), 1024, [(700, 60)], None, None)
    assert (prompt.points.tolist(), prompt.marks) == ([[560, 48]], [Mark.INSIDE])
    square = model._network_input(pixels)
    assert square[..., 575].all()
    assert not square[..., 576:].any()


@pytest.mark.parametrize(("layout", "dtype"), [("whcn", "float32"), ("cwhn", "float32"), ("whcn", "float16")])
def test_gguf_files_match_kornia(layout, dtype, network, tmp_path):
    model = convolt.load(sam_gguf(network, tmp_path / "sam.gguf", layout, dtype), "cpu")
    check(model, network, PHOTO, POINT, 1e-4 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize(("height", "width"), [(1792, 1792), (14, 512), (1, 1)])
def test_preprocessing_matches_the_models_own(height, width, model):
    checkerboard = np.indices((height, width)).sum(0)[..., None] % 2
    pixels = (checkerboard * np.random.default_rng(0).integers(128, 256, (height, width, 3))).astype(np.uint8)
    expected = sam_processor(SMALL)(Image.fromarray(pixels), return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(model._network_input(pixels), expected, atol=1e-6)


def test_a_picture_is_encoded_once_until_it_changes(model, network):
    pixels = PHOTO.copy()
    with mock.patch.object(model, "_program", wraps=model._program) as encoder:
        model.segment(pixels, box=(0, 0, 90, 90))
        check(model, network, pixels.copy(), POINT)
        assert encoder.call_count == 1
        assert isinstance(model._last.embedding, convolt.DeviceArray)
        pixels[:150] = 0
        check(model, network, pixels, POINT)
        assert encoder.call_count == 2


def test_a_hairline_picture_gets_a_mask(model):
    assert model.segment(np.zeros((1, 900), np.uint8), points=(3, 0)).shape == (1, 900)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "needs a point"),
        ({"exclude": [(1, 1)]}, "needs a point"),
        ({"points": [(1, 2, 3)]}, "points is a list of"),
        ({"points": "here"}, "points is a list of"),
        ({"points": [(1, 1)], "exclude": [(1, np.nan)]}, "exclude is a list of"),
        ({"points": [(5, 400)]}, "the point 5,400 is outside the 451×300 picture"),
        ({"box": (50, 50, 20, 80)}, "left, top, right and bottom"),
        ({"box": (500, 0, 600, 80)}, "the box 500,0,600,80 is outside"),
    ],
)
def test_wrong_prompts_are_explained(prompt, message, model):
    with pytest.raises(convolt.UsageError, match=message):
        model.segment(PHOTO, **prompt)


def test_a_missing_tensor_is_named(network, tmp_path):
    tensors = network.state_dict()
    del tensors["mask_decoder.iou_token.weight"]
    torch.save(tensors, tmp_path / "short.pt")
    with pytest.raises(convolt.FileError, match=r"'mask_decoder\.iou_token\.weight' is missing"):
        convolt.load(tmp_path / "short.pt", "cpu")
