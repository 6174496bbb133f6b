"""MiniMind-O's turn-taking rule: 128 ms of speech opens a turn or barges in, and 800 ms of silence ends it."""

from duplexrt.audio.types import InputBlock
from duplexrt.duplex.signals import EndpointPrediction, SignalCallback
from duplexrt.models.silero_vad import FRAME_SAMPLES, LOOK_BACK_SAMPLES, WINDOW_SAMPLES, SileroVad, VadStream
from duplexrt.turn_detection.signal_emitter import TurnSignalEmitter
from duplexrt.turn_detection.speaker_gate import DITHER
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.arrays import ms_to_samples

STEP_SAMPLES = 2 * FRAME_SAMPLES
MIN_SPEECH_PROBABILITY = 0.8
MIN_SPEECH_SAMPLES = ms_to_samples(128)
ENDPOINT_DELAY_SAMPLES = ms_to_samples(832)  # 800 ms, rounded up to a multiple of STEP_SAMPLES.


class VadListener:
    def __init__(self, vad: SileroVad, streaming_asr: StreamingAsr, emit_signal: SignalCallback) -> None:
        self._vad_stream = VadStream(vad)
        self._streaming_asr = streaming_asr
        self._emitter = TurnSignalEmitter(streaming_asr, emit_signal)
        self._speech_samples = 0

    def push_audio(self, block: InputBlock, is_replying: bool) -> None:
        streaming_asr = self._streaming_asr
        streaming_asr.push_audio(block)
        while streaming_asr.advance_position(STEP_SAMPLES):
            position = streaming_asr.position_samples
            is_speech = self.predict_speech() > MIN_SPEECH_PROBABILITY and not block.is_echo
            self._speech_samples = self._speech_samples + STEP_SAMPLES if is_speech else 0
            if is_speech and (streaming_asr.is_turn_open or self._speech_samples >= MIN_SPEECH_SAMPLES):
                self._emitter.on_speech(position - self._speech_samples, emit_interim=True)
                if is_replying:
                    self._emitter.emit_barge_in()
            elif self._emitter.is_speaking:
                self._emitter.on_pause(position - STEP_SAMPLES, EndpointPrediction(1, ENDPOINT_DELAY_SAMPLES))

    def predict_speech(self) -> float:
        """Return the highest speech probability among the frames of the last step."""
        history, end = self._streaming_asr.history, self._streaming_asr.position_samples
        starts = range(end - STEP_SAMPLES - LOOK_BACK_SAMPLES, end - LOOK_BACK_SAMPLES, FRAME_SAMPLES)
        windows = (history.read_window(start, WINDOW_SAMPLES) + DITHER for start in starts)
        return max(map(self._vad_stream.predict_speech, windows))

    def set_last_reply(self, text: str) -> None:
        """Ignore `text`: this Listener endpoints on the silence duration alone."""

    def close_turn(self) -> None:
        self._emitter.close_turn()
