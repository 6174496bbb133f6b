"""Scores a turn's intent labels by kernel ridge regression on the model-written `intent_examples`.

The kernel adds two similarities. Sentence embeddings capture the topic. Unigrams and bigrams, such as "instead",
"how's it" and "forget", capture how the turn relates to a running task.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files

import numpy as np

from duplexrt.dialogue.fact_retriever import compute_similarities
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.text.words import is_question, split_lowercase_words
from duplexrt.utils.arrays import Array, Floats

RIDGE = 0.3
NGRAM_WEIGHT = 2.0
MAX_WORDS = 40

LabelSet = tuple[str, ...]


class IntentClassifier:
    """Fits one regression for each of `label_sets`."""

    def __init__(self, encoder: SentenceEncoder, label_sets: Sequence[LabelSet]) -> None:
        labels, texts = np.array(load_training_examples(set().union(*label_sets))).T
        self._embeddings = encoder.encode_cached(texts.tolist())
        rows_by_ngram = defaultdict(list)
        for row, text in enumerate(texts):
            for ngram in _extract_ngrams(text):
                rows_by_ngram[ngram].append(row)
        self._rows_by_ngram = {ngram: np.array(rows) for ngram, rows in rows_by_ngram.items()}
        self._ngram_norms = np.sqrt([len(_extract_ngrams(text)) for text in texts])
        kernel = self._embeddings @ self._embeddings.T
        for row, text in enumerate(texts):
            kernel[row] += self._compute_ngram_similarities(text)
            kernel[row, row] += RIDGE
        self._weights: dict[LabelSet, Array] = {}
        for label_set in label_sets:
            mask = np.isin(labels, label_set)
            targets = labels[mask, None] == label_set
            self._weights[label_set] = np.zeros((len(texts), len(label_set)))
            self._weights[label_set][mask] = np.linalg.solve(kernel[np.ix_(mask, mask)], targets)

    def score_labels(self, text: str, embedding: Floats, label_set: LabelSet) -> dict[str, float]:
        similarities = compute_similarities(self._embeddings, embedding) + self._compute_ngram_similarities(
            text
        )
        scores = np.einsum("k,kc", similarities, self._weights[label_set])  # einsum avoids BLAS threads.
        return dict(zip(label_set, scores.tolist(), strict=True))

    def _compute_ngram_similarities(self, text: str) -> Array:
        """Return NGRAM_WEIGHT times the cosine similarity of `text`'s n-gram set to each example's."""
        ngrams, shared_counts = _extract_ngrams(text), np.zeros(len(self._ngram_norms))
        for ngram in ngrams & self._rows_by_ngram.keys():
            shared_counts[self._rows_by_ngram[ngram]] += 1
        similarities: Array = NGRAM_WEIGHT * shared_counts / (self._ngram_norms * np.sqrt(len(ngrams)))
        return similarities


def load_training_examples(labels: Iterable[str]) -> list[tuple[str, str]]:
    """Return (label, text) pairs from `intent_examples/<label>.txt`, ordered by label."""
    examples_directory = files(__package__) / "intent_examples"
    return [
        (label, text)
        for label in sorted(labels)
        for text in (examples_directory / f"{label}.txt").read_text("utf-8").splitlines()
    ]


def _extract_ngrams(text: str) -> set[str]:
    words = split_lowercase_words(text)[:MAX_WORDS]
    final_mark = "?" if is_question(text) else "."
    return {*words, *map(" ".join, itertools.pairwise(["^", *words, "$"])), final_mark}
