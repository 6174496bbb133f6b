"""Puts calls into English: the confirmation, the read-back, and the question for an argument."""

import logging
import math
import re
import string
from collections.abc import Sequence
from typing import Any

from duplexrt.commands.schema import Command, Parameter, ToolSpec, format_choice
from duplexrt.commands.tokens import find_unit
from duplexrt.text.lexicons import english_commands as lexicon

MAX_LISTED_CHOICES = 5


def validate_template(tool: ToolSpec) -> None:
    """Raise ValueError unless every field of the tool's `confirmation_template` is a parameter."""
    names = [parameter.name for parameter in tool.parameters]
    for _, field_name, _, _ in string.Formatter().parse(tool.confirmation_template):
        if field_name is not None and field_name not in names:
            raise ValueError(
                f"confirmation_template of `{tool.name}` has the field {{{field_name}}}, but its parameters are {names}"
            )


def format_confirmation(commands: Sequence[Command]) -> str:
    """Return the question that confirms `commands`, which call one tool."""
    if template := commands[0].tool.confirmation_template:
        try:
            return " ".join(template.format_map(_get_template_fields(command)) for command in commands)
        except (ValueError, TypeError, LookupError) as error:  # such as `{metres:.1f}` for a value of None
            message = "confirmation_template of `%s` cannot format its arguments, so the default is used: %s"
            logging.getLogger("duplexrt").warning(message, commands[0].tool.name, type(error).__name__)
    return f"{_capitalize(describe_commands(commands))}, is that right?"


def format_read_back(commands: Sequence[Command]) -> str:
    return f"Okay, {describe_commands(commands)}."


def format_question(command: Command) -> str:
    """Return the question for `command.open_parameter`, after the valid range if its value was rejected."""
    parameter = command.open_parameter
    assert parameter
    label = _get_label(parameter)
    if parameter.type == "boolean":
        return "On or off?" if label in ("on", "enabled") else f"{_capitalize(label)}, yes or no?"
    if parameter.type == "choice":
        values = [format_choice(value) for value in parameter.choices]
        return (
            f"Which {label}: {_join_list(values, 'or')}?"
            if len(values) <= MAX_LISTED_CHOICES
            else f"Which {label}?"
        )
    question = f"What {label}?"
    if parameter.is_count or parameter.unit:
        question = f"How many {_name_unit(parameter, 2)}?" if parameter.unit else "How many?"
    return (
        f"{_describe_range(parameter)} {question}" if parameter.name in command.rejected_names else question
    )


def describe_commands(commands: Sequence[Command]) -> str:
    return _join_list([_describe_command(command) for command in commands], "and")


def _describe_command(command: Command) -> str:
    tool = command.tool
    count_parameter = next((parameter for parameter in tool.parameters if parameter.is_count), None)
    count = command.arguments.get(count_parameter.name, count_parameter.default) if count_parameter else None
    given = {
        parameter: value
        for parameter in tool.parameters
        if parameter is not count_parameter
        and (value := command.arguments.get(parameter.name)) not in (None, [])
    }
    items = [parameter for parameter in given if parameter.type == "choice" and not parameter.is_list]
    if items and not lexicon.ORDER_WORDS.isdisjoint(tool.words):
        # The item is the noun, its size is an adjective, and the other arguments follow.
        sizes = [parameter for parameter in items if "size" in parameter.words] if len(items) > 1 else []
        item = max(
            (parameter for parameter in items if parameter not in sizes[:1]),
            key=lambda other: other.is_required,
        )
        noun = " ".join(format_choice(given.pop(parameter)) for parameter in (*sizes[:1], item))
        if (
            len(tool.words) > 1
            and tool.words[0] in lexicon.ORDER_WORDS
            and not {"drink", "item", "dish", "food", "product"} & {*item.words, *tool.words}
        ):
            noun = noun if tool.words[-1] in noun else f"{noun} {tool.words[-1]}"
        head = _count_noun(1 if count is None else count, noun)
    elif count is not None:
        verb, *objects = tool.words
        head = f"{verb} {_count_noun(count, ' '.join(objects))}".strip()
    else:
        head = " ".join(tool.words)
    details = [_describe_argument(tool, parameter, value) for parameter, value in given.items()]
    separator = " " if len(tool.words) == 1 and head == tool.words[0] else ", "
    return separator.join(filter(None, [head, ", ".join(details)]))


