"""Lists the model that each command takes when the user names none."""

from __future__ import annotations

from typing import NamedTuple


class Default(NamedTuple):
    purpose: str
    source: str  # as -m takes it
    licence: str
    files: tuple[str, ...] = ()  # of a source that names a whole repository


_TRANSFORMERS = ("model.safetensors", "config.json", "preprocessor_config.json")

CLASSIFY = Default("classify", "microsoft/resnet-50", "Apache-2.0", _TRANSFORMERS)
UPSCALE = Default("upscale", "Comfy-Org/Real-ESRGAN_repackaged/RealESRGAN_x4plus.safetensors", "BSD-3-Clause")
EMBED_PICTURES = Default("embed, for pictures", "google/siglip-base-patch16-224", "Apache-2.0", _TRANSFORMERS)
EMBED_SOUNDS = Default("embed, for sounds", "openai/whisper-base", "Apache-2.0", _TRANSFORMERS)
DEPTH = Default("depth", "depth-anything/Depth-Anything-V2-Small-hf", "Apache-2.0", _TRANSFORMERS)
SEGMENT = Default("segment", "Acly/MobileSAM-GGUF/MobileSAM-F16.gguf", "Apache-2.0")
MATTE = Default("matte", "ZhengPeng7/BiRefNet_lite", "MIT", ("model.safetensors",))
VAE = Default(
    "vae", "stabilityai/sd-vae-ft-mse", "MIT", ("diffusion_pytorch_model.safetensors", "config.json")
)

DEFAULTS = (CLASSIFY, UPSCALE, EMBED_PICTURES, EMBED_SOUNDS, DEPTH, SEGMENT, MATTE, VAE)
