"""`ReplyStarted.origin` is the origin of the first words that are played."""

import pytest
from helpers.harness import open_harness

from duplexrt.dialogue import reply_policy
from duplexrt.events import ReplyStarted

FALSE_CLAIM = "I have booked your taxi."


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        (["Sure."], "generated"),
        ([FALSE_CLAIM], "canned"),
        ([], "canned"),
        (["Sure.", FALSE_CLAIM], "generated"),
    ],
)
async def test_origin_is_canned_only_if_a_guardrail_replaces_the_first_clause(
    assistant, monkeypatch, clauses, expected
):
    monkeypatch.setattr(reply_policy, "_generate_clauses", lambda *_: iter(clauses))
    async with open_harness(assistant) as harness:
        harness.conversation.send_text("Why is the sky blue?")
        await harness.wait_for_event(ReplyStarted)
    assert harness.get_events(ReplyStarted)[0].origin == expected


async def test_origin_of_the_applications_text_is_canned(assistant):
    async with open_harness(assistant) as harness:
        harness.conversation.say("Hello.")
        await harness.wait_for_event(ReplyStarted)
    assert harness.get_events(ReplyStarted)[0].origin == "canned"
