"""English text normalization for TTS: expand the words that eSpeak NG misreads, one entry per written word."""

import re
from collections.abc import Callable

from duplexrt.text.abbreviations import get_expansions, parse_table
from duplexrt.text.words import split_words

_ABBREVIATIONS = get_expansions("always") | parse_table(
    "w/=with, w/o=without, and/or=and or, 24/7=24 7, &=and"
)
_PERIOD_ABBREVIATIONS = get_expansions("with_period")
_NUMBER_LABELS = get_expansions("before_number")
_CALENDAR_NAMES = get_expansions("weekday") | get_expansions("month") | {"May": "May"}
_MONTHS = [*dict.fromkeys(get_expansions("month").values())]
_MONTHS.insert(4, "May")  # it has no abbreviation
# An irregular plural is given as `singular/plural`.
_UNITS = get_expansions("unit") | parse_table(
    "km=kilometer, m=meter, cm=centimeter, mm=millimeter, mi=mile, kg=kilogram, g=gram, mg=milligram, "
    "ml=milliliter, l=liter, L=liter, h=hour, sec=second, ms=millisecond, "
    "mph=mile per hour/miles per hour, km/h=kilometer per hour/kilometers per hour, kW=kilowatt, "
    "MB=megabyte, GB=gigabyte, °C=degree Celsius/degrees Celsius, °F=degree Fahrenheit/degrees Fahrenheit, "
    "°=degree, %=percent/percent, ¢=cent, p=penny/pence, $=dollar, £=pound, €=euro, ¥=yen/yen"
)
_MAGNITUDES = parse_table("k=thousand, K=thousand, m=million, M=million, bn=billion, B=billion, T=trillion")
_OPERATORS = parse_table(
    "*=times, x=times, ×=times, /=divided by, ÷=divided by, -=to, –=to, **=to the power of"
)
_FRACTIONS = parse_table("1/2=one half, 1/3=one third, 2/3=two thirds, 1/4=one quarter, 3/4=three quarters")
_URL_SYMBOLS = parse_table(".=dot, /=slash, @=at, -=dash, _=underscore, :=colon, ?=question mark")

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+"
_MERIDIEM = r"(?i:([ap])\.?m)"
_UNIT = "|".join(map(re.escape, _UNITS))
_INITIALS = re.compile(r"([A-Z]\.)+[A-Z]")
# The groups are the leading punctuation, the word and the trailing punctuation.
_WORD_PARTS = re.compile(r"""([("'“‘]*)(.*[^.,!?;:…"')”’]|)(.*)""")
_URL_OR_EMAIL = re.compile(
    r"(https?://|www\.)\S+|[\w.+-]+@[\w-]+\.\S+|[\w.-]+\.(com|org|net|edu|gov|io|ai|uk|de|info|app)(/\S*)?"
)
_PHONE_NUMBER = re.compile(
    r"(?<![^\s(])(\+\d{1,3}([ -]\(?\d{1,5}\)?){2,5}|\+\d{7,15}|(1-)?(\(\d{3}\) ?|\d{3}[-. ])\d{3}[-. ]\d{4}"
    r"|0\d{2,4}([ -]?\d{3,4}){2}|(?!\d\d0-\d\d[05]0)\d{3}-\d{4}|((?<=[Cc]all )|(?<=[Dd]ial ))\d{3,11})"
    r"(?=[.,!?;:)]*(\s|$))"
)
_RANGE_BOUND = re.compile(
    rf"[$£€¥]?\d[\d.,:]*({_MERIDIEM}\.?|st|nd|rd|th|[%¢°][CF]?|{_UNIT}|[kKMB])?"
    rf"|{_MERIDIEM}\.?|noon|midnight|({'|'.join([*_CALENDAR_NAMES, *_CALENDAR_NAMES.values()])})\.?"
)


def _expand_unit(symbol: str, amount: str) -> str:
    singular, _, plural = _UNITS[symbol].partition("/")
    return singular if amount == "1" else plural or singular + "s"


def _expand_currency(symbol: str, amount: str, magnitude: str | None = None, next_word: str = "") -> str:
    if magnitude:
        return f"{amount} {_MAGNITUDES[magnitude]} {_expand_unit(symbol, '')}"
    if next_word in _MAGNITUDES.values():
        return amount  # the currency name is appended to `next_word`
    integer, _, cents = amount.partition(".")
    if len(cents) != 2 or symbol == "¥":
        return f"{amount} {_expand_unit(symbol, amount)}"
    cents = cents.lstrip("0")
    if cents and not integer.strip("0"):
        return f"{cents} {_expand_unit('p' if symbol == '£' else '¢', cents)}"
    return f"{integer or 0} {_expand_unit(symbol, integer)} {cents}"


