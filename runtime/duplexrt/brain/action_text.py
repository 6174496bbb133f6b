"""Formats a tool call or a command for consent, so that what is shown and spoken identifies what will run."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

# TTS would drop these, or treat them as pauses. Any other symbol is spoken by its Unicode name.
SYMBOL_NAMES = {
    " ": "space", "\t": "tab", "\n": "new line", ".": "dot", ",": "comma", ":": "colon", ";": "semicolon",
    "-": "dash", "_": "underscore", "/": "slash", "\\": "backslash", "*": "star", "|": "pipe", "`": "backtick",
    "~": "tilde", "$": "dollar", "#": "hash", "@": "at sign", "^": "caret", "'": "single quote",
    '"': "double quote", ">": "into", "<": "from", "(": "open parenthesis", ")": "close parenthesis",
    "[": "open bracket", "]": "close bracket", "{": "open brace", "}": "close brace",
}  # fmt: skip
TOKEN_PATTERN = re.compile(
    r"""
      (?P<option>(?<!\S)-[a-z]*[A-Z][A-Za-z]*)  # case is significant in a command's options
    | (?P<minus>(?<!\S)-(?=\d))
    | (?P<literal>
        (?<=[^\W_])\ (?=[^\W_])  # a space between words
      | (?<=\d)[.:](?=\d)  # a decimal or a time
      | (?<=[^\W\d_])['’](?=(?:s|t|d|m|re|ve|ll)\b)  # a contraction
      | [，。、]
    )
    | [\W_]
    """,
    re.VERBOSE,
)


def verbalize_symbols(text: str) -> str:
    """Replace each symbol in `text`, and each space next to one, with its name: `rm ..` is "rm space dot dot"."""
    return " ".join(TOKEN_PATTERN.sub(_verbalize_token, text).split())


def _verbalize_token(match: re.Match[str]) -> str:
    token = match[0]
    if match.lastgroup == "option":
        return " dash " + re.sub("[A-Z]", r" capital \g<0> ", token[1:])
    if match.lastgroup == "minus":
        return " minus "
    if match.lastgroup == "literal" or unicodedata.category(token).startswith("M"):  # a combining mark
        return token
    return f" {SYMBOL_NAMES.get(token) or unicodedata.name(token, f'character {ord(token)}').lower()} "


def format_call(tool_name: str, arguments: Mapping[str, Any]) -> str:
    """Return the call for display, such as "print ticket, destination airport, count 1"."""
    return _join_call(tool_name, arguments, _quote_if_ambiguous)


def verbalize_call(tool_name: str, arguments: Mapping[str, Any]) -> str:
    """Return the call for speech, with the symbols in its values named."""
    return _join_call(tool_name, arguments, lambda text: verbalize_symbols(text) or "empty")


def _quote_if_ambiguous(text: str) -> str:
    is_plain = text.isprintable() and not re.search(r"\A\Z|\A['\" ]| \Z|[,()]", text)
    return text if is_plain else repr(text)


def _join_call(tool_name: str, arguments: Mapping[str, Any], format_scalar: Callable[[str], str]) -> str:
    def format_value(value: Any) -> str:
        if isinstance(value, dict):
            items = [f"{format_value(key)} {format_value(item)}" for key, item in value.items()]
        elif isinstance(value, list | tuple):
            items = [format_value(item) for item in value]
        else:
            return format_scalar(str(value))
        return f"({', '.join(items) or 'empty'})"

    parameters = (f"{name.replace('_', ' ')} {format_value(value)}" for name, value in arguments.items())
    return ", ".join([tool_name.replace("_", " "), *parameters])
