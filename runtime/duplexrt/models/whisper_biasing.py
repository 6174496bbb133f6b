"""Contextual biasing for Whisper: a phrase list as the previous text, and candidates scored against the audio.

Two decoder streams share one encoder pass. The context stream has the phrases, and produces the transcript. The
unbiased stream decides whether the audio is speech, and transcribes it unless it has phrases that the audio supports.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from duplexrt.models.asr import AsrHints, AsrResult
from duplexrt.models.decoder import MAX_STEP_TOKENS, DecoderStream
from duplexrt.models.phrase_index import PhraseIndex, PhraseSpan, get_match_key, has_overlap
from duplexrt.models.rank_bpe import encode_text
from duplexrt.models.whisper import PromptScores, Whisper, WhisperStream
from duplexrt.text.words import split_lowercase_words
from duplexrt.utils.arrays import Floats, log_softmax
from duplexrt.utils.steps import Steps

MAX_RESCORED_SPANS = 2
CANDIDATE_MARGIN_NATS = 3.0  # A phrase replaces a similar span unless it is this much less probable.
MAX_PHRASE_COST_NATS = 10.0  # Relative to the unbiased decoder's best tokens.
MAX_ANSWER_WORDS = 2
NUMBER_MARGIN_NATS = 4.5
MIN_NUMBER_LOG_PROBABILITY = -5.5
ANSWER_MARGIN_NATS = 1.0  # Stricter than for a number, because an answer can be consent.
MIN_ANSWER_LOG_PROBABILITY = -2.0
CONTROL_WORDS = frozenset({"yes", "no", "stop", "wait", "cancel", "what", "sorry"})  # Never rescored.
NUMBER_WORDS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"
TERMINAL_PUNCTUATION = ".!?"

_build_phrase_index = lru_cache(maxsize=8)(PhraseIndex)


class BiasedWhisperStream(WhisperStream):
    def __init__(self, model: Whisper, language: str) -> None:
        super().__init__(model, language)
        self._is_english = language == "en"
        self._previous_text_token = model.spec.no_speech_token - 1  # <|startofprev|>
        self._terminal_tokens = [encode_text(model.tokenizer, mark)[0] for mark in TERMINAL_PUNCTUATION]
        self._terminal_tokens.append(model.spec.end_token)

    @cached_property
    def _context_stream(self) -> DecoderStream:
        """Allocated on first use, so that a conversation without phrases has no second KV cache."""
        return DecoderStream(self._model.decoder, MAX_STEP_TOKENS)

    def transcribe_with_hints(
        self, samples: Floats, draft_tokens: Sequence[int], hints: AsrHints
    ) -> Steps[AsrResult]:
        index = _build_phrase_index(self._model.tokenizer, hints.phrases)
        if index.context_tokens:
            result, prompt_scores = yield from self._transcribe_with_context(samples, draft_tokens, index)
        else:
            self._encode_audio(samples)
            yield
            tokens, prompt_scores = yield from self._decode_greedily(self._stream, len(samples), draft_tokens)
            result = self._build_result(tokens, prompt_scores)
        has_open_question = hints.expected_answers or hints.is_number_expected
        if (
            has_open_question
            and result.text
            and all(span.similarity < 1 for span in index.find_spans(result.text))
        ):
            return (yield from self._rescore_answer(result, prompt_scores, hints))
        return result

    def _transcribe_with_context(
        self, samples: Floats, draft_tokens: Sequence[int], index: PhraseIndex
    ) -> Steps[tuple[AsrResult, PromptScores]]:
        stream = self._context_stream
        stream.graph.release_inputs()
        stream.graph.bind_inputs(self._encode_audio(samples))
        yield
        prompt_scores = self._read_prompt_scores(
            self._stream.run_on_device(self._prompt, self._prompt_logit_count)[0]
        )
        if prompt_scores.is_non_speech:
            return AsrResult(), prompt_scores
        yield
        # The context's KV rows attend to the audio. Reused from an earlier pass, they lose half of their effect.
        stream.window.clear()
        stream.run_on_device([self._previous_text_token, *index.context_tokens])
        yield
        greedy_tokens, _ = yield from self._decode_greedily(stream, len(samples), draft_tokens, prompt_scores)
        tokens = yield from self._rescore_spans(greedy_tokens, index)
        if not self._verify_phrases(tokens, index):
            yield
            self._stream.window.clear()
            tokens, _ = yield from self._decode_greedily(self._stream, len(samples), tokens, prompt_scores)
        # The next pass decodes with the same context, so the tokens before rescoring are its best draft.
        result = self._build_result(tokens, prompt_scores)
        return (replace(result, tokens=tuple(greedy_tokens)) if result.text else result), prompt_scores

    def _rescore_spans(self, tokens: list[int], index: PhraseIndex) -> Steps[list[int]]:
        """Replace each span that resembles a phrase, if the phrase is nearly as probable given the audio."""
        tokenizer, stream = self._model.tokenizer, self._context_stream
        text = tokenizer.decode(tokens)
        spans: list[PhraseSpan] = []
        for span in index.find_spans(text):
            if span.similarity < 1 and not any(has_overlap(span, other) for other in spans):
                spans.append(span)
        transcript_position = 1 + len(index.context_tokens) + len(self._prompt)
        token_ranges = [(self._find_token_range(tokens, span), span) for span in spans[:MAX_RESCORED_SPANS]]
        # From right to left, so that the KV rows before each span are still those of the greedy pass.
        for (start, end), span in sorted(token_ranges, reverse=True):
            phrase = span.phrase[0].upper() + span.phrase[1:] if start == 0 else span.phrase
            candidate = encode_text(tokenizer, f" {phrase}")
            if transcript_position + len(tokens) + len(candidate) >= MAX_STEP_TOKENS:
                continue
            previous_token = [*self._prompt, *tokens][len(self._prompt) + start - 1]
            next_token = [*tokens, self._model.spec.end_token][end]
            scores = []
            for span_tokens in (tokens[start:end], candidate):
                yield
                stream.window.rollback(transcript_position + start - 1)
                scores.append(self._score_tokens(stream, previous_token, span_tokens, [next_token]))
            if scores[1] > scores[0] - CANDIDATE_MARGIN_NATS:
                tokens = [*tokens[:start], *candidate, *tokens[end:]]
        return tokens

    def _verify_phrases(self, tokens: list[int], index: PhraseIndex) -> bool:
        """Return whether `tokens` has a phrase, and the unbiased decoder finds every phrase in it plausible."""
        model, kernels = self._model, self._model.decoder.graph.kernels
        text = model.tokenizer.decode(tokens)
        if index.is_context_copy(text):
            return False
        ranges = [
            self._find_token_range(tokens, span) for span in index.find_spans(text) if span.similarity == 1
        ]
        if not ranges:
            return False
        first, last = min(start for start, _ in ranges), max(end for _, end in ranges)
        self._stream.window.rollback(len(self._prompt) - 1)
        (logits,) = self._stream.run_on_device([self._prompt[-1], *tokens[: last - 1]], last - first)
        costs = np.zeros(last)
        for position, best_token in enumerate(kernels.select_tokens(logits, model.device_bias), first):
            if best_token != tokens[position]:  # Only these rows leave the device.
                row = kernels.copy_to_host(logits[position - first])
                costs[position] = row[best_token] - row[tokens[position]]
        return all(costs[start:end].sum() <= MAX_PHRASE_COST_NATS for start, end in ranges)

    def _rescore_answer(
        self, result: AsrResult, prompt_scores: PromptScores, hints: AsrHints
    ) -> Steps[AsrResult]:
        """Replace a short transcript by an expected answer that is nearly as probable given the audio."""
        tokenizer, first_log_probabilities = self._model.tokenizer, prompt_scores.first_log_probabilities
        spellings = {answer: {answer, answer.capitalize()} for answer in hints.expected_answers if answer}
        if hints.is_number_expected and self._is_english:
            spellings |= {
                word: {word, word.capitalize(), str(value)} for value, word in enumerate(NUMBER_WORDS)
            }
        words = split_lowercase_words(result.text)
        accepted_keys = CONTROL_WORDS.union(map(get_match_key, spellings))
        is_expected = not accepted_keys.isdisjoint([*words, "".join(words)])
        if (
            not spellings
            or is_expected
            or len(words) > MAX_ANSWER_WORDS
            or any(map(str.isdigit, result.text))
        ):
            return result
        candidates = []
        for answer, variants in spellings.items():
            encodings = [encode_text(tokenizer, f" {variant}") for variant in sorted(variants)]
            scores = first_log_probabilities[[tokens[0] for tokens in encodings]]
            candidates.append((float(np.logaddexp.reduce(scores)), answer, encodings[scores.argmax()]))
        first_score, answer, answer_tokens = max(candidates)
        is_number = answer not in hints.expected_answers
        min_score = MIN_NUMBER_LOG_PROBABILITY if is_number else MIN_ANSWER_LOG_PROBABILITY
        if first_score < min_score:
            return result
        totals = []
        for tokens in (encode_text(tokenizer, f" {result.text.rstrip(TERMINAL_PUNCTUATION)}"), answer_tokens):
            yield
            self._stream.window.rollback(len(self._prompt) - 1)
            totals.append(self._score_tokens(self._stream, self._prompt[-1], tokens, self._terminal_tokens))
        answer_score = totals[1] + first_score - first_log_probabilities[answer_tokens[0]]
        margin_nats = NUMBER_MARGIN_NATS if is_number else ANSWER_MARGIN_NATS
        if answer_score < max(totals[0] - margin_nats, min_score):
            return result
        return replace(result, text=f"{answer[0].upper()}{answer[1:]}.")

    def _score_tokens(
        self, stream: DecoderStream, previous_token: int, tokens: list[int], next_tokens: list[int]
    ) -> float:
        """Return the log probability that `previous_token` is followed by `tokens` and one of `next_tokens`."""
        logits = stream.feed_tokens([previous_token, *tokens], len(tokens) + 1)
        rows = [log_softmax(row[: len(self._model.bias)] + self._model.bias) for row in logits]
        next_score = np.logaddexp.reduce(rows[-1][next_tokens])
        return float(sum(row[token] for row, token in zip(rows, tokens, strict=False)) + next_score)

    def _find_token_range(self, tokens: list[int], span: PhraseSpan) -> tuple[int, int]:
        """Return the start and end indices of the tokens that cover `span`."""
        end_offsets = [len(self._model.tokenizer.decode(tokens[: count + 1])) for count in range(len(tokens))]
        start = next(index for index, offset in enumerate(end_offsets) if offset > span.start)
        return start, 1 + next(index for index, offset in enumerate(end_offsets) if offset >= span.end)
