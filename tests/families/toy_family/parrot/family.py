"""The family's Listener and Responder, and their registration."""

from functools import partial
from pathlib import Path

import numpy as np

from duplexrt.bundles.profile import register_profile
from duplexrt.duplex.protocols import CANNED, Intent, Responder
from duplexrt.duplex.signals import EndpointPrediction
from duplexrt.pipelines.registry import LISTENERS, RESPONDERS, ListenerLoader, ResponderLoader
from duplexrt.turn_detection.signal_emitter import TurnSignalEmitter

FRAME_SAMPLES = 3200
MIN_SPEECH_AMPLITUDE = 0.02
ENDPOINT_DELAY_SAMPLES = 24_000


class EnergyListener:
    """Ends the turn 1.5 s after the last loud frame."""

    def __init__(self, streaming_asr, emit_signal):
        self._streaming_asr = streaming_asr
        self._emitter = TurnSignalEmitter(streaming_asr, emit_signal)

    def push_audio(self, block, is_replying):
        self._streaming_asr.push_audio(block)
        while self._streaming_asr.advance_position(FRAME_SAMPLES):
            start = self._streaming_asr.position_samples - FRAME_SAMPLES
            if np.abs(self._streaming_asr.get_audio_from(start)).max() > MIN_SPEECH_AMPLITUDE:
                self._emitter.on_speech(start)
            elif self._emitter.is_speaking:
                self._emitter.on_pause(start, EndpointPrediction(1, ENDPOINT_DELAY_SAMPLES))

    def set_last_reply(self, text):
        pass

    def close_turn(self):
        self._emitter.close_turn()


class ParrotResponder(Responder):
    def __init__(self, prefix, tts):
        self._prefix, self._tts = prefix, tts

    def generate_reply(self, turn, task_snapshot=None):
        if task_snapshot:
            yield Intent.CHAT
        yield CANNED
        yield from self.synthesize_clauses([self._prefix, turn.text])

    def synthesize_clauses(self, clauses):
        for clause in clauses:
            yield clause
            if isinstance(clause, str):
                yield from self._tts.synthesize_stream(clause)


def load_responder(context):
    prefix = context.load_model("reply_prefix", lambda engine, path: (path / "prefix.txt").read_text())
    return partial(ParrotResponder, prefix, context.load_tts())


LISTENERS.register_loader("energy", ListenerLoader((), lambda context: EnergyListener))
RESPONDERS.register_loader("parrot", ResponderLoader(("reply_prefix",), load_responder))
register_profile(Path(__file__).with_name("parrot.toml"))
