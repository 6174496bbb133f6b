"""Fills one tool's parameters from one clause, and records which tokens that explains."""

import math
import re
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

from duplexrt.commands.choice_matching import ChoiceIndex, ChoiceMatch
from duplexrt.commands.schema import Command, Parameter, ToolSpec, format_choice
from duplexrt.commands.tokens import PAUSE, Token, convert_unit, find_unit, stem_word, tokenize_text
from duplexrt.text.lexicons import english_commands as lexicon
from duplexrt.text.lexicons.english_commands import Unit

# Cosine similarities between a word that nothing explains and a value.
MIN_SYNONYM_SIMILARITY = 0.6
MIN_SYNONYM_MARGIN = 0.12  # over the parameter's next value
# The word may name a value that the parameter lacks, so its default is not assumed.
MIN_RELATED_SIMILARITY = 0.5

Similarity = Callable[[str, str], float]
OPPOSITE_STEMS = [({*map(stem_word, upper)}, {*map(stem_word, lower)}) for upper, lower in lexicon.OPPOSITES]


def find_polar_stems(stems: Set[str]) -> tuple[set[str], set[str]]:
    """Return the stems that mean the same as one of `stems`, and those that mean the opposite."""
    same, opposite = set(stems), {prefix + stem for stem in stems for prefix in ("un", "de", "dis", "non")}
    for pair in OPPOSITE_STEMS:
        for side, other_side in pair, pair[::-1]:
            if side & stems:
                same, opposite = same | side, opposite | other_side
    return same, opposite


