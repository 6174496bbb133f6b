"""Double-talk detection: distinguishes near-end speech from the residual echo of the linear filter."""

import numpy as np

from duplexrt.utils.arrays import BLOCK_SAMPLES, Floats

BAND_EDGES = np.array([2, 7, 12, 20, 32, 50, 80, 120])  # In FFT bins of 50 Hz.
WINDOW = np.hanning(2 * BLOCK_SAMPLES).astype(np.float32)
REVERB_DECAY = 0.87  # The power decay in each block, for a reverberation time of one second.
# Late reverberation is beyond the filter's length, so it remains uncancelled after the far end has decayed.
LATE_REVERB_RATIO = 0.3
LATE_REVERB_DECAY = 0.97
NOISE_FLOOR_RISE = 1.005  # In each block.
NOISE_MARGIN = 10.0
DISTORTION_RATIO = 0.02  # The fraction of any band's power that speaker distortion leaks into every band.
HISTORY_BLOCKS = 200
MIN_HISTORY_BLOCKS = 20
RESIDUAL_QUANTILE = 0.85
RESIDUAL_MARGIN = 3.5
# The filter overestimates its misadjustment by about 20 dB. The ratio is learned, but a new sound can exceed it.
MISADJUSTMENT_RATIO = 0.05
MIN_SPEECH_BANDS = 2  # A single band can be a room resonance.
# Real double-talk pauses playback well before this, so a longer detection means that the echo has changed.
MAX_FROZEN_BLOCKS = 50
MIN_FAR_END_POWER = 1e-2
ONSET_BLOCKS = 2
HANGOVER_BLOCKS = 15


class DoubleTalkDetector:
    """Learns the usual residual echo in each band, and detects near-end power well above it.

    The residual is modelled as a ratio to two predictors: the reverberant far-end power, and the misadjustment
    that the linear filter expects.
    """

    def __init__(self) -> None:
        self._reverb_power = np.zeros(len(BAND_EDGES), np.float32)
        self._late_reverb_power = np.zeros(len(BAND_EDGES), np.float32)
        self._smoothed_power = self._noise_floor = np.full(len(BAND_EDGES), np.inf, np.float32)
        self._ratios = np.zeros((HISTORY_BLOCKS, 2, len(BAND_EDGES)), np.float32)
        self._ratio_count = 0
        self._onset_blocks = self._hangover_blocks = self._frozen_blocks = 0

    def clear_detection(self) -> None:
        """End the current detection, which the caller has identified as echo."""
        self._onset_blocks = self._hangover_blocks = 0

    def is_echo(self, residual: Floats, far_end: Floats, expected_errors: Floats) -> bool:
        """Process one block, and return False during double-talk.

        `residual` and `far_end` are the latest two blocks. `expected_errors` comes from `KalmanEchoFilter`.
        """
        bin_powers = np.abs(np.fft.rfft(np.stack([residual, far_end]) * WINDOW)) ** 2
        residual_power, far_end_power = np.add.reduceat(bin_powers, BAND_EDGES, axis=1)
        self._update_reverb_power(far_end_power)
        self._update_noise_floor(residual_power)
        misadjustment, jitter = np.add.reduceat(expected_errors, BAND_EDGES, axis=1)
        predictors = np.stack([self._reverb_power, misadjustment + 1e-9])
        if not self._hangover_blocks:
            self._frozen_blocks = 0
        if far_end_power.sum() > MIN_FAR_END_POWER:
            self._record_ratios(residual_power / predictors)
        if self._ratio_count < MIN_HISTORY_BLOCKS:
            return True
        ratios = np.sort(self._ratios[: self._ratio_count], axis=0)
        echo_limit = RESIDUAL_MARGIN * (ratios[int(RESIDUAL_QUANTILE * len(ratios))] * predictors).sum(axis=0)
        threshold = (
            echo_limit + MISADJUSTMENT_RATIO * misadjustment + jitter + NOISE_MARGIN * self._noise_floor
        )
        excess_powers = residual_power[residual_power > threshold]
        is_speech = (
            len(excess_powers) >= MIN_SPEECH_BANDS and excess_powers.sum() > 0.5 * residual_power.sum()
        )
        self._onset_blocks = self._onset_blocks + 1 if is_speech else 0
        if self._onset_blocks >= ONSET_BLOCKS:
            self._hangover_blocks = HANGOVER_BLOCKS
        elif self._hangover_blocks:
            self._hangover_blocks -= 1
        return not self._hangover_blocks

    def _update_reverb_power(self, far_end_power: Floats) -> None:
        self._late_reverb_power = np.maximum(
            LATE_REVERB_DECAY * self._late_reverb_power, LATE_REVERB_RATIO * far_end_power
        )
        distortion_power = DISTORTION_RATIO * far_end_power.sum()
        self._reverb_power = np.maximum(
            REVERB_DECAY * self._reverb_power,
            far_end_power + distortion_power + self._late_reverb_power + 1e-9,
        )

    def _update_noise_floor(self, residual_power: Floats) -> None:
        self._smoothed_power = np.where(
            np.isinf(self._smoothed_power), residual_power, 0.8 * self._smoothed_power + 0.2 * residual_power
        )
        self._noise_floor = np.minimum(NOISE_FLOOR_RISE * self._noise_floor + 1e-9, self._smoothed_power)

    def _record_ratios(self, ratios: Floats) -> None:
        """Add `ratios` to the history, except in the first MAX_FROZEN_BLOCKS of double-talk."""
        if self._hangover_blocks:
            self._frozen_blocks += 1
        if not 0 < self._frozen_blocks < MAX_FROZEN_BLOCKS:
            self._ratios[self._ratio_count % HISTORY_BLOCKS] = ratios
            self._ratio_count += 1