def _expand_meridiem(letter: str) -> str:
    return f"{letter.upper()}-M"


def _expand_time(hour: str, minute: str | None, meridiem: str | None, next_word: str = "") -> str:
    if minute == "00" and not meridiem and not re.match(rf"{_MERIDIEM}\b", next_word):
        if int(hour) in (0, 24):
            return "midnight"
        minute = "o'clock" if int(hour) <= 12 else "hundred"
    minute = "" if minute in (None, "00") else re.sub("^0", "oh ", minute or "")
    return f"{int(hour)} {minute} {_expand_meridiem(meridiem) if meridiem else ''}"


def _expand_year(digits: str, next_word: str = "") -> str:
    is_quantity = next_word in _UNITS or re.fullmatch(r"[a-z]{3,}s|people", next_word)
    if is_quantity or digits.startswith("200"):
        return digits
    return f"{digits[:2]} {'hundred' if digits[2:] == '00' else re.sub('^0', 'oh ', digits[2:])}"


def _expand_date(year: str, month: int, day: int) -> str:
    ordinal_suffix = "th" if day // 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    return f"{_MONTHS[month - 1]} {day}{ordinal_suffix} {_expand_year(year)}"


def _expand_url(url: str) -> str:
    url = re.sub(r"^https?://|/$", "", url)
    return re.sub(r"\W|_", lambda match: f" {_URL_SYMBOLS.get(match[0], match[0])} ", url)


def _expand_rate(quantity: str, unit: str) -> str:
    return f"{_expand_word(quantity)} per {_expand_unit(unit, '1') if unit in _UNITS else unit}"


def _expand_operators(expression: str) -> str:
    return re.sub(r"\*\*?|[x×÷]", lambda match: f" {_OPERATORS[match[0]]} ", expression)


def _expand_phone_digits(word: str) -> str:
    digit_groups = ", ".join(" ".join(group) for group in re.findall(r"\d+", word))
    return f"plus {digit_groups}" if word.startswith("+") else digit_groups


# A rule receives its match and the next word. The first pattern that matches the whole word applies.
_RULES: list[tuple[str, Callable[[re.Match[str], str], str]]] = [
    (
        rf"([$£€¥])({_NUMBER})({'|'.join(_MAGNITUDES)})?",
        lambda match, next_word: _expand_currency(match[1], match[2], match[3], next_word),
    ),
    (rf"({_NUMBER})([$£€])", lambda match, _: _expand_currency(match[2], match[1])),
    (rf"(\d\d?)(?:[:.]([0-5]\d))?{_MERIDIEM}", lambda match, _: _expand_time(match[1], match[2], match[3])),
    (
        r"([01]?\d|2[0-4]):([0-5]\d)",
        lambda match, next_word: _expand_time(match[1], match[2], None, next_word),
    ),
    (r"(?i:([ap])\.m)", lambda match, _: _expand_meridiem(match[1])),
    (r"(1[1-9]|20)\d\d", lambda match, next_word: _expand_year(match[0], next_word)),
    (r"((?:1[1-9]|20)\d0)['’]?s", lambda match, _: _expand_year(match[1]) + "s"),
    (
        r"(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)",
        lambda match, _: _expand_date(match[1], int(match[2]), int(match[3])),
    ),
    (rf"(-?(?:{_NUMBER}))({_UNIT})", lambda match, _: f"{match[1]} {_expand_unit(match[2], match[1])}"),
    (rf"({_NUMBER})([kK])", lambda match, _: f"{match[1]} thousand"),
    (r"(\d+)/(\d+)", lambda match, _: _FRACTIONS.get(match[0], f"{match[1]} over {match[2]}")),
    (r"([^/]*\d[^/]*)/([a-z]+)", lambda match, _: _expand_rate(match[1], match[2])),
    (r"[\d.,()+=]+((\*\*?|[x×÷])[\d.,()+=]+)+", lambda match, _: _expand_operators(match[0])),
    (r"#(\d+)", lambda match, _: f"number {match[1]}"),
    (r"~([$£€¥]?\d.*)", lambda match, next_word: f"about {_expand_word(match[1], next_word)}"),
]


