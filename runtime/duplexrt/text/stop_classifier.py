"""Classifies text as a stop command, a request to wait, or neither, in English and Mandarin.

The model is a two-layer convolutional network over word embeddings, trained by tools/stop_classifier/train.py. It
needs no model from the bundle, so it is the same in every profile and with `silent=True`.
"""

import re
from collections.abc import Sequence
from enum import Enum
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np

from duplexrt.text.lexicons import chinese, compile_union, english
from duplexrt.text.words import is_question, split_lowercase_words, split_words
from duplexrt.utils.arrays import Array, log_softmax

WEIGHTS_FILE = "stop_classifier.npz"
KERNEL_SIZE = 3
MAX_TOKENS = 32
MAX_CHARACTERS = 400  # Only the end of a longer text is classified.
# Of all labels other than OTHER together. Ordinary sentences that the model confuses score below it.
MIN_PROBABILITY = 0.7
START_TOKEN, END_TOKEN, UNKNOWN_TOKEN = "<start>", "<end>", "<unknown>"
SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")
SPEECH_WORD = compile_union(english.SPEECH_WORDS, chinese.SPEECH_WORDS, flags=re.IGNORECASE)
STATE_QUESTION_OPENER = re.compile(english.STATE_QUESTION_OPENERS, re.IGNORECASE)


class StopLabel(Enum):
    """Each value names a file of training examples. The order is that of the model's outputs."""

    OTHER = "other"
    STOP = "stop"  # "Halt", "don't move".
    STOP_SPEECH = "stop_speech"  # "Stop talking": a stop command that does not cancel the task.
    HOLD = "hold"  # "Wait": a stop command only while a tool is running.
    QUIET = "quiet"  # "Be quiet": ends only the reply.
    CANCEL = "cancel"  # "Never mind": withdraws the last request.

    @property
    def is_stop_command(self) -> bool:
        return self in (StopLabel.STOP, StopLabel.STOP_SPEECH)


def classify_last_sentence(text: str, stop_phrases: Sequence[str] = ()) -> StopLabel:
    """Return the label of the sentence that ends `text`, which decides how the turn is answered."""
    sentences = _split_sentences(text)
    return _classify_sentence(sentences[-1], stop_phrases) if sentences else StopLabel.OTHER


def contains_stop_command(text: str, stop_phrases: Sequence[str] = ()) -> bool:
    """Return whether `text` as a whole, or any sentence of it, is a stop command."""
    candidates = [text[-MAX_CHARACTERS:], *_split_sentences(text)]
    return contains_stop_phrase(text, stop_phrases) or any(
        _classify_sentence(candidate).is_stop_command for candidate in candidates
    )


def contains_stop_phrase(text: str, stop_phrases: Sequence[str]) -> bool:
    """Return whether `text` has the words of one of `stop_phrases`, ignoring case and punctuation."""
    padded_text = f" {' '.join(split_lowercase_words(text))} "
    return any(
        words and f" {' '.join(words)} " in padded_text for words in map(split_lowercase_words, stop_phrases)
    )


def tokenize_text(text: str) -> list[str]:
    """Return lowercase words, "," for punctuation between them, and "?" for a final question mark."""
    clauses = filter(None, map(split_lowercase_words, re.split(r"[,.!?;:，。！？、]", text)))
    tokens = [token for clause in clauses for token in (",", *clause)][1:]
    if text.rstrip().endswith(("?", "？")):
        tokens.append("?")
    return [START_TOKEN, *tokens[-MAX_TOKENS:], END_TOKEN]


@lru_cache(maxsize=64)  # Several stages classify the same transcript.
def predict_label(text: str) -> StopLabel:
    token_ids, weights = _load_model()
    unknown_id = token_ids[UNKNOWN_TOKEN]
    hidden = weights["embeddings"][[token_ids.get(token, unknown_id) for token in tokenize_text(text)]]
    for layer in "conv1", "conv2":
        padded = np.pad(hidden, ((KERNEL_SIZE // 2,) * 2, (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, KERNEL_SIZE, axis=0)
        # einsum avoids BLAS threads.
        hidden = np.einsum("ti,oi->to", windows.reshape(len(hidden), -1), weights[f"{layer}.weight"])
        hidden = np.maximum(hidden + weights[f"{layer}.bias"], 0)
    logits = np.einsum("i,oi", hidden.max(axis=0), weights["output.weight"]) + weights["output.bias"]
    probabilities = np.exp(log_softmax(logits))
    if probabilities[1:].sum() < MIN_PROBABILITY:
        return StopLabel.OTHER
    return list(StopLabel)[1 + int(probabilities[1:].argmax())]


def _classify_sentence(sentence: str, stop_phrases: Sequence[str] = ()) -> StopLabel:
    if contains_stop_phrase(sentence, stop_phrases):
        return StopLabel.STOP
    label = predict_label(sentence) if split_words(sentence) else StopLabel.OTHER
    if label is StopLabel.STOP_SPEECH and not SPEECH_WORD.search(sentence):
        return StopLabel.STOP
    if label is StopLabel.HOLD and is_question(sentence) and STATE_QUESTION_OPENER.match(sentence):
        return StopLabel.OTHER
    return label


def _split_sentences(text: str) -> list[str]:
    return [sentence for sentence in SENTENCE_BOUNDARY.split(text[-MAX_CHARACTERS:]) if sentence.strip()]


@cache
def _load_model() -> tuple[dict[str, int], dict[str, Array]]:
    """Return the ID of each token, and the weights by name."""
    with (files(__package__) / WEIGHTS_FILE).open("rb") as file, np.load(file) as archive:
        tokens = archive["tokens"].tobytes().decode().split("\n")
        weights = {name: archive[name].astype(np.float32) for name in archive.files if name != "tokens"}
    return {token: index for index, token in enumerate(tokens)}, weights
