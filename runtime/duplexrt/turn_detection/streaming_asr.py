"""Streaming ASR on top of an offline model: buffers the open turn's audio and transcribes it repeatedly."""

from collections import deque
from collections.abc import Callable

import numpy as np

from duplexrt._kernels import AudioHistory
from duplexrt.audio.types import InputBlock
from duplexrt.duplex.scheduler import Job, JobGroup, Priority
from duplexrt.models.asr import AsrHints, AsrResult, AsrStream, BiasedAsrStream
from duplexrt.models.silero_vad import FRAME_SAMPLES
from duplexrt.models.whisper import MAX_SAMPLES
from duplexrt.text.words import join_words
from duplexrt.utils.arrays import Floats, ms_to_samples
from duplexrt.utils.steps import Result, Steps

PRE_ROLL_SAMPLES = ms_to_samples(320)
INTERIM_INTERVAL_SAMPLES = ms_to_samples(640)
# Each ASR pass covers a whole segment, so a long turn is split: at a pause once the segment has SEGMENT_SAMPLES,
# or at the frame of lowest energy once it has MAX_SEGMENT_SAMPLES.
SEGMENT_SAMPLES = ms_to_samples(8000)
MAX_SEGMENT_SAMPLES = ms_to_samples(15_000)
SPLIT_SEARCH_FRAMES = 100
MAX_RESTORED_CHUNKS = 16
MAX_PREFIX_GAP_SAMPLES = ms_to_samples(1000)  # For example, between "Okay," and the request that follows it.


