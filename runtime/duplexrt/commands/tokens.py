"""Splits text into tokens, with each number phrase converted to one token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from duplexrt.text.lexicons import english_commands as lexicon
from duplexrt.text.lexicons.english_commands import Unit

PAUSE = ","  # the token of any punctuation mark
CORRECTION = "<correction>"

_WORD_VALUES = {word: value for value, word in enumerate(lexicon.SMALL_NUMBERS)} | {
    word: 10 * index for index, word in enumerate(lexicon.TENS, 2)
}
_DIGIT = f"(?:{'|'.join(lexicon.SMALL_NUMBERS[1:10])})"
_TENS = rf"(?:(?:{'|'.join(lexicon.TENS)})(?: {_DIGIT}\b(?! ounce))?|{'|'.join(lexicon.SMALL_NUMBERS[10:])})"
_BELOW_100 = rf"(?:{_TENS}|{_DIGIT}|zero)\b"
_BELOW_1000 = rf"(?:(?:{_BELOW_100} )?hundred(?:(?: and)? {_BELOW_100})?|{_BELOW_100}(?: dozen)?)"
_CARDINAL = re.compile(rf"\b(?:{_BELOW_1000} thousand(?:(?: and)? {_BELOW_1000})?|{_BELOW_1000})\b")
_SHORT_HUNDREDS = re.compile(rf"\b({_DIGIT}) (?={_TENS}\b(?! (?:ounce|inch)))")  # "one eighty"
_NUMBER = r"\d+(?:\.\d+)?"
_UNIT = rf"(?:{'|'.join(spelling for spelling in lexicon.UNITS if len(spelling) > 1)}|m)s?\b"
_TOKEN = re.compile(rf"{CORRECTION}|\d+(?::\d+)+|-?\d+(?:\.\d+|st|nd|rd|th)?|[^\W\d][\w']*|[,.;:!?…—–-]")


@dataclass(frozen=True)
class Token:
    text: str
    stem: str
    number: float | None = None
    is_weak: bool = False  # a number that may be a pronoun or an ordinal, so no parameter has to take it

    @property
    def is_content(self) -> bool:
        return self.text not in lexicon.FUNCTION_WORDS and self.text not in (PAUSE, CORRECTION)


def stem_word(word: str) -> str:
    if unit := find_unit(word):
        word = word if unit.scale == 360 or len(word) == 1 else unit.name
    word = re.sub(r"'s$|(?<=\w\w[^s])s$", "", word)
    word = re.sub(r"(?<=\w{3})(ing|ed|ly|ie|y|e)$", "", word)
    return re.sub(r"(?<=\w\w)([^\W\df])\1$", r"\1", word)


def find_unit(word: str) -> Unit | None:
    return lexicon.UNITS.get(word) or (lexicon.UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def convert_unit(value: float, source: Unit, target: Unit) -> float:
    return round((value * source.scale + source.offset - target.offset) / target.scale, 6)


def split_identifier(name: str) -> str:
    """Return `coffeeDrink` or `coffee_drink` as "coffee drink"."""
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", name).lower().split())


def tokenize_text(text: str, mark_corrections: bool = False) -> list[Token]:
    text = text.lower().replace("’", "'")
    for pattern, replacement in lexicon.SPELLING_REWRITES:
        text = " ".join(re.sub(pattern, replacement, text).split())
    text = _convert_numbers(text)
    if mark_corrections:
        text = re.sub(lexicon.CORRECTION_MARKERS, f" {CORRECTION} ", text)
        text = re.sub(rf"(?<=[,.] )make it\b|^make it(?= {_NUMBER})", CORRECTION, text)
    words = _TOKEN.findall(text)
    return [_create_token(word, words[index - 1] if index else "") for index, word in enumerate(words)]


def join_tokens(tokens: Sequence[Token]) -> str:
    return " ".join(token.text for token in tokens if token.text not in (PAUSE, CORRECTION))


def _create_token(word: str, previous_word: str) -> Token:
    if match := re.fullmatch(rf"(-?{_NUMBER})(st|nd|rd|th)?", word):
        return Token(word, match[1], float(match[1]), is_weak=word == "1" or bool(match[2]))
    if word in lexicon.ORDINALS and not previous_word[-1:].isdigit() and previous_word != "per":
        number = lexicon.ORDINALS.index(word) + 1
        if number > 2 or previous_word == "the":
            return Token(word, str(number), number, is_weak=True)
    if word != CORRECTION and not word[0].isalnum():
        return Token(PAUSE, PAUSE)
    return Token(word, stem_word(word))


def _parse_cardinal(match: re.Match[str]) -> str:
    total = group = 0
    for word in match[0].split():
        if word == "thousand":
            total, group = group * 1000, 0
        elif word in lexicon.SCALES:
            group = (group or 1) * lexicon.SCALES[word]
        else:
            group += _WORD_VALUES.get(word, 0)
    return str(total + group)


def _add_quantities(match: re.Match[str]) -> str:
    """Convert "1 hour and 30 minutes" to "90 minutes"."""
    major, minor = find_unit(match[2]), find_unit(match[4])
    if major and minor and major.dimension == minor.dimension and major.scale > minor.scale:
        return f"{convert_unit(float(match[1]), major, minor) + float(match[3]):g} {match[4]}"
    return match[0]


def _convert_numbers(text: str) -> str:
    text = _CARDINAL.sub(_parse_cardinal, _SHORT_HUNDREDS.sub(r"\1 hundred ", text))
    text = re.sub(
        r"(?:(\d+) |\b(?:nought )?)point((?: \d+)+)",
        lambda match: f"{match[1] or 0}.{match[2].replace(' ', '')}",
        text,
    )
    text = re.sub(rf"\b(?:a )?half(?: of)?(?: an?)? (?={_UNIT})", "0.5 ", text)
    text = re.sub(
        rf"\b(?:(\d) |a )?quarters?(?: of)?(?: an?)? (?={_UNIT})",
        lambda match: f"{int(match[1] or 1) / 4} ",
        text,
    )
    text = re.sub(
        rf"\ban? (?:full |whole |complete )?(?!turn|second)(?={_UNIT})|\ba (?:full|complete) (?=turn)",
        "1 ",
        text,
    )
    text = re.sub(rf"\b(\d+)( {_UNIT})? and (?:a half|0\.5)\b", r"\1.5\2", text)
    text = re.sub(rf"({_NUMBER}) ({_UNIT})(?: and)? ({_NUMBER}) ({_UNIT})", _add_quantities, text)
    return re.sub(r"\b(?:minus|negative) (?=\d)", "-", text)
