"""Selects a reply's text: a canned reply or a retrieved fact where one applies, or else guarded LLM output."""

from collections.abc import Iterator
from typing import Protocol

from msgspec.structs import asdict

from duplexrt.bundles.profile import get_language_code
from duplexrt.commands.parser import create_command_parser
from duplexrt.config import Config, Replies
from duplexrt.dialogue.fact_retriever import FactMatch, FactRetriever
from duplexrt.dialogue.guardrails import claims_action, has_ungrounded_amount, places_order, requests_action
from duplexrt.dialogue.intent_router import IntentRouter
from duplexrt.dialogue.prompts import LANGUAGE_DEFAULTS
from duplexrt.duplex.protocols import CANNED, Intent, OriginMarker
from duplexrt.models.llm import LanguageModel
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.text.clause_splitter import SENTENCE_TERMINATORS, ClauseSplitter, split_clauses
from duplexrt.text.lexicons import english
from duplexrt.text.stop_classifier import StopLabel, classify_last_sentence
from duplexrt.text.words import split_words

MAX_REPLY_TOKENS = 120
TARGET_WORD_COUNT = 18  # Generation stops at the first sentence boundary after this many words.
MIN_RELATED_SIMILARITY = 0.4  # The similarity that a fact needs to be appended to a refusal.
APOLOGY_LOGIT_PENALTY = 5.0


class TextGenerator(Protocol):
    """An LLM context that streams a reply. `penalties` maps token IDs to amounts subtracted from their logits."""

    model: LanguageModel

    def generate_reply(
        self, user_text: str, penalties: dict[int, float], max_tokens: int, /
    ) -> Iterator[str]: ...


class DialogueResources:
    """The prompts, canned replies, fact retriever and intent router that an assistant's conversations share."""

    def __init__(self, config: Config, encoder: SentenceEncoder) -> None:
        language = get_language_code(config)
        self._defaults = LANGUAGE_DEFAULTS.get(language, LANGUAGE_DEFAULTS["en"])
        self.persona = config.persona
        self.stop_phrases = config.stop_phrases
        self.examples = self._defaults.examples if language in LANGUAGE_DEFAULTS else []
        overrides = asdict(config.replies)
        self.replies = Replies(
            **{name: text.strip() or getattr(self._defaults, name) for name, text in overrides.items()}
        )
        self.fact_retriever = FactRetriever(encoder, config.fact_list)
        self.intent_router = (
            IntentRouter(encoder, self.fact_retriever, config.stop_phrases) if config.brain.url else None
        )
        self.command_parser = create_command_parser(encoder.encode) if language == "en" else None

    def build_system_prompt(self, persona: str) -> str:
        return f"{persona.strip() or self._defaults.persona} {self._defaults.style}"


def find_canned_reply(resources: DialogueResources, user_text: str) -> str | None:
    """Return the fact or canned reply for an assistant without a brain, or None if the LLM should reply."""
    replies = resources.replies
    if classify_last_sentence(user_text, resources.stop_phrases) is not StopLabel.OTHER:
        return replies.stopped
    if match := resources.fact_retriever.find_match(user_text):
        return _format_fact_reply(match, user_text, replies)
    return replies.cannot if requests_action(user_text) or places_order(user_text) else None


def find_local_reply(resources: DialogueResources, intent: Intent, user_text: str) -> str | None:
    """Return the fact or canned reply for a routed `intent`, or None if that intent has none."""
    if intent is Intent.FACT and (match := resources.fact_retriever.find_match(user_text)):
        return match.text
    return resources.replies.stopped if intent is Intent.DISMISS else None


def generate_guarded_reply(
    resources: DialogueResources, generator: TextGenerator, persona: str, user_text: str
) -> Iterator[str | OriginMarker]:
    """Yield the LLM's clauses, and an empty string for each decode step that completes none.

    The first clause that violates a guardrail is replaced by CANNED and a canned reply, which ends the output.
    """
    replies, word_count = resources.replies, 0
    for clause in _generate_clauses(generator, user_text):
        if claims_action(clause):
            yield from _split_canned_reply(replies.cannot)
            return
        if has_ungrounded_amount(clause, f"{persona} {user_text}"):
            yield from _split_canned_reply(replies.unknown)
            return
        yield clause
        word_count += len(split_words(clause))
        if word_count >= TARGET_WORD_COUNT and clause.endswith(SENTENCE_TERMINATORS):
            return
    if not word_count:
        yield from _split_canned_reply(replies.unknown)


def _split_canned_reply(text: str) -> Iterator[str | OriginMarker]:
    yield CANNED
    yield from split_clauses(text)


def _format_fact_reply(match: FactMatch, user_text: str, replies: Replies) -> str:
    related_fact = match.text if match.similarity >= MIN_RELATED_SIMILARITY else ""
    if requests_action(user_text):
        return f"{replies.cannot} {related_fact}"
    if match.lacks_price or not match.text:
        return f"{replies.unknown} {related_fact}"
    return match.text


def _generate_clauses(generator: TextGenerator, user_text: str) -> Iterator[str]:
    encodings = map(generator.model.encode, english.APOLOGY_TOKENS)
    penalties = {tokens[0]: APOLOGY_LOGIT_PENALTY for tokens in encodings if len(tokens) == 1}
    splitter = ClauseSplitter()
    for text_delta in generator.generate_reply(user_text, penalties, MAX_REPLY_TOKENS):
        yield from splitter.push(text_delta) or [""]
    yield from splitter.flush()
