import sys
import threading

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_inputs import make_noise, seeds
from numpy.testing import assert_allclose, assert_array_equal

from duplexrt._kernels import LogMel

# Features span about 2, and float32 rounding shows most in bins 80 dB below the peak.
TOLERANCE = 2e-4


def build_mel_filters(mel_bins):
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, mel_bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    frequencies_hz = np.fft.rfftfreq(400, 1 / 16_000)
    triangles = [np.interp(frequencies_hz, edges[mel : mel + 3], [0, 1, 0]) for mel in range(mel_bins)]
    return np.array(triangles) * 2 / (edges[2:] - edges[:-2])[:, None]


def compute_reference(samples, mel_bins):
    padded = np.pad(samples.astype(np.float64), 200, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    log_power = np.log10(np.maximum(build_mel_filters(mel_bins) @ power.T, 1e-10))
    return (np.maximum(log_power, log_power.max() - 8) + 4) / 4


@given(seeds, st.integers(201, 4000), st.integers(1, 200), st.sampled_from([1, 1e-3, 1e-5]))
@example(0, 201, 80, 1)
@example(0, 8 * 160, 128, 1)
@example(0, 9 * 160, 200, 1)
def test_log_mel_matches_numpy_reference(seed, count, mel_bins, gain):
    samples = make_noise(seed, count) * gain
    features = LogMel(mel_bins).compute(samples)
    assert (features.shape, features.dtype) == ((mel_bins, count // 160), np.float32)
    assert_allclose(features, compute_reference(samples, mel_bins), atol=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("mel_bins", [80, 128])
def test_log_mel_matches_whisper_feature_extractor(mel_bins):
    from transformers import WhisperFeatureExtractor  # slow to import, so not at collection

    # A chirp covers every bin, and the silence after it reaches the 80 dB floor.
    times_s = np.arange(16_000) / 16_000
    samples = np.pad(0.5 * np.sin(np.pi * 8000 * times_s**2) + 0.01 * make_noise(0, 16_000), (0, 4000))
    extractor = WhisperFeatureExtractor(feature_size=mel_bins)
    expected = extractor(samples, sampling_rate=16_000, padding="longest", return_tensors="np")
    assert_allclose(LogMel(mel_bins).compute(samples), expected.input_features[0], atol=TOLERANCE)


def test_log_mel_of_silence_equals_minimum_value():
    assert_array_equal(LogMel(80).compute(np.zeros(1600)), np.full((80, 10), -1.5))


def is_gil_released_by(call):
    """Disable forced thread switches, so that another thread runs only if `call` releases the GIL."""
    start_event, wakeups = threading.Event(), []
    thread = threading.Thread(target=lambda: wakeups.append(start_event.wait()))
    switch_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        start_event.set()
        for _ in range(200):  # a busy machine may need several attempts to wake the thread
            call()
            if wakeups:
                return True
        return False
    finally:
        sys.setswitchinterval(switch_interval_s)
        thread.join()


def test_log_mel_compute_releases_gil():
    # Already float32 and contiguous, because NumPy would release the GIL to convert it.
    log_mel, samples = LogMel(80), make_noise(0, 30 * 16_000)
    assert not is_gil_released_by(lambda: sum(range(10_000)))
    assert is_gil_released_by(lambda: log_mel.compute(samples))


@pytest.mark.parametrize("mel_bins", [-1, 0, 201])
def test_log_mel_rejects_out_of_range_bin_count(mel_bins):
    with pytest.raises(ValueError, match="between 1 and 200"):
        LogMel(mel_bins)


@pytest.mark.parametrize(
    ("shape", "message"), [(0, "more than 200"), (200, "more than 200"), ((2, 400), "samples has shape")]
)
def test_log_mel_rejects_short_or_stereo_audio(shape, message):
    with pytest.raises(ValueError, match=message):
        LogMel(80).compute(np.zeros(shape))