def _expand_word(word: str, next_word: str = "") -> str:
    """Expand a word without punctuation, using the rules that do not depend on the previous word."""
    if word in _ABBREVIATIONS:
        return _ABBREVIATIONS[word]
    if _URL_OR_EMAIL.fullmatch(word):
        return _expand_url(word)
    for pattern, rule in _RULES:
        if match := re.fullmatch(pattern, word):
            return rule(match, next_word)
    bounds = re.split("[-–]", word)
    if len(bounds) == 2 and all(_RANGE_BOUND.fullmatch(bound) for bound in bounds):
        lower, upper = (bound.rstrip(".") for bound in bounds)
        if lower[0] in "$£€¥" and upper[0].isdigit():  # "$5-10"
            lower, upper = lower[1:], lower[0] + upper
        return " to ".join(
            _CALENDAR_NAMES.get(bound) or _expand_word(bound, next_word) for bound in (lower, upper)
        )
    return word


def _expand_in_context(
    previous_word: str, word: str, next_word: str, has_period: bool, clause: str
) -> str | None:
    """Expand a word whose reading depends on the adjacent words. Return None if no rule applies."""
    follows_number = re.fullmatch(r"[-$£€¥(]?[\d.,:/–-]*\d", previous_word)
    if word in _OPERATORS:
        if word in "-–" and _RANGE_BOUND.fullmatch(previous_word) and _RANGE_BOUND.fullmatch(next_word):
            return "minus" if re.search(r"=|\bequals\b", clause) else "to"
        if word not in "-–" and previous_word[-1:].isdigit() and next_word.lstrip("$£€¥-")[:1].isdigit():
            return _OPERATORS[word]
        if word == "*":
            return "times" if previous_word and next_word else ""
    if word in _MAGNITUDES.values() and (currency := re.fullmatch(r"\W?([$£€¥])[\d.,–-]*\d", previous_word)):
        return f"{word} {_expand_unit(currency[1], '')}"
    if follows_number and (meridiem := re.fullmatch(_MERIDIEM, word)):
        return _expand_meridiem(meridiem[1])
    if word in _UNITS and (follows_number or previous_word in ("sq", "sq.")):
        return _expand_unit(word, previous_word)
    if word in ("St", "Dr"):
        precedes_name = next_word[:1].isupper()
        if word == "St":
            return "Saint" if precedes_name and not re.match(r"\d+(st|nd|rd|th)$", previous_word) else None
        follows_street_name = previous_word[:1].isupper() or previous_word[:1].isdigit()
        return "Drive" if follows_street_name and not precedes_name else None
    if has_period and word.lower() in _NUMBER_LABELS and next_word[:1].isdigit():
        return _NUMBER_LABELS[word.lower()]
    is_in_date = (
        next_word[:1].isdigit() or follows_number or {previous_word, next_word} & {"to", "through", "-", "–"}
    )
    if word in _CALENDAR_NAMES and (is_in_date or (has_period and next_word)):
        return _CALENDAR_NAMES[word]
    if has_period and next_word and re.fullmatch("[A-Z]", word):
        return word + "-" if word == "A" else word  # eSpeak reads a bare "A" as the article
    return _PERIOD_ABBREVIATIONS.get(word) if has_period else None


def normalize_words(clause: str, language: str) -> list[str]:
    """Return the eSpeak NG input for each word of `split_words(clause)`. An entry has zero or more words.

    An abbreviation loses its period unless it is the last word, where the period also ends the clause.
    """
    words = split_words(clause)
    if language != "en":
        return words
    text = " ".join(words)
    phone_offsets = {offset for match in _PHONE_NUMBER.finditer(text) for offset in range(*match.span())}
    word_parts = [match.groups() for match in map(_WORD_PARTS.fullmatch, words) if match]
    normalized_words, offset = [], 0
    for index, (prefix, word, suffix) in enumerate(word_parts):
        is_last = index + 1 == len(words)
        has_period = suffix.startswith(".") and not suffix.startswith("..")
        suffix_after_period = suffix[1:] if has_period else suffix
        next_word = "" if is_last or suffix_after_period else word_parts[index + 1][1]
        if offset + len(prefix) in phone_offsets:
            expansion: str | None = _expand_phone_digits(word)
        else:
            expansion = _expand_in_context(
                words[index - 1] if index else "", word, next_word, has_period, text
            )
        is_unchanged = False
        if expansion is None:
            expansion = _expand_word(word, next_word)
            is_unchanged = expansion == word and not _INITIALS.fullmatch(word)
        if is_unchanged:
            normalized_words.append(words[index])
        else:
            if not is_last and word[-1:].isalpha() and not _URL_OR_EMAIL.fullmatch(word):
                suffix = suffix_after_period
            normalized_words.append(prefix + " ".join(expansion.split()) + suffix)
        offset += len(words[index]) + 1
    return normalized_words
