"""The cascade Listener: VAD with speaker gating, streaming ASR, and endpointing from prosody and text."""

from functools import partial

from duplexrt.audio.types import InputBlock
from duplexrt.duplex.signals import (
    EndpointPrediction,
    EnergyOnset,
    SignalCallback,
    StopCommandDetected,
    UtteranceType,
)
from duplexrt.models.asr import AsrResult
from duplexrt.models.silero_vad import FRAME_SAMPLES, WINDOW_SAMPLES, SileroVad
from duplexrt.models.smart_turn import SmartTurn
from duplexrt.text.words import is_question
from duplexrt.turn_detection import barge_in
from duplexrt.turn_detection.endpointing import EndpointFeatures, extract_features, predict_end_of_turn
from duplexrt.turn_detection.onset_detector import EnergyOnsetDetector
from duplexrt.turn_detection.signal_emitter import TurnSignalEmitter
from duplexrt.turn_detection.speaker_gate import SpeakerGate
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.arrays import BLOCK_SAMPLES, ms_to_samples, samples_to_seconds
from duplexrt.utils.steps import wrap_as_step

PAUSE_SAMPLES = ms_to_samples(64)  # The silence after which the turn is transcribed and a reply is prepared.


class GatedSignalEmitter(TurnSignalEmitter):
    """Checks each ASR result against the speaker gate, and discards noise and background speech."""

    def __init__(self, streaming_asr: StreamingAsr, emit_signal: SignalCallback, gate: SpeakerGate) -> None:
        super().__init__(streaming_asr, emit_signal)
        self._gate = gate
        self.last_reply = ""
        self.is_replying = False

    def _accept_interim_result(self, result: AsrResult) -> None:
        streaming_asr = self._streaming_asr
        # A clipped "no" can score as noise. "Yeah" gets no such exemption, because noise is often transcribed as it.
        is_expected_no = (
            is_question(self.last_reply) and not self.is_replying and barge_in.is_bare_no(result.text)
        )
        is_noise = not is_expected_no and barge_in.is_noise(result, self._gate.vad_stats)
        streaming_asr.segment_result = AsrResult() if is_noise or self._gate.is_background_speaker else result
        is_provisional = self.is_speaking and barge_in.is_brief(streaming_asr.text)
        if streaming_asr.segment_result.text and not (is_provisional or self._is_ignorable()):
            self._gate.confirm_speaker()
            if self.is_replying:  # After a question has finished, an earlier "yes" could be taken as consent.
                streaming_asr.include_tentative_prefix()

    def _accept_final_result(self, result: AsrResult, speech_end_samples: int) -> None:
        vad_stats = self._gate.vad_stats
        # During a reply, residual echo makes real words score as noise.
        is_noise = not self.is_replying and barge_in.is_noise(result, vad_stats)
        biased_result = result if is_noise else barge_in.bias_toward_stop(result, vad_stats)
        self._accept_interim_result(biased_result if self.is_replying else result)
        if self._gate.is_background_speaker:
            return
        if biased_result is not result:
            self._emit_signal(StopCommandDetected())
        if self.is_replying and (not self._streaming_asr.text or self._is_ignorable()):
            self._streaming_asr.mark_tentative_prefix(speech_end_samples)

    def _is_low_confidence(self) -> bool:
        result = self._streaming_asr.segment_result
        return bool(result.text) and barge_in.is_low_confidence(result, self._gate.vad_stats)

    def _is_ignorable(self) -> bool:
        """Return whether a reply would continue through the turn's current transcript."""
        utterance_type = self._classify_utterance(self._streaming_asr.text)
        return utterance_type in (UtteranceType.BACKCHANNEL, UtteranceType.LOW_CONFIDENCE)


class CascadeListener:
    def __init__(
        self, vad: SileroVad, turn_model: SmartTurn, streaming_asr: StreamingAsr, emit_signal: SignalCallback
    ) -> None:
        self._turn_model = turn_model
        self._speaker_gate = SpeakerGate(vad)
        self._streaming_asr = streaming_asr
        streaming_asr.audio_filter = self._speaker_gate.mute_background_speech
        self._emit_signal = emit_signal
        self._emitter = GatedSignalEmitter(streaming_asr, emit_signal, self._speaker_gate)
        self._longest_pause_samples = 0
        self.endpoint_features: EndpointFeatures | None = None  # Those of the latest pause.
        self.close_turn()

    def close_turn(self) -> None:
        self._emitter.close_turn()
        self._speaker_gate.close_turn()
        self._speech_end_samples = 0
        self._onset_detector: EnergyOnsetDetector | None = None  # Set only during a pause.
        # The speaker's pause length carries over to later turns, with decay.
        self._longest_pause_samples //= 2

    def set_last_reply(self, text: str) -> None:
        self._emitter.last_reply = text

    def set_awake(self, is_awake: bool) -> None:
        self._speaker_gate.is_awaiting_wake_phrase = not is_awake

    def push_audio(self, block: InputBlock, is_replying: bool) -> None:
        streaming_asr, history = self._streaming_asr, self._streaming_asr.history
        streaming_asr.push_audio(block)
        self._emitter.is_replying = is_replying
        while streaming_asr.advance_position(FRAME_SAMPLES):
            position_samples = streaming_asr.position_samples
            window = history.read_window(position_samples - WINDOW_SAMPLES, WINDOW_SAMPLES)
            if self._speaker_gate.process_frame(window, block.is_echo, is_replying):
                self._on_speech(position_samples)
            elif self._emitter.is_speaking and position_samples - self._speech_end_samples >= PAUSE_SAMPLES:
                self._on_pause()
        if self._onset_detector and not block.is_echo:
            latest_samples = history.read_window(history.end_sample - BLOCK_SAMPLES, BLOCK_SAMPLES)
            if self._onset_detector.detect_onset(latest_samples):
                self._emit_signal(EnergyOnset())

    def _on_speech(self, position_samples: int) -> None:
        if self._streaming_asr.is_turn_open and not self._emitter.is_speaking:
            pause_samples = position_samples - self._speech_end_samples
            self._longest_pause_samples = max(self._longest_pause_samples, pause_samples)
        self._speech_end_samples, self._onset_detector = position_samples, None
        self._emitter.on_speech(self._speaker_gate.onset_sample, emit_interim=True)

    def _on_pause(self) -> None:
        self._speech_end_samples = self._speaker_gate.correct_speech_end(self._speech_end_samples)
        audio = self._emitter.on_pause(self._speech_end_samples, prediction=None)
        self._onset_detector = EnergyOnsetDetector(audio)
        steps = wrap_as_step(partial(self._turn_model.predict_end_of_turn, audio))
        self._streaming_asr.submit_transient_job(steps, self._on_acoustic_prediction)

    def _on_acoustic_prediction(self, probability: float) -> None:
        longest_pause_s = samples_to_seconds(self._longest_pause_samples)
        self.endpoint_features = extract_features(
            probability, self._streaming_asr.text, longest_pause_s, self._emitter.last_reply
        )
        self._emit_signal(EndpointPrediction(predict_end_of_turn(self.endpoint_features)))
