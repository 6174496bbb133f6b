"""Mel filterbanks in NumPy. Whisper's log-mel features, which also run on a GPU, are the `LogMel` kernel."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplexrt.utils.arrays import CLOCK_RATE_HZ, Array, Floats

KALDI_FRAME_SAMPLES = 400
KALDI_HOP_SAMPLES = 160
KALDI_FFT_SAMPLES = 512
KALDI_PRE_EMPHASIS = 0.97
KALDI_MIN_HZ = 20
HAMMING_WINDOW = np.hamming(KALDI_FRAME_SAMPLES)


def compute_kaldi_fbank(samples: Floats, mel_bins: int, window: Array = HAMMING_WINDOW) -> Array:
    """Return Kaldi's log filterbank energies without dither, as [frames, mel_bins]."""
    padded = np.pad(samples, (0, max(KALDI_FRAME_SAMPLES - len(samples), 0))) * np.float32(32768)
    frames = sliding_window_view(padded, KALDI_FRAME_SAMPLES)[::KALDI_HOP_SAMPLES]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames -= KALDI_PRE_EMPHASIS * np.hstack([frames[:, :1], frames[:, :-1]])
    powers = np.abs(np.fft.rfft(frames * window, KALDI_FFT_SAMPLES)) ** 2
    # The @ operator would wake the BLAS threads, which then spin while the encoder runs.
    energies = np.einsum("tf,mf->tm", powers, _build_kaldi_filters(mel_bins))
    log_energies: Array = np.log(np.maximum(energies, np.finfo(np.float32).eps))
    return log_energies


def build_slaney_filters(mel_bins: int, fft_samples: int, rate_hz: int) -> Array:
    """Return unit-area filters on Slaney's mel scale from 0 to 8 kHz, as [mel_bins, FFT bins]."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), mel_bins + 2)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    filters = _build_triangular_filters(np.fft.rfftfreq(fft_samples, 1 / rate_hz), edges_hz)
    normalized: Array = filters * 2 / (edges_hz[2:] - edges_hz[:-2])[:, None]
    return normalized


@cache
def _build_kaldi_filters(mel_bins: int) -> Array:
    mels = np.log1p(np.fft.rfftfreq(KALDI_FFT_SAMPLES, 1 / CLOCK_RATE_HZ) / 700)
    return _build_triangular_filters(mels, np.linspace(np.log1p(KALDI_MIN_HZ / 700), mels[-1], mel_bins + 2))


def _build_triangular_filters(bin_centers: Array, edges: Array) -> Array:
    return np.array([np.interp(bin_centers, corners, [0, 1, 0]) for corners in sliding_window_view(edges, 3)])
