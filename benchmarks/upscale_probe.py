"""Times one contender as it enlarges a picture from array to array, with each of some networks.

It prints a line of JSON for each network, and saves the result beside the weights. The contender `convolt`
uses only the public interface, so that it runs on the release too.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

Enlarge = Callable[[np.ndarray], np.ndarray]

_NCNN_TILE, _NCNN_MARGIN = 640, 20  # a whole picture's activations would pass the limit on one buffer


def with_convolt(stem: Path, device: str) -> Enlarge:
    import convolt

    return convolt.load(stem.with_suffix(".safetensors"), device, "f32" if device == "cpu" else "f16").upscale


def with_torch(stem: Path, device: str) -> Enlarge:
    """Does as a plain script does: eager, untiled and at f16, with pixels converted on the device."""
    import torch
    from safetensors.torch import load_file

    from convolt.harness.networks.references.upscalers import Compact, RRDBNet

    weights = load_file(stem.with_suffix(".safetensors"))
    depth = 1 + max(int(name.split(".")[1]) for name in weights if name.startswith("body."))
    network = RRDBNet(depth) if "conv_first.weight" in weights else Compact(depth // 2 - 1)
    network.load_state_dict(weights)
    place, dtype = ("cpu", torch.float32) if device == "cpu" else ("cuda", torch.float16)
    network.to(place, dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def enlarge(pixels: np.ndarray) -> np.ndarray:
        result = network(torch.from_numpy(pixels).to(place).to(dtype) / 255)
        return (result.float().clamp(0, 1) * 255).round().byte().contiguous().cpu().numpy()

    return enlarge


def with_ncnn(stem: Path, device: str) -> Enlarge:
    """Uses the wheel's default options, and its own conversions of pixels."""
    import ncnn

    net = ncnn.Net()
    net.opt.use_vulkan_compute = device != "cpu"
    if device != "cpu" and not ncnn.get_gpu_count():
        raise SystemExit("ncnn finds no Vulkan device")
    if net.load_param(str(stem.with_suffix(".param"))) or net.load_model(str(stem.with_suffix(".bin"))):
        raise SystemExit("ncnn cannot load the network")

    def enlarged(window: np.ndarray) -> np.ndarray:
        given = ncnn.Mat.from_pixels(window, ncnn.Mat.PixelType.PIXEL_RGB, window.shape[1], len(window))
        given.substract_mean_normalize([], [1 / 255] * 3)
        with net.create_extractor() as extractor:
            extractor.input("data", given)
            status, result = extractor.extract("output")
        if status:
            raise SystemExit(f"ncnn failed with status {status}")
        result.substract_mean_normalize([-0.5 / 255] * 3, [255.0] * 3)
        planes = np.asarray(result)
        return planes.clip(0, 255, out=planes).astype(np.uint8).transpose(1, 2, 0)

    def enlarge(pixels: np.ndarray) -> np.ndarray:
        whole = np.empty((4 * pixels.shape[0], 4 * pixels.shape[1], 3), np.uint8)
        for top in range(0, pixels.shape[0], _NCNN_TILE):
            for left in range(0, pixels.shape[1], _NCNN_TILE):
                y, x, reach = (
                    max(top - _NCNN_MARGIN, 0),
                    max(left - _NCNN_MARGIN, 0),
                    _NCNN_TILE + _NCNN_MARGIN,
                )
                piece = enlarged(np.ascontiguousarray(pixels[y : top + reach, x : left + reach]))
                kept = whole[4 * top :, 4 * left :][: 4 * _NCNN_TILE, : 4 * _NCNN_TILE]
                kept[:] = piece[4 * (top - y) :, 4 * (left - x) :][: kept.shape[0], : kept.shape[1]]
        return whole

    return enlarge


CONTENDERS = {"convolt": with_convolt, "torch": with_torch, "ncnn": with_ncnn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("device")
    parser.add_argument("picture", type=Path)
    parser.add_argument("stems", type=Path, nargs="+", metavar="STEM", help="a network's files, less suffix")
    parser.add_argument("--label", required=True, help="goes into the names of the saved results")
    parser.add_argument("--seconds", type=float, default=1, help="to spend on a network after its first run")
    parser.add_argument("--untiled", action="store_true", help="also save convolt's result for one tile")
    options = parser.parse_args()
    pixels = np.array(Image.open(options.picture))
    for stem in options.stems:
        enlarge, times = CONTENDERS[options.contender](stem, options.device), []
        while len(times) < 2 or sum(times[1:]) < options.seconds:
            start = time.perf_counter()
            result = enlarge(pixels)
            times.append(time.perf_counter() - start)
        np.save(f"{stem}-{options.label}.npy", result)
        if options.untiled:
            np.save(f"{stem}-untiled.npy", enlarge(pixels, tile=max(pixels.shape)))
        figures = {"time_us": 1e6 * statistics.median(times[1:]), "first_us": 1e6 * times[0]}
        print(json.dumps({"network": stem.name, **figures, "runs": len(times) - 1}), flush=True)
    os._exit(0)  # ncnn's wheel can crash while it frees its device


if __name__ == "__main__":
    main()
