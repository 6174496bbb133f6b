"""The text side of contextual biasing: the decoder's context, and where a transcript has or nearly has a phrase."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Indel
from tokenizers import Tokenizer

from duplexrt.models.rank_bpe import encode_text

MAX_CONTEXT_TOKENS = 127  # Leaves half of the decoder's KV cache for the transcript.
MAX_SPAN_WORDS = 6
MIN_SIMILARITY = 0.65
COPIED_PHRASE_COUNT = 3
_WORD = re.compile(r"\w+(?:'\w+)?")


class PhraseSpan(NamedTuple):
    start: int  # Character offsets in the transcript.
    end: int
    phrase: str
    similarity: float  # 1 if the letters and digits are equal.


def get_match_key(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


class PhraseIndex:
    def __init__(self, tokenizer: Tokenizer, phrases: Sequence[str]) -> None:
        self._phrases = [phrase for phrase in phrases if get_match_key(phrase)]
        self._keys = list(map(get_match_key, self._phrases))
        self._words: set[str] = set()
        self._context_keys: list[str] = []
        context_tokens: list[int] = []
        for phrase in self._phrases:
            words = set(_WORD.findall(phrase.lower()))
            # A phrase that only recombines earlier words would lengthen the context and add no spelling.
            if not words <= self._words and len(context_tokens) < MAX_CONTEXT_TOKENS:
                tokens = encode_text(tokenizer, f"{',' if context_tokens else ''} {phrase}")
                if len(context_tokens) + len(tokens) < MAX_CONTEXT_TOKENS:
                    context_tokens += tokens
                    self._context_keys.append(get_match_key(phrase))
            self._words |= words
        self.context_tokens = context_tokens + encode_text(tokenizer, ".") if context_tokens else []

    def is_context_copy(self, text: str) -> bool:
        """Return whether `text` has COPIED_PHRASE_COUNT consecutive phrases of the context, in the same order."""
        key, keys = get_match_key(text), self._context_keys
        starts = range(len(keys) - COPIED_PHRASE_COUNT + 1)
        return any("".join(keys[start : start + COPIED_PHRASE_COUNT]) in key for start in starts)

    def find_spans(self, text: str) -> list[PhraseSpan]:
        """Return the spans of `text` that are spelled as a phrase or nearly so, the most similar first.

        An inexact span has no digit, and has a word that is in no phrase. It does not overlap an exact span,
        unless it contains all of it, as "skin milk" contains "milk".
        """
        words = list(_WORD.finditer(text))
        word_runs = [
            words[start:end]
            for start in range(len(words))
            for end in range(start + 1, min(start + MAX_SPAN_WORDS, len(words)) + 1)
        ]
        if not (word_runs and self._keys):
            return []
        run_keys = [get_match_key(text[run[0].start() : run[-1].end()]) for run in word_runs]
        similarities = process.cdist(run_keys, self._keys, scorer=Indel.normalized_similarity)
        exact_spans, inexact_spans = [], []
        for run_index in np.flatnonzero(similarities.max(axis=1) >= MIN_SIMILARITY):
            run, phrase_index = word_runs[run_index], similarities[run_index].argmax()
            similarity = float(similarities[run_index, phrase_index])
            span = PhraseSpan(run[0].start(), run[-1].end(), self._phrases[phrase_index], similarity)
            if similarity == 1:
                exact_spans.append(span)
            elif not any(map(str.isdigit, run_keys[run_index])) and any(
                word[0].lower() not in self._words for word in run
            ):
                inexact_spans.append(span)
        inexact_spans = [
            span for span in inexact_spans if not any(_has_conflict(span, exact) for exact in exact_spans)
        ]
        return exact_spans + sorted(inexact_spans, key=lambda span: -span.similarity)


def has_overlap(first: PhraseSpan, second: PhraseSpan) -> bool:
    return first.start < second.end and second.start < first.end


def _has_conflict(inexact: PhraseSpan, exact: PhraseSpan) -> bool:
    """Return whether replacing `inexact` would cut `exact`, or would only delete the words next to it."""
    contains_exact = inexact.start <= exact.start and exact.end <= inexact.end
    return has_overlap(inexact, exact) and (not contains_exact or inexact.phrase == exact.phrase)
