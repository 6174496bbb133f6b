"""Gander's talker turns the thinker's tokens and hidden states into speech codes, and token2wav those into audio."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from duplexrt._kernels import MEDIA_ID
from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import DecoderSpec, Engine
from duplexrt.models.decoder import Decoder, DecoderStream
from duplexrt.models.gander.flow import (
    CHUNK_CODES,
    LOOK_AHEAD_CODES,
    SILENCE_CODE,
    Flow,
    FlowSpec,
    FlowStream,
)
from duplexrt.models.gander.hift import Hift, HiftSpec, HiftStream
from duplexrt.models.sampling import apply_repetition_penalty, sample_index
from duplexrt.utils.arrays import Array, Floats

TEXT_FILE = "text.npy"
PROJECTOR_FILE = "projector.onnx"
UNIT_CODES = 50
UNIT_S = 2.0  # The duration of UNIT_CODES.
MAX_FINAL_UNIT_CODES = 250  # 10 s, in case the end code is never sampled.
TEMPERATURE = 0.8
REPETITION_PENALTY = 1.05
REPETITION_WINDOW_CODES = 16


class TalkerSpec(msgspec.Struct, frozen=True):
    decoder: DecoderSpec
    start_token: int
    end_code: int
    flow: FlowSpec
    hift: HiftSpec


class TalkerChunk(NamedTuple):
    """The text that the thinker generated in one unit."""

    tokens: list[int]
    hidden_states: Floats
    is_last: bool


class Talker:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = read_spec(model_directory, TalkerSpec)
        self.decoder = Decoder(engine, model_directory, self.spec.decoder)
        self.flow = Flow(engine, model_directory, self.spec.flow)
        self.hift = Hift(engine, model_directory, self.spec.hift)
        self._projector = engine.load(model_directory / PROJECTOR_FILE)
        self._text_embeddings = np.load(model_directory / TEXT_FILE, mmap_mode="r")

    def build_condition(self, chunk: TalkerChunk) -> Floats:
        embeddings: Floats = self._text_embeddings[[*chunk.tokens, self.spec.start_token]]
        if chunk.tokens:
            embeddings[:-1] += self._projector.run({"states": chunk.hidden_states[None]})[0][0]
        return embeddings

    def compute_scores(self, logits: Floats, previous_codes: list[int], may_end: bool) -> Array:
        recent_codes = previous_codes[-REPETITION_WINDOW_CODES:]
        scores: Array = apply_repetition_penalty(logits, recent_codes, REPETITION_PENALTY) / TEMPERATURE
        if not may_end:
            scores[self.spec.end_code] = -np.inf
        return scores


class TalkerStream:
    """Synthesizes one turn at a time. Its generators may be abandoned at any step."""

    def __init__(self, model: Talker, rng: np.random.Generator) -> None:
        self._model, self._rng = model, rng
        self._stream = DecoderStream(model.decoder, model.spec.decoder.max_positions)
        self._flow = FlowStream(model.flow)

    def start_turn(self) -> None:
        self._stream.window.clear()
        self._flow.reset()
        self._hift = HiftStream(self._model.hift, self._rng)
        self._pending_input: list[int] = []  # The last sampled code, which the decoder has not yet been fed.
        self._pending_codes = [SILENCE_CODE] * LOOK_AHEAD_CODES  # The codes that await token2wav.

    def synthesize(self, chunk: TalkerChunk) -> Iterator[Floats | None]:
        """Yield the audio of `chunk`, and None after each step that produces no audio."""
        for code in self.generate_codes(chunk):
            self._pending_codes.append(code)
            yield None
            if len(self._pending_codes) == CHUNK_CODES + LOOK_AHEAD_CODES:
                yield from self._vocode_pending(is_last=False)
        if chunk.is_last:
            yield from self._vocode_pending(is_last=True)

    def generate_codes(self, chunk: TalkerChunk) -> Iterator[int]:
        model, condition = self._model, self._model.build_condition(chunk)
        self._stream.window.close_unit()  # Only closed units can be evicted in a very long turn.
        logits = self._stream.feed_tokens(self._pending_input + [MEDIA_ID] * len(condition), media=condition)
        codes: list[int] = []
        for _ in range(MAX_FINAL_UNIT_CODES if chunk.is_last else UNIT_CODES):
            if codes:
                logits = self._stream.feed_tokens(codes[-1:])
            code = sample_index(model.compute_scores(logits[0], codes, chunk.is_last), self._rng)
            if code == model.spec.end_code:
                return
            codes.append(code)
            self._pending_input = [code]
            yield code

    def _vocode_pending(self, is_last: bool) -> Iterator[Floats | None]:
        mel = yield from self._flow.generate_mel(self._pending_codes, is_last)
        del self._pending_codes[:CHUNK_CODES]
        yield from self._hift.decode(mel, is_last)
