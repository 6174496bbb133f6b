"""Decides whether a turn is a question about the camera image."""

import re

from duplexrt.dialogue.guardrails import places_order, requests_action
from duplexrt.text.lexicons import chinese, compile_union, english
from duplexrt.text.words import build_alternation

VISION_QUERY = compile_union(english.VISION_QUERY, chinese.VISION_QUERY)
QUESTION_OPENING = compile_union(english.QUESTION_OPENING, chinese.QUESTION_OPENING)
SECOND_PERSON = compile_union(english.SECOND_PERSON, chinese.SECOND_PERSON)
FIRST_PERSON = re.compile(english.FIRST_PERSON, re.IGNORECASE)
CONVERTIBLE_PHRASE = re.compile(build_alternation(", ".join(english.FIRST_TO_SECOND_PERSON)))


def is_vision_query(user_text: str) -> bool:
    """Return whether `user_text` is so clearly about the image that it overrides the facts and the brain."""
    is_match = bool(VISION_QUERY.search(user_text[-400:].lower().replace("’", "'")))
    return is_match and not (places_order(user_text) or requests_action(user_text))


def may_need_vision(user_text: str) -> bool:
    """Return whether the image should accompany a turn that goes to the local model in any case."""
    text = user_text[-400:].lower()
    return is_vision_query(user_text) or bool(
        QUESTION_OPENING.search(text) and not SECOND_PERSON.search(text)
    )


def is_about_user(user_text: str) -> bool:
    return bool(FIRST_PERSON.search(user_text))


def convert_to_second_person(clause: str) -> str:
    """Correct the model's pronouns: it answers "What am I holding?" with "I am holding a cup"."""
    return CONVERTIBLE_PHRASE.sub(lambda match: english.FIRST_TO_SECOND_PERSON[match[0]], clause)
