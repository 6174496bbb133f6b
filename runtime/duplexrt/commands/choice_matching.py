"""Finds the values of a tool's `Literal` and `Enum` parameters in a clause, by spelling and by sound."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from duplexrt.commands.schema import Parameter, ToolSpec, format_choice
from duplexrt.commands.tokens import CORRECTION, PAUSE, Token, tokenize_text

MAX_EDIT_RATIO = 0.25  # edits for each character of a value's sound key
MAX_WORD_EDIT_RATIO = 0.4  # the same, over only the words of a value that were not heard exactly
MIN_FUZZY_CHARACTERS = 4  # a shorter sound key must match by spelling
EDIT_PENALTY = 2.5  # in matched characters, when overlapping matches compete
SOUND_REWRITES = (
    ("ph", "f"), ("wh", "w"), ("gh", ""), ("c(?=[eiy])|z", "s"), ("ck|c(?!h)|q", "k"), ("x", "ks"),
    ("ee|ea|y", "i"), ("oo|ou", "u"), (r"(\D)\1", r"\1"),
)  # fmt: skip


@dataclass(frozen=True)
class ChoiceMatch:
    start: int
    end: int
    options: tuple[tuple[Parameter, Any], ...]  # several if they match equally well
    is_exact: bool = True


@lru_cache(maxsize=4096)
def _compute_sound_key(stem: str) -> str:
    for pattern, replacement in SOUND_REWRITES:
        stem = re.sub(pattern, replacement, stem)
    return stem


def _join_sound_keys(tokens: Sequence[Token]) -> str:
    return "".join(_compute_sound_key(token.stem) for token in tokens)


def _list_numbers(tokens: Sequence[Token]) -> list[float]:
    return [token.number for token in tokens if token.number is not None]


def _are_differing_words_similar(span: Sequence[Token], value_tokens: Sequence[Token]) -> bool:
    """Compare only the words that differ, so that a long shared part cannot hide a different noun."""
    span_key, value_key = (
        _join_sound_keys(
            [token for token in tokens if all(token.stem != other.stem for other in other_tokens)]
        )
        for tokens, other_tokens in ((span, value_tokens), (value_tokens, span))
    )
    has_only_function_words = not any(
        token.is_content and all(token.stem != other.stem for other in span) for token in value_tokens
    )
    return has_only_function_words or Levenshtein.distance(span_key, value_key) <= MAX_WORD_EDIT_RATIO * len(
        value_key
    )


class ChoiceIndex:
    def __init__(self, tool: ToolSpec) -> None:
        self.entries = [
            (parameter, value, tokenize_text(format_choice(value)))
            for parameter in tool.parameters
            for value in parameter.choices
        ]
        self._keys = [_join_sound_keys(tokens) for _, _, tokens in self.entries]
        self._max_span_length = 2 + max((len(tokens) for _, _, tokens in self.entries), default=-2)

    def find_matches(self, tokens: Sequence[Token], known_stems: Set[str]) -> list[ChoiceMatch]:
        """Return the best matches that do not overlap. A word in `known_stems` is not taken for a misheard value."""
        spans = [
            (start, end)
            for start in range(len(tokens))
            for end in range(start + 1, min(start + self._max_span_length, len(tokens)) + 1)
            if not any(token.text in (PAUSE, CORRECTION) for token in tokens[start:end])
        ]
        if not spans:
            return []
        span_keys = [_join_sound_keys(tokens[start:end]) for start, end in spans]
        distances = process.cdist(span_keys, self._keys, scorer=Levenshtein.distance)
        limits = [MAX_EDIT_RATIO * len(key) for key in self._keys]
        candidates: dict[tuple[float, bool, int, int], list[tuple[Parameter, Any]]] = {}
        for span_index, entry_index in zip(*(distances <= limits).nonzero(), strict=True):
            (start, end), (parameter, value, value_tokens) = spans[span_index], self.entries[entry_index]
            span, key = tokens[start:end], self._keys[entry_index]
            is_exact = "".join(token.stem for token in span) == "".join(token.stem for token in value_tokens)
            is_misheard = (
                len(key) >= MIN_FUZZY_CHARACTERS
                and (len(key) > 2 * MIN_FUZZY_CHARACTERS or key[0] == span_keys[span_index][:1])
                and (len(value_tokens) > 1 or all(token.stem not in known_stems for token in span))
                and any(token.is_content for token in span)
                and _are_differing_words_similar(span, value_tokens)
            )
            if (is_exact or is_misheard) and _list_numbers(span) == _list_numbers(value_tokens):
                gain = len(key) - EDIT_PENALTY * int(distances[span_index, entry_index])
                candidates.setdefault((gain, is_exact, start, end), []).append((parameter, value))
        matches: list[ChoiceMatch] = []
        for (_, is_exact, start, end), options in sorted(
            candidates.items(), key=lambda item: item[0], reverse=True
        ):
            if all(end <= match.start or match.end <= start for match in matches):
                matches.append(ChoiceMatch(start, end, tuple(options), is_exact))
        return sorted(matches, key=lambda match: match.start)
