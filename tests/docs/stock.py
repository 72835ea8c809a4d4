"""A folder that holds every file that the examples name.

Weights are cut down and seeded. A folder or file with a name on the hub stands in for it; other ids come
from the hub.
"""

import json
import shutil

import av
import numpy as np
import onnx
import torch
from PIL import Image
from safetensors.numpy import save_file
from support import ROOT, autoencoders, dense, embedders, uniform
from support.default_models import rrdb_state, save_default
from support.folders import make_photos

from convolt.models import defaults

CASE = "CONV_2D(ne_input=[19,19,8,1],ne_kernel=[3,3,8,16],type_kernel=f16)"


def stock(folder):
    for add in _checkout, _media, _logs, _weights:
        add(folder)


def _checkout(folder):
    for name in "benchmarks", "docs", "examples":
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "twin-library")
        )


def _media(folder):
    make_photos(folder / "photos/dog.png", folder / "photos/2024/cat.jpg", side=24)
    make_photos(folder / "photo.jpg", side=3)  # so that `tune` has few layers with a choice of kernels
    graph = """doubler (float[1, 3, h, w] x) => (float[1, 3, H, W] y) {
        scales = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>()
        y = Resize(x, , scales)
    }"""
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}'), folder / "model.onnx"
    )
    np.save(folder / "input.npy", uniform(1, 3, 32, 32))
    with av.open(folder / "clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 16, width=24, height=16)
        for shade in range(0, 250, 50):
            file.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (24, 16), (shade, 90, 30)))))
        file.mux(stream.encode())
    with av.open(folder / "talk.m4a", "w") as file:
        stream = file.add_stream("aac", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(embedders.siren(1)[None], "fltp", "mono")
        frame.sample_rate = 16_000
        file.mux([*stream.encode(frame), *stream.encode()])


def _logs(folder):
    (folder / "bug-report.txt").write_text(f"Backend 1/2: Vulkan0\n  {CASE}: \x1b[1;31mFAIL\x1b[0m\n")
    for name, time in ("before", 20.0), ("after", 10.0):
        record = {"format": 1, "mode": "perf", "device": "vulkan:0", "case": CASE, "status": "ok"}
        (folder / f"{name}.json").write_text(json.dumps(record | {"time_us": time}))


def _weights(folder):
    for default in set(defaults.DEFAULTS) - {defaults.CLASSIFY}:
        save_default(default, folder)
    torch.save({"params_ema": rrdb_state(folder)}, folder / "RealESRGAN_x4plus.pth")

    embedders.save_mmproj(folder / "mmproj-model-f16.gguf", *embedders.gemma3(), "F16")
    save_file(autoencoders.state_of("wan2.1"), folder / "wan_2.1_vae.safetensors")

    depth = folder / defaults.DEPTH.source
    dense.depth_anything_gguf(depth, folder / "Depth-Anything-V2-Small-F16.gguf", "whcn", np.float16)

    torch.save(dense.small_sam(1024).state_dict(), folder / "mobile_sam.pt")
