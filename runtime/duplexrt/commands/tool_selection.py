"""Scores every tool against a clause, from what the clause means and how well it fills the tool's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from duplexrt.commands.choice_matching import ChoiceIndex
from duplexrt.commands.heads import compute_softmax
from duplexrt.commands.schema import ToolSpec
from duplexrt.commands.slot_filling import SlotFiller
from duplexrt.commands.tokens import Token, join_tokens, stem_word
from duplexrt.text.lexicons import english_commands as lexicon
from duplexrt.utils.arrays import Array, Floats

MAX_COUNT_FEATURE = 3


@dataclass(frozen=True)
class ToolCandidate:
    filler: SlotFiller
    probability: float  # against the other tools and against no tool


class ToolSelector:
    def __init__(self, tools: Sequence[ToolSpec], encode: Callable[[str], Floats], weights: Array) -> None:
        """Create a selector. `encode` should cache its results, because it gets the tools' words repeatedly."""
        self.tools = tools
        self._encode, self._weights = encode, weights
        self._choice_indices = {tool: ChoiceIndex(tool) for tool in tools}
        self._known_stems = {stem for tool in tools for stem in tool.vocabulary_stems} | {
            token.stem
            for index in self._choice_indices.values()
            for *_, tokens in index.entries
            for token in tokens
        }

    def fill_slots(self, tool: ToolSpec, tokens: Sequence[Token], expected_name: str = "") -> SlotFiller:
        return SlotFiller(
            tool,
            self._choice_indices[tool],
            tokens,
            self._known_stems,
            self._compute_similarity,
            expected_name,
        )

    def find_value_indices(self, tokens: Sequence[Token]) -> set[int]:
        """Return the indices of the tokens that are part of any tool's value."""
        return {
            index
            for choice_index in self._choice_indices.values()
            for match in choice_index.find_matches(tokens, self._known_stems)
            if match.is_exact
            for index in range(match.start, match.end)
        }

    def select_tool(self, tokens: Sequence[Token]) -> ToolCandidate:
        fillers = [self.fill_slots(tool, tokens) for tool in self.tools]
        logits = np.einsum("tf,f", self.compute_features(fillers), self._weights)
        probabilities = compute_softmax(np.append(logits, 0))[:-1]
        return ToolCandidate(fillers[int(probabilities.argmax())], float(probabilities.max()))

    def compute_features(self, fillers: Sequence[SlotFiller]) -> Array:
        """Return one row for each of `fillers`, which are the tools applied to one clause."""
        text = join_tokens(fillers[0].tokens)
        similarities = [self._compute_tool_similarity(text, filler) for filler in fillers]
        explained_indices = set().union(*(filler.used_indices for filler in fillers))
        return np.array(
            [
                [
                    1,
                    4 * similarity,
                    4 * (similarity - max(similarities)),
                    *self._describe_fit(filler, explained_indices),
                ]
                for filler, similarity in zip(fillers, similarities, strict=True)
            ]
        )

    def _compute_similarity(self, text: str, other_text: str) -> float:
        return float(np.einsum("w,w", self._encode(text), self._encode(other_text)))

    def _compute_tool_similarity(self, text: str, filler: SlotFiller) -> float:
        tool = filler.command.tool
        name, summary = " ".join(tool.words), tool.description.partition("\n\n")[0]
        values = join_tokens([filler.tokens[index] for index in sorted(filler.used_indices)])
        described = [
            self._compute_similarity(text, phrase) for phrase in (f"{name} {values}".strip(), summary or name)
        ]
        return max(
            [sum(described) / 2, *(self._compute_similarity(text, example) for example in tool.examples)]
        )

    def _describe_fit(self, filler: SlotFiller, explained_indices: set[int]) -> list[float]:
        """`explained_indices` are the tokens that any tool takes as an argument."""
        command, tokens, tool = filler.command, filler.tokens, filler.command.tool
        stems = {token.stem for token in tokens}
        free_tokens = [token for index, token in enumerate(tokens) if index not in filler.used_indices]
        unused = [tokens[index] for index in filler.unused_indices]
        unknown_indices = [
            index
            for index in filler.unused_indices
            if tokens[index].number is None and tokens[index].stem not in self._known_stems
        ]
        verb, *objects = tool.words
        object_stems = {stem_word(word) for word in objects if len(word) > 2}
        rival_stems = {stem for other in self.tools for stem in other.name_stems}
        given_names = {*command.arguments, *command.rejected_names}
        required_names = {parameter.name for parameter in tool.parameters if parameter.is_required}
        word_similarities = [
            max(
                self._compute_similarity(tokens[index].text, word)
                for word in (*tool.words, " ".join(tool.words))
            )
            for index in unknown_indices
        ]
        # An unknown noun suggests another task. Any other unknown word is more often a paraphrase.
        noun_distance = other_distance = 0.0
        for index, similarity in zip(unknown_indices, word_similarities, strict=True):
            if index and tokens[index - 1].text in lexicon.DETERMINERS:
                noun_distance += max(0, 1.5 - 2.5 * similarity)
            else:
                other_distance += max(0, 1 - 2 * similarity)
        own_word_weight = sum(
            1 / sum(stem in other.vocabulary_stems for other in self.tools)
            for stem in {token.stem for token in free_tokens} & tool.vocabulary_stems
        )
        counts = (
            own_word_weight,
            len(given_names),
            len(required_names - given_names),
            filler.inexact_count,
            filler.unit_match_count,
            sum(token.number is not None for token in unused),
            len(explained_indices - filler.used_indices),
            sum(token.stem in rival_stems for token in unused),
            noun_distance,
            other_distance,
            sum(
                parameter.is_required and parameter.name in given_names
                for parameter in tool.parameters
                if parameter.choices
            ),
        )
        return [
            (stem_word(verb) in stems and verb not in lexicon.FUNCTION_WORDS)
            / sum(other.words[0] == verb for other in self.tools),
            bool(object_stems & stems),
            bool(given_names) and required_names <= given_names,
            not unused,
            not tool.parameters,
            2 * max(word_similarities, default=0),
            *(min(count, MAX_COUNT_FEATURE) for count in counts),
        ]
