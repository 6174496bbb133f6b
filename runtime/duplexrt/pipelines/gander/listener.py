"""Feeds each second of audio to the thinker, and emits its decisions as signals.

The profile's Listener runs inside this one. It provides the transcript, stop commands and barge-in through its
TurnSignalEmitter, and only its endpoint predictions are replaced by the thinker's.
"""

import logging
from functools import partial

from duplexrt.audio.types import InputBlock
from duplexrt.duplex.scheduler import Priority
from duplexrt.duplex.signals import (
    EndpointPrediction,
    ListenerSignal,
    ModelInterrupted,
    SignalCallback,
    SpeechPaused,
    SpeechStarted,
    UnpromptedReply,
)
from duplexrt.models.gander.encoders import UNIT_SAMPLES
from duplexrt.pipelines.gander.thinker_loop import ThinkerLoop
from duplexrt.pipelines.registry import ListenerBuilder
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.arrays import ms_to_samples

# The turn ends unanswered after this delay, unless the thinker replies first.
NO_REPLY_PREDICTION = EndpointPrediction(0, ms_to_samples(4000))
MAX_LAG_UNITS = 2  # Beyond this lag, the backlog is skipped and processing resumes at the latest second.
# While a reply plays, each unit is followed by this ratio of its duration, which is left to the talker.
IDLE_RATIO = 0.5
logger = logging.getLogger("duplexrt")


class GanderListener:
    def __init__(
        self,
        thinker_loop: ThinkerLoop,
        build_asr_listener: ListenerBuilder,
        streaming_asr: StreamingAsr,
        emit_signal: SignalCallback,
    ) -> None:
        self._thinker_loop = thinker_loop
        self._asr_listener = build_asr_listener(streaming_asr, self._forward_signal)
        self._history, self._jobs = streaming_asr.history, streaming_asr.jobs
        self._emit_signal = emit_signal
        self._position_samples = self._next_unit_sample = self._reset_count = 0
        self._is_unit_running = self._is_user_speaking = self._is_replying = False
        self._is_endpoint_pending = self._has_logged_lag = False

    def push_audio(self, block: InputBlock, is_replying: bool) -> None:
        self._asr_listener.push_audio(block, is_replying)
        self._is_replying = is_replying
        self._submit_unit_if_due()
        user_turn, model_turn = self._thinker_loop.user_turn, self._thinker_loop.unclaimed_turn
        if self._is_endpoint_pending and user_turn and user_turn.is_answered:
            self._is_endpoint_pending = False
            self._emit_signal(EndpointPrediction(1))
        elif model_turn and (model_turn.is_backchannel or not user_turn):
            self._emit_signal(UnpromptedReply(model_turn.turn_id, model_turn.is_backchannel))

    def set_last_reply(self, text: str) -> None:
        self._asr_listener.set_last_reply(text)

    def close_turn(self) -> None:
        self._asr_listener.close_turn()
        self._is_user_speaking = self._is_endpoint_pending = False

    def _forward_signal(self, signal: ListenerSignal) -> None:
        if isinstance(signal, SpeechStarted | SpeechPaused):
            self._is_user_speaking, self._is_endpoint_pending = isinstance(signal, SpeechStarted), False
        elif isinstance(signal, EndpointPrediction):
            self._is_endpoint_pending, signal = True, NO_REPLY_PREDICTION
        self._emit_signal(signal)

    def _submit_unit_if_due(self) -> None:
        now_samples, thinker_loop = self._history.end_sample, self._thinker_loop
        if self._reset_count != thinker_loop.requested_reset_count:
            self._reset_count, self._position_samples = thinker_loop.requested_reset_count, now_samples
        if thinker_loop.is_asleep:
            # On waking, the thinker processes only the last units, which contain the wake phrase.
            self._position_samples = max(self._position_samples, now_samples - MAX_LAG_UNITS * UNIT_SAMPLES)
            return
        due_sample = max(self._position_samples + UNIT_SAMPLES, self._next_unit_sample)
        if self._is_unit_running or now_samples < due_sample:
            return
        if now_samples - self._position_samples > (1 + MAX_LAG_UNITS) * UNIT_SAMPLES:
            if not self._has_logged_lag:
                logger.warning("this machine is too slow for Gander, which will skip some input audio")
            self._position_samples, self._has_logged_lag = now_samples - UNIT_SAMPLES, True
        samples = self._history.read_window(self._position_samples, UNIT_SAMPLES)
        self._position_samples += UNIT_SAMPLES
        self._is_unit_running = True
        steps = thinker_loop.run_unit(samples, self._is_user_speaking)
        self._jobs.submit(Priority.LISTENING, steps, partial(self._on_unit_finished, now_samples))

    def _on_unit_finished(self, start_sample: int, has_interrupted: bool) -> None:
        now_samples, self._is_unit_running = self._history.end_sample, False
        idle_samples = round(IDLE_RATIO * (now_samples - start_sample)) if self._is_replying else 0
        self._next_unit_sample = now_samples + idle_samples
        if has_interrupted:
            self._emit_signal(ModelInterrupted())
