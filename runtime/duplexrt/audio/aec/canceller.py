"""The AEC entry point: finds the echo path, replaces it when the room changes, and buffers input until then."""

from collections.abc import Iterator

import numpy as np

from duplexrt._kernels import AudioHistory
from duplexrt.audio.aec.delay_estimator import MAX_DELAY_SAMPLES, WINDOW_SAMPLES, estimate_delay
from duplexrt.audio.aec.path_processor import LEAD_SAMPLES, LOOKBACK_SAMPLES, EchoPathProcessor
from duplexrt.audio.types import InputBlock
from duplexrt.utils.arrays import BLOCK_SAMPLES, Floats, ms_to_samples

REVERB_TAIL_SAMPLES = MAX_DELAY_SAMPLES + ms_to_samples(500)  # Echo is possible for this long after playback.
MIN_CORRELATION_SCORE = 5.2
SAME_PATH_OFFSET_SAMPLES = range(-LEAD_SAMPLES, ms_to_samples(60))
# The delay is estimated more often in the first INITIAL_SEARCH_BLOCKS of playback.
INITIAL_SEARCH_BLOCKS = 150
INITIAL_SEARCH_INTERVAL_BLOCKS = 3
SEARCH_INTERVAL_BLOCKS = 25
# While no path is known, input can be unmatched echo. It is buffered until playback has lasted for
# MAX_QUIET_BUFFERED_BLOCKS quiet blocks, or for MAX_LOUD_BUFFERED_BLOCKS loud blocks without a match.
MAX_QUIET_BUFFERED_BLOCKS = 50
MAX_LOUD_BUFFERED_BLOCKS = 28
LOUD_POWER_RATIO = 10  # Relative to the background power before playback.
# Real double-talk soon pauses playback, so this many unexplained blocks suggest that the room has changed.
PATH_LOST_BLOCKS = 20


class EchoCanceller:
    def __init__(self) -> None:
        capacity_samples = WINDOW_SAMPLES + LOOKBACK_SAMPLES
        self._near_end, self._far_end = AudioHistory(capacity_samples), AudioHistory(capacity_samples)
        self._remainder = np.zeros((2, 0), np.float32)
        self._reverb_end_sample = 0
        self._playback_blocks = self._loud_blocks = 0
        self._background_power = 1.0
        self._path: EchoPathProcessor | None = None
        self._buffered_blocks: list[Floats] = []

    def process_audio(self, near_end: Floats, far_end: Floats) -> Iterator[InputBlock]:
        """Yield echo-cancelled blocks of `near_end`. A partial block is carried over to the next call."""
        signals = np.concatenate([self._remainder, np.stack([near_end, far_end])], axis=1)
        end = signals.shape[1] - signals.shape[1] % BLOCK_SAMPLES
        self._remainder = signals[:, end:]
        for start in range(0, end, BLOCK_SAMPLES):
            yield from self._process_block(*signals[:, start : start + BLOCK_SAMPLES])

    def _process_block(self, near_end: Floats, far_end: Floats) -> Iterator[InputBlock]:
        self._near_end.append(near_end)
        self._far_end.append(far_end)
        end_sample, power = self._near_end.end_sample, float(near_end @ near_end)
        if far_end.any():
            self._reverb_end_sample = end_sample + REVERB_TAIL_SAMPLES
        if end_sample >= self._reverb_end_sample:
            self._background_power = min(
                1.05 * self._background_power + 1e-9, 0.5 * (self._background_power + power)
            )
            yield InputBlock(near_end)
            return
        self._playback_blocks += 1
        is_initial_search = self._playback_blocks < INITIAL_SEARCH_BLOCKS
        interval_blocks = INITIAL_SEARCH_INTERVAL_BLOCKS if is_initial_search else SEARCH_INTERVAL_BLOCKS
        if self._playback_blocks % interval_blocks == 0:
            self._update_path(end_sample)
        if self._path:
            yield from (InputBlock(np.zeros_like(block), is_echo=True) for block in self._drain_buffer())
            yield self._path.process_block(end_sample)
            return
        if power > LOUD_POWER_RATIO * self._background_power:
            self._loud_blocks += 1
        self._buffered_blocks.append(near_end)
        quiet_blocks = self._playback_blocks - self._loud_blocks
        if quiet_blocks >= MAX_QUIET_BUFFERED_BLOCKS or self._loud_blocks >= MAX_LOUD_BUFFERED_BLOCKS:
            yield from map(InputBlock, self._drain_buffer())

    def _drain_buffer(self) -> list[Floats]:
        blocks, self._buffered_blocks = self._buffered_blocks, []
        return blocks

    def _update_path(self, end_sample: int) -> None:
        """Estimate the delay, and switch to a new path if that at least halves the residual power."""
        start_sample = end_sample - WINDOW_SAMPLES
        near_end = self._near_end.read_window(start_sample, WINDOW_SAMPLES)
        far_end = self._far_end.read_window(
            start_sample - MAX_DELAY_SAMPLES, WINDOW_SAMPLES + MAX_DELAY_SAMPLES
        )
        delay_samples, correlation_score = estimate_delay(near_end, far_end)
        if correlation_score < MIN_CORRELATION_SCORE:
            return
        current = self._path
        if (
            current
            and delay_samples - current.delay_samples in SAME_PATH_OFFSET_SAMPLES
            and current.unexplained_blocks < PATH_LOST_BLOCKS
        ):
            return
        candidate = self._train_path(near_end, start_sample, delay_samples)
        if current:
            current_powers = list(current.residual_powers)[-len(candidate.residual_powers) :]
            if sum(candidate.residual_powers) > 0.5 * sum(current_powers):
                current.unexplained_blocks = 0
                return
        self._path = candidate

    def _train_path(self, near_end: Floats, start_sample: int, delay_samples: int) -> EchoPathProcessor:
        """Return a processor adapted to the window `near_end`, except for its last block."""
        far_end = self._far_end.read_window(start_sample - delay_samples, WINDOW_SAMPLES)
        is_playing = far_end != 0  # Near-end audio from before playback is the user's last turn, not echo.
        power_gain = float(np.square(near_end[is_playing]).sum() / (np.square(far_end).sum() + 1e-6))
        path = EchoPathProcessor(self._near_end, self._far_end, delay_samples, power_gain)
        for offset in range(BLOCK_SAMPLES, WINDOW_SAMPLES, BLOCK_SAMPLES):
            if is_playing[:offset].any():
                path.process_block(start_sample + offset)
        return path
