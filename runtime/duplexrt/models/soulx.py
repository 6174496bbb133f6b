"""SoulX-Duplug predicts the user's state for each 160 ms chunk, from its two audio codes and its new words."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
from tokenizers import Tokenizer

from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import DecoderSpec, Engine, FeatureExtractor, Tensor
from duplexrt.events import UserState
from duplexrt.models.decoder import TOKENIZER_FILE, Decoder, DecoderStream
from duplexrt.utils.arrays import Array, Floats, ms_to_samples

Label = UserState
LABELS: tuple[Label, ...] = get_args(Label)

ENCODER_FILE = "tokenizer.onnx"
LOOK_BACK_SAMPLES = ms_to_samples(960)
CHUNK_SAMPLES = ms_to_samples(160)
LOOK_AHEAD_SAMPLES = ms_to_samples(40)
WINDOW_SAMPLES = LOOK_BACK_SAMPLES + CHUNK_SAMPLES + LOOK_AHEAD_SAMPLES
PADDED_SAMPLES = ms_to_samples(1200)  # WINDOW_SAMPLES, rounded up to a multiple of a code's duration.
FRAMES = 120
MAX_STEP_CHUNKS = 4
OUTPUT_CODES = 2 * MAX_STEP_CHUNKS
CAPACITY_TOKENS = 1024
UNIT_TOKENS = 64
MAX_TEXT_TOKENS = 64


class SoulxRules(msgspec.Struct, frozen=True):
    """The field names are those of upstream's config."""

    max_wait_num: int = 8  # The number of idle chunks that ends an incomplete turn.
    max_mistake_num: int = 3  # The number of speech chunks without words that forces an endpoint prediction.
    far_field_threshold: float = 0.02  # The RMS below which speech does not open a turn.


class SoulxSpec(msgspec.Struct, frozen=True):
    decoder: DecoderSpec
    mel_bins: int
    prompt: list[int]
    end_of_text: int
    states: dict[Label, int]
    # The index of audio code 0 in the embedding table, where the codes follow the text tokens.
    first_code: int
    rules: SoulxRules


class Soulx:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = read_spec(model_directory, SoulxSpec)
        self.encoder = engine.load(model_directory / ENCODER_FILE)
        self.decoder = Decoder(engine, model_directory, self.spec.decoder)
        self.tokenizer = Tokenizer.from_file(str(model_directory / TOKENIZER_FILE))
        self._log_mel = self.encoder.kernels.create_log_mel(self.spec.mel_bins)

    def encode_audio(self, window: Floats) -> Array:
        """Return a pair of audio codes for each of the last MAX_STEP_CHUNKS chunks of `window`."""
        (scores,) = self.encoder.run({"mel": extract_features(self._log_mel, window)})
        code_pairs: Array = scores[0].argmax(axis=1).reshape(-1, 2)
        return code_pairs

    def encode_text(self, text: str) -> list[int]:
        return [*self.tokenizer.encode(text).ids[-MAX_TEXT_TOKENS:], self.spec.end_of_text]


def extract_features(log_mel: FeatureExtractor, window: Floats) -> Tensor:
    return log_mel.compute(np.pad(window, (0, PADDED_SAMPLES - len(window))))[None]


class SoulxStream:
    """The sequence of one turn. Each chunk adds its audio codes, its text, an end-of-text token and its label."""

    def __init__(self, model: Soulx) -> None:
        self._model, self._spec = model, model.spec
        self._stream = DecoderStream(model.decoder, CAPACITY_TOKENS)
        self._stream.feed_tokens(model.spec.prompt)
        self._stream.window.pin_prefix()
        self.reset()

    def reset(self) -> None:
        self._stream.window.clear()
        self._label: Label | None = None
        self._wordless_chunk_count = 0
        self._previous_text_tokens: list[int] = []  # They are in the KV cache, and may still be corrected.
        self._chunk_tokens: list[int] = []  # The tokens after those, through the open chunk's audio codes.
        self._logits = np.zeros(0, np.float32)

    def open_chunk(self, code_pairs: Array) -> bool:
        """Feed the audio codes of a chunk, and return whether the model expects it to contain words.

        Any pairs before the last are chunks that were skipped under load. They repeat the previous label.
        """
        spec, window = self._spec, self._stream.window
        label_token = spec.states[self._label or "idle"]
        self._chunk_tokens = [label_token] if self._label else []
        for pair in (code_pairs + spec.first_code).tolist():
            self._chunk_tokens += [*pair, spec.end_of_text, label_token]
        del self._chunk_tokens[-2:]
        replayed_tokens: list[int] = []
        if window.length - window.closed_length >= UNIT_TOKENS + len(self._previous_text_tokens):
            # The previous text moves to the new unit, because a closed unit cannot be rolled back.
            replayed_tokens = self._previous_text_tokens
            self._roll_back(len(replayed_tokens))
            window.close_unit()
        # Most chunks have no words, and for those this pass also computes the label's logits.
        tokens = [*replayed_tokens, *self._chunk_tokens, spec.end_of_text]
        text_logits, self._logits = self._stream.feed_tokens(tokens, 2)
        return bool(text_logits.argmax() != spec.end_of_text)

    def close_chunk(self, text: str, correction: str | None = None) -> Label | None:
        """Feed the open chunk's `text`, and return its label, or None if the model predicts no label token.

        `correction` replaces the text of the previous chunk.
        """
        spec, text_tokens = self._spec, self._model.encode_text(text)
        if correction is not None and self._previous_text_tokens:
            self._roll_back(len(self._previous_text_tokens) + len(self._chunk_tokens) + 1)
            self._feed_tokens([*self._model.encode_text(correction), *self._chunk_tokens, *text_tokens])
        elif text:
            self._roll_back(1)
            self._feed_tokens(text_tokens)
        predicted_token = int(self._logits.argmax())
        label = next((label for label, token in spec.states.items() if token == predicted_token), None)
        self._wordless_chunk_count = self._wordless_chunk_count + 1 if label == "nonidle" and not text else 0
        has_speech_ended = (self._label, label) == ("nonidle", "idle")
        if has_speech_ended or self._wordless_chunk_count >= spec.rules.max_mistake_num:
            is_complete = self._logits[spec.states["complete"]] > self._logits[spec.states["incomplete"]]
            label = "complete" if is_complete else "incomplete"
        self._label, self._previous_text_tokens = label, text_tokens
        return label

    def _roll_back(self, token_count: int) -> None:
        self._stream.window.rollback(self._stream.window.length - token_count)

    def _feed_tokens(self, tokens: Sequence[int]) -> None:
        (self._logits,) = self._stream.feed_tokens(tokens)
