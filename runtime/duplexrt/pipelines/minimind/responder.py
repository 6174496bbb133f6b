"""A speech-to-speech Responder: MiniMind-O encodes the turn's audio, and generates text and audio together."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from duplexrt.audio.types import SpeechChunk, WordTimestamp
from duplexrt.config import Omni
from duplexrt.dialogue.reply_policy import DialogueResources
from duplexrt.dialogue.responder import RoutingResponder
from duplexrt.dialogue.vision_intent import may_need_vision
from duplexrt.duplex.protocols import Clauses, ReplySteps
from duplexrt.duplex.signals import Turn
from duplexrt.errors import ConfigError
from duplexrt.models.mimi import CHUNK_FRAMES, Mimi, MimiOverlapStream, MimiStream
from duplexrt.models.minimind import CAPACITY_TOKENS, MAX_STEPS, Content, MiniMind, MiniMindStream, Speaker
from duplexrt.models.sense_voice import SenseVoice
from duplexrt.models.siglip import Siglip
from duplexrt.pipelines.minimind.generation import GenerationStep, MiniMindSampler, generate_steps
from duplexrt.text.clause_splitter import SENTENCE_TERMINATORS
from duplexrt.text.words import join_words, split_words
from duplexrt.utils.arrays import Array

MAX_MESSAGE_TOKENS = 200
MAX_SYSTEM_TOKENS = 400
MAX_FORCED_WORDS = 30  # In one forced decoding pass.
# The model gives no text-to-audio alignment, so word timestamps assume a typical speech rate.
LETTER_S = 0.065
CHARACTER_S = 0.22


@dataclass(frozen=True)
class MiniMindModels:
    minimind: MiniMind
    audio_encoder: SenseVoice
    vision_encoder: Siglip
    codec: Mimi
    speaker: Speaker | None


class MiniMindResponder(RoutingResponder):
    has_vision = True

    def __init__(
        self, resources: DialogueResources, models: MiniMindModels, settings: Omni, system_prompt: str
    ) -> None:
        super().__init__(resources)
        self._models, self._model, self._settings = models, models.minimind, settings
        self._stream = MiniMindStream(models.minimind)
        overlap_frames = settings.overlap_frames
        self._codec_stream = (
            MimiOverlapStream(models.codec, overlap_frames) if overlap_frames else MimiStream(models.codec)
        )
        self._sampler = MiniMindSampler(np.random.default_rng(0))  # Seeded, so that a run is reproducible.
        self._history: deque[tuple[str, str]] = deque(maxlen=settings.history_turns)
        if (excess_tokens := len(self._model.encode(system_prompt)) - MAX_SYSTEM_TOKENS) > 0:
            raise ConfigError(f"the persona is {excess_tokens} tokens too long; move details to `facts`")
        self._prefix_tokens = self._encode_prefix(system_prompt)

    def generate_chat_reply(self, turn: Turn) -> ReplySteps:
        model = self._model
        message: list[Content] = [model.encode(turn.text)[-MAX_MESSAGE_TOKENS:]]
        if len(turn.samples):
            message = [model.project_audio(self._models.audio_encoder.encode(turn.samples))]
            yield None
        if turn.frames and may_need_vision(turn.text):
            hidden_states = yield from self._models.vision_encoder.encode_steps(turn.frames[-1].pixels)
            message += [model.encode("\n\n"), model.project_image(hidden_states)]
        history = [self._encode_exchange(*texts) for texts in self._history]
        required_tokens = sum(map(len, [self._prefix_tokens, *message, model.spec.chat.after_user]))
        while sum(map(len, history)) > CAPACITY_TOKENS - MAX_STEPS - required_tokens:
            del history[0]
        context_tokens = [token for tokens in (self._prefix_tokens, *history) for token in tokens]
        prompt = model.build_prompt(message, context_tokens, self._models.speaker, self._settings.thinking)
        yield from self._decode_audio(generate_steps(self._stream, prompt, self._sampler))

    def synthesize_clauses(self, clauses: Clauses) -> ReplySteps:
        """Force-decode `clauses` as the thinker's own text, one sentence at a time."""
        words: list[str] = []
        for clause in clauses:
            yield clause
            if isinstance(clause, str):
                words += split_words(clause)
                if words and (clause.endswith(SENTENCE_TERMINATORS) or len(words) >= MAX_FORCED_WORDS):
                    yield from self._force_decode(words)
                    words = []
        if words:
            yield from self._force_decode(words)

    def commit_exchange(self, turn: Turn | None, played_text: str) -> None:
        if turn and played_text:
            self._history.append((turn.text, played_text))

    def truncate_last_reply(self, played_text: str) -> None:
        if self._history and self._history[-1][1].startswith(played_text):
            self._history[-1] = self._history[-1][0], played_text

    def set_system_prompt(self, persona: str) -> None:
        self._prefix_tokens = self._encode_prefix(self._resources.build_system_prompt(persona))

    def clear_history(self) -> None:
        self._history.clear()
        self._stream.clear()

    def _encode_prefix(self, system_prompt: str) -> list[int]:
        spec, tokens = self._model.spec, self._model.encode(system_prompt)[:MAX_SYSTEM_TOKENS]
        return (
            spec.chat.before_system + tokens + spec.chat.after_system if system_prompt else spec.before_user
        )

    def _encode_exchange(self, *texts: str) -> list[int]:
        user_tokens, assistant_tokens = (self._model.encode(text)[-MAX_MESSAGE_TOKENS:] for text in texts)
        chat = self._model.spec.chat
        return user_tokens + chat.after_user + assistant_tokens + chat.after_assistant

    def _force_decode(self, words: list[str]) -> ReplySteps:
        tokens = self._model.encode(join_words(words))
        prompt = self._model.build_prompt(
            [tokens[:MAX_MESSAGE_TOKENS]], self._prefix_tokens, self._models.speaker
        )
        yield from self._decode_audio(
            generate_steps(self._stream, prompt, self._sampler, forced_tokens=tokens)
        )

    def _decode_audio(self, steps: Iterator[GenerationStep]) -> ReplySteps:
        self._codec_stream.reset()
        rate_hz, stop_tokens = self._models.codec.spec.rate_hz, self._model.spec.chat.stop_tokens
        tokens: list[int] = []
        frames: list[Array] = []
        aligned_word_count, audio_duration_s, text_duration_s = 0, 0.0, 0.0

        def flush_frames(is_last: bool) -> SpeechChunk:
            nonlocal aligned_word_count, audio_duration_s, text_duration_s
            samples = self._codec_stream.decode(np.array(frames)) if frames else np.zeros(0, np.float32)
            frames.clear()
            words, timestamps = split_words(self._model.tokenizer.decode(tokens)), []
            for word in words[aligned_word_count : None if is_last else -1]:  # The last may be incomplete.
                word_duration_s = LETTER_S * (len(word) + 1) if word.isascii() else CHARACTER_S
                timestamps.append(
                    WordTimestamp(word, text_duration_s + word_duration_s / 2 - audio_duration_s)
                )
                text_duration_s += word_duration_s
            aligned_word_count += len(timestamps)
            audio_duration_s += len(samples) / rate_hz
            return SpeechChunk(samples, rate_hz, tuple(timestamps))

        # Stateful decoding has no overlap cost, so it starts with a single frame for a lower latency.
        chunk_frames = CHUNK_FRAMES if self._settings.overlap_frames else 1
        for token, is_spoken, frame in steps:
            if is_spoken and token is not None and token not in stop_tokens:
                tokens.append(token)
            if frame is not None:
                frames.append(frame)
            if len(frames) < chunk_frames:
                yield self._model.tokenizer.decode(tokens[:1]) if token is not None else None
            else:
                yield flush_frames(is_last=False)
                chunk_frames = min(2 * chunk_frames, CHUNK_FRAMES)
        yield flush_frames(is_last=True)
