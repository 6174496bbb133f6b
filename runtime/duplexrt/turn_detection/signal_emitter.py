"""Converts a Listener's speech and pause decisions into signals for the state machine.

Every Listener emits through `TurnSignalEmitter`, so utterance classification exists only here.
"""

from duplexrt.duplex.signals import (
    EndpointPrediction,
    InterimTranscript,
    SignalCallback,
    SpeechPaused,
    SpeechStarted,
    Turn,
    UtteranceType,
)
from duplexrt.models.asr import AsrResult
from duplexrt.turn_detection import barge_in
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.arrays import Floats


class TurnSignalEmitter:
    """Drives `streaming_asr` for the open turn, and emits the turn's signals.

    It trusts every ASR result. A subclass with acoustic evidence overrides `_accept_interim_result`,
    `_accept_final_result` and `_is_low_confidence`.
    """

    def __init__(self, streaming_asr: StreamingAsr, emit_signal: SignalCallback) -> None:
        self._streaming_asr = streaming_asr
        self._emit_signal = emit_signal
        self.is_speaking = False

    def close_turn(self) -> None:
        self._streaming_asr.clear()
        self.is_speaking = False

    def on_speech(self, onset_sample: int, emit_interim: bool = False) -> None:
        """Handle one step of speech. With `emit_interim`, run ASR periodically and emit interim transcripts."""
        if not self.is_speaking:
            self.is_speaking = True
            self._streaming_asr.start_speech(onset_sample)
            self._emit_signal(SpeechStarted())
        self._streaming_asr.continue_speech(self._on_interim_result if emit_interim else None)

    def emit_interim_transcript(self, text: str) -> None:
        """Emit `text` as the turn's interim transcript."""
        is_barge_in = self._classify_utterance(text) is UtteranceType.COMPLETE and not barge_in.is_brief(text)
        self._emit_signal(InterimTranscript(text, is_barge_in))

    def emit_barge_in(self) -> None:
        """Report a barge-in whatever the transcript is, for a Listener that decides from audio alone."""
        self._emit_signal(InterimTranscript(self._streaming_asr.text, is_barge_in=True))

    def on_pause(
        self, speech_end_samples: int, prediction: EndpointPrediction | None, is_backchannel: bool = False
    ) -> Floats:
        """Transcribe the turn, then emit `SpeechPaused` and `prediction`. Return the turn's audio.

        If `prediction` is None, the caller emits one later. `is_backchannel` is the Listener's acoustic
        classification, which applies only if the transcript is a fragment.
        """

        def on_final_result(audio: Floats, result: AsrResult) -> None:
            self._accept_final_result(result, speech_end_samples)
            text = self._streaming_asr.text
            utterance_type = self._classify_utterance(text)
            if is_backchannel and utterance_type is UtteranceType.FRAGMENT:
                utterance_type = UtteranceType.BACKCHANNEL
            turn = Turn(text, audio, barge_in.has_uncertain_first_token(self._streaming_asr.segment_result))
            self._emit_signal(SpeechPaused(turn, speech_end_samples, utterance_type))
            if prediction:
                self._emit_signal(prediction)

        self.is_speaking = False
        return self._streaming_asr.pause_speech(on_final_result)

    def _accept_interim_result(self, result: AsrResult) -> None:
        self._streaming_asr.segment_result = result

    def _accept_final_result(self, result: AsrResult, speech_end_samples: int) -> None:
        self._streaming_asr.segment_result = result

    def _is_low_confidence(self) -> bool:
        return False

    def _on_interim_result(self, result: AsrResult) -> None:
        self._accept_interim_result(result)
        self.emit_interim_transcript(self._streaming_asr.text)

    def _classify_utterance(self, text: str) -> UtteranceType:
        if barge_in.is_backchannel(text):
            return UtteranceType.BACKCHANNEL
        if self._is_low_confidence():
            return UtteranceType.LOW_CONFIDENCE
        return UtteranceType.FRAGMENT if barge_in.is_fragment(text) else UtteranceType.COMPLETE
