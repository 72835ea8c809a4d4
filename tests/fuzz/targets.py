"""For each parser: valid small files, how to damage them, and how the product uses them."""

import io
import json
import math
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import soundfile
import tifffile
import torch
from fuzz import mutations
from fuzz.mutations import of_bytes, of_json, of_words
from huggingface_hub import save_torch_state_dict
from PIL import Image
from safetensors.numpy import save_file
from support import autoencoders, dense, embedders, uniform
from support.saved import FIXTURES
from support.upscalers import CAT, nearest_tensors, seeded_rrdb
from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetForImageClassification

import convolt
from convolt.formats.gguf_writer import write_gguf
from convolt.formats.weight_files import read_checkpoint
from convolt.graph.host_array import host_array
from convolt.graph.trace import TensorType
from convolt.harness.ggml_cases.compare import compare_runs, read_run
from convolt.harness.ggml_cases.grammar import parse
from convolt.harness.ggml_cases.kinds import KINDS
from convolt.harness.ggml_cases.selection import select_cases
from convolt.media.arrays import read_array
from convolt.media.audio import as_samples
from convolt.media.clip_files import save_pictures
from convolt.media.frames import as_frames
from convolt.media.picture import Picture
from convolt.media.reading import read_picture
from convolt.media.writing import write_picture
from convolt.runtime.program_file import checksum, read_program

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


class Sample(NamedTuple):
    path: Path
    damages: Sequence[Callable]
    use: Callable[[Path], object]


def read_weights(path):
    for tensor in read_checkpoint(path).tensors.values():
        values = tensor.read()
        assert (
            values.dequantize() if isinstance(values, convolt.Quantized) else values
        ).shape == tensor.shape


def upscale(path):
    convolt.load(path, "cpu").upscale(PIXELS[:2, :2])


