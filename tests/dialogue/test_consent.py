"""Parsing of spoken answers to permission requests."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexrt.dialogue.consent import parse_consent
from duplexrt.duplex.protocols import Intent


@given(
    st.sampled_from(["Yes", "Sure, go ahead", "Yes, always", "可以"]),
    st.sampled_from(["no", "not", "maybe", "wait", "if", "I guess", "later", "don't", "不", "?"]),
    st.booleans(),
)
def test_parse_consent_rejects_affirmative_with_hedge(affirmative, hedge, is_hedge_first):
    assert parse_consent(affirmative)
    assert not parse_consent(f"{hedge} {affirmative}" if is_hedge_first else f"{affirmative} {hedge}")


@pytest.mark.parametrize("text", ["Okay.", "Mm-hm.", "Right.", "Always.", "Yes, but", "好的", ""])
def test_parse_consent_rejects_backchannel_and_incomplete_sentence(text):
    assert not parse_consent(text)


@pytest.mark.parametrize(
    "text",
    [
        "Never ask me to do that.",
        "Don't ask me to do that.",
        "Do it in the future.",
        "以后做吧",
        "No need to do it.",
    ],
)
def test_parse_consent_rejects_refusal_that_classifier_labels_as_grant(text):
    assert not parse_consent(text, Intent.ALLOW_SESSION)
