"""Parses the spoken answer to a permission request. It fails closed.

An answer grants permission if every word belongs to a known affirmative or filler. Any other wording must contain an
affirmative and no hedge, and the intent classifier must also label it as a grant.
"""

import re

from duplexrt.duplex.protocols import Intent
from duplexrt.text.lexicons import chinese, compile_union, english
from duplexrt.text.words import join_words, split_lowercase_words

AFFIRMATIVE = compile_union(english.AFFIRMATIVES, chinese.AFFIRMATIVES)
ALWAYS_PHRASE = compile_union(english.ALWAYS_PHRASES, chinese.ALWAYS_PHRASES)
FILLER = compile_union(english.CONSENT_FILLERS, chinese.CONSENT_FILLERS)
NEGATIVE_OPENING = re.compile(f"^{english.NEGATIVE_PREFIX}({chinese.NEGATIVES}|{english.NEGATIVES})")
REVOCATION = compile_union(english.REVOCATIONS, chinese.REVOCATIONS)
AFFIRMATIVE_NEGATION = re.compile(english.AFFIRMATIVE_NEGATIONS)
HEDGE = compile_union(english.HEDGES, chinese.HEDGES)
APPROVAL = re.compile(english.APPROVALS)
SESSION_SCOPE = compile_union(chinese.SESSION_SCOPE_WORDS, english.SESSION_SCOPE_WORDS)
SINGLE_SCOPE = re.compile(english.SINGLE_SCOPE_WORDS)
QUESTION_OR_ELLIPSIS = re.compile(r"[?？…]|\.\.\.")
MAX_WORDS = 24


def parse_consent(user_text: str, predicted_grant: Intent | None = None) -> Intent | None:
    """Return ALLOW_ONCE or ALLOW_SESSION if `user_text` is a clear yes, or else None.

    `predicted_grant` is the intent classifier's label if that is a grant.
    """
    words = split_lowercase_words(user_text)
    if not 0 < len(words) <= MAX_WORDS:
        return None
    if QUESTION_OR_ELLIPSIS.search(user_text) or words[-1] in english.CONTINUATION_WORDS:
        return None
    text = join_words(words)
    for pattern, replacement in english.ALL_IDIOMS:
        text = re.sub(pattern, replacement, text)
    if not _is_affirmative(text, allow_free_wording=predicted_grant is not None):
        return None
    if (
        predicted_grant is Intent.ALLOW_SESSION
        and SESSION_SCOPE.search(text)
        and not SINGLE_SCOPE.search(text)
    ):
        return Intent.ALLOW_SESSION
    return Intent.ALLOW_ONCE


def is_ambiguous_answer(user_text: str) -> bool:
    """Return whether a turn that `parse_consent` rejected still answers the request, and is not a new one."""
    text = join_words(split_lowercase_words(user_text))
    return bool(NEGATIVE_OPENING.search(text) or AFFIRMATIVE.match(text)) and english.CANCEL_WORD not in text


def is_revocation(user_text: str) -> bool:
    """Return whether `user_text` withdraws an ALLOW_SESSION grant, as "ask me first" does."""
    return bool(REVOCATION.search(user_text.lower()))


def _is_affirmative(text: str, allow_free_wording: bool) -> bool:
    unscoped_text = " ".join(ALWAYS_PHRASE.sub("", text).split())
    # The affirmative must precede the scope phrase: "never ask me to do that" contains "do that", but refuses.
    leading_text = ALWAYS_PHRASE.split(text)[0]
    if text.startswith((*english.ALWAYS_PREFIXES, *chinese.ALWAYS_PREFIXES)):
        leading_text = unscoped_text
    has_unknown_words = bool(FILLER.sub("", AFFIRMATIVE.sub("", unscoped_text)).strip())
    if not has_unknown_words:
        return bool(AFFIRMATIVE.search(leading_text))
    return (
        allow_free_wording
        and any(pattern.search(leading_text) for pattern in (AFFIRMATIVE, AFFIRMATIVE_NEGATION, APPROVAL))
        and not HEDGE.search(AFFIRMATIVE_NEGATION.sub("", unscoped_text))
    )
