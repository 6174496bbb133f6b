"""Estimates the echo delay, and detects when the delay or gain of a known echo path has changed."""

from typing import NamedTuple

import numpy as np

from duplexrt.utils.arrays import BLOCK_SAMPLES, CLOCK_RATE_HZ, Floats, ms_to_samples

MAX_DELAY_SAMPLES = ms_to_samples(500)
WINDOW_SAMPLES = ms_to_samples(1000)
FFT_SAMPLES = 24_576  # At least MAX_DELAY_SAMPLES + WINDOW_SAMPLES.
PASSBAND_MASK = np.abs(np.fft.rfftfreq(FFT_SAMPLES, 1 / CLOCK_RATE_HZ) - 3700) < 3500
SMOOTHING_SAMPLES = ms_to_samples(10)
TAPER = np.hanning(2 * BLOCK_SAMPLES + 1)[BLOCK_SAMPLES + 1 :].astype(np.float32)

PRE_EMPHASIS = 0.5  # Reduces the weight of low frequencies, at which any two voices are similar.
MAX_RESIDUAL_RATIO = 0.33  # The fraction of the near-end energy that a match can leave unexplained.
# Quiet speech over a loud echo also matches, but no better than at the current lag.
MIN_IMPROVEMENT_RATIO = 3


class DelayChange(NamedTuple):
    """The new lag and relative gain of a known echo path, after an underrun or a volume change."""

    lag_samples: int
    gain: float


def estimate_delay(near_end: Floats, far_end: Floats) -> tuple[int, float]:
    """Return the most likely delay in samples by GCC-PHAT, and a correlation score that is about 1 by chance.

    Both signals end at the same sample, and `far_end` starts MAX_DELAY_SAMPLES before `near_end`.
    """
    signals = np.stack([np.pad(near_end, (MAX_DELAY_SAMPLES, 0)), far_end])
    signals[:, -len(TAPER) :] *= TAPER  # Two abrupt ends would correlate with each other.
    spectra = np.fft.rfft(signals, FFT_SAMPLES)
    spectra *= PASSBAND_MASK / (np.abs(spectra) + 1e-6)
    envelope_spectra = np.fft.rfft(np.fft.irfft(spectra) ** 2)
    cross_spectra = [near * far.conj() for near, far in (spectra, envelope_spectra)]
    correlations, chance_powers = np.fft.irfft(cross_spectra)[:, :MAX_DELAY_SAMPLES]
    # A room with no distinct direct path spreads the correlation over many delays, so the power is smoothed.
    padded_powers = np.pad([correlations**2, chance_powers], [(0, 0), (SMOOTHING_SAMPLES // 2,) * 2])
    cumulative_powers = np.cumsum(padded_powers, axis=1, dtype=np.float64)
    observed, expected = cumulative_powers[:, SMOOTHING_SAMPLES:] - cumulative_powers[:, :-SMOOTHING_SAMPLES]
    scores = observed / (expected + 0.05 * expected.max() + 1e-20)
    search_start = max(int(scores.argmax()) - SMOOTHING_SAMPLES, 0)
    peak_offset = int(np.abs(correlations[search_start : search_start + 2 * SMOOTHING_SAMPLES]).argmax())
    return search_start + peak_offset, float(scores.max())


def detect_delay_change(near_end: Floats, undelayed_echo: Floats, lag_samples: int) -> DelayChange | None:
    """Return a lag and gain at which `undelayed_echo` explains `near_end` much better than at `lag_samples`.

    Both signals end at the same sample, and `undelayed_echo` starts MAX_DELAY_SAMPLES before `near_end`.
    """
    near, echo = (
        signal[1:].astype(np.float64) - PRE_EMPHASIS * signal[:-1] for signal in (near_end, undelayed_echo)
    )
    fft_size, near_energy = 1 << len(echo).bit_length(), float(near @ near)
    cross_spectrum = np.fft.rfft(echo, fft_size) * np.fft.rfft(near, fft_size).conj()
    correlations = np.fft.irfft(cross_spectrum)[: MAX_DELAY_SAMPLES + 1]
    cumulative_energy = np.cumsum(np.pad(echo**2, (1, 0)))
    echo_energies = cumulative_energy[len(near) :] - cumulative_energy[: -len(near)]
    # The regularization prevents a near-silent window from being amplified into a match.
    gains = np.maximum(correlations, 0) / (echo_energies + 1e-3 * near_energy + 1e-20)
    best_index = int((gains * correlations).argmax())
    best_residual = near_energy - gains[best_index] * correlations[best_index]
    current_residual = np.square(near - echo[MAX_DELAY_SAMPLES - lag_samples :][: len(near)]).sum()
    if best_residual >= min(MAX_RESIDUAL_RATIO * near_energy, current_residual / MIN_IMPROVEMENT_RATIO):
        return None
    return DelayChange(MAX_DELAY_SAMPLES - best_index, float(gains[best_index]))
