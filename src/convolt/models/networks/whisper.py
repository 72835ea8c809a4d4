"""Whisper's encoder (Radford et al., 2022) as transformers saves it. The decoder is not read."""

from __future__ import annotations

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.media import spectrogram
from convolt.models.model import Model, ModelTarget
from convolt.models.networks.layers import LayerNorm
from convolt.models.networks.transformer import EncoderLayer, LayerNames, LayerSpec, activation_in, count_in
from convolt.models.tasks.embedders import AudioEmbedder
from convolt.models.weights import Settings, Weights

NAME = "Whisper encoder"

_LAYER = LayerNames("self_attn_layer_norm", "final_layer_norm", "fc1", "fc2")
_HEAD_SIZE = 64  # in every published size
_EPS = 1e-5
_FRONT_END = {
    "sampling_rate": spectrogram.SAMPLE_RATE,
    "hop_length": spectrogram.HOP,
    "n_fft": spectrogram.FFT_SIZE,
    "padding_value": 0,
}


def recognises(weights: Weights) -> bool:
    return _encoder_in(weights) is not None


def build(weights: Weights, target: ModelTarget) -> Model:
    config, processor = weights.settings("config.json"), weights.settings("preprocessor_config.json")
    if config.get("model_type", "whisper") != "whisper":
        raise config.unusable("model_type")
    for key, assumed in _FRONT_END.items():
        if processor.get(key, assumed, (int, float)) != assumed:
            raise processor.unusable(key)
    encoder = _encoder_in(weights) or weights
    network = Encoder(encoder, config)
    encoder.require_all_used(NAME)
    return AudioEmbedder(NAME, network, network.bands, network.positions.shape[0], target)


def _encoder_in(weights: Weights) -> Weights | None:
    """Finds the encoder's weights: in a model that generates text, in a bare model, or alone."""
    places = weights["model.encoder"], weights["encoder"], weights
    return next((p for p in places if "conv1.weight" in p and "embed_positions.weight" in p), None)


class Encoder:
    """Turns a spectrogram `[1, bands, frames]` into tokens `[1, frames / 2, width]`."""

    def __init__(self, weights: Weights, config: Settings) -> None:
        width, self.bands, _ = weights.shape("conv1.weight", [None, None, 3])
        self.convs = [
            (
                weights[name].tensor("weight", [width, inputs, 3]),
                weights[name].tensor("bias", [width]),
                stride,
            )
            for name, inputs, stride in (("conv1", self.bands, 1), ("conv2", width, 2))
        ]
        self.positions = weights.tensor("embed_positions.weight", [None, width])
        heads = count_in(config, "encoder_attention_heads", width // _HEAD_SIZE, dividing=width)
        activation = activation_in(config, "activation_function", "gelu")
        spec = LayerSpec(width, heads, activation, _EPS, key_bias=False)
        depth = count_in(config, "encoder_layers", len(weights["layers"].numbered()))
        self.layers = [EncoderLayer(weights["layers", index], _LAYER, spec) for index in range(depth)]
        self.norm = LayerNorm(weights["layer_norm"], width, _EPS)

    def __call__(self, x: Tensor) -> Tensor:
        for weight, bias, stride in self.convs:
            x = ops.gelu(ops.conv1d(x, weight, bias, stride, padding=1))
        x = x.transpose(1, 2) + self.positions[: x.shape[2]]
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)
