"""Word splitting and joining for scripts with and without spaces."""

import re
from collections.abc import Iterable

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters
_WORD = re.compile(rf"[^\w\s]*[{_CJK}][^\w\s]*|[^\s{_CJK}]+")
_SPACE_NEXT_TO_CJK = re.compile(rf"(?<=[{_CJK}。，！？；：、]) | (?=[{_CJK}])")

# A negative that declines, unlike those in "I don't know" and "not sure".
_REFUSAL = re.compile(
    r"\b(no(?! idea)|nope|nah|never|deny|denied|negative|refuse|decline|"
    r"wrong|incorrect|stop|cancel|forget|"
    r"(not|don't|won't)(?! (so |quite |really )?(sure|know|certain|understand)))\b|不(?!确定|知道|清楚)|别|算了|取消|停"
)


def build_alternation(phrases: str) -> str:
    """Return a regular expression that matches any of the comma-separated patterns as whole words."""
    return rf"\b(?:{'|'.join(phrases.split(', '))})\b"


def split_words(text: str) -> list[str]:
    """Split `text` at whitespace and between CJK characters. Punctuation stays attached to its word."""
    return _WORD.findall(text)


def split_lowercase_words(text: str) -> list[str]:
    """Split `text` into lowercase words, and remove all punctuation except apostrophes."""
    return split_words(re.sub(r"[^\w']+", " ", text.lower().replace("’", "'")))


def is_question(text: str) -> bool:
    return text.endswith(("?", "？"))


def is_refusal(text: str) -> bool:
    """Return whether an answer that is not consent declines, as opposed to expressing doubt."""
    return bool(_REFUSAL.search(text.lower().replace("’", "'")))


def join_words(words: Iterable[str]) -> str:
    """Join `words` with spaces, except next to CJK characters."""
    return _SPACE_NEXT_TO_CJK.sub("", " ".join(words)).strip()
