"""Finds a phrase in a transcript by its phonemes, because ASR spells names inconsistently."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

from duplexrt.errors import DuplexError
from duplexrt.text.phonemizer import Phonemizer
from duplexrt.text.words import join_words, split_lowercase_words, split_words

ESPEAK_VOICES = {"en": "en-us", "zh": "cmn"}  # For any other language, the voice is the language code.
# The largest edit distance for each phoneme of the phrase. An address starts a clause, so the limit is higher there.
MAX_DISTANCE_AT_CLAUSE_START = 0.17
MAX_DISTANCE_INSIDE_CLAUSE = 0.06
WEAK_FORMS = {"a": "uh"}  # eSpeak reads a lone "a" as the name of the letter.
MAX_EXTRA_WORDS = 2  # ASR may split a name into several words.
SIMILAR_PHONEME_COST = 0.35
VOWEL_COST = 0.7  # To substitute, insert or delete a vowel. A consonant costs 1.

PHONEME = re.compile(r"tʃ|dʒ|[eaɔ]ɪ|[oa]ʊ|[^\W\d_ˈˌːʲʰ]")
VOWELS = "aeiouyæɐɑɒɔəɚɛɜɪʊʌᵻɤɨø"
SIMILAR_CONSONANTS = "p b, t d ɾ ʔ, k ɡ, f v, f θ, θ ð, s z, ʃ ʒ, ʃ tʃ, k tʃ, tʃ dʒ, dʒ ʒ, m n ŋ, b v, ɹ r ɚ"
SIMILAR_VOWELS = (
    "i ɪ ᵻ j, ɪ ɛ, eɪ ɛ, eɪ i, ɛ æ, æ a ɑ, ɑ ɔ ʌ, ɔ o oʊ, u ʊ w, u oʊ, "
    "ə ɐ ʌ ɪ ᵻ, ə ɐ ɑ, ə ɐ æ, ə ɛ, ə oʊ, ə ɚ ɜ"
)
SIMILAR_PHONEMES = frozenset(
    pair
    for group in f"{SIMILAR_CONSONANTS}, {SIMILAR_VOWELS}".split(", ")
    for pair in itertools.permutations(group.split(), 2)
)

logger = logging.getLogger("duplexrt")


def extract_text_after_phrase(phrase: str, text: str, language: str = "en") -> str | None:
    """Return the words of `text` after the closest match of `phrase`, or None if there is no match."""
    words, phrase_words = split_words(text), split_words(phrase)
    try:
        matches = list(_find_matches(phrase_words, words, language))
    except DuplexError as error:
        logger.warning("matching the wake phrase by its spelling: %s", error)
        matches = list(_find_matches(phrase_words, words, None))
    return join_words(words[min(matches)[1] :]) if matches else None


def compute_edit_distance(first: Sequence[str], second: Sequence[str]) -> float:
    """Return the Levenshtein distance between two phoneme sequences, weighted by phonetic similarity."""
    row = list(itertools.accumulate(map(_get_insertion_cost, second), initial=0.0))
    for phoneme in first:
        previous_row, row = row, [row[0] + _get_insertion_cost(phoneme)]
        for index, other in enumerate(second):
            substitution = previous_row[index] + _get_substitution_cost(phoneme, other)
            deletion = previous_row[index + 1] + _get_insertion_cost(phoneme)
            row.append(min(substitution, deletion, row[index] + _get_insertion_cost(other)))
    return row[-1]


def _find_matches(
    phrase_words: list[str], words: list[str], language: str | None
) -> Iterator[tuple[float, int]]:
    """Yield the distance and the end index of each span of `words` that matches the phrase."""
    expected = _phonemize_span(phrase_words, language)
    for start in range(len(words)):
        is_clause_start = start == 0 or not words[start - 1][-1].isalnum()
        limit = len(expected) * (
            MAX_DISTANCE_AT_CLAUSE_START if is_clause_start else MAX_DISTANCE_INSIDE_CLAUSE
        )
        for end in range(start + 1, min(start + len(phrase_words) + MAX_EXTRA_WORDS, len(words)) + 1):
            actual = _phonemize_span(words[start:end], language)
            if abs(len(actual) - len(expected)) * VOWEL_COST > limit:
                continue
            if (distance := compute_edit_distance(expected, actual)) <= limit:
                yield distance, end


def _phonemize_span(words: list[str], language: str | None) -> list[str]:
    """A phoneme that ends one word and starts the next is spoken once."""
    phonemes = (phoneme for word in words for phoneme in _phonemize_word(word, language))
    return [phoneme for phoneme, _ in itertools.groupby(phonemes)]


@lru_cache(maxsize=1024)
def _phonemize_word(word: str, language: str | None) -> tuple[str, ...]:
    """Return the phonemes of `word` without stress or tone, or its letters if `language` is None."""
    letters = " ".join(split_lowercase_words(word))
    if language is None or not letters:
        return tuple(letters.replace(" ", ""))
    return tuple(
        PHONEME.findall(" ".join(_get_phonemizer(language).phonemize_words(WEAK_FORMS.get(letters, letters))))
    )


@cache
def _get_phonemizer(language: str) -> Phonemizer:
    """All conversations share one process, since a profile without TTS has no phonemizer of its own."""
    return Phonemizer(ESPEAK_VOICES.get(language, language))


def _get_insertion_cost(phoneme: str) -> float:
    return VOWEL_COST if phoneme[0] in VOWELS else 1.0


def _get_substitution_cost(first: str, second: str) -> float:
    if first == second:
        return 0.0
    if (first, second) in SIMILAR_PHONEMES:
        return SIMILAR_PHONEME_COST
    return max(_get_insertion_cost(first), _get_insertion_cost(second))
