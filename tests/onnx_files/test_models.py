"""Published and hand-built ONNX models against onnxruntime, through the library and the commands."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser
from PIL import Image, ImageDraw
from support import nmse, uniform
from support.commands import run_command
from support.oracles import run_oracle
from support.upscalers import cat_eye

import convolt
from convolt.models.locating import locate

MINI_LM = "Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
OCR = {
    "ch_PP-OCRv4_det_infer": (1, 3, 64, 96),
    "ch_PP-OCRv4_rec_infer": (1, 3, 48, 64),
    "ch_ppocr_mobile_v2.0_cls_infer": (2, 3, 48, 64),
}
UPSCALER = """(float[1, 3, h, w] x) => (float[1, 3, H, W] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first)
    b = Relu(a)
    c = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(b, second)
    y = DepthToSpace<blocksize = 2, mode = "CRD">(c)
}"""
UPSCALER_WEIGHTS = {"first": uniform(8, 3, 3, 3) / 4, "second": uniform(12, 8, 3, 3) / 4}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, path="model.onnx", weights=None, **options):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "other": 1]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in (weights or {}).items())
    onnx.save(model, path, **options)
    return path


def expected(path, *arrays):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)})[0]


@pytest.mark.slow(but="cpu|cls")
@pytest.mark.parametrize("name", OCR)
def test_pp_ocr(device, name, caplog):
    if "CONVOLT_ORACLES" not in os.environ:
        pytest.skip("./test installs these models")
    path = Path(os.environ["CONVOLT_ORACLES"], "rapidocr_onnxruntime/models", f"{name}.onnx")
    batch, _, height, width = OCR[name]
    picture = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(picture).text((6, 10), "Cats", "black", font_size=26)
    x = np.tile(np.asarray(picture, np.float32).transpose(2, 0, 1) / 127.5 - 1, (batch, 1, 1, 1))
    assert (theirs := expected(path, x)).max() > 0.5
    assert nmse(convolt.load(path, device, "f32")(x), theirs) < 1e-7
    assert "runs on the CPU" not in caplog.text


@pytest.mark.slow(but="cpu")
def test_mini_lm_with_padding(device, caplog):
    program = convolt.load(MINI_LM, device, "f32")
    for length in 9, 5:
        tokens = np.random.default_rng(0).integers(1000, 20000, (2, length))
        arrays = tokens, (np.arange(length) < [[length], [3]]).astype(np.int64), np.zeros_like(tokens)
        assert nmse(program(*arrays), expected(locate(MINI_LM), *arrays)) < 1e-9
    assert "runs on the CPU" not in caplog.text


def test_an_input_that_decides_a_shape_gets_a_plan_for_each_value_and_is_saved():
    path = saved("(float[n] x, int64[2] to) => (float[a, b] y) { z = Reshape(x, to) y = Softmax(z) }")
    program, x = convolt.load(path, "cpu"), uniform(12)
    for to in [3, 4], [2, -1]:
        assert nmse(program(x, np.array(to)), expected(path, x, np.array(to))) < 1e-12
    program.save("saved.gguf")
    assert Path("saved.gguf").exists()


def test_a_saved_model_needs_no_onnx(device):
    path = saved("(float[n] x) => (float[n] y) { a = Floor(x) b = Less(a, x) y = Where(b, a, x) }")
    convolt.load(path, "cpu").save("saved.gguf", x := uniform(12) * 5)
    assert np.array_equal(convolt.load("saved.gguf", device)(x), expected(path, x))


def test_an_int64_past_32_bits_is_an_error_and_not_a_wrong_number(device):
    program = convolt.load(saved("(int64[n] x) => (int64[n] y) { y = Mul(x, x) }"), device)
    result = program(np.array([46340, -3]))
    assert (result.dtype, result.tolist()) == (np.int64, [46340**2, 9])
    with pytest.raises(convolt.UnsupportedError, match="does not fit"):
        program(np.array([46341, -3]))


def test_every_missing_op_is_listed_with_its_place():
    text = "(float[n] x) => (float[n] y) { a = Det(x) b = other.Magic(a) c = Det(b) y = Relu(c) }"
    with pytest.raises(convolt.UnsupportedError, match=r"lacks: Det in a, c; other\.Magic in b$"):
        convolt.load(saved(text), "cpu")


def test_a_size_that_depends_on_data_is_refused():
    text = "(float[n] x) => (float[m] y) { a = ArgMax(x) y = ConstantOfShape(a) }"
    with pytest.raises(convolt.UnsupportedError, match="sizes that depend on data"):
        convolt.load(saved(text), "cpu")(uniform(100))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [([], r"takes 1 inputs \(x\), not 0"), ([uniform(1, 4, 5, 5)], r"is \[1, 3, h, w\], not \[1, 4, 5, 5\]")],
)
def test_wrong_inputs(arrays, cause):
    with pytest.raises(convolt.UsageError, match=cause):
        convolt.load(saved(UPSCALER, weights=UPSCALER_WEIGHTS), "cpu")(*arrays)


def test_external_weights_load_from_the_models_folder_only():
    Path("inner").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    path, x = saved(UPSCALER, "inner/model.onnx", UPSCALER_WEIGHTS, **options), uniform(1, 3, 5, 6)
    assert nmse(convolt.load("inner", "cpu")(x), expected(path, x)) < 1e-10
    shutil.move("inner/weights.bin", "weights.bin")
    model = onnx.load(path, load_external_data=False)
    for location in "weights.bin", "../weights.bin", str(Path("weights.bin").resolve()):
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        Path(path).write_bytes(model.SerializeToString())
        with pytest.raises(convolt.FileError, match="cannot read the weights"):
            convolt.load(path, "cpu")


def test_a_damaged_or_oversized_file():
    whole = Path(saved(UPSCALER, weights=UPSCALER_WEIGHTS)).read_bytes()
    for content in b"", b"<html>", whole[: len(whole) // 2]:
        Path("bad.onnx").write_bytes(content)
        with pytest.raises(convolt.FileError, match=r"cannot read bad\.onnx"):
            convolt.load("bad.onnx", "cpu")
    os.truncate("bad.onnx", 2**31)
    with pytest.raises(convolt.FileError, match="over the limit"):
        convolt.load("bad.onnx", "cpu")


def test_run(capsys):
    path = saved(UPSCALER, weights=UPSCALER_WEIGHTS)
    np.save("x.npy", x := uniform(1, 3, 5, 6))
    assert run_command(capsys, "run", path, "x.npy", "-o", "y.npy", "-b", "cpu")[:2] == (0, "y.npy\n")
    assert nmse(np.load("y.npy"), expected(path, x)) < 1e-10


def test_upscale_in_tiles_is_within_a_step_of_onnxruntime(capsys):
    path = saved(UPSCALER, weights=UPSCALER_WEIGHTS)
    Image.fromarray(pixels := np.rint(cat_eye(45, 50) * 255).astype(np.uint8)).save("cat.png")
    assert (
        run_command(capsys, "upscale", "cat.png", "-m", path, "--tile", 16, "-o", "big.png", "-b", "cpu")[0]
        == 0
    )
    whole = expected(path, pixels.transpose(2, 0, 1)[None].astype(np.float32) / 255)[0].transpose(1, 2, 0)
    assert whole.std() > 0.1
    assert np.abs(np.asarray(Image.open("big.png")) - whole.clip(0, 1) * 255).max() < 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (UPSCALER.replace("h, w", "64, 64"), "one size only"),
        (UPSCALER.replace("h, w", "20, 20"), "no upscaler for pictures of any size"),
        ("(float[1, 3, h, w] x) => (float[1, 3, 1, 1] y) { y = GlobalMaxPool(x) }", "is no upscaler"),
    ],
)
def test_upscale_refuses_other_networks(capsys, text, cause):
    Image.new("RGB", (8, 8)).save("cat.png")
    code, _, err = run_command(
        capsys, "upscale", "cat.png", "-m", saved(text, weights=UPSCALER_WEIGHTS), "-b", "cpu"
    )
    assert code == 1 and cause in err


EXPORT = """
from spandrel.architectures.SPAN import SPAN
from spandrel.architectures.SwinIR import SwinIR
network = eval(sys.argv[1]).eval()
x = torch.from_numpy(numpy.load("pixels.npy")).permute(2, 0, 1)[None]
numpy.save("expected.npy", network(x)[0].permute(1, 2, 0).clamp(0, 1))
axes = {"x": {2: "height", 3: "width"}}
torch.onnx.export(network, (x,), "model.onnx", dynamo=False, input_names=["x"], dynamic_axes=axes)
"""


@pytest.mark.slow(but="SPAN")
@pytest.mark.parametrize(
    "network",
    [
        "SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2, norm=False)",
        "SwinIR(embed_dim=12, depths=[2], num_heads=[2], window_size=8, upscale=2, upsampler='pixelshuffle')",
    ],
    ids=["SPAN", "SwinIR"],
)
def test_an_exported_upscaler_is_within_a_step_of_spandrel(network, tmp_path, capsys):
    Image.fromarray(pixels := np.rint(cat_eye(40, 48) * 255).astype(np.uint8)).save("cat.png")
    np.save("pixels.npy", pixels.astype(np.float32) / 255)
    run_oracle(EXPORT, tmp_path, network)
    assert run_command(capsys, "upscale", "cat.png", "-m", "model.onnx", "-o", "big.png", "-b", "cpu")[0] == 0
    whole = np.load("expected.npy") * 255
    assert whole.std() > 3 and np.abs(np.asarray(Image.open("big.png")) - whole).max() < 1