def gguf_files(folder):
    writer = gguf.GGUFWriter(path := folder / "a.gguf", "test")
    writer.add_custom_alignment(32)
    writer.add_array("words", ["x", "y"])
    writer.add_array("nest", [[1], [2]])
    writer.add_float32("number", 0.5)
    writer.add_tensor("plain", uniform(2, 3))
    for kind in gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.BF16:
        writer.add_tensor(kind.name, gguf.quantize(uniform(1, 32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield Sample(path, [of_bytes], read_weights)


def safetensors_files(folder):
    save_file(nearest_tensors(2), path := folder / "a.safetensors", {"format": "pt"})
    for use in read_weights, upscale:
        yield Sample(path, [of_bytes, mutations.of_safetensors_header], use)


def pytorch_files(folder):
    base = torch.ones(3, 4)
    tensors = {"a": base, "view": base[1:].T, "b": torch.nn.Parameter(base.bfloat16())}
    state = {"state_dict": torch.nn.Linear(2, 2).state_dict() | tensors, "step": 3, "tags": {("x", 1.5)}}
    for protocol in 2, 5:
        torch.save(state, path := folder / f"zip{protocol}.pth", pickle_protocol=protocol)
        yield Sample(path, [of_bytes, mutations.of_zipped_pickle], read_weights)
    torch.save(state, path := folder / "legacy.pt", _use_new_zipfile_serialization=False)
    yield Sample(path, [of_bytes], read_weights)


def ncnn_files(folder):
    param = seeded_rrdb(folder / "a.param", blocks=0, upsamplers=1, features=2)
    yield Sample(param, [of_bytes, of_words, of_words], upscale)
    yield Sample(param.with_suffix(".bin"), [of_bytes], upscale)
    yield Sample(seeded_rrdb(folder / "b.param", upsamplers=2, unshuffle=2, features=2), [of_words], upscale)


def shard_indexes(folder):
    save_torch_state_dict({name: torch.ones(100) for name in "abc"}, folder, max_shard_size=400)
    yield Sample(folder / "model.safetensors.index.json", [of_bytes, of_json, of_words], read_weights)


def saved_programs(folder):
    file = convolt.read_gguf(FIXTURES / "version-1.gguf")
    tensors = {name: host_array(tensor) for name, tensor in file.tensors.items()}

    def of_graph(_, random):
        text = of_json(file.metadata["convolt.graphs"], random).decode()
        keys = {"convolt.graphs": text, "convolt.crc32": checksum(text, tensors)}
        write_gguf(result := io.BytesIO(), file.metadata | keys, tensors)
        return result.getvalue()

    yield Sample(
        shutil.copy(FIXTURES / "version-1.gguf", folder / "a.gguf"), [of_bytes, *[of_graph] * 4], run
    )


def run(path):
    """Unless it is a valid program that is large, as one may be."""
    program, (variant, *_) = convolt.load(path, "cpu"), read_program(path).variants
    nodes = [*variant.graph.inputs, *variant.graph.nodes()]
    if all(math.prod(size or 1 for size in node.shape) < 10_000 for node in nodes):
        program(*(_zeros(item) if isinstance(item, TensorType) else item for item in variant.signature))


def _zeros(like):
    return np.zeros(like.shape, like.dtype.numpy or np.float32)


def model_configs(folder):
    torch.manual_seed(0)
    resnet = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], num_labels=3)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}
    saved = {
        "resnet": (
            ResNetForImageClassification(resnet),
            ConvNextImageProcessorPil(size={"shortest_edge": 32}),
        ),
        "siglip": embedders.siglip(**tower),
        "gemma3": embedders.gemma3(),
        "whisper": embedders.whisper(d_model=8, encoder_layers=1),
        "vae": (autoencoders.seeded("sd"),),
    }
    for name, parts in saved.items():
        for part in parts:
            part.save_pretrained(folder / name)
    dense.save_depth_anything(folder / "depth")
    uses = {
        "resnet": lambda model: model.classify(PIXELS),
        "siglip": lambda model: model.embed(PIXELS),
        "gemma3": lambda model: model.embed(PIXELS),
        "whisper": lambda model: model.embed((embedders.siren(0.1), 16_000)),
        "vae": lambda model: model.encode(PIXELS),
        "depth": lambda model: model.depth(PIXELS),
    }
    for name, use in uses.items():
        for path in (folder / name / "config.json", folder / name / "preprocessor_config.json"):
            if path.exists():
                yield Sample(path, [of_bytes, *[of_json] * 7], partial(_use_model, use))


def _use_model(use, path):
    use(convolt.load(path.parent, "cpu"))


def _some_cases():
    return [case for kind in KINDS for case in list(kind.sweep())[-1:]]


def case_strings(folder):
    def use(path):
        case = parse(path.read_text("utf-8", "replace"))
        assert parse(str(case)) == case

    for index, case in enumerate(_some_cases()):
        (path := folder / f"{index}.txt").write_text(str(case))
        yield Sample(path, [of_bytes, of_words, of_words], use)


def _log():
    lines = [f"  {case}:  8191 runs - 12.50 us/run - \x1b[1;34m1 GB/s\x1b[0m" for case in _some_cases()[::5]]
    return "\n".join(["Backend 1/2: Vulkan0", *lines, "   spread 1.5%", "  ADD(ne=[1,1]): not supported"])


def case_lists(folder):
    for encoding, damages in ("utf-8", [of_bytes, of_words]), ("utf-16", [of_bytes]):
        (path := folder / f"{encoding}.log").write_text(_log(), encoding)
        yield Sample(path, damages, lambda path: select_cases(None, None, path, False))


def perf_runs(folder):
    def compare(before, path):
        for runs in (before, read_run(path)), (read_run(path), before):
            assert all(line.isprintable() for line in compare_runs(*runs, 0.05).lines)
        assert all(line.isprintable() for line in compare_runs(read_run(path), read_run(path), 0.05).lines)

    record = {"format": 1, "mode": "perf", "status": "ok", "time_us": 2.5, "spread_us": 0.1}
    records = "\n".join(json.dumps(record | {"case": str(case)}) for case in _some_cases()[:2] * 2)
    for name, text, damage in ("a.log", _log(), of_words), ("a.jsonl", records, mutations.of_json_lines):
        (path := folder / name).write_text(text)
        yield Sample(path, [of_bytes, of_words, damage], partial(compare, read_run(path)))


