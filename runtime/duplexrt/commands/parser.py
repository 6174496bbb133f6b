"""Converts a turn's text to tool calls: splits it into clauses, and applies each to the calls before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from duplexrt.commands.heads import PROBE_TEXT, HeadWeights, classify_speech_act, load_head_weights
from duplexrt.commands.schema import Command, CommandContext, ParsedTurn, ToolSpec
from duplexrt.commands.slot_filling import SlotFiller
from duplexrt.commands.tokens import CORRECTION, PAUSE, Token, tokenize_text
from duplexrt.commands.tool_selection import ToolCandidate, ToolSelector
from duplexrt.text.lexicons import english_commands as lexicon
from duplexrt.utils.arrays import Floats

# A probability from MIN_PROBABILITY up to the confident one needs the user's confirmation, even for a safe tool.
MIN_PROBABILITY = 0.35
CONFIDENT_REQUEST_PROBABILITY = 0.6
CONFIDENT_TOOL_PROBABILITY = 0.6
MIN_PROBE_SIMILARITY = 0.95
MAX_TOKENS = 80  # a longer turn is not a command
MAX_CHARACTERS = 800  # checked first, because tokenization is quadratic in the length of a number
MAX_COMMANDS = 8
EMBEDDING_CACHE_SIZE = 2048
SELECTOR_CACHE_SIZE = 8


@dataclass
class _Clause:
    tokens: list[Token] = field(default_factory=list)
    is_correction: bool = False
    is_conjoined: bool = False  # a conjunction precedes it, and not only a pause

    @property
    def starts_item(self) -> bool:
        """Whether it starts as "a tea" and "two teas" do."""
        return self.tokens[0].text in lexicon.ARTICLES or self.tokens[0].number is not None


@dataclass
class _Draft:
    command: Command
    probability: float
    tokens: list[Token]  # empty if the command comes from an earlier turn or has been corrected
    shares_arguments: bool = False  # with the draft before it, as in "the left and the right fan off"
    unused_tokens: list[Token] = field(default_factory=list)


class CommandParser:
    """Not thread-safe, because it runs the sentence encoder."""

    def __init__(self, encode: Callable[[str], Floats], weights: HeadWeights) -> None:
        self._weights = weights
        self._encode = lru_cache(EMBEDDING_CACHE_SIZE)(encode)
        self.get_selector = lru_cache(SELECTOR_CACHE_SIZE)(
            lambda tools: ToolSelector(tools, self._encode, weights.tool_weights)
        )

    def classify_speech_act(self, text: str) -> dict[str, float]:
        text = text[-MAX_CHARACTERS:]
        return classify_speech_act(self._weights, text, self._encode(text))

    def parse_turn(self, text: str, context: CommandContext) -> ParsedTurn | None:
        """Return the calls that `text` requests, completes or corrects, or None if it does none of these."""
        if len(text) > MAX_CHARACTERS:
            return None
        tokens = tokenize_text(text, mark_corrections=True)
        if not 0 < len(tokens) <= MAX_TOKENS:
            return None
        acts, selector = self.classify_speech_act(text), self.get_selector(context.tools)
        callable_acts = {act for tool in context.tools for act in tool.speech_acts}
        if sum(acts[act] for act in callable_acts) < MIN_PROBABILITY and not context.previous_commands:
            return None
        clauses = _split_clauses(tokens, selector.find_value_indices(tokens))
        is_unfinished = _ends_with_correction_marker(tokens)
        if clauses and (revision := _revise_commands(selector, clauses, context, acts)):
            return replace(revision, is_confident=False) if is_unfinished else revision
        drafts = _build_drafts(selector, clauses, [])
        if not 0 < len(drafts) <= MAX_COMMANDS or any(
            draft.command.tool.text_parameter_names for draft in drafts
        ):
            return None
        act_probability = min(sum(acts[act] for act in draft.command.tool.speech_acts) for draft in drafts)
        tool_probability = min(draft.probability for draft in drafts)
        if min(act_probability, tool_probability) < MIN_PROBABILITY:
            return None
        is_confident = (
            act_probability >= CONFIDENT_REQUEST_PROBABILITY
            and tool_probability >= CONFIDENT_TOOL_PROBABILITY
            and not is_unfinished
            and not any(token.number is not None for draft in drafts for token in draft.unused_tokens)
        )
        has_unknown_words = any(draft.unused_tokens for draft in drafts)
        return ParsedTurn(_share_arguments(drafts), is_confident, has_unknown_words=has_unknown_words)


def create_command_parser(encode: Callable[[str], Floats]) -> CommandParser | None:
    """Return None if `encode` is not the encoder that the heads were trained on."""
    weights, probe = load_head_weights(), encode(PROBE_TEXT)
    if (
        probe.shape != weights.probe_embedding.shape
        or np.dot(probe, weights.probe_embedding) < MIN_PROBE_SIMILARITY
    ):
        return None
    return CommandParser(encode, weights)


def _ends_with_correction_marker(tokens: Sequence[Token]) -> bool:
    """Return whether the turn starts a correction and omits the replacement, as "Drive forward. No." does."""
    return next((token.text for token in reversed(tokens) if token.text != PAUSE), "") in (CORRECTION, "no")


def _split_clauses(tokens: Sequence[Token], value_indices: set[int]) -> list[_Clause]:
    """Split at pauses, conjunctions and correction markers outside a value, and drop each prohibition."""
    clauses = [_Clause()]
    for index, token in enumerate(tokens):
        if index in value_indices or token.text not in (PAUSE, CORRECTION, *lexicon.CONJUNCTIONS):
            clauses[-1].tokens.append(token)
            continue
        if clauses[-1].tokens:
            clauses.append(_Clause())
        clauses[-1].is_correction |= token.text == CORRECTION
        clauses[-1].is_conjoined |= token.text in lexicon.CONJUNCTIONS
    for clause in clauses:
        words = {token.text for token in clause.tokens}
        clause.is_correction |= "instead" in words
        if words & lexicon.PROHIBITIONS and "forget" not in words:
            clause.tokens = []
    return [clause for clause in clauses if clause.tokens]


def _revise_commands(
    selector: ToolSelector, clauses: list[_Clause], context: CommandContext, acts: dict[str, float]
) -> ParsedTurn | None:
    """Apply the turn to the previous commands if it answers their open question, corrects them or adds to them."""
    previous = ParsedTurn(context.previous_commands)
    if not previous.commands or any(command.tool not in context.tools for command in previous.commands):
        return None
    first, open_command = clauses[0], previous.open_command
    if context.has_previous_started and not first.is_correction:
        return None
    target = open_command or previous.commands[-1]
    expected_name = target.open_parameter.name if target.open_parameter else ""
    is_bare_value = not selector.fill_slots(
        target.tool, [token for clause in clauses for token in clause.tokens]
    ).unused_indices
    refusal_probability = acts["question"] + acts["cancellation"] + acts["negation"]
    if refusal_probability > 0.5 and not (
        is_bare_value and acts["question"] < 0.5 and acts["cancellation"] < 0.5
    ):
        return None
    if not is_bare_value and acts["request"] < MIN_PROBABILITY and not first.is_correction:
        return None
    drafts = [_Draft(command, 1, []) for command in previous.commands]
    if open_command:
        filler = selector.fill_slots(target.tool, first.tokens, expected_name)
        if _has_mentions(filler.command) and not _names_other_tool(
            selector.select_tool(first.tokens), filler
        ):
            drafts[previous.commands.index(open_command)].command = target.apply_update(filler.command)
            clauses = clauses[1:]
        elif not first.is_conjoined:
            first = replace(first, is_correction=True)
            clauses = [first, *clauses[1:]]
    elif not any(clause.is_conjoined and clause.starts_item for clause in clauses[:2]):
        clauses = [
            replace(clause, is_correction=clause.is_correction or not clause.is_conjoined)
            for clause in clauses
        ]
    drafts = _build_drafts(selector, clauses, drafts)
    commands = tuple(draft.command for draft in drafts)
    probability = min(draft.probability for draft in drafts)
    is_repeated_rejection = bool(
        open_command and open_command.rejected_names and is_bare_value and first.starts_item
    )
    if (commands == previous.commands and not is_repeated_rejection) or probability < MIN_PROBABILITY:
        return None
    if len(commands) > MAX_COMMANDS or any(command.tool.text_parameter_names for command in commands):
        return None
    is_revision = (
        not context.has_previous_started
        or commands[-1].tool is target.tool
        or any(
            new.tool is old.tool and new != old for new, old in zip(commands, previous.commands, strict=False)
        )
    )
    if not is_revision:  # the previous commands belong to a task that has started, so they must not run again
        commands = tuple(new for new in commands if all(new is not old for old in previous.commands))
    return ParsedTurn(commands, probability >= CONFIDENT_TOOL_PROBABILITY, is_revision)


def _has_mentions(command: Command) -> bool:
    return bool(command.arguments or command.rejected_names)


def _names_other_tool(candidate: ToolCandidate, filler: SlotFiller) -> bool:
    """Return whether the clause requests `candidate`'s tool, and is not only arguments for `filler`'s."""
    return (
        candidate.filler.command.tool is not filler.command.tool
        and candidate.probability >= MIN_PROBABILITY
        and (
            bool(filler.unused_indices)
            or len(candidate.filler.used_indices) > len(filler.used_indices)
            or not filler.used_indices
        )
        and any(token.is_content for token in filler.tokens)
    )


def _create_draft(candidate: ToolCandidate) -> _Draft:
    filler = candidate.filler
    unused_tokens = [filler.tokens[index] for index in filler.unused_indices]
    return _Draft(filler.command, candidate.probability, list(filler.tokens), unused_tokens=unused_tokens)


def _build_drafts(selector: ToolSelector, clauses: Sequence[_Clause], drafts: list[_Draft]) -> list[_Draft]:
    is_list = any(clause.is_conjoined for clause in clauses)
    for clause in clauses:
        candidate = selector.select_tool(clause.tokens)
        if not drafts:
            drafts.append(_create_draft(candidate))
            continue
        last = drafts[-1] = _reinterpret_draft(selector, drafts[-1], candidate)
        filler = selector.fill_slots(last.command.tool, clause.tokens)
        names_other_tool = _names_other_tool(candidate, filler)
        is_preamble = bool(last.tokens) and (
            not (_has_mentions(last.command) or last.probability >= CONFIDENT_TOOL_PROBABILITY)
            or (not clause.is_conjoined and last.probability < min(candidate.probability, MIN_PROBABILITY))
        )
        if (
            names_other_tool
            and not is_preamble
            and (clause.is_conjoined or not last.command.open_parameter or clause.is_correction)
        ):
            draft = _create_draft(candidate)
            draft.command = _inherit_required(draft.command, last.command)
            if clause.is_correction:
                drafts.pop()
            drafts.append(draft)
        elif is_preamble and not _has_mentions(last.command):
            merged = selector.select_tool([*last.tokens, *clause.tokens])
            is_dropped = (
                clause.is_conjoined
                and any(token.is_content for token in last.tokens)
                and not last.command.open_parameter
            )
            drafts[-1] = _create_draft(max(candidate, merged, key=lambda option: option.probability))
            if is_dropped and merged.filler.unused_indices:  # the first request has no tool
                drafts[-1].probability = min(drafts[-1].probability, MIN_PROBABILITY)
        elif clause.is_correction:
            _apply_correction(drafts, filler)
        elif _is_new_item(last.command, filler.command) and (
            is_list or clause.starts_item or not filler.command.open_parameter
        ):
            is_counted = clause.starts_item and any(
                parameter.is_count for parameter in last.command.tool.parameters
            )
            probability = max(last.probability, 0.0 if names_other_tool else candidate.probability)
            if candidate.filler.command.tool is last.command.tool:
                last.probability = probability
            drafts.append(
                replace(_create_draft(ToolCandidate(filler, probability)), shares_arguments=not is_counted)
            )
        else:
            _extend_draft(selector, drafts, clause, filler)
    return drafts


def _reinterpret_draft(selector: ToolSelector, draft: _Draft, following: ToolCandidate) -> _Draft:
    """Give a clause such as "the left" in "the left and the right fan off" the tool of the clause that follows."""
    tool = following.filler.command.tool
    is_settled = draft.probability >= CONFIDENT_TOOL_PROBABILITY and not draft.command.open_parameter
    if (
        not draft.tokens
        or is_settled
        or tool is draft.command.tool
        or following.probability < MIN_PROBABILITY
    ):
        return draft
    filler = selector.fill_slots(tool, draft.tokens)
    if not _has_mentions(filler.command) or len(filler.unused_indices) > len(draft.unused_tokens):
        return draft
    return replace(
        _create_draft(ToolCandidate(filler, following.probability)), shares_arguments=draft.shares_arguments
    )


def _is_new_item(command: Command, addition: Command) -> bool:
    return any(
        parameter.name in command.arguments
        and parameter.name in {*addition.arguments, *addition.rejected_names}
        and not parameter.is_list
        for parameter in command.tool.parameters
    ) and any(command.arguments.get(name) != value for name, value in addition.arguments.items())


def _extend_draft(selector: ToolSelector, drafts: list[_Draft], clause: _Clause, filler: SlotFiller) -> None:
    """Merge a clause that starts no call of its own into the last draft."""
    last = drafts[-1]
    if not last.tokens:
        last.command = last.command.apply_update(filler.command)
    elif filler.used_indices or last.command.open_parameter or last.probability < CONFIDENT_TOOL_PROBABILITY:
        merged = selector.select_tool([*last.tokens, *clause.tokens])
        if last.shares_arguments or merged.probability < last.probability:
            merged = ToolCandidate(
                selector.fill_slots(last.command.tool, merged.filler.tokens), last.probability
            )
        drafts[-1] = replace(_create_draft(merged), shares_arguments=last.shares_arguments)
    if clause.is_conjoined and filler.unused_indices and not filler.used_indices:
        # A second request that no tool takes must not be dropped silently.
        drafts[-1].probability = min(drafts[-1].probability, MIN_PROBABILITY)


def _apply_correction(drafts: list[_Draft], filler: SlotFiller) -> None:
    """Update the draft that has a value which the correction repeats, or else the last one."""
    update = filler.command
    same_tool = [draft for draft in reversed(drafts) if draft.command.tool is update.tool]
    target = max(
        same_tool,
        key=lambda draft: any(
            isinstance(value, str) and draft.command.arguments.get(name) == value
            for name, value in update.arguments.items()
        ),
    )
    if _has_mentions(update) or update.doubtful_names:
        target.command, target.tokens = target.command.apply_update(update), []
    elif filler.unused_indices:  # the user changed the request to something that is not understood
        target.probability = 0


def _inherit_required(command: Command, source: Command) -> Command:
    inherited = {
        parameter.name: source.arguments[parameter.name]
        for parameter in command.tool.parameters
        if parameter.is_required and source.arguments.get(parameter.name) in parameter.choices
    }
    return Command(command.tool, inherited).apply_update(command)


def _share_arguments(drafts: Sequence[_Draft]) -> tuple[Command, ...]:
    """Complete each coordinated call from its neighbours. An optional argument passes only to a bare value."""

    def complete_command(command: Command, source: Command) -> Command:
        tool: ToolSpec = command.tool
        is_bare = len(command.arguments) == 1 and bool(command.arguments.keys() & source.arguments.keys())
        shared = {
            parameter.name: source.arguments[parameter.name]
            for parameter in tool.parameters
            if parameter.name in source.arguments
            and (parameter.is_required or (is_bare and parameter.is_numeric))
        }
        return Command(tool, shared).apply_update(command)

    commands = [draft.command for draft in drafts]
    linked_indices = [index for index, draft in enumerate(drafts) if draft.shares_arguments]
    for index in linked_indices:
        commands[index] = complete_command(commands[index], commands[index - 1])
    for index in reversed(linked_indices):
        commands[index - 1] = complete_command(commands[index - 1], commands[index])
    return tuple(commands)
