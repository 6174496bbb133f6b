"""The input path of one conversation: ring buffer, resampling to the clock rate, and AEC."""

import time

import numpy as np

from duplexrt._kernels import AudioRing
from duplexrt.audio.aec.canceller import EchoCanceller
from duplexrt.audio.resample import Resampler
from duplexrt.audio.types import InputBlock
from duplexrt.utils.arrays import BLOCKS_PER_SECOND, CLOCK_RATE_HZ, Floats

RING_CAPACITY_S = 60  # Input that does not fit is dropped and counted.
CHANNEL_COUNT = 2  # The ring interleaves the near end (microphone) and the far end (speaker).
BACKLOG_THRESHOLD_S = 0.25  # More unread input than this is a burst, not live audio.
STALL_TIMEOUT_S = 1.5
MAX_AMPLITUDE = 4  # Far above full scale. Larger values would overflow the filters.


class AudioInputStream:
    """The audio thread calls `push` and the supervisor thread calls `pull`. Neither call blocks."""

    def __init__(self, rate_hz: int, use_echo_cancellation: bool) -> None:
        self.is_muted = False
        self._rate_hz = rate_hz
        self._block_samples = rate_hz // BLOCKS_PER_SECOND
        self._ring = AudioRing(CHANNEL_COUNT * RING_CAPACITY_S * rate_hz)
        self._near_end_resampler = Resampler(rate_hz, CLOCK_RATE_HZ)
        self._far_end_resampler = Resampler(rate_hz, CLOCK_RATE_HZ)
        self._echo_canceller = EchoCanceller() if use_echo_cancellation else None
        self._read_samples = self._reported_dropped_samples = 0
        self._last_read_time = time.monotonic()

    @property
    def unread_samples(self) -> int:
        return self._ring.available_samples // CHANNEL_COUNT

    @property
    def unread_block_count(self) -> int:
        return self.unread_samples // self._block_samples

    @property
    def has_backlog(self) -> bool:
        return self.unread_samples > BACKLOG_THRESHOLD_S * self._rate_hz

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._last_read_time >= STALL_TIMEOUT_S

    @property
    def read_position_samples(self) -> int:
        """The end of the input that has been pulled, on the conversation clock."""
        return self._read_samples * CLOCK_RATE_HZ // self._rate_hz

    @property
    def write_position_samples(self) -> int:
        """The end of the input that has been pushed, on the conversation clock."""
        return (self._read_samples + self.unread_samples) * CLOCK_RATE_HZ // self._rate_hz

    def push(self, near_end: Floats, far_end: Floats) -> None:
        interleaved = np.empty((len(far_end), CHANNEL_COUNT), np.float32)
        interleaved[:, 0] = 0 if self.is_muted else near_end
        interleaved[:, 1] = far_end
        self._ring.write(interleaved.ravel())

    def pull(self, max_block_count: int) -> list[InputBlock]:
        """Read up to `max_block_count` blocks, and return them resampled and echo-cancelled.

        Requires `unread_samples > 0`.
        """
        buffer = np.empty(CHANNEL_COUNT * max_block_count * self._block_samples, np.float32)
        interleaved = buffer[: self._ring.read(buffer)].reshape(-1, CHANNEL_COUNT)
        self._read_samples += len(interleaved)
        self._last_read_time = time.monotonic()
        if not np.abs(interleaved).max() <= MAX_AMPLITUDE:  # The negated comparison also catches NaN.
            interleaved = np.nan_to_num(interleaved, posinf=0, neginf=0).clip(-MAX_AMPLITUDE, MAX_AMPLITUDE)
        near_end, far_end = interleaved.T.copy()
        near_end = self._near_end_resampler.push(near_end)
        if not self._echo_canceller:
            return [InputBlock(near_end)]
        return list(self._echo_canceller.process_audio(near_end, self._far_end_resampler.push(far_end)))

    def take_dropped_duration_s(self) -> float:
        """Return the duration of the input that was lost to overruns since the last call."""
        dropped_samples = self._ring.dropped_samples // CHANNEL_COUNT - self._reported_dropped_samples
        self._reported_dropped_samples += dropped_samples
        return dropped_samples / self._rate_hz

    def close(self) -> None:
        """Free the ring and the AEC state. Later input is discarded."""
        self._ring, self._echo_canceller = AudioRing(CHANNEL_COUNT), None