def look_at(path):
    picture = read_picture(path)
    assert picture.in_srgb().over_white().colour.shape == (picture.height, picture.width, 3)


def pictures(folder):
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6  # turned
    for suffix in ".png", ".jpg", ".webp", ".avif", ".bmp", ".gif", ".jp2", ".ppm":
        image.save(folder / f"plain{suffix}", exif=exif)
    image.convert("CMYK").save(folder / "cmyk.jpg")
    image.convert("P").save(folder / "palette.png", transparency=3)
    Image.fromarray(PIXELS[..., 0].astype(np.uint16)).save(folder / "keyed.png", transparency=3)
    deep = PIXELS.astype(np.uint16) * 257
    write_picture(Picture(deep, deep[..., :1], read_picture(CAT).profile), folder / "deep.png")
    write_picture(Picture(deep[..., :1], deep[..., :1]), folder / "grey.png")
    for path in sorted(folder.iterdir()):
        yield Sample(path, [of_bytes, *[mutations.of_png_chunk] * 3 * (path.suffix == ".png")], look_at)


def tiffs(folder):
    deep, turned = PIXELS.astype(np.uint16) * 257, [(274, "H", 1, 6)]
    planes = {"data": deep.transpose(2, 0, 1), "photometric": "rgb", "planarconfig": "separate"}
    kinds = [
        {"data": PIXELS, "compression": "lzw"},
        {"data": deep, "byteorder": ">", "extratags": turned},
        {"data": deep[..., :2], "photometric": "minisblack", "extrasamples": [2], "planarconfig": "contig"},
        {"data": deep[..., 0].astype(np.float32) / 65535},
        planes | {"extratags": turned, "rowsperstrip": 4},
        planes | {"compression": "zlib", "tile": (16, 16), "predictor": True},
    ]
    for index, options in enumerate(kinds):
        tifffile.imwrite(path := folder / f"{index}.tif", **options, metadata=None)
        yield Sample(path, [of_bytes, mutations.of_tiff_tag], look_at)


def clips(folder):
    frames = [PIXELS, PIXELS[::-1], 255 - PIXELS]
    first, *rest = map(Image.fromarray, frames)
    for suffix in ".gif", ".png", ".webp":
        first.save(folder / f"a{suffix}", save_all=True, append_images=rest)
    for suffix in ".mp4", ".mkv", ".webm":
        save_pictures(map(Picture, frames), folder / f"a{suffix}", 10)
    for path in sorted(folder.iterdir()):
        damages = [of_bytes, *[mutations.of_png_chunk] * (path.suffix == ".png")]
        yield Sample(path, damages, lambda path: sum(1 for _ in as_frames(path)))


def sounds(folder):
    for suffix in ".wav", ".flac", ".ogg", ".mp3", ".aiff":
        soundfile.write(path := folder / f"a{suffix}", uniform(2000, 2) / 2, 22_050)
        yield Sample(path, [of_bytes], lambda path: as_samples(path, 16_000))


def npy_files(folder):
    def of_header(data, random):
        header = of_words(data[10:128], random)[: 2**16 - 1]
        return data[:8] + len(header).to_bytes(2, "little") + header + data[128:]

    np.save(path := folder / "a.npy", PIXELS[None])
    for use in read_array, lambda path: list(as_frames(path)):
        yield Sample(path, [of_bytes, of_header], use)


TARGETS = [
    case_lists,
    case_strings,
    clips,
    gguf_files,
    model_configs,
    ncnn_files,
    npy_files,
    perf_runs,
    pictures,
    pytorch_files,
    safetensors_files,
    saved_programs,
    shard_indexes,
    sounds,
    tiffs,
]
