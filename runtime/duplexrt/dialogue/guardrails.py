"""Detects what the local LLM must not produce: ungrounded prices and times, and claims to have acted."""

import re

from duplexrt.text.lexicons import chinese, compile_union, english

PRICE = compile_union(english.PRICE, chinese.PRICE, flags=re.IGNORECASE)
CLOCK_TIME = compile_union(english.CLOCK_TIME, chinese.CLOCK_TIME, flags=re.IGNORECASE)
DURATION = re.compile(english.DURATION, re.IGNORECASE)
FREE_CLAIM = re.compile(english.FREE_CLAIM, re.IGNORECASE)
ACTION_CLAIM = compile_union(english.ACTION_CLAIM, chinese.ACTION_CLAIM)
ACTION_REQUEST = compile_union(english.ACTION_REQUEST, chinese.ACTION_REQUEST)
ORDER_PHRASE = re.compile(english.ORDER_PHRASES)
VERBAL_ITEM = re.compile(english.VERBAL_ITEMS)


def has_ungrounded_amount(clause: str, source_text: str) -> bool:
    """Return whether `clause` states a price, a time or a duration that is not in `source_text`."""
    amounts = _extract_amounts(clause)
    return bool(amounts) and not amounts <= _extract_amounts(source_text)


def claims_action(clause: str) -> bool:
    """Return whether the assistant's `clause` says that it has acted or will act."""
    return bool(ACTION_CLAIM.search(_normalize_text(clause)))


def requests_action(user_text: str) -> bool:
    return bool(ACTION_REQUEST.search(_normalize_text(user_text)))


def places_order(user_text: str) -> bool:
    """Return whether `user_text` asks for an item that a spoken reply cannot supply."""
    text = _normalize_text(user_text)
    return bool(ORDER_PHRASE.search(text)) and not VERBAL_ITEM.search(text)


def _extract_amounts(text: str) -> set[str]:
    return {
        re.sub(r"\s|\.(?!\d)", "", match[0].lower())
        for pattern in (PRICE, CLOCK_TIME, DURATION, FREE_CLAIM)
        for match in pattern.finditer(text)
    }


def _normalize_text(text: str) -> str:
    return text.lower().replace("’", "'")
