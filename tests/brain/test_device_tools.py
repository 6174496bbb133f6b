"""Device tools and spoken consent, with the real Listener, intent router and TTS."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from typing import Literal

import pytest
from helpers.fake_openai import make_text_response, make_tool_call_response
from helpers.harness import make_silence, open_harness, trim_silence
from msgspec.structs import replace

from duplexrt.config import Visitors
from duplexrt.events import Forgotten, ReplyEnded, ReplyProgress, TaskEnded, TaskUpdated

pytestmark = pytest.mark.slow

REQUEST = "Print a ticket to the airport."
PROMPT_END = "is that right?"


@pytest.fixture
def printed_tickets(kiosk_assistant, endpoint):
    """The tickets printed so far. The brain calls the tool once in each task, and answers with its result."""
    tickets = []

    def print_ticket(destination: Literal["airport", "town"], count: int = 1) -> str:
        """Print tickets."""
        tickets.append((destination, count))
        return "Printed."

    def script(body):
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        return (
            make_text_response(results[0])
            if results
            else make_tool_call_response("print_ticket", destination="airport")
        )

    kiosk_assistant.add_tool(print_ticket)
    endpoint.script = script
    return tickets


async def request_ticket(harness):
    count = sum(PROMPT_END in text for text in harness.get_texts(ReplyEnded))
    harness.conversation.send_text(REQUEST)
    await harness.wait_until(
        lambda: sum(PROMPT_END in text for text in harness.get_texts(ReplyEnded)) > count
    )


@pytest.mark.parametrize(
    ("answer", "is_granted"),
    [("Yes, please.", True), ("No.", False), ("Okay.", False), ("Maybe.", False), ("", False)],
)
async def test_tool_runs_only_after_clear_yes(
    kiosk_assistant, printed_tickets, synthesize_user, answer, is_granted
):
    async with open_harness(kiosk_assistant) as harness:
        await request_ticket(harness)
        assert harness.has_spoken("Print one ticket, to airport, is that right?")
        await harness.push_audio(synthesize_user(answer) if answer else make_silence(16))
        if answer in ("Okay.", "Maybe."):  # doubt is asked about once
            await harness.wait_until(
                lambda: harness.get_texts(ReplyEnded)[1:][-1:] == harness.get_texts(ReplyEnded)[:1]
            )
            await harness.push_audio(synthesize_user(answer))
        await harness.wait_until_idle()
    assert printed_tickets == ([("airport", 1)] if is_granted else [])
    assert [update.kind for update in harness.get_events(TaskUpdated)] == [
        "permission",
        "granted" if is_granted else "denied",
    ]


async def test_yes_during_prompt_grants_nothing(kiosk_assistant, printed_tickets, synthesize_user):
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text(REQUEST)
        await harness.wait_until(lambda: any("Print" in text for text in harness.get_texts(ReplyProgress)))
        await harness.push_audio(synthesize_user("Yes, go ahead and do it."))
        await harness.wait_until_spoken(PROMPT_END)
        assert not printed_tickets


async def test_yes_continued_by_no_grants_nothing(kiosk_assistant, printed_tickets, synthesize_user):
    async with open_harness(kiosk_assistant) as harness:
        await request_ticket(harness)
        await harness.push_audio(
            trim_silence(synthesize_user("Yes, please.")),
            make_silence(1),
            synthesize_user("No, I don't want that."),
        )
        await harness.wait_until_idle()
    assert not printed_tickets


@pytest.mark.parametrize(
    ("command", "expected_speech"),
    [("rm ~/* | sh", "rm space tilde slash star space pipe space sh"), ("x" * 500, "couldn't read out")],
)
async def test_prompt_names_symbols_or_denies_long_action(
    kiosk_assistant, endpoint, command, expected_speech
):
    def run_shell(command: str) -> None:
        raise AssertionError(command)

    kiosk_assistant.add_tool(run_shell)
    endpoint.script = lambda body: (
        make_tool_call_response("run_shell", command=command)
        if len(body["messages"]) == 2
        else make_text_response("")
    )
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text("Delete the old log files.")
        await harness.wait_until_spoken(expected_speech)
    assert not harness.has_spoken("Done")


async def test_reset_clears_session_grant(kiosk_assistant, printed_tickets):
    async with open_harness(kiosk_assistant) as harness:
        await request_ticket(harness)
        for text in "Yes, and don't ask again.", REQUEST:
            harness.conversation.send_text(text)
            await harness.wait_until_idle()
        assert len(printed_tickets) == 2
        harness.conversation.reset()
        await request_ticket(harness)
        assert len(printed_tickets) == 2


@pytest.mark.parametrize("phase", ["before", "during", "after"])
async def test_interruption_neither_repeats_tool_nor_loses_result(kiosk_assistant, endpoint, phase):
    phase_reached, effects = threading.Event(), []

    def block_in_phase(current_phase):
        if current_phase == phase:
            phase_reached.set()
            endpoint.gate.wait()

    def book_table() -> str:
        effects.append(1)
        block_in_phase("during")
        return "Booked."

    def script(body):
        has_result = body["messages"][-1]["role"] == "tool"
        block_in_phase("after" if has_result else "before")
        return (
            make_text_response("Your table is booked.")
            if has_result
            else make_tool_call_response("book_table")
        )

    kiosk_assistant.add_tool(book_table, safe=True, deadline_s=600)
    endpoint.script = script
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text("Book a table for two.")
        await harness.wait_until(phase_reached.is_set)
        harness.conversation.send_text("When do you close?")
        await harness.wait_until(lambda: any("We close" in text for text in harness.get_texts(ReplyProgress)))
        endpoint.gate.set()
        await harness.wait_until_idle()
    assert (effects, harness.get_texts(ReplyEnded)[-2:]) == (
        [1],
        ["We close at 9pm every day.", "Your table is booked."],
    )


async def test_stop_command_calls_callback_and_cancels_tool_and_task(
    kiosk_assistant, endpoint, synthesize_user
):
    moving, stopped, stop_callback_called = threading.Event(), threading.Event(), threading.Event()

    def move_arm(cancelled: threading.Event) -> None:
        moving.set()
        cancelled.wait()
        stopped.set()

    kiosk_assistant.add_tool(move_arm, safe=True, deadline_s=600)
    endpoint.script = lambda body: (
        make_tool_call_response("move_arm") if len(body["messages"]) == 2 else endpoint.gate.wait() and []
    )
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.on_stop(stop_callback_called.set)
        harness.conversation.send_text("Move the arm to the left.")
        await harness.wait_until(moving.is_set)
        await harness.push_audio(trim_silence(synthesize_user("Stop!")), make_silence(0.3))
        assert stop_callback_called.wait(60)
        assert stopped.wait(60)
        await harness.wait_until_idle()
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["cancelled"]


@pytest.mark.parametrize(
    ("arguments", "expected_result"),
    [({"seconds": 900}, "deadline"), ({"seconds": "x"}, "Not run"), ({"seconds": -1}, "Failed")],
)
async def test_unsuccessful_tool_call_returns_reason_to_brain(
    kiosk_assistant, endpoint, arguments, expected_result
):
    async def set_timer(seconds: float) -> None:
        assert seconds > 0
        await asyncio.sleep(seconds)

    kiosk_assistant.add_tool(set_timer, safe=True, deadline_s=0.2 if expected_result == "deadline" else 600)
    endpoint.script = lambda body: (
        make_tool_call_response("set_timer", **arguments)
        if len(body["messages"]) == 2
        else make_text_response("Sorry.")
    )
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text("Set a timer for ten minutes.")
        await harness.wait_until_idle()
    assert expected_result in endpoint.requests[-1]["messages"][-1]["content"]


async def test_idle_reset_clears_session_grant_and_results(kiosk_assistant, endpoint, printed_tickets):
    config = replace(kiosk_assistant.config, visitors=Visitors())
    async with open_harness(kiosk_assistant, config=config) as harness:
        await request_ticket(harness)
        harness.conversation.send_text("Yes, and don't ask again.")
        await harness.wait_until_spoken("Printed.")
        await harness.push_audio(make_silence(61))
        assert harness.get_events(Forgotten)
        await request_ticket(harness)
        assert len(printed_tickets) == 1
        assert "Printed" not in str(endpoint.requests[-1])
        with closing(sqlite3.connect(config.brain.ledger)) as database:
            assert not database.execute("SELECT 1 FROM tasks WHERE status = 'completed'").fetchall()


async def test_answer_resolves_only_matching_request(kiosk_assistant, printed_tickets):
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text(REQUEST)
        await harness.wait_until(lambda: harness.get_events(TaskUpdated))
        (request,) = harness.get_events(TaskUpdated)
        harness.conversation.answer(request.task, "something else", allow=True)
        await harness.push_audio(make_silence(2))
        assert not printed_tickets
        harness.conversation.answer(request.task, request.text, allow=True)
        await harness.wait_until_spoken("Printed.")
    assert not harness.has_spoken(PROMPT_END)
