"""ASR with Whisper, without padding to 30 s, and with the previous transcript as a speculative decoding draft."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import DecoderSpec, Engine, Tensor, get_cache_names, round_up_to_bucket
from duplexrt.models.asr import AsrResult, get_language_prompt
from duplexrt.models.decoder import MAX_STEP_TOKENS, TOKENIZER_FILE, Decoder, DecoderStream
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Floats, log_softmax, ms_to_samples
from duplexrt.utils.steps import Steps, run_to_completion

ENCODER_FILE = "encoder.onnx"
MEMORY_BIAS = "memory_bias"
SAMPLES_PER_POSITION = 320
MIN_SAMPLES = ms_to_samples(2000)  # The encoder's precomputed keys and values of the padding start here.
MAX_SAMPLES = ms_to_samples(28_000)
TRAILING_SILENCE_SAMPLES = ms_to_samples(1000)
SAMPLE_BUCKETS = tuple(map(ms_to_samples, (4000, 8000, 16_000, 29_000)))  # Encoder input lengths on a GPU.
MAX_TOKENS_PER_SECOND = 12  # Faster than any speaker, so a transcript that reaches it is a repetition loop.
# Above the first threshold, audio is speech only if its first token is confident. Above the second, it never is.
LOW_CONFIDENCE_NO_SPEECH_PROBABILITY = 0.6
NO_SPEECH_PROBABILITY = 0.75
CONFIDENT_LOG_PROBABILITY = -0.9
DRAFT_ANCHOR_TOKENS = 2
ALTERNATIVE_MARGIN_NATS = 3.0
MIN_ALTERNATIVE_LOG_PROBABILITY = -4.7  # On noise, any short word scores slightly below this.


class WhisperSpec(msgspec.Struct, frozen=True):
    decoder: DecoderSpec
    mel_bins: int
    mel_peak: float  # The peak of the features from which the encoder's padding was precomputed.
    prompts: dict[str, list[int]]  # By language code.
    start_token: int
    end_token: int  # Every higher ID is a control token.
    no_speech_token: int
    suppressed_tokens: list[int]


class PromptScores(NamedTuple):
    """The decoder's predictions before the first token of a transcript."""

    no_speech_probability: float
    first_log_probabilities: Floats

    @property
    def is_non_speech(self) -> bool:
        if self.first_log_probabilities.max() > CONFIDENT_LOG_PROBABILITY:
            return self.no_speech_probability > NO_SPEECH_PROBABILITY
        return self.no_speech_probability > LOW_CONFIDENCE_NO_SPEECH_PROBABILITY


class Whisper:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = spec = read_spec(model_directory, WhisperSpec)
        self.encoder = engine.load(model_directory / ENCODER_FILE)
        self.decoder = Decoder(engine, model_directory, spec.decoder)
        self.tokenizer = Tokenizer.from_file(str(model_directory / TOKENIZER_FILE))
        self.log_mel = self.encoder.kernels.create_log_mel(spec.mel_bins)
        self.memory_names = [
            name for layer in range(spec.decoder.layers) for name in get_cache_names(layer, "memory")
        ]
        # The logit bias. It ends at `end_token`, which excludes the control tokens.
        self.bias = np.zeros(spec.end_token + 1, np.float32)
        self.bias[[token for token in spec.suppressed_tokens if token < spec.end_token]] = -np.inf
        self.device_bias = self.decoder.graph.kernels.copy_to_device(self.bias)


