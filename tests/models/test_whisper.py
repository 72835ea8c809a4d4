import numpy as np
import pytest
import soundfile
import torch
import transformers
from support import nmse
from support.embedders import siren, whisper
from support.upscalers import CAT

import convolt
from convolt.media.spectrogram import log_mel

HUB_ID = "openai/whisper-tiny"
RATE = 16_000
MAX_RELATIVE_ERROR = 1e-4


@torch.no_grad()
def reference(network, extractor, samples, tokens=None):
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    return network.get_encoder()(features[..., : tokens and 2 * tokens]).last_hidden_state[0]


def assert_matches(model, audio, expected, **options):
    assert expected.std(0).mean() > 0.1  # the tokens differ from each other
    assert nmse(model.embed(audio, **options), expected) ** 0.5 < MAX_RELATIVE_ERROR
    assert " 0 fallbacks" in model.explain(audio)


@pytest.fixture(scope="module")
def tiny():
    return (
        transformers.WhisperModel.from_pretrained(HUB_ID),
        transformers.WhisperFeatureExtractor.from_pretrained(HUB_ID),
    )


@pytest.mark.parametrize("seconds", [30, 1])
def test_whisper_tiny_matches_transformers(tiny, seconds, tmp_path):
    soundfile.write(tmp_path / "siren.wav", siren(seconds), RATE, "FLOAT")
    model, expected = convolt.load(HUB_ID, "cpu"), reference(*tiny, siren(seconds))
    assert (model.name, expected.shape) == ("Whisper encoder", (1500, 384))
    assert_matches(model, tmp_path / "siren.wav", expected)


@pytest.mark.slow
def test_whisper_base_matches_transformers():
    name = "openai/whisper-base"
    network = transformers.WhisperModel.from_pretrained(name)
    expected = reference(network, transformers.WhisperFeatureExtractor.from_pretrained(name), siren(5))
    assert_matches(convolt.load(name, "cpu"), (siren(5), RATE), expected)


@pytest.mark.parametrize("seconds", [1, 0.99])
def test_a_short_context_is_the_encoder_with_fewer_positions(device, tiny, seconds):
    network, extractor = tiny
    cut = transformers.WhisperModel.from_pretrained(HUB_ID)
    cut.config.max_source_positions = 50
    cut.encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        network.encoder.embed_positions.weight[:50]
    )
    samples = siren(seconds)
    expected = reference(cut, extractor, samples, tokens=50)
    assert expected.shape == (50, 384)
    assert_matches(convolt.load(HUB_ID, device, "f32"), (samples, RATE), expected, short_context=True)


def test_long_audio_is_encoded_window_by_window(device, tmp_path):
    network, extractor = whisper(num_mel_bins=128)
    network.save_pretrained(tmp_path)
    samples = siren(2.3)
    expected = torch.cat(
        [reference(network, extractor, part) for part in np.split(samples, [RATE, 2 * RATE])]
    )
    assert expected.shape == (150, 128)
    assert_matches(convolt.load(tmp_path, device, "f32"), (samples, RATE), expected)


@pytest.mark.parametrize(("samples", "tokens"), [(1, 1), (321, 2), (RATE, 50), (RATE + 1, 51)])
def test_a_short_context_gives_a_token_for_each_20_ms_begun(samples, tokens, tmp_path):
    whisper()[0].save_pretrained(tmp_path)
    result = convolt.load(tmp_path, "cpu").embed((siren(2)[:samples], RATE), short_context=True)
    assert result.shape == (tokens, 128)


@pytest.mark.parametrize("is_encoder_alone", [False, True])
def test_weights_alone_are_enough(is_encoder_alone, tmp_path):
    network, extractor = whisper("WhisperModel")
    (network.encoder if is_encoder_alone else network).save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    assert_matches(convolt.load(tmp_path, "cpu"), (siren(1), RATE), reference(network, extractor, siren(1)))


def test_another_front_end_is_refused(tmp_path):
    whisper()[0].save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor(hop_length=200).save_pretrained(tmp_path)
    with pytest.raises(convolt.FileError, match="cannot use hop_length = 200"):
        convolt.load(tmp_path, "cpu")


def test_a_picture_is_refused():
    with pytest.raises(convolt.FileError, match="no audio of a known format"):
        convolt.load(HUB_ID, "cpu").embed(CAT)


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("loudness", [0, 1e-3, 1])
def test_the_spectrogram_matches_the_models_own(bands, loudness):
    samples = siren(30) * loudness
    extractor = transformers.WhisperFeatureExtractor(bands)
    expected = extractor(samples, sampling_rate=RATE, return_tensors="np").input_features[0]
    np.testing.assert_allclose(log_mel(samples, bands), expected, atol=1e-4)