def _describe_argument(tool: ToolSpec, parameter: Parameter, value: Any) -> str:
    label = _get_label(parameter)
    if parameter.type == "boolean":
        if label in ("on", "enabled"):
            return "on" if value else "off"
        return label if value else f"not {label}"
    if parameter.is_numeric:
        is_unit_unique = (
            parameter.unit and sum(other.unit == parameter.unit for other in tool.parameters) == 1
        )
        return f"{'' if is_unit_unique else label} {_format_number(value)} {_name_unit(parameter, value)}".strip()
    text = (
        _join_list([format_choice(item) for item in value], "and")
        if parameter.is_list
        else format_choice(value)
    )
    for preposition, role_words in lexicon.ROLE_PREPOSITIONS.items():
        if not role_words.isdisjoint(parameter.words):
            return f"{preposition} {text}"
    is_ambiguous = (
        text == "none" or text.isdigit() or sum(value in other.choices for other in tool.parameters) > 1
    )
    return f"{label} {text}" if is_ambiguous else text


def _get_template_fields(command: Command) -> dict[str, Any]:
    fields = {}
    for parameter in command.tool.parameters:
        value = command.arguments.get(parameter.name, parameter.default)
        if value is None:
            value = ""
        elif parameter.type in ("choice", "boolean"):
            is_plain = parameter.type == "choice" and not parameter.is_list
            value = format_choice(value) if is_plain else _describe_argument(command.tool, parameter, value)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        fields[parameter.name] = value
    return fields


def _describe_range(parameter: Parameter) -> str:
    limits = [
        f"{words} {_format_number(parameter.bounds[key])}"
        for key, words in (
            ("minimum", "at least"), ("exclusiveMinimum", "more than"), ("maximum", "at most"),
            ("exclusiveMaximum", "less than"), ("multipleOf", "a multiple of"),
        )
        if key in parameter.bounds
    ]  # fmt: skip
    if math.isfinite(parameter.bounds.get("maximum", math.inf) - parameter.bounds.get("minimum", -math.inf)):
        limits[:2] = [f"from {_format_number(parameter.minimum)} to {_format_number(parameter.maximum)}"]
    whole = ["a whole number"] if parameter.type == "integer" else []
    return f"That has to be {' '.join([*whole, ' and '.join(limits)]).strip() or 'a smaller number'}."


def _get_label(parameter: Parameter) -> str:
    return " ".join(
        [word for word in parameter.words if not find_unit(word) and word != "is"] or parameter.words
    )


def _name_unit(parameter: Parameter, value: float) -> str:
    if not parameter.unit:
        return ""
    if parameter.unit.dimension == "temperature":
        return "degrees"
    return (
        parameter.unit.name
        if abs(value) == 1 or parameter.unit.dimension == "ratio"
        else _pluralize(parameter.unit.name)
    )


def _format_number(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".").replace("-", "minus ")


def _count_noun(count: int, noun: str) -> str:
    number = (
        lexicon.SMALL_NUMBERS[count] if 0 <= count < len(lexicon.SMALL_NUMBERS) else _format_number(count)
    )
    return f"{number} {noun if count == 1 or not noun else _pluralize(noun)}"


def _pluralize(noun: str) -> str:
    head, separator, tail = noun.partition(" of ")
    for pattern, replacement in (
        ("foot$", "feet"),
        ("(ss|x|ch|sh)$", r"\1es"),
        ("(?<![aeiou])y$", "ies"),
        ("s?$", "s"),
    ):
        if re.search(pattern, head):
            return re.sub(pattern, replacement, head, count=1) + separator + tail
    return noun


def _join_list(items: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]
