"""MiniMind-O's delay pattern: one text token at each step, and each codebook one step behind the previous one."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duplexrt._kernels import MEDIA_ID
from duplexrt.models.minimind import CODEBOOKS, MAX_STEPS, MiniMindLogits, MiniMindPrompt, MiniMindStream
from duplexrt.models.sampling import apply_repetition_penalty, sample_index
from duplexrt.utils.arrays import Array, Floats

PREFILL_STEP_TOKENS = 128
TEXT_TEMPERATURE = 0.7
TEXT_TOP_P = 0.9
CODE_TEMPERATURE = 0.2
CODE_TOP_K = 50
REPETITION_PENALTY = 1.05
REPETITION_WINDOW_STEPS = 3
PAD_TOKEN = 0


class GenerationStep(NamedTuple):
    token: int | None = None  # None during prefill and after the end of the text.
    is_spoken: bool = False  # False for the tokens of the thinking phase.
    frame: Array | None = None  # One code from each codebook, if this step completed a frame.


@dataclass(frozen=True)
class MiniMindSampler:
    rng: np.random.Generator | None  # None selects greedy decoding.

    def sample_token(self, logits: Floats) -> int:
        return sample_index(logits / TEXT_TEMPERATURE, self.rng, top_p=TEXT_TOP_P)

    def sample_codes(self, logits: Floats, recent_codes: Array) -> Array:
        """Return one code for each codebook. `recent_codes` is [steps, codebooks]."""
        scores = (
            apply_repetition_penalty(codebook_logits / CODE_TEMPERATURE, codes, REPETITION_PENALTY)
            for codebook_logits, codes in zip(logits, recent_codes.T, strict=True)
        )
        return np.array([sample_index(row, self.rng, top_k=CODE_TOP_K) for row in scores])


def generate_steps(
    stream: MiniMindStream,
    prompt: MiniMindPrompt,
    sampler: MiniMindSampler,
    max_steps: int = MAX_STEPS,
    forced_tokens: Sequence[int] = (),
) -> Iterator[GenerationStep]:
    """Generate text and audio codes. If `forced_tokens` is given, it is the text, and only the codes are sampled."""
    model, spec = stream.model, stream.model.spec
    logits = yield from _prefill_prompt(stream, prompt, needs_text_logits=not forced_tokens)
    codebooks, remaining_forced_tokens = np.arange(CODEBOOKS), iter(forced_tokens)
    codes = np.full((REPETITION_WINDOW_STEPS + max_steps, CODEBOOKS), spec.pad_code)
    is_stopped = np.zeros(CODEBOOKS, bool)
    tokens: list[int] = []
    first_audio_step = max_steps if prompt.is_thinking else 1  # The step at which codebook 0 starts.
    last_frame_step = max_steps
    has_text_ended = False
    for step in range(max_steps):
        if has_text_ended:
            tokens.append(spec.newline_token if tokens[-1] == spec.end_token else PAD_TOKEN)
        elif forced_tokens:
            tokens.append(next(remaining_forced_tokens, spec.end_token))
        else:
            tokens.append(sampler.sample_token(logits.text))
        if first_audio_step == max_steps and tokens[-len(spec.end_of_thinking) :] == spec.end_of_thinking:
            first_audio_step = step + 2
        row = REPETITION_WINDOW_STEPS + step
        if (is_active := (codebooks <= step - first_audio_step) & ~is_stopped).any():
            codes[row, is_active] = sampler.sample_codes(logits.codes, codes[step:row])[is_active]
            is_stopping = is_active & (codes[row] >= spec.pad_code - 1)
            is_stopped |= is_stopping
            # A frame is complete when its last codebook is sampled, and valid only if it has no stop code.
            last_frame_step = min([last_frame_step, *(step + CODEBOOKS - 2 - codebooks[is_stopping])])
        has_frame = first_audio_step + CODEBOOKS - 1 <= step <= last_frame_step
        frame = codes[row - CODEBOOKS + 1 + codebooks, codebooks] if has_frame else None
        yield GenerationStep(None if has_text_ended else tokens[-1], step >= first_audio_step - 1, frame)
        has_text_ended |= tokens[-1] == spec.end_token
        has_audio_ended = step >= last_frame_step or first_audio_step == max_steps
        if step + 1 == max_steps or (has_text_ended and has_audio_ended):
            return
        needs_text_logits = not (has_text_ended or forced_tokens)
        logits = stream.feed_tokens(tokens[-1:], model.embed_codes(codes[row][None]), None, needs_text_logits)


def _prefill_prompt(
    stream: MiniMindStream, prompt: MiniMindPrompt, needs_text_logits: bool
) -> Generator[GenerationStep, None, MiniMindLogits]:
    stream.clear()
    remaining_media = prompt.media
    for start in range(0, len(prompt.tokens), PREFILL_STEP_TOKENS):
        if start:
            yield GenerationStep()
        span = slice(start, start + PREFILL_STEP_TOKENS)
        tokens, codec_embeddings = prompt.tokens[span].tolist(), prompt.codec_embeddings[span]
        media, remaining_media = np.split(remaining_media, [tokens.count(MEDIA_ID)])
        logits = stream.feed_tokens(
            tokens, codec_embeddings, media if len(media) else None, needs_text_logits
        )
    return logits
