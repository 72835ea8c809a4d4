"""Converts whisper-tiny and SmolVLM from the hub for whisper.cpp and llama.cpp, and keeps the results."""

import hashlib
import json
import re
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support import ROOT

WHISPER, SMOLVLM = "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"

_CACHE = ROOT / ".tools" / "ggml-models" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]

# From the hub's names to those of OpenAI's checkpoint.
_WHISPER_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
}


def converted(write):
    """The file that `write` makes, from an earlier run if this module has not changed since."""
    path = _CACHE / write.__name__.removeprefix("write_")
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        write(path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return path


def _download(model, name):
    try:
        return Path(hf_hub_download(model, name))
    except OSError as error:
        pytest.skip(f"cannot download {model}: {error}")


def _json(model, name):
    return json.loads(_download(model, name).read_text("utf-8"))


def _tensors(model):
    for name, tensor in load_file(_download(model, "model.safetensors")).items():
        yield name, tensor.float().numpy()


def _integers(*values):
    return struct.pack(f"<{len(values)}i", *values)


def _token_bytes(token):
    """Undoes GPT-2's spelling, in which bytes that do not print are the characters from 256 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    return bytes(code if code < 256 else unprintable[code - 256] for code in map(ord, token))


def write_whisper(path):
    """At f16, as ggml's CPU backend aborts on this model's convolutions at f32."""
    from transformers import WhisperFeatureExtractor

    config, vocabulary = _json(WHISPER, "config.json"), _json(WHISPER, "vocab.json")
    filters = WhisperFeatureExtractor().mel_filters.T.astype("<f4")
    with path.open("wb") as file:
        file.write(_integers(0x67676D6C, config["vocab_size"]))
        for side, half in ("source", "encoder"), ("target", "decoder"):
            sizes = f"max_{side}_positions", "d_model", f"{half}_attention_heads", f"{half}_layers"
            file.write(_integers(*map(config.get, sizes)))
        file.write(_integers(config["num_mel_bins"], 1, *filters.shape) + filters.tobytes())
        file.write(_integers(len(vocabulary)))
        for token in map(_token_bytes, sorted(vocabulary, key=vocabulary.get)):
            file.write(_integers(len(token)) + token)
        for name, array in _tensors(WHISPER):
            for pattern, replacement in _WHISPER_NAMES.items():
                name = re.sub(pattern, replacement, name)
            array = array[:, None] if re.search(r"conv\d.bias", name) else array
            is_half = array.ndim > 1 and name.endswith(".weight")
            file.write(_integers(array.ndim, len(name), is_half, *array.shape[::-1]) + name.encode())
            file.write(array.astype("<f2" if is_half else "<f4").tobytes())


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_smolvlm_text(path):
    config, tokenizer = _json(SMOLVLM, "config.json")["text_config"], _json(SMOLVLM, "tokenizer.json")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids["<|im_start|>"])
    writer.add_eos_token_id(ids["<end_of_utterance>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_json(SMOLVLM, "chat_template.json")["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in _tensors(SMOLVLM):
        if "vision_model" in name or "connector" in name:
            continue
        if "q_proj" in name or "k_proj" in name:  # ggml rotates neighbours, where the hub's rotates halves
            halves = array.reshape(-1, 2, config["head_dim"] // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name.replace("text_model.", ""), (".weight",)), array)
    _finish(writer)


def write_smolvlm_tower(path):
    config, preprocessor = _json(SMOLVLM, "config.json"), _json(SMOLVLM, "preprocessor_config.json")
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["image_size"])  # for the fewest tiles
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(preprocessor["image_mean"])
    writer.add_vision_image_std(preprocessor["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, array in _tensors(SMOLVLM):
        if "vision_model" in name or "connector" in name:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(array))
    _finish(writer)
