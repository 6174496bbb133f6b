"""The guardrails on the local LLM's output."""

import pytest

from duplexrt.dialogue.guardrails import claims_action, has_ungrounded_amount


@pytest.mark.parametrize(
    "clause", ["It is $4.50.", "That's five euros.", "We open at 9am.", "Parking is free."]
)
def test_amount_is_ungrounded_unless_source_text_contains_it(clause):
    assert has_ungrounded_amount(clause, "It costs $3 after 8pm.")
    assert not has_ungrounded_amount(clause, f"The sign says: {clause}")


@pytest.mark.parametrize(
    ("clause", "expected"),
    [
        ("I’ve booked your table.", True),
        ("Your card has been cancelled.", True),
        ("Coming right up!", True),
        ("I can't book tables.", False),
        ("You can book at the desk.", False),
    ],
)
def test_claims_action_matches_only_assistant_actions(clause, expected):
    assert claims_action(clause) == expected
