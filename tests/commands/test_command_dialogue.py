"""Tool calls that the device chooses, through the public API."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing
from typing import Annotated, Literal

import pytest
from helpers.fake_openai import make_text_response, serve_fake_openai
from helpers.harness import make_silence, open_assistant_sync, open_harness, trim_silence
from msgspec import Meta

from duplexrt import Config, open_assistant
from duplexrt.config import BrainSettings, Visitors
from duplexrt.events import ReplyEnded, TaskEnded, TaskStarted, TaskUpdated

pytestmark = pytest.mark.slow


def make_config(directory, url=""):
    settings = BrainSettings(
        url=url, ledger=str(directory / "ledger.sqlite"), timeout_s=600, local_calls=True
    )
    return Config(facts="A latte costs $3.", brain=settings, visitors=Visitors(forget_after_s=0))


@pytest.fixture(scope="module")
def offline_assistant(bundle, tmp_path_factory):
    with open_assistant_sync(make_config(tmp_path_factory.mktemp("ledger"))) as assistant:
        yield assistant


@asynccontextmanager
async def open_cafe(assistant, **options):
    """Yield a harness whose `orders` are the calls of its tool."""

    def place_order(
        drink: Literal["latte", "hot chocolate", "tea"], count: Annotated[int, Meta(ge=1, le=9)] = 1
    ) -> str:
        """Send an order to the counter."""
        harness.orders.append((drink, count))
        return "Ordered."

    async with open_harness(assistant) as harness:
        harness.orders = []
        harness.conversation.add_tool(place_order, **options)
        yield harness


async def send_turn(harness, text):
    """Type `text`, and return the next reply."""
    reply_count = len(harness.get_events(ReplyEnded))
    harness.conversation.send_text(text)
    await harness.wait_for_event(ReplyEnded, reply_count + 1)
    await harness.wait_until(lambda: is_settled(harness))
    return harness.get_texts(ReplyEnded)[reply_count]


def is_settled(harness):
    """Return whether the conversation is idle, or waits for the answer to a confirmation that has been played."""
    task_events = harness.get_events(TaskStarted | TaskUpdated)
    open_requests = [event for event in task_events[-1:] if getattr(event, "kind", "") == "permission"]
    return not harness.conversation.busy or (
        open_requests and harness.get_texts(ReplyEnded)[-1].endswith("?")
    )


@pytest.mark.parametrize(
    ("dialogue", "expected_orders"),
    [
        (
            [
                ("A latte and two teas.", "One latte and two teas, is that right?"),
                ("Perfect, thanks.", "Okay."),
            ],
            [("latte", 1), ("tea", 2)],
        ),
        (
            [
                ("Two hot chocolates, please.", "Two hot chocolates, is that right?"),
                ("No, make it three.", "Three hot chocolates, is that right?"),
                ("Yes.", "Okay."),
                ("No, make it four.", "That has already been started, so I can't change it."),
            ],
            [("hot chocolate", 3)],
        ),
        (
            [
                ("I'd like to place an order.", "Which drink: hot chocolate, latte or tea?"),
                ("Tea.", "One tea, is that right?"),
                ("Maybe.", "Sorry, I need a clear answer."),
                ("Yes.", "Okay."),
            ],
            [("tea", 1)],
        ),
        (
            [
                ("I want -3 teas.", "That has to be a whole number from 1 to 9. How many?"),
                ("Three.", "Three teas, is that right?"),
                ("Maybe.", "Sorry, I need a clear answer."),
                ("I'm not sure.", "Okay, I won't."),
            ],
            [],
        ),
        (
            [
                ("How much is a latte?", "A latte costs $3."),
                ("A tea.", "One tea, is that right?"),
                ("No.", "Okay, I won't."),
            ],
            [],
        ),
    ],
)
async def test_typed_dialogue_places_only_confirmed_orders(offline_assistant, dialogue, expected_orders):
    async with open_cafe(offline_assistant) as harness:
        for text, expected_reply in dialogue:
            assert await send_turn(harness, text) == expected_reply
        await harness.wait_until_idle()
    assert harness.orders == expected_orders


async def test_spoken_order_uses_template_events_and_ledger(offline_assistant, synthesize_user):
    async with open_cafe(offline_assistant, confirmation_template="{count} of {drink} for you?") as harness:
        await harness.push_audio(synthesize_user("Can I get two hot chocolates?"))
        await harness.wait_until_spoken("2 of hot chocolate for you?")
        await harness.wait_for_event(TaskUpdated)
        await harness.push_audio(synthesize_user("Yes, please."))
        await harness.wait_until_idle()
        with closing(sqlite3.connect(offline_assistant.config.brain.ledger)) as database:
            assert database.execute("SELECT status FROM tasks").fetchall() == [("completed",)]
    assert harness.orders == [("hot chocolate", 2)]
    assert harness.get_texts(ReplyEnded) == ["2 of hot chocolate for you?", "Okay.", "Ordered."]
    assert [update.kind for update in harness.get_events(TaskUpdated)] == ["permission", "granted"]


async def test_safe_tool_does_not_run_on_half_a_turn(offline_assistant, synthesize_user):
    async with open_cafe(offline_assistant, safe=True) as harness:
        first_part = trim_silence(synthesize_user("I would like a hot chocolate."))
        await harness.push_audio(
            first_part, make_silence(0.7), synthesize_user("Sorry, I mean three hot chocolates.")
        )
        await harness.wait_until_idle()
    assert harness.orders == [("hot chocolate", 3)]


async def test_cancellation_interrupts_call_and_skips_later_calls(offline_assistant):
    distances, has_stopped = [], threading.Event()

    async def drive(metres: float) -> None:
        """Drive straight ahead."""
        distances.append(metres)
        try:
            await asyncio.Future()
        finally:
            has_stopped.set()

    async with open_harness(offline_assistant) as harness:
        harness.conversation.add_tool(drive, safe=True, deadline_s=600)
        harness.conversation.send_text("Drive back fifty centimetres, then forward two metres.")
        await harness.wait_until(lambda: distances)
        harness.conversation.send_text("Cancel that.")
        await harness.wait_until_idle()
        await harness.wait_until(has_stopped.is_set)
    assert distances == [-0.5]
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["cancelled"]


async def test_add_tool_reports_free_text_and_unknown_template_field(offline_assistant, caplog):
    def leave_note(message: str) -> None: ...

    async with open_harness(offline_assistant) as harness:
        harness.conversation.add_tool(leave_note)
        assert "`leave_note` needs a brain" in caplog.text
        with pytest.raises(ValueError, match="has the field"):
            harness.conversation.add_tool(leave_note, confirmation_template="{note}?")


async def test_brain_receives_only_requests_that_device_cannot_fill(bundle, tmp_path):
    with serve_fake_openai() as endpoint:
        endpoint.script = lambda body: make_text_response("We have no oat milk.")
        config = make_config(tmp_path, endpoint.url)
        async with open_assistant(config) as assistant, open_cafe(assistant, safe=True) as harness:
            await send_turn(harness, "Two teas, please.")
            assert (harness.orders, endpoint.requests) == ([("tea", 2)], [])
            await send_turn(harness, "Order a latte with oat milk.")
            assert harness.has_spoken("We have no oat milk.")
            assert harness.orders == [("tea", 2)]