class StreamingAsr:
    """Holds the audio and transcript of the open turn. The Listener decides where speech starts and pauses.

    Positions are samples of the conversation's clock.
    """

    def __init__(self, asr: AsrStream, jobs: JobGroup, get_hints: Callable[[], AsrHints] = AsrHints) -> None:
        self.asr = asr
        self.jobs = jobs
        self._get_hints = get_hints
        self.history = AudioHistory(2 * MAX_SAMPLES)
        self.position_samples = 0  # The end of the audio that the Listener has processed.
        self.audio_filter: Callable[[Floats, int], Floats] = lambda samples, start_sample: samples
        # Unsuppressed audio from the echo canceller, as (start sample, samples).
        self._restored_chunks: deque[tuple[int, Floats]] = deque(maxlen=MAX_RESTORED_CHUNKS)
        self._transcribed_end = 0
        self._tentative_span: range | None = None  # Set by `mark_tentative_prefix`.
        self._transient_jobs: list[Job] = []
        self._segment_jobs: list[Job] = []
        self.clear()

    def clear(self) -> None:
        """Close the turn and cancel its jobs."""
        _cancel_jobs(self._transient_jobs)
        _cancel_jobs(self._segment_jobs)
        self.is_turn_open = False
        # For the last segment. The caller stores each result that it accepts.
        self.segment_result = AsrResult()
        self._turn_start = self._segment_start = self._next_interim_sample = 0
        self._prefix_start: int | None = None  # The start of a tentative span just before this turn.
        self._finalized_text = ""  # The text of the turn's earlier segments.
        self._pause_sample: int | None = None  # The end of `segment_result`'s audio, if that is in a pause.

    @property
    def text(self) -> str:
        return join_words([self._finalized_text, self.segment_result.text])

    def push_audio(self, block: InputBlock) -> None:
        if block.restored_samples is not None:
            start_sample = self.history.end_sample - len(block.restored_samples)
            self._restored_chunks.append((start_sample, block.restored_samples))
        self.history.append(block.samples)

    def advance_position(self, step_samples: int) -> bool:
        """Advance by `step_samples` if that much audio is buffered, and return whether it was."""
        if self.position_samples + step_samples > self.history.end_sample:
            return False
        self.position_samples += step_samples
        return True

    def start_speech(self, onset_sample: int) -> None:
        """Open a turn, or resume the open turn after a pause."""
        _cancel_jobs(self._transient_jobs)
        self._next_interim_sample = self.position_samples + INTERIM_INTERVAL_SAMPLES
        pre_roll_start = onset_sample - PRE_ROLL_SAMPLES
        if not self.is_turn_open:
            self._turn_start = self._segment_start = max(pre_roll_start, self._transcribed_end)
            if self._tentative_span and onset_sample - self._tentative_span.stop < MAX_PREFIX_GAP_SAMPLES:
                self._prefix_start = self._tentative_span.start
        if self._pause_sample is not None and self.position_samples - self._segment_start >= SEGMENT_SAMPLES:
            self._finalize_segment(self.segment_result)
            self._segment_start, self.segment_result = max(pre_roll_start, self._pause_sample), AsrResult()
        self.is_turn_open, self._pause_sample, self._tentative_span = True, None, None

    def continue_speech(self, on_interim_result: Callable[[AsrResult], None] | None) -> None:
        """Split the segment if it is too long, and start an interim ASR pass if one is due."""
        if self.position_samples - self._segment_start >= MAX_SEGMENT_SAMPLES:
            self._split_segment()
        is_interim_due = self.position_samples >= self._next_interim_sample
        if on_interim_result and is_interim_due and not self.jobs.has_pending_jobs(Priority.LISTENING):
            self._next_interim_sample = self.position_samples + INTERIM_INTERVAL_SAMPLES
            self._transcribe_segment(on_interim_result)

    def pause_speech(self, on_final_result: Callable[[Floats, AsrResult], None]) -> Floats:
        """Start a final ASR pass. Return the turn's audio, which `on_final_result` also receives."""
        pause_sample = self.position_samples
        audio = self.get_audio_from(max(self._turn_start, pause_sample - MAX_SAMPLES))

        def on_result(result: AsrResult) -> None:
            self._pause_sample = pause_sample
            on_final_result(audio, result)

        self._transcribe_segment(on_result)
        return audio

    def mark_tentative_prefix(self, speech_end_samples: int) -> None:
        """Record that the turn looks like a backchannel or noise, but could be the start of the next turn."""
        self._tentative_span = range(self._turn_start, speech_end_samples)

    def include_tentative_prefix(self) -> None:
        """Extend the turn backward over the tentative span that preceded it, if there is one."""
        if self._prefix_start is not None and self._segment_start == self._turn_start:
            self._turn_start = self._segment_start = self._prefix_start

    def submit_transient_job(self, steps: Steps[Result], on_result: Callable[[Result], None]) -> None:
        """Submit a job that is cancelled if speech starts or pauses before it finishes."""
        self._transient_jobs.append(self.jobs.submit(Priority.LISTENING, steps, on_result))

    def get_audio_from(self, start_sample: int) -> Floats:
        """Return the audio up to `position_samples`, with the restored chunks and `audio_filter` applied."""
        samples = self.history.read_window(start_sample, self.position_samples - start_sample)
        for chunk_start, chunk in self._restored_chunks:
            offset = chunk_start - start_sample
            overlap = samples[max(offset, 0) : max(offset + len(chunk), 0)]
            overlap[:] = chunk[max(-offset, 0) :][: len(overlap)]
        return self.audio_filter(samples, start_sample)

    def _split_segment(self) -> None:
        search_start = self.position_samples - SPLIT_SEARCH_FRAMES * FRAME_SAMPLES
        energies = np.square(self.get_audio_from(search_start)).reshape(SPLIT_SEARCH_FRAMES, -1).sum(axis=1)
        split_sample = search_start + int(energies.argmin()) * FRAME_SAMPLES + FRAME_SAMPLES // 2
        _cancel_jobs(self._transient_jobs)
        audio = self.get_audio_from(self._segment_start)[: split_sample - self._segment_start]
        steps = self._create_asr_steps(audio)
        self._segment_jobs.append(self.jobs.submit(Priority.LISTENING, steps, self._finalize_segment))
        self._segment_start, self.segment_result = split_sample, AsrResult()

    def _transcribe_segment(self, on_result: Callable[[AsrResult], None]) -> None:
        self._transcribed_end = self.position_samples
        _cancel_jobs(self._transient_jobs)
        audio = self.get_audio_from(self._segment_start)
        self.submit_transient_job(self._create_asr_steps(audio), on_result)

    def _create_asr_steps(self, audio: Floats) -> Steps[AsrResult]:
        if (hints := self._get_hints()) and isinstance(self.asr, BiasedAsrStream):
            return self.asr.transcribe_with_hints(audio, self.segment_result.tokens, hints)
        return self.asr.transcribe_steps(audio, self.segment_result.tokens)

    def _finalize_segment(self, result: AsrResult) -> None:
        self._finalized_text = join_words([self._finalized_text, result.text])


def _cancel_jobs(jobs: list[Job]) -> None:
    while jobs:
        jobs.pop().is_cancelled = True
