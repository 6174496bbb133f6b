"""Convert Arabic numerals in Chinese text to their spoken form."""

import re

_DIGITS = str.maketrans("0123456789.", "零一二三四五六七八九点")
_NUMBER = re.compile(r"(?<![A-Za-z0-9])([0-9]+)(\.[0-9]+)?(%?)")
_MEASURE_WORDS = tuple("个元块人次件张本米克斤天岁分秒位名条只台辆")
_POWERS_OF_TEN = (10_000, "万"), (1000, "千"), (100, "百"), (10, "十")


def normalize_chinese_numerals(text: str) -> str:
    return _NUMBER.sub(_expand_number, text)


def _expand_number(match: re.Match[str]) -> str:
    integer, fraction, percent_sign = match.groups("")
    is_quantity = bool(fraction or percent_sign) or match.string.startswith(_MEASURE_WORDS, match.end())
    # Years, room numbers and phone numbers are read digit by digit.
    if len(integer) > (8 if is_quantity else 3) or integer.startswith("0"):
        text = integer.translate(_DIGITS)
    else:
        text = re.sub("^一(?=十)", "", _expand_cardinal(int(integer)))
    text += fraction.translate(_DIGITS)
    return f"百分之{text}" if percent_sign else text


def _expand_cardinal(number: int) -> str:
    for power, power_name in _POWERS_OF_TEN:
        if number >= power:
            quotient, remainder = divmod(number, power)
            text = ("两" if quotient == 2 and power > 10 else _expand_cardinal(quotient)) + power_name
            if not remainder:
                return text
            if remainder < power // 10:
                text += "零"
            return text + _expand_cardinal(remainder)
    return str(number).translate(_DIGITS)
