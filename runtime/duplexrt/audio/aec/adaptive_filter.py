"""The linear adaptive filter that models the echo path from the speaker to the microphone."""

import numpy as np

from duplexrt.utils.arrays import BLOCK_SAMPLES, Floats

PARTITION_COUNT = 40  # Each partition is one block long.
FILTER_SAMPLES = PARTITION_COUNT * BLOCK_SAMPLES
PARTITION_DECAY_DB = 1.0  # The prior on a room's decay in each partition.
PRIOR_SCALE = 16  # The initial gain is estimated before most of the echo has arrived, so it is too low.
STEP_SIZE = 1.5
COVARIANCE_UPDATE_GAIN = 0.25
PROCESS_NOISE_RATIO = 1e-3  # The fraction of the path's power that can change in one block.
# A delay change is measured in whole samples. The remaining fraction matters most at high frequencies.
REALIGNMENT_VARIANCE = (0.02 + np.linspace(0, 1, BLOCK_SAMPLES + 1) ** 2).astype(np.float32)
# A sound server can insert or drop one sample at 48 kHz at any time, which leaves this fraction of each bin's echo.
JITTER_RATIO = (np.linspace(0, np.pi / 3, BLOCK_SAMPLES + 1) ** 2).astype(np.float32)


class KalmanEchoFilter:
    """A partitioned-block frequency-domain Kalman filter. Its adaptation slows by itself during double-talk."""

    def __init__(self, power_gain: float) -> None:
        shape = PARTITION_COUNT, BLOCK_SAMPLES + 1
        decay = 10 ** (-PARTITION_DECAY_DB * np.maximum(np.arange(PARTITION_COUNT) - 1, 0) / 10)
        prior = PRIOR_SCALE * power_gain * decay / decay.sum()
        self._covariance = np.broadcast_to(prior[:, None], shape).astype(np.float32)
        self._min_process_noise = 1e-6 * self._covariance
        self._far_end_spectra = np.zeros(shape, np.complex64)
        self._weights = np.zeros(shape, np.complex64)
        self.save_checkpoint()
        self._error_power = np.zeros(shape[1], np.float32)
        # The residual echo power expected in each bin: row 0 from filter misadjustment, and row 1 from jitter.
        self.expected_errors = np.zeros((2, shape[1]), np.float32)

    def push_far_end(self, far_end: Floats) -> None:
        """Shift in `far_end`, the latest two blocks of the delayed far-end signal, without adapting."""
        self._far_end_spectra[1:] = self._far_end_spectra[:-1]
        self._far_end_spectra[0] = np.fft.rfft(far_end)

    def subtract_echo(self, near_end: Floats, far_end: Floats) -> Floats:
        """Return the block `near_end` minus its linear echo, and adapt the filter."""
        self.push_far_end(far_end)
        echo_spectrum = (self._weights * self._far_end_spectra).sum(axis=0)
        error = near_end - np.fft.irfft(echo_spectrum)[BLOCK_SAMPLES:]
        error_spectrum = np.fft.rfft(np.concatenate([np.zeros_like(error), error]))
        self._error_power += 0.2 * (np.abs(error_spectrum) ** 2 - self._error_power)
        partition_errors = self._covariance * np.abs(self._far_end_spectra) ** 2
        misadjustment = partition_errors.sum(axis=0)
        self.expected_errors[:] = misadjustment, JITTER_RATIO * np.abs(echo_spectrum) ** 2
        innovation_power = misadjustment + 2 * self._error_power + 1e-9
        normalized_error = STEP_SIZE * error_spectrum / innovation_power
        taps = np.fft.irfft(
            self._weights + self._covariance * self._far_end_spectra.conj() * normalized_error
        )
        taps[:, BLOCK_SAMPLES:] = 0
        self._weights[:] = np.fft.rfft(taps)
        self._covariance *= 1 - COVARIANCE_UPDATE_GAIN * partition_errors / innovation_power
        self._covariance += PROCESS_NOISE_RATIO * np.abs(self._weights) ** 2 + self._min_process_noise
        return np.asarray(error, np.float32)

    def save_checkpoint(self) -> None:
        """Save a converged state. The filter diverges between a delay change and its detection."""
        self._saved_weights, self._saved_covariance = self._weights.copy(), self._covariance.copy()

    def predict_echo(self, far_end: Floats) -> Floats:
        """Return the checkpoint's echo of `far_end`, without the first FILTER_SAMPLES, which need earlier input."""
        taps = np.fft.irfft(self._saved_weights)[:, :BLOCK_SAMPLES].ravel()
        fft_size = 1 << len(far_end).bit_length()
        echo = np.fft.irfft(np.fft.rfft(far_end, fft_size) * np.fft.rfft(taps, fft_size))
        return np.asarray(echo[FILTER_SAMPLES : len(far_end)], np.float32)

    def restore_checkpoint(self, far_end: Floats, gain: float) -> None:
        """Restore the checkpoint scaled by `gain`. `far_end` is FILTER_SAMPLES plus one block, at the new delay."""
        block_pairs = np.lib.stride_tricks.sliding_window_view(far_end, 2 * BLOCK_SAMPLES)[::-BLOCK_SAMPLES]
        self._far_end_spectra[:] = np.fft.rfft(block_pairs)
        self._weights = gain * self._saved_weights
        self._covariance = (
            gain**2 * self._saved_covariance + REALIGNMENT_VARIANCE * np.abs(self._weights) ** 2
        )
        self.save_checkpoint()
        self._error_power[:] = 0
