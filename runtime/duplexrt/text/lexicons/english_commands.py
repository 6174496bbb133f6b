"""The English formats of a command's arguments: numbers, units, signs and booleans, and the words that join clauses."""

from typing import NamedTuple


def _split_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


SMALL_NUMBERS = str.split(
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
TENS = str.split("twenty thirty forty fifty sixty seventy eighty ninety")
ORDINALS = str.split("first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth")
SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000}


class Unit(NamedTuple):
    name: str  # singular, as it is spoken
    dimension: str
    scale: float  # in the dimension's base unit
    offset: float = 0


UNITS = {
    spelling: Unit(spellings.split()[0], dimension, scale, -160 / 9 if "fahrenheit" in spellings else 0)
    for spellings, dimension, scale in (
        ("millimetre millimeter mm", "length", 0.001), ("centimetre centimeter cm", "length", 0.01),
        ("metre meter m", "length", 1), ("kilometre kilometer km", "length", 1000),
        ("inch inches", "length", 0.0254), ("foot feet ft", "length", 0.3048), ("yard", "length", 0.9144),
        ("mile", "length", 1609.344),
        ("millisecond ms", "time", 0.001), ("second sec s", "time", 1), ("minute min", "time", 60),
        ("hour hr h", "time", 3600), ("day", "time", 86_400), ("week", "time", 604_800),
        ("gram g", "mass", 1), ("kilogram kilo kg", "mass", 1000), ("ounce oz", "mass", 28.3495),
        ("pound lb", "mass", 453.592),
        ("millilitre milliliter ml", "volume", 0.001), ("litre liter l", "volume", 1),
        ("degree deg", "angle", 1), ("radian rad", "angle", 57.29578),
        ("revolution turn circle rotation", "angle", 360),
        ("celsius centigrade c", "temperature", 1), ("fahrenheit f", "temperature", 5 / 9),
        ("percent percentage pct", "ratio", 1),
    )
    for spelling in spellings.split()
}  # fmt: skip

# (pattern, replacement), applied in order before number words are converted.
SPELLING_REWRITES = (
    (r"%|\bper cent\b", " percent "),
    (r"°", " degrees "),
    (r"&", " and "),
    (r"(?<=\d),(?=\d{3}(?!\d))", ""),
    (r"(?<![\w-])[-−](?=\d)", " minus "),
    (r"(?<=\w)[-_](?=\w)", " "),
    (r"\b(\d+)(?!st|nd|rd|th)([a-z]+)", r"\1 \2"),
    (r"\bdegrees? (?=(celsius|centigrade|fahrenheit|c|f)\b)", ""),
    (
        r"\b(right (now|away|there|here)|straight away|all right|go ahead and|(hold|hang|come|go) on(?=,))\b",
        "",
    ),
    (r"\b(u+[mh]+|erm?|hm+)\b,?", ""),
    (r"\ball the way\b", "fully"),
    (r"\b(a|one) quarter( of the way| way|(?= open))", "25 percent"),
    (r"\bthree quarters?( of the way| way|(?= open))", "75 percent"),
    (r"\bhalf way\b", "halfway"),
    (r"\b(counter|anti) ?clockwise\b", "counterclockwise"),
    (r"\b(a )?(couple|pair)( of)?\b|\btwice\b", "2"),
    (r"\bhalf a dozen\b", "6"),
    (r"\ba (?=(dozen|hundred|thousand)\b)", "one "),
    (r"\bdo not\b", "don't"),
    (r"\b(instead of|rather than)\b", "not"),
)
# Clause boundaries. A correction marker makes the next clause replace what it contradicts.
CONJUNCTIONS = _split_set("and then also plus but afterwards")
CORRECTION_MARKERS = (
    r"\b(no(?= ?[,.!]| (?:no|wait|sorry|actually|make|i|the|a|an|to|just|in|\d+)\b)|nope|sorry|actually|wait|oops|"
    r"i meant?|i said|(?:or )?rather|(?:scratch|forget|cancel) that|correction|on second thoughts?|hang on|"
    r"(?:better |let's )?(?:make (?:that|those|them)|change (?:that|it) to))\b"
)
NEGATORS = _split_set("no not without except skip hold")
PROHIBITIONS = _split_set("don't never")
ARTICLES = _split_set("a an another")
DETERMINERS = ARTICLES | _split_set("the my your our any some this that")
FUNCTION_WORDS = ARTICLES | CONJUNCTIONS | NEGATORS | _split_set(
    "the my your our its this that these those it them me us i we you i'd i'll i'm we'd we'll it's that's let's "
    "is are be am was do does can could would will may shall should please thanks thank kindly just now ok okay "
    "hey hi hello oh well so yes yeah to of in on at for from with by into onto over about around as or if up down "
    "out off like want need have get give make put some any there here too again bit little mind go take set "
    "let instead only exactly roughly yourself all way what what's how much many one ones turn"
)  # fmt: skip

# Each pair has the spellings of two opposite states or directions. They apply to a boolean's name, to a choice's
# values and to a number's sign. The first of each pair is the upper end of a range.
OPPOSITES = tuple(
    (_split_set(positive), _split_set(negative))
    for positive, negative in (
        ("on enable activate start engage", "off disable deactivate disengage kill cut out stop"),
        ("open", "close shut"),
        ("up raise upward lift", "down lower downward"),
        ("forward ahead advance", "backward back reverse rewind retreat"),
        ("left counterclockwise", "right clockwise"),
        ("fast quick rapid hurry", "slow"),
        ("increase more higher", "decrease less reduce"),
    )
)
ALL_WORDS = _split_set("all every everywhere everything whole both")
MAXIMUM_WORDS = _split_set("full fully max maximum completely")
MINIMUM_WORDS = _split_set("minimum")
PARTIAL_WORDS = _split_set("bit little slightly some touch more crack partly partway quarter third tad")
HALF_WORDS = _split_set("half halfway")
# The word before a value that assigns it to a parameter with one of these words in its name.
ROLE_PREPOSITIONS = {
    "from": _split_set("from source origin start"),
    "to": _split_set("to destination target end"),
}

# Naming conventions of functions and parameters.
COUNT_NAMES = _split_set("count quantity qty copies")
QUERY_VERBS = _split_set("get read check report tell is")
CANCEL_VERBS = _split_set("stop cancel")
ORDER_WORDS = _split_set("order")
SETTER_VERB = "set"
