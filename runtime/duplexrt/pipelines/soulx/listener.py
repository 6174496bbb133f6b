"""A Listener that runs SoulX-Duplug every 160 ms to predict the user's state.

It never builds a backlog. A late step feeds up to MAX_STEP_CHUNKS pending chunks in one pass and labels the
newest. Older chunks reach only the ASR model.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from duplexrt.audio.types import InputBlock
from duplexrt.duplex.scheduler import Priority
from duplexrt.duplex.signals import BackchannelDetected, EndpointPrediction, GuidanceText, SignalCallback
from duplexrt.models.asr import AsrResult
from duplexrt.models.soulx import (
    CHUNK_SAMPLES,
    LOOK_AHEAD_SAMPLES,
    MAX_STEP_CHUNKS,
    WINDOW_SAMPLES,
    Label,
    Soulx,
    SoulxStream,
)
from duplexrt.pipelines.soulx.transcript_diff import TranscriptDelta, TranscriptDiffer
from duplexrt.text.words import is_question
from duplexrt.turn_detection.signal_emitter import TurnSignalEmitter
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.arrays import Floats, ms_to_samples
from duplexrt.utils.steps import Steps

GUIDANCE_SAMPLES = ms_to_samples(3360)  # The audio that ASR transcribes to guide the model.
ONSET_CHUNKS = 3  # The model reports speech this many chunks after its onset.
MAX_IDLE_CHUNKS = 200
# While the user is silent, each step is followed by this ratio of its duration, which is left to the Responder.
IDLE_RATIO = 0.5


class _ChunkPrediction(NamedTuple):
    label: Label | None
    delta: TranscriptDelta
    is_quiet: bool  # The chunk's RMS is below the far-field threshold.


class SoulxListener:
    def __init__(self, model: Soulx, streaming_asr: StreamingAsr, emit_signal: SignalCallback) -> None:
        self._model, self._stream, self._rules = model, SoulxStream(model), model.spec.rules
        self._streaming_asr = streaming_asr
        self._emitter = TurnSignalEmitter(streaming_asr, emit_signal)
        self._emit_signal = emit_signal
        self._is_step_running = self._is_answer_expected = self._is_replying = self._has_speech = False
        self._next_step_sample = self._context_start_sample = 0
        self._is_reset_pending = True
        self._differ, self._guidance_result = TranscriptDiffer(), AsrResult()

    def push_audio(self, block: InputBlock, is_replying: bool) -> None:
        self._streaming_asr.push_audio(block)
        self._is_replying = is_replying
        self._submit_step_if_due()

    def set_last_reply(self, text: str) -> None:
        self._is_answer_expected = is_question(text)

    def close_turn(self) -> None:
        self._emitter.close_turn()
        if self._has_speech:
            self._request_reset()

    def _request_reset(self) -> None:
        """Make the next step clear the model's context, which only the scheduler thread may change."""
        self._is_reset_pending, self._has_speech = True, False
        self._context_start_sample = self._streaming_asr.position_samples

    def _submit_step_if_due(self) -> None:
        streaming_asr, now_samples = self._streaming_asr, self._streaming_asr.history.end_sample
        chunk_count = (now_samples - streaming_asr.position_samples) // CHUNK_SAMPLES
        if self._is_step_running or not chunk_count or now_samples < self._next_step_sample:
            return
        streaming_asr.advance_position(chunk_count * CHUNK_SAMPLES)
        position = streaming_asr.position_samples
        guidance_start = max(position - GUIDANCE_SAMPLES, self._context_start_sample) - LOOK_AHEAD_SAMPLES
        guidance_audio = streaming_asr.get_audio_from(guidance_start)[:-LOOK_AHEAD_SAMPLES]
        window = streaming_asr.get_audio_from(position - WINDOW_SAMPLES)
        steps = self._predict_chunk(
            window, min(chunk_count, MAX_STEP_CHUNKS), guidance_audio, self._is_reset_pending
        )
        self._is_step_running, self._is_reset_pending = True, False
        streaming_asr.jobs.submit(
            Priority.LISTENING, steps, partial(self._on_step_finished, now_samples, chunk_count)
        )

    def _predict_chunk(
        self, window: Floats, chunk_count: int, guidance_audio: Floats, should_reset: bool
    ) -> Steps[_ChunkPrediction]:
        if should_reset:
            self._stream.reset()
            self._differ, self._guidance_result = TranscriptDiffer(), AsrResult()
        code_pairs = self._model.encode_audio(window)[-chunk_count:]
        yield
        transcript = None
        if self._stream.open_chunk(code_pairs):
            self._guidance_result = yield from self._streaming_asr.asr.transcribe_steps(
                guidance_audio, self._guidance_result.tokens
            )
            transcript = self._guidance_result.text
        delta = self._differ.update(transcript)
        chunk = window[-CHUNK_SAMPLES - LOOK_AHEAD_SAMPLES : -LOOK_AHEAD_SAMPLES]
        is_quiet = float(np.sqrt(np.square(chunk).mean())) < self._rules.far_field_threshold
        return _ChunkPrediction(self._stream.close_chunk(*delta), delta, is_quiet)

    def _on_step_finished(self, start_sample: int, chunk_count: int, prediction: _ChunkPrediction) -> None:
        self._is_step_running = False
        if not self._is_reset_pending:  # Otherwise the turn was closed while the step ran.
            self._apply_prediction(prediction, chunk_count)
        now_samples = self._streaming_asr.history.end_sample
        idle_samples = 0 if self._emitter.is_speaking else round(IDLE_RATIO * (now_samples - start_sample))
        self._next_step_sample = now_samples + idle_samples

    def _apply_prediction(self, prediction: _ChunkPrediction, chunk_count: int) -> None:
        label, position = prediction.label, self._streaming_asr.position_samples
        if label == "nonidle" and not self._has_speech and prediction.is_quiet:
            self._emit_signal(GuidanceText("", ""))
            self._request_reset()
            return
        self._emit_signal(GuidanceText(prediction.delta.text, self._differ.recent_text))
        is_short_answer = label == "backchannel" and self._is_answer_expected and not self._is_replying
        if label == "idle" and not self._emitter.is_speaking:
            if (
                not self._has_speech
                and position - self._context_start_sample > MAX_IDLE_CHUNKS * CHUNK_SAMPLES
            ):
                self._request_reset()
        elif label == "nonidle" or self._has_speech or is_short_answer:
            self._has_speech = True
            self._emitter.on_speech(position - (chunk_count + ONSET_CHUNKS) * CHUNK_SAMPLES)
            self._emitter.emit_interim_transcript(self._differ.full_text)
            if label != "nonidle":
                self._emit_pause(prediction)
        elif label != "incomplete":
            if label == "backchannel":
                self._emit_signal(BackchannelDetected())
            self._request_reset()

    def _emit_pause(self, prediction: _ChunkPrediction) -> None:
        label, position = prediction.label, self._streaming_asr.position_samples
        speech_end_samples = position - LOOK_AHEAD_SAMPLES
        if prediction.is_quiet:
            speech_end_samples -= CHUNK_SAMPLES
        if label == "complete":
            endpoint = EndpointPrediction(1, 0)
        else:
            # A backchannel chunk counts as the first idle chunk.
            wait_chunks = self._rules.max_wait_num - 1 if label == "backchannel" else self._rules.max_wait_num
            endpoint = EndpointPrediction(0, position + wait_chunks * CHUNK_SAMPLES - speech_end_samples)
        self._emitter.on_pause(speech_end_samples, endpoint, label == "backchannel")
        if label in ("complete", None):
            self._request_reset()