class WhisperStream:
    """The ASR state of one conversation. It transcribes one utterance of up to MAX_SAMPLES at a time."""

    def __init__(self, model: Whisper, language: str) -> None:
        self._model = model
        self._prompt = get_language_prompt(model.spec.prompts, language)
        # The no-speech probability is predicted at the start token, so logits are needed from there on.
        self._prompt_logit_count = len(self._prompt) - self._prompt.index(model.spec.start_token)
        self._stream = DecoderStream(model.decoder, MAX_STEP_TOKENS)

    def transcribe(self, samples: Floats) -> AsrResult:
        return run_to_completion(self.transcribe_steps(samples))

    def transcribe_steps(self, samples: Floats, draft_tokens: Sequence[int] = ()) -> Steps[AsrResult]:
        """Decode greedily. `draft_tokens` are verified in one pass, and change the result only at near ties."""
        self._encode_audio(samples)
        yield
        tokens, prompt_scores = yield from self._decode_greedily(self._stream, len(samples), draft_tokens)
        return self._build_result(tokens, prompt_scores)

    def warm_up_buckets(self) -> None:
        """On a GPU, run each encoder length, capture its decode step, and run each draft length."""
        if not self._model.encoder.prefers_fixed_shapes:
            return
        for sample_count in reversed(SAMPLE_BUCKETS):
            self._encode_audio(np.zeros(sample_count - TRAILING_SILENCE_SAMPLES, np.float32))
            for token in self._prompt[:1] * 2:  # The second run of a shape is captured.
                self._stream.run_on_device([token])
        self._stream.window.clear()
        self._stream.warm_up_buckets(all_logits=True)

    def compute_logits(self, samples: Floats, tokens: Sequence[int]) -> Floats:
        """Return the teacher-forced logits before each of `tokens` and after the last."""
        self._encode_audio(samples)
        return self._stream.feed_tokens([*self._prompt, *tokens], len(tokens) + 1)

    def _decode_greedily(
        self,
        stream: DecoderStream,
        sample_count: int,
        draft_tokens: Sequence[int],
        prompt_scores: PromptScores | None = None,
    ) -> Steps[tuple[list[int], PromptScores]]:
        """Append the prompt and a transcript to `stream`. Non-speech has no tokens, unless `prompt_scores` is given."""
        model = self._model
        max_tokens = min(
            MAX_TOKENS_PER_SECOND * (1 + sample_count // CLOCK_RATE_HZ),
            MAX_STEP_TOKENS - stream.window.length - len(self._prompt),
        )
        tokens: list[int] = []
        pending_tokens, draft = self._prompt, list(draft_tokens[:max_tokens])
        while True:
            logit_count = len(draft) + (1 if prompt_scores else self._prompt_logit_count)
            (logits,) = stream.run_on_device(pending_tokens + draft, logit_count)
            if not prompt_scores:
                prompt_scores = self._read_prompt_scores(logits)
                if prompt_scores.is_non_speech:
                    return [], prompt_scores
            predicted = model.decoder.graph.kernels.select_tokens(
                logits[-1 - len(draft) :], model.device_bias
            )
            mismatches = (index for index, token in enumerate(draft) if token != predicted[index])
            accepted_count = next(mismatches, len(draft))
            stream.window.rollback(stream.window.length - len(draft) + accepted_count)
            tokens += predicted[: accepted_count + 1]
            if tokens[-1] == model.spec.end_token:
                return tokens[:-1], prompt_scores
            if len(tokens) >= max_tokens:
                return remove_repetition(tokens), prompt_scores
            del logits  # Freed before the next step allocates its own.
            pending_tokens = tokens[-1:]
            draft = _find_draft_continuation(draft_tokens, tokens)[: max_tokens - len(tokens) - 1]
            yield

    def _read_prompt_scores(self, logits: Tensor) -> PromptScores:
        """Return the prompt's scores from `logits`, whose first row is that of the start token."""
        model = self._model
        prompt_logits = model.decoder.graph.kernels.copy_to_host(logits[: self._prompt_logit_count])
        return PromptScores(
            float(np.exp(log_softmax(prompt_logits[0])[model.spec.no_speech_token])),
            log_softmax(prompt_logits[-1, : len(model.bias)] + model.bias),
        )

    def _encode_audio(self, samples: Floats) -> dict[str, Tensor]:
        """Bind the encoder's output to the decoder stream, and return it by input name."""
        model = self._model
        length = max(len(samples) + TRAILING_SILENCE_SAMPLES, MIN_SAMPLES)
        length = round_up_to_bucket(model.encoder, length - length % SAMPLES_PER_POSITION, SAMPLE_BUCKETS)
        padded = np.zeros(length, np.float32)
        # Peak normalization keeps quiet speech above the absolute floor of the log-mel features.
        padded[: len(samples)] = samples / max(float(np.abs(samples).max(initial=0)), 1e-6)
        # With a fixed peak, the trailing silence has the same features as the precomputed padding.
        mel = model.log_mel.compute(padded, model.spec.mel_peak)
        self._stream.graph.release_inputs()  # The previous utterance's encoder output takes up to 35 MB.
        memory = model.encoder.run_on_device({"mel": mel[None]})
        memory_inputs = dict(zip([*model.memory_names, MEMORY_BIAS], memory, strict=True))
        self._stream.graph.bind_inputs(memory_inputs)
        self._stream.window.clear()
        return memory_inputs

    def _build_result(self, tokens: list[int], prompt_scores: PromptScores) -> AsrResult:
        no_speech_probability, first_log_probabilities = prompt_scores
        tokenizer, top_log_probability = self._model.tokenizer, first_log_probabilities.max()
        text = tokenizer.decode(tokens).strip()
        if not any(map(str.isalnum, text)):
            return AsrResult()
        threshold = max(top_log_probability - ALTERNATIVE_MARGIN_NATS, MIN_ALTERNATIVE_LOG_PROBABILITY)
        alternative_tokens = np.flatnonzero(first_log_probabilities > threshold).tolist()
        alternatives = tuple(tokenizer.decode([token]).strip() for token in alternative_tokens)
        return AsrResult(text, tuple(tokens), no_speech_probability, float(top_log_probability), alternatives)


def _find_draft_continuation(draft_tokens: Sequence[int], tokens: list[int]) -> list[int]:
    """Return the rest of `draft_tokens` if the end of `tokens` occurs in it at nearly the same index."""
    anchor = tokens[-DRAFT_ANCHOR_TOKENS:]
    for end in range(max(len(anchor), len(tokens) - 4), min(len(draft_tokens), len(tokens) + 5)):
        if list(draft_tokens[end - len(anchor) : end]) == anchor:
            return list(draft_tokens[end:])
    return []


def remove_repetition(tokens: list[int]) -> list[int]:
    """Truncate a suffix that repeats at least three times to a single copy."""
    for period in range(1, len(tokens) // 3 + 1):
        start = len(tokens) - period
        while start > 0 and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if len(tokens) - start >= 3 * period:
            return tokens[: start + period]
    return tokens