class SlotFiller:
    """The constructor does the work. Read `command`, `used_indices` and `unused_indices` afterwards."""

    def __init__(
        self,
        tool: ToolSpec,
        choice_index: ChoiceIndex,
        tokens: Sequence[Token],
        known_stems: Set[str],
        compute_similarity: Similarity,
        expected_name: str = "",
    ) -> None:
        """`known_stems` are the words of all tools. `expected_name` is the parameter that was asked for."""
        self.tokens = tokens
        self.used_indices: set[int] = set()
        self.inexact_count = 0  # arguments that rest on a similar sound or meaning
        self.unit_match_count = 0
        self._tool, self._choice_index = tool, choice_index
        self._known_stems, self._compute_similarity = known_stems, compute_similarity
        self._expected_name = expected_name
        self._arguments: dict[str, Any] = {}
        self._doubtful_names: set[str] = set()
        self._rejected_names: set[str] = set()
        self._negated_names: set[str] = set()
        self._plural_count = 0
        self._fill_choices(choice_index.find_matches(tokens, known_stems))
        self._fill_numbers()
        for parameter in self._list_unfilled("boolean"):
            self._fill_boolean(parameter)
        for parameter in self._list_unfilled("choice"):
            self._fill_paraphrased_choice(parameter)
        for parameter in self._list_unfilled("integer", "number"):
            self._fill_implied_number(parameter)
        arguments = {
            name: value for name, value in self._arguments.items() if name not in self._doubtful_names
        }
        self.command = Command(
            tool, arguments, frozenset(self._doubtful_names), frozenset(self._rejected_names)
        )

    @property
    def unused_indices(self) -> list[int]:
        """The content words and numbers that are neither an argument nor one of the tool's own words."""
        return [
            index
            for index, token in self._list_free_tokens()
            if token.is_content and not token.is_weak and token.stem not in self._tool.vocabulary_stems
        ]

    def _list_free_tokens(self) -> list[tuple[int, Token]]:
        return [(index, token) for index, token in enumerate(self.tokens) if index not in self.used_indices]

    def _list_unfilled(self, *types: str) -> list[Parameter]:
        mentioned_names = {
            *self._arguments,
            *self._doubtful_names,
            *self._rejected_names,
            *self._negated_names,
        }
        return [
            parameter
            for parameter in self._tool.parameters
            if parameter.type in types and parameter.name not in mentioned_names
        ]

    def _get_word(self, index: int) -> str:
        return self.tokens[index].text if 0 <= index < len(self.tokens) else ""

    def _find_stems(self, stems: Iterable[str]) -> list[int]:
        stem_set = set(stems)
        return [index for index, token in self._list_free_tokens() if token.stem in stem_set]

    def _get_governing_word(self, index: int) -> str:
        """Return the word before `index`, skipping determiners."""
        index -= 1
        while self._get_word(index) in (*lexicon.DETERMINERS, "too", "so"):
            index -= 1
        return self._get_word(index)

    def _is_negated(self, index: int) -> bool:
        word = self._get_governing_word(index)
        if word in ("in", "to", "on", "at", "for", "with"):
            return "not" in map(self._get_word, (index - 2, index - 3))
        return word in lexicon.NEGATORS and word not in self._tool.words

    def _score_role(self, parameter: Parameter, start: int, end: int) -> int:
        """Return how strongly the words around tokens[start:end] assign them to `parameter`."""
        stems = {stem_word(word) for word in parameter.words} - {"of"}
        distances = [
            start - index if index < start else index - end + 1
            for index, token in enumerate(self.tokens)
            if token.stem in stems and not start <= index < end
        ]
        role_words = lexicon.ROLE_PREPOSITIONS.get(self._get_governing_word(start), frozenset())
        score = max(0, 4 - min(distances, default=4))
        if not role_words.isdisjoint(parameter.words):
            score += 3
        if parameter.name == self._expected_name:
            score += 1
        return score

    def _set_argument(self, parameter: Parameter, value: Any, indices: Iterable[int]) -> None:
        self.used_indices.update(indices)
        if parameter.is_list:
            self._arguments[parameter.name] = [
                *dict.fromkeys([*self._arguments.get(parameter.name, ()), value])
            ]
        elif self._arguments.setdefault(parameter.name, value) != value:
            self._doubtful_names.add(parameter.name)

    def _fill_choices(self, matches: list[ChoiceMatch]) -> None:
        def is_weak(match: ChoiceMatch) -> bool:
            """Whether the words may have another role, as "on" has in "the fan on the left"."""
            span = self.tokens[match.start : match.end]
            return not match.is_exact or all(
                not token.is_content or token.is_weak or token.stem in self._tool.name_stems for token in span
            )

        for match in sorted(matches, key=lambda match: (is_weak(match), self._get_word(match.start) == "on")):
            indices = range(match.start, match.end)
            parameter, value = max(
                match.options,
                key=lambda option: (
                    self._score_role(option[0], match.start, match.end),
                    option[0].name not in self._arguments,
                    option[0].is_required,
                ),
            )
            if self._is_negated(match.start):
                self.used_indices.update(indices)
                self._negated_names.add(parameter.name)
                if "none" in parameter.choices and parameter.name not in self._arguments:
                    self._set_argument(parameter, "none", indices)
                elif value == parameter.default and parameter.name not in self._arguments:
                    self._doubtful_names.add(parameter.name)
            elif not (is_weak(match) and parameter.name in self._arguments and not parameter.is_list):
                self._set_argument(parameter, value, indices)
                self.inexact_count += not match.is_exact
                self._plural_count += self._get_word(match.end - 1) == f"{format_choice(value).split()[-1]}s"
                if sum(option[0] is parameter for option in match.options) > 1:
                    self._doubtful_names.add(parameter.name)

    def _fill_paraphrased_choice(self, parameter: Parameter) -> None:
        """Match a part of a value, another spelling of a state or direction, or a word with a similar meaning."""
        entries = [entry for entry in self._choice_index.entries if entry[0] is parameter]
        indices_by_value = {}
        for _, value, value_tokens in entries:
            stems = {token.stem for token in value_tokens if token.is_content or len(value_tokens) == 1}
            if len(value_tokens) == 1:
                stems = find_polar_stems(stems)[0] | (lexicon.ALL_WORDS if value == "all" else set())
            elif not parameter.is_required:
                stems -= self._tool.vocabulary_stems
            stems -= {*map(stem_word, parameter.words), *self._tool.name_stems}
            if indices := [index for index in self._find_stems(stems) if not self._is_negated(index)]:
                indices_by_value[value] = indices
        if indices_by_value:
            most_words = max(map(len, indices_by_value.values()))
            for value, indices in indices_by_value.items():
                if len(indices) == most_words:
                    self._set_argument(parameter, value, indices)
            return
        for index in self.unused_indices:
            token = self.tokens[index]
            if token.number is not None or self._is_negated(index):
                continue
            ranking = sorted(
                (self._compute_similarity(token.text, format_choice(value)), position)
                for position, value in enumerate(parameter.choices)
            )
            (similarity, position), runner_up = ranking[-1], ranking[-2][0] if len(ranking) > 1 else 0
            if similarity >= MIN_SYNONYM_SIMILARITY and similarity - runner_up >= MIN_SYNONYM_MARGIN:
                self._doubtful_names.discard(parameter.name)
                self._set_argument(parameter, parameter.choices[position], [index])
                self.inexact_count += 1
                return
            if similarity >= MIN_RELATED_SIMILARITY and token.stem not in self._known_stems:
                self._doubtful_names.add(parameter.name)

    def _fill_boolean(self, parameter: Parameter) -> None:
        name_stems = {stem_word(word) for word in parameter.words if word not in ("is", "with", "use", "has")}
        name_stems = name_stems - self._tool.name_stems or name_stems
        same, opposite = find_polar_stems(name_stems)
        switch_on, switch_off = OPPOSITE_STEMS[0]
        is_only_switch = parameter.is_required and [parameter] == [
            other for other in self._tool.parameters if other.type == "boolean" and other.is_required
        ]
        if indices := self._find_stems(opposite):
            value = False
        elif indices := self._find_stems(same) or self._find_synonyms(" ".join(parameter.words)):
            is_switched_off = (
                self._get_word(indices[-1] + 1) == "off" or self._get_governing_word(indices[0]) == "off"
            )
            value = not (is_switched_off or (is_only_switch and self._find_stems(switch_off - {"out"})))
        elif is_only_switch and (indices := self._find_stems(switch_off) or self._find_stems(switch_on)):
            value = self.tokens[indices[0]].stem in switch_on
        else:
            return
        self._set_argument(parameter, value != self._is_negated(indices[0]), indices)

    def _find_synonyms(self, phrase: str) -> list[int]:
        indices = [
            index
            for index in self.unused_indices
            if self._compute_similarity(self.tokens[index].text, phrase) >= MIN_SYNONYM_SIMILARITY
        ]
        self.inexact_count += bool(indices)
        return indices

    def _fill_numbers(self) -> None:
        numbers = [(index, token) for index, token in self._list_free_tokens() if token.number is not None]
        for index, token in sorted(
            numbers, key=lambda item: (not find_unit(self._get_word(item[0] + 1)), item[1].is_weak)
        ):
            assert token.number is not None
            unit = find_unit(self._get_word(index + 1))
            indices = range(index, index + 1 + bool(unit))
            if self._is_negated(index):
                self.used_indices.update(indices)
                continue
            is_pronoun = token.text == "1" and not unit and self._get_word(index - 2) in ("the", "a", "that")
            options = [
                (parameter, value)
                for parameter in self._list_unfilled("integer", "number")
                if (value := _convert_number(token.number, unit, parameter)) is not None
            ]
            if not options or (is_pronoun and index - 1 in self.used_indices):
                continue
            parameter, value = max(
                options,
                key=lambda option: (
                    bool(unit and option[0].unit),
                    self._score_role(option[0], indices.start, indices.stop),
                    option[0].is_count and index + 1 in self.used_indices,
                    option[0].accepts_number(option[1]),
                    option[0].is_required,
                ),
            )
            self.unit_match_count += bool(unit and parameter.unit)
            self._set_number(parameter, value, indices)
            is_relative = self._get_word(index - 1) in ("by", "up", "down") or self._get_word(
                indices.stop
            ).endswith("er")
            if (
                is_relative
                and self._tool.is_setter
                and "to" not in map(self._get_word, (index - 1, index - 2))
            ):
                self._doubtful_names.add(parameter.name)  # a change, where the tool takes an absolute value

    def _set_number(self, parameter: Parameter, value: float, indices: Iterable[int]) -> None:
        self.used_indices.update(indices)
        if value > 0:
            value *= self._find_sign(parameter)
        if parameter.accepts_number(value):
            self._arguments[parameter.name] = round(value) if parameter.type == "integer" else value
        else:
            self._rejected_names.add(parameter.name)

    def _find_sign(self, parameter: Parameter) -> int:
        """Return -1 if a direction that no other parameter takes makes the number negative."""
        if parameter.is_count or self._tool.is_setter:
            return 1
        taken_stems = {token.stem for _, _, tokens in self._choice_index.entries for token in tokens}
        taken_stems.update(
            stem_word(word)
            for other in self._tool.parameters
            if other.type == "boolean"
            for word in other.words
        )
        pairs = [pair for pair in OPPOSITE_STEMS[2:] if taken_stems.isdisjoint(pair[0] | pair[1])]
        documentation = f"{parameter.description}. {self._tool.description}".lower()
        documented_signs = {
            token.stem: -1 if "negative" in phrase else 1
            for phrase in re.split(r"[.,;()]| and | or ", documentation)
            if ("negative" in phrase) != ("positive" in phrase)
            for token in tokenize_text(phrase)
        }
        # "Back up" goes backward, so the pairs of up and down come last.
        for upper, lower in sorted(pairs, key=lambda pair: "up" in pair[0]):
            upper_signs = [
                sign * (1 if stem in upper else -1)
                for stem, sign in documented_signs.items()
                if stem in upper | lower
            ]
            indices = self._find_stems(upper | lower)
            is_axis = "forward" in upper and bool(parameter.unit and parameter.unit.dimension == "length")
            if indices and (upper_signs or is_axis):
                self.used_indices.update(indices)
                return (upper_signs or [1])[0] * (1 if self.tokens[indices[0]].stem in upper else -1)
            if indices and "left" in upper and parameter.minimum < 0:
                self._doubtful_names.add(parameter.name)  # the docstring does not say which side is positive
        return 1

    def _fill_implied_number(self, parameter: Parameter) -> None:
        """Fill a number from "a", "halfway", "full", "closed" or "around"."""
        words = {token.text: index for index, token in self._list_free_tokens() if token.text != PAUSE}
        if parameter.is_count:
            has_item = any(
                other.is_required and other.name in self._arguments for other in self._tool.parameters
            )
            if self._plural_count:
                self._doubtful_names.add(parameter.name)
            elif not lexicon.ARTICLES.isdisjoint(words) and (parameter.is_required or has_item):
                self._set_number(parameter, 1, ())
            return
        if (
            parameter.unit
            and parameter.unit.name == "degree"
            and "around" in words
            and parameter.maximum >= 180
        ):
            self._set_number(parameter, 180, [words["around"]])
            return
        is_ratio = parameter.maximum == 100 or bool(parameter.unit and parameter.unit.dimension == "ratio")
        low, high = max(parameter.minimum, 0), min(parameter.maximum, 100 if is_ratio else math.inf)
        if math.isinf(high) or not (is_ratio or self._tool.is_setter):
            return
        upper, lower = (set().union(*(pair[side] for pair in OPPOSITE_STEMS[1:3])) for side in (0, 1))
        is_inverted = not lower.isdisjoint(map(stem_word, parameter.words))
        extremes = self._find_stems(map(stem_word, lexicon.MAXIMUM_WORDS))
        is_partial = not words.keys().isdisjoint(lexicon.PARTIAL_WORDS)
        # "Up" and "down" alone are relative, and only name an end of the range together with "fully".
        ends = (
            set()
            if is_partial or not (is_ratio and parameter.is_required)
            else {"open", "clos", "shut", "off"}
        )
        directions = self._find_stems(upper | lower if extremes else ends)
        if indices := self._find_stems(map(stem_word, lexicon.HALF_WORDS)):
            self._set_number(parameter, (low + high) / 2, indices)
        elif indices := self._find_stems(lexicon.MINIMUM_WORDS):
            self._set_number(parameter, low, indices)
        elif directions:
            is_high = (self.tokens[directions[0]].stem in upper) != is_inverted
            self._set_number(parameter, high if is_high else low, directions + extremes)
        elif extremes:
            self._set_number(parameter, high, extremes)


def _convert_number(number: float, unit: Unit | None, parameter: Parameter) -> float | None:
    """Return `number` in the unit of `parameter`, or None if `unit` does not fit it."""
    if not unit:
        return number
    if not parameter.unit:
        is_plausible = unit.name == "degree" or (
            unit.dimension == "ratio" and parameter.maximum in (100, math.inf)
        )
        if unit.dimension == "ratio" and parameter.maximum == 1:
            return number / 100
        return number if (is_plausible or unit.name == "celsius") and not parameter.is_count else None
    if unit.name == "degree" and parameter.unit.dimension == "temperature":
        return number
    if parameter.unit.name == "degree" and unit.name == "celsius":
        return number
    return convert_unit(number, unit, parameter.unit) if unit.dimension == parameter.unit.dimension else None
