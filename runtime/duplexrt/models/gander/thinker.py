"""Gander's thinker. Its KV cache is a pinned system prompt and slate, then a sliding window of one-second units."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

from duplexrt._kernels import MEDIA_ID
from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import DecoderSpec, Engine
from duplexrt.errors import ConfigError
from duplexrt.models.decoder import (
    MAX_STEP_TOKENS,
    TOKENIZER_FILE,
    Decoder,
    DecoderStream,
    create_prefilled_stream,
)
from duplexrt.models.gander import encoders
from duplexrt.utils.arrays import Array, Floats

MAX_POSITIONS = 16_384
MAX_PREFIX_TOKENS = 4096
TOOLS_PLACEHOLDER = "{{运行时动态注入的 JSON Schema}}"


class ControlTokens(NamedTuple):
    message: int
    message_end: int
    unit: int
    unit_end: int
    image: int
    image_end: int
    call: int
    call_end: int
    response: int
    response_end: int
    listen: int
    speak: int
    interrupt: int
    backchannel: int
    continue_turn: int  # Replaces `listen` while the model's turn is open.
    turn_end: int
    chunk_end: int


_CONTROL_TOKEN_TEXTS = (
    "<|im_start|> <|im_end|> <unit> </unit> <image> </image> <tool_call> </tool_call> <tool_response> "
    "</tool_response> <|listen|> <|speak|> <|interrupt|> <|backchannel|> <|tts_bos|> <|turn_eos|> <|chunk_eos|>"
)
CONTROL_NAMES = dict(zip(ControlTokens._fields, _CONTROL_TOKEN_TEXTS.split(), strict=True))


class ThinkerSpec(msgspec.Struct, frozen=True):
    decoder: DecoderSpec
    controls: dict[str, int]  # The ID of every special token, by its text.
    system_prompt: str
    tools: str
    audio_encoder: encoders.AudioEncoderSpec = msgspec.field(name="hearing")
    vision_encoder: encoders.VisionEncoderSpec = msgspec.field(name="sight")


def encode_compact_json(value: object) -> str:
    """Serialize `value` with `<` escaped, so that no string in it can resemble a control token."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


class Thinker:
    def __init__(self, engine: Engine, model_directory: Path, has_tools: bool) -> None:
        self.spec = spec = read_spec(model_directory, ThinkerSpec)
        self.has_tools = has_tools
        self.controls = ControlTokens(*(spec.controls[name] for name in CONTROL_NAMES.values()))
        self.decoder = Decoder(engine, model_directory, spec.decoder)
        self.audio_encoder = engine.load(model_directory / encoders.AUDIO_ENCODER_FILE)
        self.vision_encoder = engine.load(model_directory / encoders.VISION_ENCODER_FILE)
        self.tokenizer = Tokenizer.from_file(str(model_directory / TOKENIZER_FILE))
        self.prefix_tokens = self._encode_system_prompt()
        if (excess_tokens := len(self.prefix_tokens) - MAX_PREFIX_TOKENS) > 0:
            raise ConfigError(f"Gander's system prompt is {excess_tokens} tokens too long")
        self.prefix = create_prefilled_stream(self.decoder, self.prefix_tokens)

    def encode(self, text: str) -> list[int]:
        """Tokenize untrusted `text`. The result never contains a control token."""
        tokens: list[int] = self.tokenizer.encode(text).ids
        return tokens

    def encode_image(self, image: Array) -> Floats:
        inputs = encoders.build_image_inputs(self.spec.vision_encoder, image)
        embeddings: Floats = self.vision_encoder.run(inputs)[0][0]
        return embeddings

    def _encode_system_prompt(self) -> list[int]:
        spec = self.spec
        prompt = spec.system_prompt.replace(TOOLS_PLACEHOLDER, spec.tools if self.has_tools else "[]")
        if self.has_tools and TOOLS_PLACEHOLDER not in spec.system_prompt:
            prompt += f"\n\n<tools>\n{spec.tools}\n</tools>"
        # The system prompt is trusted and mentions control tokens, so a copy of the tokenizer recognizes them.
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.add_special_tokens(list(spec.controls))
        model_ids = {tokenizer.token_to_id(name): token for name, token in spec.controls.items()}
        tokens = [model_ids.get(token, token) for token in tokenizer.encode(f"system\n{prompt}").ids]
        return [self.controls.message, *tokens]


class ThinkerStream:
    def __init__(self, model: Thinker, window_tokens: int) -> None:
        self.model = model
        capacity = min(
            len(model.prefix_tokens) + MAX_STEP_TOKENS + window_tokens, model.spec.decoder.max_positions
        )
        self._stream = DecoderStream(model.decoder, capacity)
        self._stream.copy_pinned_prefix(model.prefix.graph.cache, model.prefix.window.length)
        self.graph, self.window = self._stream.graph, self._stream.window
        self._slate: str | None = None

    def set_slate(self, slate: str) -> None:
        """Replace the slate, which attends only to the system prompt. The cached units are shifted, not recomputed."""
        if slate == self._slate:
            return
        self._slate, start = slate, len(self.model.prefix_tokens)
        tokens = self.model.encode(f"\n[SLATE]\n{slate}\n")[: MAX_STEP_TOKENS - 1]
        tokens.append(self.model.controls.message_end)
        self.window.splice(start, self.window.pinned_length - start, len(tokens))
        self.graph.run_on_device(self._stream.build_inputs(tokens, start))

    def open_unit(
        self,
        audio_embeddings: Floats,
        image_embeddings: Floats | None = None,
        text_tokens: Sequence[int] = (),
    ) -> Floats:
        """Prefill the inputs of a unit, and return the logits of its action token."""
        controls = self.model.controls
        tokens, media = [controls.unit], audio_embeddings
        if image_embeddings is not None:
            tokens += [controls.image, *[MEDIA_ID] * len(image_embeddings), controls.image_end]
            media = np.concatenate([image_embeddings, audio_embeddings])
        tokens += [*[MEDIA_ID] * len(audio_embeddings), *text_tokens]
        logits = self._stream.feed_tokens(tokens[:MAX_STEP_TOKENS], media=media)
        if remaining_tokens := tokens[MAX_STEP_TOKENS:]:
            logits = self._stream.feed_tokens(remaining_tokens)
        return np.asarray(logits[-1])

    def feed_tokens(self, tokens: Sequence[int]) -> tuple[Floats, Floats]:
        """Return the logits and the hidden state at each of `tokens`."""
        logits, hidden_states = self._stream.run(tokens, len(tokens))
        return logits, hidden_states

    def close_unit(self, last_tokens: Sequence[int]) -> None:
        """Feed `last_tokens` and the end of the unit, then evict the units beyond the window's limit."""
        self._stream.feed_tokens([*last_tokens, self.model.controls.unit_end])
        self.window.close_unit()
        self.window.evict_to_fit(0)
