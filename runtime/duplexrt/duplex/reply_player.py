"""Streams one reply from the Responder to the playback ring, and tracks which words have been played."""

from collections import deque
from collections.abc import Callable

import numpy as np

from duplexrt import events
from duplexrt._kernels import Playback
from duplexrt.audio.resample import Resampler
from duplexrt.audio.types import SpeechChunk
from duplexrt.duplex.protocols import OriginMarker, Pending, ReplySteps
from duplexrt.duplex.scheduler import Job, JobGroup, Priority, Stage
from duplexrt.duplex.signals import Turn
from duplexrt.text.words import join_words
from duplexrt.utils.arrays import Floats
from duplexrt.utils.steps import Steps

MAX_LOOKAHEAD_S = 4  # Limits the synthesis that a barge-in wastes.
AUDIBLE_AMPLITUDE = 0.01  # Relative to full scale.
ENDING_DURATION_S = 0.15


class ReplyPlayer:
    """Generates audio from construction on, and writes it to `playback` only after `release`."""

    def __init__(
        self,
        steps: ReplySteps,
        turn: Turn | None,
        jobs: JobGroup,
        playback: Playback,
        rate_hz: int,
        get_time_s: Callable[[], float],
    ) -> None:
        self.turn = turn
        self.stage_times_s: dict[str, float] = {}
        self._steps = steps
        self._jobs = jobs
        self._playback = playback
        self._rate_hz = rate_hz
        self._get_time_s = get_time_s
        self._origin: events.ReplyOrigin | None = None
        self._stage = Stage.ROUTING if turn else Stage.SYNTHESIS
        self._resampler: Resampler | None = None
        self._unwritten_audio: deque[Floats] = deque()
        self._unplayed_words: deque[tuple[int, str]] = deque()  # Each with the offset of its midpoint.
        self._played_words: list[str] = []
        self._generated_samples = self._audible_end_samples = 0
        self._playback_start_samples = self._initial_underrun_samples = 0
        self._is_generation_done = self._is_text_pending = False
        self._is_released = self._has_started = False
        self._job: Job | None = None
        self._fill_buffer()

    @property
    def played_text(self) -> str:
        return join_words(self._played_words)

    @property
    def is_finished(self) -> bool:
        return self._is_released and self._is_generation_done and self._buffered_samples <= 0

    @property
    def is_ending(self) -> bool:
        """Whether less than ENDING_DURATION_S of audible audio remains."""
        remaining_samples = self._audible_end_samples - self._played_samples
        return (
            self._has_started
            and self._is_generation_done
            and remaining_samples < ENDING_DURATION_S * self._rate_hz
        )

    def record_stage(self, stage: str) -> None:
        self.stage_times_s.setdefault(stage, self._get_time_s())

    def release(self) -> None:
        self.record_stage("turn")
        self._is_released = True
        self._playback_start_samples = self._playback.written_samples
        self._initial_underrun_samples = self._playback.underrun_samples
        self._fill_buffer()

    def poll_progress(self) -> list[events.Event]:
        """Refill the playback ring, and return the events for the audio that was played since the last call."""
        self._fill_buffer()
        time_s, played_samples = self._get_time_s(), self._played_samples
        new_events: list[events.Event] = []
        if played_samples and not self._has_started:
            self._has_started = True
            if (speech_end_s := self.stage_times_s.get("speech_end")) is None:
                new_events.append(events.ReplyStarted(time_s, origin=self._origin))
            else:
                latency_s = round(time_s - speech_end_s, 3)
                new_events.append(events.ReplyStarted(time_s, latency_s, self.stage_times_s, self._origin))
        previous_word_count = len(self._played_words)
        while self._unplayed_words and (self._unplayed_words[0][0] < played_samples or self.is_finished):
            self._played_words.append(self._unplayed_words.popleft()[1])
        if len(self._played_words) > previous_word_count:
            new_events.append(events.ReplyProgress(time_s, self.played_text))
        return new_events

    def stop(self) -> list[events.Event]:
        """Stop generation and playback, and return the final events. A reply that never started has none."""
        new_events = self.poll_progress()
        if self._has_started:
            gap_s = round(
                (self._playback.underrun_samples - self._initial_underrun_samples) / self._rate_hz, 3
            )
            new_events.append(
                events.ReplyEnded(self._get_time_s(), self.played_text, not self.is_finished, gap_s)
            )
        if self._job:
            self._job.is_cancelled = True
        self._steps = iter(())  # Drops the reference to the Responder.
        if self._is_released:  # Otherwise the ring's contents belong to another player.
            self._playback.expect_more(False)
            self._playback.flush()
        return new_events

    @property
    def _played_samples(self) -> int:
        if not self._is_released:
            return 0
        return max(self._playback.consumed_samples - self._playback_start_samples, 0)

    @property
    def _buffered_samples(self) -> int:
        return self._generated_samples - self._played_samples

    def _fill_buffer(self) -> None:
        while self._is_released and self._unwritten_audio:
            samples = self._unwritten_audio.popleft()
            if (written_count := self._playback.write(samples)) < len(samples):
                self._unwritten_audio.appendleft(samples[written_count:])
                break
        # An empty ring counts as an underrun only while synthesis is what playback waits for.
        self._playback.expect_more(
            self._is_released
            and self._generated_samples > 0
            and not (self._is_generation_done or self._is_text_pending)
        )
        buffered_s = self._buffered_samples / self._rate_hz
        if self._job:
            self._job.buffered_s = buffered_s
        elif buffered_s < MAX_LOOKAHEAD_S and not self._is_generation_done:
            self._job = self._jobs.submit(
                Priority.REPLYING, self._generate_chunk(), self._on_chunk, buffered_s, lambda: self._stage
            )

    def _generate_chunk(self) -> Steps[SpeechChunk | Pending | None]:
        """Run the reply's steps up to its next chunk. Return None at the end of the reply."""
        for output in self._steps:
            if isinstance(output, SpeechChunk | Pending):
                return output
            if output and isinstance(output, str):
                self.record_stage("text")
            elif isinstance(output, OriginMarker) and "audio" not in self.stage_times_s:
                self._origin = output.origin
                if output.origin == "generated":
                    self._stage = Stage.GENERATION
            yield
        return None

    def _on_chunk(self, chunk: SpeechChunk | Pending | None) -> None:
        self._job, self._is_text_pending = None, isinstance(chunk, Pending)
        if isinstance(chunk, Pending):
            return
        if chunk:
            self.record_stage("audio")
            self._resampler = self._resampler or Resampler(chunk.rate_hz, self._rate_hz)
            self._unplayed_words += (
                (self._generated_samples + round(word.midpoint_s * self._rate_hz), word.text)
                for word in chunk.words
            )
        self._is_generation_done = chunk is None
        if self._resampler:
            samples = self._resampler.push(chunk.samples) if chunk else self._resampler.flush()
            self._unwritten_audio.append(samples)
            if len(audible_indices := np.flatnonzero(np.abs(samples) >= AUDIBLE_AMPLITUDE)):
                self._audible_end_samples = self._generated_samples + int(audible_indices[-1])
            self._generated_samples += len(samples)
        self._fill_buffer()
