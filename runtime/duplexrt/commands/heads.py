"""The trained heads: one classifies a turn's speech act, and one scores a tool against a clause.

`tools/train_commands.py` writes their weights.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from duplexrt.commands.tokens import PAUSE, tokenize_text
from duplexrt.text.words import is_question
from duplexrt.utils.arrays import Array, Floats

WEIGHTS_FILE = "weights.npz"
SPEECH_ACTS = ("request", "question", "statement", "negation", "incomplete", "cancellation")
PROBE_TEXT = "Two tickets to the airport, please."  # its embedding identifies the encoder that the heads need
OPENING_WORD_COUNT = 3


@dataclass(frozen=True)
class HeadWeights:
    ngram_rows: Mapping[str, int]
    ngram_weights: Array  # (n-grams, speech acts)
    embedding_weights: Array  # (embedding width, speech acts)
    tool_weights: Array  # (tool features,)
    probe_embedding: Array


@cache
def load_head_weights() -> HeadWeights:
    with (files(__package__) / WEIGHTS_FILE).open("rb") as file, np.load(file) as arrays:
        rows = {ngram: row for row, ngram in enumerate(arrays["ngrams"].tolist())}
        names = "ngram_weights", "embedding_weights", "tool_weights", "probe_embedding"
        return HeadWeights(rows, *(arrays[name].astype(np.float32) for name in names))


def compute_softmax(logits: Array) -> Array:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Array = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities


def list_words(text: str) -> list[str]:
    """Return the words of `text`, with each number as "#"."""
    return [
        "#" if token.number is not None else token.text
        for token in tokenize_text(text)
        if token.text != PAUSE
    ]


def extract_ngrams(text: str, vocabulary: Mapping[str, int]) -> set[str]:
    """Return the n-gram features of `text`. A word outside `vocabulary` is "*", so they carry syntax and no topic."""
    words = [word if word in vocabulary else "*" for word in list_words(text)]
    collapsed: Sequence[str] = ["^", *(word for word, _ in itertools.groupby(words)), "$"]
    ngrams = {
        " ".join(collapsed[start : start + size]) for size in (1, 2, 3) for start in range(len(collapsed))
    }
    ngrams.update(f"^^ {word}" for word in words[:OPENING_WORD_COUNT])
    return (
        ngrams
        | ({"?"} if is_question(text) else set())
        | ({"..."} if text.endswith(("...", "…", "-", "—")) else set())
    )


def classify_speech_act(weights: HeadWeights, text: str, embedding: Floats) -> dict[str, float]:
    """Return the probability of each of SPEECH_ACTS."""
    rows = [
        weights.ngram_rows[ngram]
        for ngram in extract_ngrams(text, weights.ngram_rows) & weights.ngram_rows.keys()
    ]
    logits = weights.ngram_weights[sorted(rows)].sum(axis=0) + np.einsum(
        "w,wc", embedding, weights.embedding_weights
    )
    return dict(zip(SPEECH_ACTS, compute_softmax(logits).tolist(), strict=True))
