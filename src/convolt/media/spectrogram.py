"""Computes log-mel spectrograms, as Whisper takes them."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SAMPLE_RATE = 16_000
HOP = 160  # samples from one frame to the next
FFT_SIZE = 400

_POWER_FLOOR = 1e-10
_DECADES_KEPT = 8  # below the loudest

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels. From there, 27 mels are a factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS = 1000, 15
_LOG_STEP = np.log(6.4) / 27


def log_mel(samples: NDArray[np.float32], bands: int) -> NDArray[np.float32]:
    """Computes a spectrogram of shape `[bands, len(samples) // HOP]`, scaled to about -1 to 1."""
    centred = np.pad(samples, FFT_SIZE // 2, "reflect")
    frames = sliding_window_view(centred, FFT_SIZE)[::HOP][:-1]
    spectrum = np.fft.rfft(frames * np.hanning(FFT_SIZE + 1)[:-1])
    power = spectrum.real**2 + spectrum.imag**2
    decades = np.log10(np.maximum(_mel_filters(bands) @ power.T, _POWER_FLOOR))
    return np.asarray((np.maximum(decades, decades.max() - _DECADES_KEPT) + 4) / 4, np.float32)


def _mel_filters(bands: int) -> NDArray[np.float64]:
    """Makes `[bands, frequencies]` triangular filters of equal area, spaced evenly in mels."""
    highest = _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP
    mels = np.linspace(0, highest, bands + 2)[:, None]
    corners = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    )
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return np.asarray(triangles * 2 / (high - low))
