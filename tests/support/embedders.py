"""Builds small SigLIP, Gemma-3 and Whisper networks with seeded weights, saved by their own libraries."""

import gguf
import numpy as np
import torch
import transformers
from PIL import Image

from support.upscalers import CAT

# Heads of 72 and patches of 14, as in Gemma-3. As there, q8_0 cannot divide the MLP's width into blocks.
TOWER = {
    "hidden_size": 288,
    "num_attention_heads": 4,
    "intermediate_size": 304,
    "num_hidden_layers": 2,
    "patch_size": 14,
    "image_size": 112,
    "layer_norm_eps": 1e-2,  # large enough to show if it is ignored
}
TEXT_WIDTH = 64


def seeded(network):
    """Draws every parameter anew, as fresh norms are identities and a fresh projector is zero."""
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith("weight") else (-0.3, 0.3)))
        else:
            tensor.normal_(0, 1 if "position" in name else tensor[0].numel() ** -0.5)
    return network.eval()


def cat_pixels(processor):
    with Image.open(CAT) as image:
        return processor(image, return_tensors="pt").pixel_values


def gemma3(tokens=4, text_width=TEXT_WIDTH, **changes):
    """Returns a small Gemma-3, with its language model, and its image processor."""
    tower = TOWER | changes | {"vision_use_head": False}
    text = {"hidden_size": text_width, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=tokens)
    processor = transformers.Gemma3ImageProcessorPil(
        size=dict.fromkeys(["height", "width"], tower["image_size"]),
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.5, 0.3, 0.4],
    )
    return seeded(transformers.Gemma3ForConditionalGeneration(config)), processor


@torch.no_grad()
def gemma3_tokens(network, processor):
    """Returns the network's tokens for the cat photo, before and after the projector."""
    before = network.model.vision_tower(cat_pixels(processor)).last_hidden_state
    return before[0], network.model.multi_modal_projector(before)[0]


def save_mmproj(path, network, processor, dtype="F32", old_names=False, projector="gemma3"):
    """Saves a GGUF file as llama.cpp's converter does, and rounds `network` to what the file holds."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(projector)
    writer.add_vision_image_size(TOWER["image_size"])
    writer.add_vision_block_count(TOWER["num_hidden_layers"])
    writer.add_vision_head_count(TOWER["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(TOWER["layer_norm_eps"])
    writer.add_vision_image_mean(processor.image_mean)
    writer.add_vision_image_std(processor.image_std)
    if (pool := network.model.multi_modal_projector.kernel_size) != 4:
        writer.add_vision_projector_scale_factor(pool)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, TOWER["num_hidden_layers"])
    for key, tensor in network.model.state_dict().items():
        if key.startswith("language_model."):
            continue
        key = key.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model.")
        name = names.get_name(key.replace("_weight", ".weight"), (".weight", ".bias"))
        if old_names:
            name = name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")
        kind = "F32" if tensor.ndim == 1 or "embd" in name else dtype
        if kind == "Q8_0" and tensor.shape[-1] % 32:
            kind = "F16"
        kind = gguf.GGMLQuantizationType[kind]
        stored = gguf.quantize(tensor.numpy(), kind)
        tensor.copy_(torch.tensor(gguf.dequantize(stored, kind)))
        writer.add_tensor(name, stored + 1 if "soft_emb_norm" in name else stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def siglip(**changes):
    config = transformers.SiglipVisionConfig(**TOWER | changes)
    size = {"height": config.image_size, "width": config.image_size}
    return seeded(transformers.SiglipVisionModel(config)), transformers.SiglipImageProcessorPil(size=size)


def whisper(kind="WhisperForConditionalGeneration", **changes):
    """Returns a small Whisper that hears one second at a time, and its feature extractor."""
    config = {"d_model": 128, "encoder_attention_heads": 2, "encoder_layers": 2, "encoder_ffn_dim": 128}
    config |= {"decoder_attention_heads": 2, "decoder_layers": 1, "decoder_ffn_dim": 8}
    config |= {"max_source_positions": 50, "vocab_size": 8, "max_target_positions": 8}
    config |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(**config | changes, begin_suppress_tokens=None)
    extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=1)
    return seeded(getattr(transformers, kind)(config)), extractor


def siren(seconds, rate=16_000):
    """Returns the samples of rising notes that swell and fade, over a little noise."""
    time = np.arange(round(seconds * rate)) / rate
    notes = sum(np.sin(2 * np.pi * k * (140 * time + 20 * time**2)) / k for k in range(1, 9))
    noise = np.random.default_rng(0).normal(0, 0.003, time.shape)
    return (0.2 * notes * np.sin(5 * time) ** 2 + noise).astype(np.float32)
