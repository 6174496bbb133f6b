"""MiniMind-O. At each position the thinker reads a token, and the talker its middle layer's state and eight codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

from duplexrt._kernels import MEDIA_ID
from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import EMBEDDINGS_FILE, DecoderSpec, Engine
from duplexrt.models.decoder import TOKENIZER_FILE, run_cached_graph
from duplexrt.models.llm import ChatFormat
from duplexrt.utils.arrays import Array, Floats

LOWER_FILE = "thinker_lower.onnx"
UPPER_FILE = "thinker_upper.onnx"
TALKER_FILE = "talker.onnx"
AUDIO_FILE = "audio_projector.onnx"
VISION_FILE = "vision_projector.onnx"
CODES_FILE = "codes.npy"
SPEAKER_FILE = "speaker.npy"
CODEBOOKS = 8
CAPACITY_TOKENS = 1536
MAX_STEPS = 512

Content = Sequence[int] | Floats  # Text tokens, or the embeddings of audio or of an image.


class MiniMindSpec(msgspec.Struct, frozen=True):
    lower: DecoderSpec
    upper: DecoderSpec
    talker: DecoderSpec
    chat: ChatFormat
    before_user: list[int]  # Used when there is no system message.
    after_user_thinking: list[int]
    end_of_thinking: list[int]
    end_token: int
    newline_token: int
    pad_code: int  # Codes from `pad_code - 1` upward are control codes, not audio.


class Speaker(msgspec.Struct, frozen=True):
    frames: list[list[int]] = []  # The codes of the reference audio.
    embedding: list[float] = []


class Speakers(msgspec.Struct, frozen=True):
    by_name: dict[str, Speaker]


@dataclass(frozen=True)
class MiniMindPrompt:
    tokens: Array  # Each MEDIA_ID is replaced by the next embedding in `media`.
    media: Floats
    codec_embeddings: Floats  # The talker's input at each position.
    is_thinking: bool


class MiniMindLogits(NamedTuple):
    text: Floats  # Empty unless the thinker's upper layers ran.
    codes: Floats  # [codebooks, codes]


class MiniMind:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = read_spec(model_directory, MiniMindSpec)
        self.lower, self.upper, self.talker, self._audio_projector, self._vision_projector = (
            engine.load(model_directory / file)
            for file in (LOWER_FILE, UPPER_FILE, TALKER_FILE, AUDIO_FILE, VISION_FILE)
        )
        self.embeddings = self.lower.kernels.load_embeddings(model_directory / EMBEDDINGS_FILE)
        self.tokenizer = Tokenizer.from_file(str(model_directory / TOKENIZER_FILE))
        self._code_embeddings = np.load(model_directory / CODES_FILE)
        self._speaker_projection = np.load(model_directory / SPEAKER_FILE)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text).ids
        return tokens

    def project_audio(self, hidden_states: Floats) -> Floats:
        embeddings: Floats = self._audio_projector.run({"rows": hidden_states[None]})[0][0]
        return embeddings

    def project_image(self, hidden_states: Floats) -> Floats:
        embeddings: Floats = self._vision_projector.run({"rows": hidden_states[None]})[0][0]
        return embeddings

    def embed_codes(self, codes: Array) -> Floats:
        """Return the talker's input embedding for each position. `codes` is [positions, codebooks]."""
        embeddings: Floats = self._code_embeddings[np.arange(CODEBOOKS), codes].mean(axis=1)
        return embeddings

    def build_prompt(
        self,
        message: Sequence[Content],
        context_tokens: Sequence[int] = (),
        speaker: Speaker | None = None,
        is_thinking: bool = False,
    ) -> MiniMindPrompt:
        """Build the thinker's and the talker's inputs for the user's `message`.

        `context_tokens` precede `message`, and default to `spec.before_user`.
        """
        spec, speaker = self.spec, speaker or Speaker()
        segments = [
            context_tokens or spec.before_user,
            *message,
            spec.after_user_thinking if is_thinking else spec.chat.after_user,
        ]
        token_ids: list[int] = []
        media_segments = []
        for segment in segments:
            if isinstance(segment, np.ndarray):
                media_segments.append(segment)
                token_ids += [MEDIA_ID] * len(segment)
            else:
                token_ids += segment
        media = np.concatenate(media_segments) if media_segments else np.zeros(0, np.float32)
        # The reference audio is aligned with the end of the prompt, and the speaker embedding directly precedes it.
        length = len(token_ids)
        codec_embeddings = self.embed_codes(np.full((1, CODEBOOKS), spec.pad_code)).repeat(length, axis=0)
        start = max(length - len(speaker.frames), 1 if speaker.embedding else 0)
        if speaker.frames:
            codec_embeddings[start:] = self.embed_codes(np.array(speaker.frames[start - length :]))
        if speaker.embedding:
            codec_embeddings[start - 1] = (self._speaker_projection * speaker.embedding).sum(axis=1)
        return MiniMindPrompt(np.array(token_ids), media, codec_embeddings, is_thinking)


class MiniMindStream:
    def __init__(self, model: MiniMind) -> None:
        self.model = model
        self._lower = model.lower.bind_cache(model.spec.lower, CAPACITY_TOKENS)
        self._upper = model.upper.bind_cache(model.spec.upper, CAPACITY_TOKENS)
        self._talker = model.talker.bind_cache(model.spec.talker, CAPACITY_TOKENS)

    def clear(self) -> None:
        for graph in self._lower, self._upper, self._talker:
            graph.window.clear()

    def feed_tokens(
        self, tokens: Sequence[int], codec_embeddings: Floats, media: Floats | None, needs_text_logits: bool
    ) -> MiniMindLogits:
        """Once `needs_text_logits` is false, the upper layers' KV cache lags, so it must stay false until `clear`."""
        count = len(tokens)
        embeddings = self.model.embeddings.flatten(tokens, media)
        (hidden_states,) = run_cached_graph(self._lower, {"embeddings": embeddings}, count)
        inputs = {"embeddings": hidden_states, "logit_rows": np.array([count - 1])}
        text_logits = np.zeros(0, np.float32)
        if needs_text_logits:
            text_logits = run_cached_graph(self._upper, inputs, count)[0].ravel()
        (code_logits,) = run_cached_graph(self._talker, inputs | {"codes": codec_embeddings[None]}, count)
        return MiniMindLogits(text_logits, code_logits.reshape(CODEBOOKS, -1))
