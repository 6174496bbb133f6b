"""Routes a turn to the device's own tools. Without a brain it also routes the answers and cancellations of tasks."""

import re
from collections.abc import Sequence
from dataclasses import replace

from duplexrt.commands.parser import CommandParser
from duplexrt.commands.schema import CommandContext, ParsedTurn
from duplexrt.dialogue import consent
from duplexrt.duplex.protocols import Intent, TaskSnapshot
from duplexrt.duplex.signals import Turn
from duplexrt.text.stop_classifier import (
    StopLabel,
    classify_last_sentence,
    contains_stop_command,
    contains_stop_phrase,
)
from duplexrt.text.words import is_refusal

CONJUNCTION = re.compile(r",|\b(?:and|then)\b")
CLAUSE_BOUNDARY = re.compile(r"(?<=[,.;!?])\s+")


def route_command(
    parser: CommandParser,
    turn: Turn,
    tasks: TaskSnapshot,
    context: CommandContext,
    stop_phrases: Sequence[str] = (),
) -> ParsedTurn | Intent | None:
    """Return the turn's calls or its intent, or None if the Responder should route it."""
    text = turn.text
    if contains_stop_phrase(text, stop_phrases):  # It may resemble a command, but never calls a tool.
        return Intent.CANCEL if tasks.running_requests else None
    if tasks.has_open_permission and (grant := consent.parse_consent(text)):
        if context.has_brain:
            return None
        is_lasting = consent.ALWAYS_PHRASE.search(text.lower())
        return consent.parse_consent(text, Intent.ALLOW_SESSION) if is_lasting else grant
    stop_label = classify_last_sentence(text)
    if tasks.running_requests and stop_label is not StopLabel.OTHER:
        is_speech_only = stop_label is StopLabel.QUIET and not tasks.has_open_permission
        return None if context.has_brain or is_speech_only else Intent.CANCEL
    if parsed := parser.parse_turn(text, context):
        if _is_request_withdrawn(parser, text, context):
            return None
        is_delegated = parsed.has_unknown_words or not all(
            command.tool.returns_text for command in parsed.commands
        )
        if context.has_brain and is_delegated:
            return None
        # The stop request may apply to one of the calls, unless it is the only call, as in "stop the fan".
        may_be_stopped = (
            stop_label is not StopLabel.OTHER
            or any(map(contains_stop_command, [text, *CONJUNCTION.split(text)]))
        ) and (parsed.has_unknown_words or len(parsed.commands) > 1)
        return replace(parsed, is_confident=False) if turn.is_low_confidence or may_be_stopped else parsed
    return None if context.has_brain else _route_without_brain(parser, text, tasks, context)


def _is_request_withdrawn(parser: CommandParser, text: str, context: CommandContext) -> bool:
    """Return whether `text` is a request followed by a clause that stops it, as "Drive forward. Wait!" is."""
    *request_clauses, last_clause = CLAUSE_BOUNDARY.split(text.strip())
    request = " ".join(request_clauses)
    return (
        classify_last_sentence(last_clause) is not StopLabel.OTHER
        and not contains_stop_command(request)
        and parser.parse_turn(request, context) is not None
    )


def _route_without_brain(
    parser: CommandParser, text: str, tasks: TaskSnapshot, context: CommandContext
) -> ParsedTurn | Intent | None:
    acts = parser.classify_speech_act(text)
    act = max(acts, key=acts.__getitem__)
    if tasks.has_session_grant and consent.is_revocation(text):
        return Intent.DENY
    if tasks.running_requests and act == "cancellation":
        return Intent.CANCEL
    if tasks.has_open_permission:
        return None if act == "question" and not consent.is_ambiguous_answer(text) else Intent.DENY
    previous = ParsedTurn(context.previous_commands, is_revision=True)
    if previous.open_command and act != "question":
        if act in ("cancellation", "negation") or is_refusal(text):
            return Intent.DENY
        return previous if context.can_repeat_question else None
    return None
