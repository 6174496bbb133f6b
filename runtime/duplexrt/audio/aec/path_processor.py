"""Cancels the echo of one known path: a linear filter, then WebRTC's AEC3 as the residual echo suppressor.

AEC3 removes nonlinear echo, such as speaker distortion, but it also suppresses the user's first words. It is
therefore bypassed during double-talk.
"""

from collections import deque

import numpy as np
from pywebrtc_audio import EchoCanceller as Aec3

from duplexrt._kernels import AudioHistory
from duplexrt.audio.aec.adaptive_filter import FILTER_SAMPLES, KalmanEchoFilter
from duplexrt.audio.aec.delay_estimator import MAX_DELAY_SAMPLES, detect_delay_change
from duplexrt.audio.aec.double_talk import DoubleTalkDetector
from duplexrt.audio.types import InputBlock
from duplexrt.utils.arrays import BLOCK_SAMPLES, CLOCK_RATE_HZ, Floats

LEAD_SAMPLES = 120  # The filter taps that precede the strongest arrival.
RESTORED_BLOCKS = 25  # A quiet onset, such as /s/, can go undetected for this long.
# Apparent double-talk is first tested for a delay change, over a window that grows between these lengths.
MIN_DELAY_TEST_BLOCKS = 2
MAX_DELAY_TEST_BLOCKS = 4
LOOKBACK_SAMPLES = MAX_DELAY_SAMPLES + FILTER_SAMPLES + MAX_DELAY_TEST_BLOCKS * BLOCK_SAMPLES
CONVERGED_POWER_RATIO = 0.1  # A converged filter leaves less than this fraction of the near-end power.
RESIDUAL_HISTORY_BLOCKS = 50


class EchoPathProcessor:
    """Holds the adaptive state of one echo path. It reads its input from the shared histories."""

    def __init__(
        self, near_end: AudioHistory, far_end: AudioHistory, delay_samples: int, power_gain: float
    ) -> None:
        self._near_end, self._far_end = near_end, far_end
        self.delay_samples = delay_samples
        self._lag_samples = max(delay_samples - LEAD_SAMPLES, 0)  # The delay of the filter's first tap.
        self._double_talk_blocks = 0
        self.unexplained_blocks = 0  # During playback, rises with double-talk and falls without it.
        self.residual_powers: deque[float] = deque(maxlen=RESIDUAL_HISTORY_BLOCKS)
        self._filter = KalmanEchoFilter(power_gain)
        self._double_talk_detector = DoubleTalkDetector()
        self._suppressor = Aec3(CLOCK_RATE_HZ)
        self._previous_residual = np.zeros(BLOCK_SAMPLES, np.float32)
        self._unsuppressed_blocks: deque[Floats] = deque(maxlen=RESTORED_BLOCKS)
        self._smoothed_powers = np.full(2, 1e-12)  # Before and after the filter.

    def process_block(self, end_sample: int) -> InputBlock:
        """Cancel the echo in the near-end block that ends at `end_sample`."""
        near_end = self._near_end.read_window(end_sample - BLOCK_SAMPLES, BLOCK_SAMPLES)
        far_end = self._read_delayed_far_end(end_sample, 2 * BLOCK_SAMPLES)
        if not near_end.any():  # Adapting to a muted or gated microphone would erase the path.
            self._filter.push_far_end(far_end)
            self._unsuppressed_blocks.clear()
            return InputBlock(near_end, is_echo=True)
        residual = self._filter.subtract_echo(near_end, far_end)
        input_power, output_power = near_end @ near_end, residual @ residual
        self._smoothed_powers = 0.8 * self._smoothed_powers + (input_power, output_power)
        # After a path change the filter adds echo instead of removing it, so it is bypassed.
        if self._smoothed_powers[1] > self._smoothed_powers[0] or output_power > 4 * input_power:
            residual = near_end
        suppressed = self._suppressor.process(residual, far_end[BLOCK_SAMPLES:])
        is_echo = self._double_talk_detector.is_echo(
            np.concatenate([self._previous_residual, residual]), far_end, self._filter.expected_errors
        )
        self._previous_residual = residual
        self._double_talk_blocks = 0 if is_echo else self._double_talk_blocks + 1
        self.residual_powers.append(float(residual @ residual))
        if far_end.any():
            self.unexplained_blocks = max(self.unexplained_blocks + (-1 if is_echo else 1), 0)
        if is_echo:
            if output_power < CONVERGED_POWER_RATIO * input_power:
                self._filter.save_checkpoint()
            self._unsuppressed_blocks.append(residual)
            return InputBlock(suppressed, is_echo=True)
        if self._track_delay_change(end_sample):
            self._unsuppressed_blocks.append(residual)
            return InputBlock(np.zeros_like(residual), is_echo=True)
        restored_samples = np.concatenate(self._unsuppressed_blocks) if self._unsuppressed_blocks else None
        self._unsuppressed_blocks.clear()
        return InputBlock(residual, restored_samples=restored_samples)

    def _read_delayed_far_end(self, end_sample: int, sample_count: int) -> Floats:
        return self._far_end.read_window(end_sample - self._lag_samples - sample_count, sample_count)

    def _track_delay_change(self, end_sample: int) -> bool:
        """Return whether the apparent double-talk is echo at another delay or gain.

        Realigns the filter once the match holds over MAX_DELAY_TEST_BLOCKS.
        """
        block_count = min(MIN_DELAY_TEST_BLOCKS - 1 + self._double_talk_blocks, MAX_DELAY_TEST_BLOCKS)
        near_end_samples = block_count * BLOCK_SAMPLES
        far_end_samples = near_end_samples + MAX_DELAY_SAMPLES + FILTER_SAMPLES
        near_end = self._near_end.read_window(end_sample - near_end_samples, near_end_samples)
        far_end = self._far_end.read_window(end_sample - far_end_samples, far_end_samples)
        change = detect_delay_change(near_end, self._filter.predict_echo(far_end), self._lag_samples)
        if change is None:
            return False
        if block_count == MAX_DELAY_TEST_BLOCKS:
            self.delay_samples += change.lag_samples - self._lag_samples
            self._lag_samples = change.lag_samples
            realigned_far_end = self._read_delayed_far_end(end_sample, FILTER_SAMPLES + BLOCK_SAMPLES)
            self._filter.restore_checkpoint(realigned_far_end, change.gain)
            self._double_talk_detector.clear_detection()
            self._unsuppressed_blocks.clear()
            self._smoothed_powers[1] = 0
            self._double_talk_blocks = 0
            self._previous_residual = np.zeros_like(self._previous_residual)
        return True
