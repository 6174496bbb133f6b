"""Retrieves the configured facts that are relevant to a turn, by embedding similarity with lexical bonuses.

Facts are spoken verbatim, because an LLM of this size often changes a price or a day when it paraphrases one.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from duplexrt.dialogue.guardrails import CLOCK_TIME, PRICE
from duplexrt.errors import ConfigError
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.text.lexicons import chinese, compile_union, english
from duplexrt.utils.arrays import Floats

MAX_FACTS = 500
MIN_SIMILARITY = 0.3
# The lower threshold for a question about the venue, which only a fact can answer.
MIN_VENUE_SIMILARITY = 0.17
VENUE_TOPIC_SIMILARITY = 0.45
WORD_BONUS = 0.05  # For each word stem in the turn, divided among the facts that contain it.
AMOUNT_BONUS = 0.06  # For a fact that has a price or a time, if the turn asks for one.
TIE_MARGIN = 0.04  # The second-best fact is also spoken if its score is within this margin of the best.

VENUE_WORDING = re.compile(english.VENUE_WORDING)
PRICE_QUESTION = compile_union(english.PRICE_QUESTION, chinese.PRICE_QUESTION)
PAYMENT_QUESTION = compile_union(PRICE_QUESTION.pattern, english.PAYMENT_QUESTION)
TIME_QUESTION = re.compile(english.TIME_QUESTION)
FREE_OF_CHARGE = compile_union(english.FREE_OF_CHARGE, chinese.FREE_OF_CHARGE, flags=re.IGNORECASE)
STOPWORD = re.compile(english.RETRIEVAL_STOPWORDS)


@dataclass(frozen=True)
class FactMatch:
    text: str  # The facts to speak. Empty if the turn is about the venue but no fact is relevant.
    similarity: float
    lacks_price: bool = False  # The turn asks for a price, and `text` has none.


class FactRetriever:
    def __init__(self, encoder: SentenceEncoder, facts: list[str]) -> None:
        if len(facts) > MAX_FACTS:
            raise ConfigError(f"the config has {len(facts)} facts; the limit is {MAX_FACTS}")
        self._encoder = encoder
        self._facts = [fact if fact[-1] in ".!?。！？" else f"{fact}." for fact in dict.fromkeys(facts)]
        small_talk, venue_questions = english.SMALL_TALK_EXAMPLES, english.VENUE_QUESTION_EXAMPLES
        embeddings = np.stack(
            [encoder.encode(text) for text in (*small_talk, *venue_questions, *self._facts)]
        )
        self._small_talk_embeddings, self._venue_embeddings, self._fact_embeddings = np.split(
            embeddings, np.cumsum([len(small_talk), len(venue_questions)])
        )
        self._fact_indices_by_stem: dict[str, list[int]] = defaultdict(list)
        for index, fact in enumerate(self._facts):
            for stem in _extract_stems(fact):
                self._fact_indices_by_stem[stem].append(index)
        self._has_price = np.array([_mentions_price(fact) for fact in self._facts])
        self._has_time = np.array([bool(CLOCK_TIME.search(fact)) for fact in self._facts])

    def find_match(self, user_text: str) -> FactMatch | None:
        """Return the best one or two facts, or None if `user_text` is small talk or general knowledge."""
        embedding, lowercase_text = self._encoder.encode(user_text), user_text.lower()
        scores = compute_similarities(self._fact_embeddings, embedding)
        similarity = float(scores.max(initial=0))
        venue_similarity = compute_similarities(self._venue_embeddings, embedding).max()
        small_talk_similarity = compute_similarities(self._small_talk_embeddings, embedding).max()
        if small_talk_similarity > max(similarity, venue_similarity, MIN_SIMILARITY):
            return None
        if similarity < MIN_SIMILARITY:
            has_venue_wording = bool(self._facts and VENUE_WORDING.search(lowercase_text))
            if venue_similarity < VENUE_TOPIC_SIMILARITY and not has_venue_wording:
                return None
            if similarity < MIN_VENUE_SIMILARITY:
                return FactMatch("", similarity)
        self._add_lexical_bonuses(scores, lowercase_text)
        best_indices = [
            index for index in np.argsort(-scores)[:2] if scores[index] >= scores.max() - TIE_MARGIN
        ]
        text = " ".join(self._facts[index] for index in best_indices)
        has_price = _mentions_price(text) or re.search(r"\d\b(?![:.]\d)", text)
        lacks_price = bool(PRICE_QUESTION.search(lowercase_text)) and not has_price
        return FactMatch(text, similarity, lacks_price)

    def _add_lexical_bonuses(self, scores: Floats, lowercase_text: str) -> None:
        for stem in _extract_stems(lowercase_text):
            if fact_indices := self._fact_indices_by_stem.get(stem):
                scores[fact_indices] += WORD_BONUS / len(fact_indices)
        if PAYMENT_QUESTION.search(lowercase_text):
            scores += AMOUNT_BONUS * self._has_price
        if TIME_QUESTION.search(lowercase_text):
            scores += AMOUNT_BONUS * self._has_time


def compute_similarities(embeddings: Floats, query_embedding: Floats) -> Floats:
    """Return the dot product of each row of `embeddings` with `query_embedding`."""
    # A matrix product would use BLAS, whose threads keep spinning afterwards.
    similarities: Floats = np.einsum("kw,w", embeddings, query_embedding)
    return similarities


def _mentions_price(text: str) -> bool:
    return bool(PRICE.search(text) or FREE_OF_CHARGE.search(text))


def _extract_stems(text: str) -> set[str]:
    words = re.findall(r"[^\W\d]{3,}", STOPWORD.sub("", text.lower()))
    return {re.sub(english.INFLECTION_SUFFIX, "", word) for word in words}
