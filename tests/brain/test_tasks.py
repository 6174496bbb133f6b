"""Tasks with the real Listener, intent router and TTS, against a fake OpenAI server."""

import json
from pathlib import Path

import pytest
from helpers.fake_openai import make_delta_chunk, make_text_response, make_tool_call_response
from helpers.harness import LONG_REPLY, EchoSimulator, make_silence, open_harness, trim_silence
from msgspec.structs import replace

from duplexrt import open_assistant
from duplexrt.config import Visitors
from duplexrt.events import (
    Forgotten,
    ReplyEnded,
    ReplyProgress,
    ReplyStarted,
    TaskEnded,
    TaskStarted,
    TaskUpdated,
    UserTurn,
)

pytestmark = pytest.mark.slow

BOOKING = "Book a table for two people."


def get_last_content(body):
    return body["messages"][-1]["content"]


async def send_turns(harness, *texts):
    for text in texts:
        harness.conversation.send_text(text)
        await harness.wait_until_idle()


async def test_only_requests_are_delegated_with_unmodified_transcript(
    kiosk_assistant, endpoint, synthesize_user, key
):
    endpoint.script = lambda _: make_text_response("**Booked** for 7pm.")
    async with open_harness(kiosk_assistant) as harness:
        await send_turns(harness, "Hello, how are you?", "When do you close?")
        assert not endpoint.requests
        await harness.push_audio(synthesize_user(BOOKING))
        await harness.wait_until_idle()
    small_talk, fact, *_, result = harness.get_texts(ReplyEnded)
    (request,) = endpoint.requests
    assert (get_last_content(request), request["model"], request["key"]) == (
        harness.get_texts(UserTurn)[-1],
        "llama3",
        f"Bearer {key}",
    )
    assert "When do you close?" in request["messages"][0]["content"]
    assert small_talk not in json.dumps(request)
    assert (fact, result) == ("We close at 9pm every day.", "Booked for 7pm.")
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["completed"]


async def test_streamed_answer_is_spoken_incrementally_between_other_turns(kiosk_assistant, endpoint):
    def script(_):
        yield make_delta_chunk(content="I found three places. ")
        endpoint.gate.wait()
        yield from make_text_response("The first is free.")

    endpoint.script = script
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text(BOOKING)
        await harness.wait_until_spoken("three places")
        harness.conversation.send_text("When do you close?")
        await harness.wait_until_spoken("9pm")
        endpoint.gate.set()
        await harness.wait_until_idle()
    assert harness.get_texts(ReplyEnded)[-1] == "The first is free."


async def test_result_that_predates_correction_is_not_spoken(kiosk_assistant, endpoint, synthesize_user):
    def script(body):
        endpoint.gate.wait()
        return make_text_response(
            "Booked for four." if "instead" in get_last_content(body) else "Booked for two."
        )

    endpoint.script = script
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text(BOOKING)
        await harness.wait_until_spoken("One moment")
        correction = synthesize_user("Actually, make it for four people instead.")
        await harness.push_audio(correction[:16_000])
        endpoint.gate.set()
        while not harness.get_events(TaskEnded):  # the result arrives during the correction
            await harness.push_audio(make_silence(0))
        await harness.push_audio(correction[16_000:])
        await harness.wait_until_idle()
    assert harness.has_spoken("Booked for four.")
    assert not any("two" in text for text in harness.get_texts(ReplyProgress))


async def test_correction_and_side_question_reach_running_task(kiosk_assistant, endpoint):
    def script(body):
        if "side question" in get_last_content(body):
            return make_text_response("Nearly there.")
        endpoint.gate.wait()
        return make_text_response("All booked.")

    endpoint.script = script
    async with open_harness(kiosk_assistant) as harness:
        for text, answer in (
            (BOOKING, "One moment"),
            ("Make it three instead.", "Okay"),
            ("Any progress?", "Nearly"),
        ):
            harness.conversation.send_text(text)
            await harness.wait_until_spoken(answer)
            await harness.wait_until(lambda: len(endpoint.requests) == len(harness.get_events(UserTurn)))
        endpoint.gate.set()
        await harness.wait_until_idle()
    _, corrected_request, side_request = endpoint.requests
    assert get_last_content(corrected_request) == f"{BOOKING}\n\nMake it three instead."
    assert [tool["function"]["name"] for tool in side_request["tools"]] == ["context_fetch", "memory_search"]
    assert (len(harness.get_events(TaskStarted)), harness.get_texts(TaskEnded)) == (1, ["All booked."])


async def test_turn_with_two_tasks_resolves_to_matching_task(kiosk_assistant, endpoint):
    def script(body):
        if "boxes" in get_last_content(body):
            endpoint.gate.wait()
        return make_text_response("Anything else?" if "instead" in get_last_content(body) else "Booked.")

    endpoint.script = script
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text("Move the boxes to the loading bay.")
        await harness.wait_until(lambda: endpoint.requests)
        for text, answer in (
            (BOOKING, "Booked"),
            ("Make the table for four instead.", "else"),
            ("Stop.", "stopped"),
        ):
            harness.conversation.send_text(text)
            await harness.wait_until_spoken(answer)
    assert sum("boxes" in get_last_content(request) for request in endpoint.requests) == 1
    assert [ended.status for ended in harness.get_events(TaskEnded)] == [
        "completed",
        "completed",
        "cancelled",
    ]


async def test_provisional_turn_runs_no_tool(kiosk_assistant, endpoint, synthesize_user):
    orders = []

    def place_order(words: str) -> None:
        orders.append(words)

    kiosk_assistant.add_tool(place_order, safe=True)
    endpoint.script = lambda body: (
        make_text_response("Ordered.")
        if len(body["messages"]) > 2
        else make_tool_call_response("place_order", words=get_last_content(body))
    )
    async with open_harness(kiosk_assistant) as harness:
        await harness.push_audio(trim_silence(synthesize_user("Can I have a large coffee?")))
        await harness.wait_for_event(TaskStarted)
        while not endpoint.requests:
            await harness.push_audio(make_silence(0))
        await harness.push_audio(make_silence(0.3), synthesize_user("With no milk and two sugars."))
        await harness.wait_until_idle()
    (words,) = orders
    assert "coffee" in words
    assert "sugars" in words
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["cancelled", "completed"]


async def test_result_resumes_after_barge_in_unless_dismissed(kiosk_assistant, endpoint):
    endpoint.script = lambda _: make_text_response(f"It is booked. {LONG_REPLY}")
    for interruption, should_resume in ("When do you close?", True), ("Be quiet.", False):
        async with open_harness(kiosk_assistant) as harness:
            harness.conversation.send_text(BOOKING)
            await harness.wait_until(
                lambda: any("floors" in text for text in harness.get_texts(ReplyProgress))
            )
            await send_turns(harness, interruption)
        assert (harness.get_texts(ReplyEnded)[-1] == LONG_REPLY) == should_resume


async def test_builtin_tools_report_progress_and_fetch_context(kiosk_assistant, endpoint):
    def script(body):
        steps = [
            make_tool_call_response("context_fetch", query="name"),
            make_tool_call_response("share", text="Calling them now."),
        ]
        if (step_index := sum(message["role"] == "tool" for message in body["messages"])) < len(steps):
            return steps[step_index]
        endpoint.gate.wait()
        return make_text_response("Booked.")

    endpoint.script = script
    async with open_harness(kiosk_assistant) as harness:
        await send_turns(harness, "My name is Sarah.")
        harness.conversation.send_text(BOOKING)
        await harness.wait_until_spoken("Calling them now.")
        endpoint.gate.set()
        await harness.wait_until_spoken("Booked.")
    assert "Sarah" in get_last_content(endpoint.requests[1])
    assert [update.kind for update in harness.get_events(TaskUpdated)] == ["progress"]


async def test_echo_of_own_speech_starts_no_task(kiosk_assistant, endpoint):
    async with open_harness(kiosk_assistant, EchoSimulator(0.05)) as harness:
        harness.conversation.say(f"You could say this: {BOOKING}")
        await harness.wait_until_idle()
    assert harness.has_spoken(BOOKING)
    assert not endpoint.requests


@pytest.mark.parametrize("is_typed", [True, False])
async def test_interruption_that_repeats_reply_starts_task(
    kiosk_assistant, endpoint, synthesize_user, is_typed
):
    endpoint.script = lambda _: make_text_response("Booked.")
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.say(f"You could say this: {BOOKING} {LONG_REPLY}")
        await harness.wait_until(lambda: any("people" in text for text in harness.get_texts(ReplyProgress)))
        if is_typed:
            harness.conversation.send_text(BOOKING)
        else:
            await harness.push_audio(synthesize_user(BOOKING))
        await harness.wait_until_idle()
    assert harness.has_spoken("Booked.")


async def test_interrupt_drops_long_answer(kiosk_assistant, endpoint):
    endpoint.script = lambda _: make_text_response(LONG_REPLY)
    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text(BOOKING)
        await harness.wait_until(lambda: any("floors" in text for text in harness.get_texts(ReplyProgress)))
        harness.conversation.interrupt()
        await harness.wait_until_idle()
    assert not any("garden" in text for text in harness.get_texts(ReplyProgress))


@pytest.mark.parametrize("is_reset_called", [False, True])
async def test_slow_task_outlives_idle_reset_and_is_not_spoken(kiosk_assistant, endpoint, is_reset_called):
    endpoint.script = lambda _: endpoint.gate.wait() and make_text_response("Booked with card 4242.")
    config = replace(kiosk_assistant.config, visitors=Visitors(forget_after_s=2))
    async with open_harness(kiosk_assistant, config=config) as harness:
        harness.conversation.send_text(BOOKING)
        await harness.wait_for_event(Forgotten)
        harness.conversation.send_text("When do you close?")
        await harness.wait_until_spoken("9pm")
        if is_reset_called:
            harness.conversation.reset()
            await harness.wait_for_event(TaskEnded)
        endpoint.gate.set()
        await harness.wait_until_idle()
    assert [ended.status for ended in harness.get_events(TaskEnded)] == [
        "cancelled" if is_reset_called else "completed"
    ]
    assert not any("Booked" in text for text in harness.get_texts(ReplyProgress))


async def test_reset_leaves_no_text_and_drops_late_result(kiosk_assistant, endpoint):
    endpoint.script = lambda _: endpoint.gate.wait() and make_text_response("Booked for Rumpelstiltskin.")
    ledger_directory = Path(kiosk_assistant.config.brain.ledger).parent

    def is_text_stored():
        return any(b"Rumpel" in path.read_bytes() for path in ledger_directory.iterdir())

    async with open_harness(kiosk_assistant) as harness:
        harness.conversation.send_text("Book a table for Rumpelstiltskin.")
        await harness.wait_until(lambda: endpoint.requests and harness.has_spoken("One moment"))
        assert not is_text_stored()
        harness.conversation.reset()
        await harness.wait_for_event(TaskEnded)
        endpoint.gate.set()
        await harness.push_audio(make_silence(3))
        assert (is_text_stored(), len(harness.get_events(ReplyStarted))) == (False, 1)
        await send_turns(harness, BOOKING)
    assert "Rumpel" not in json.dumps(endpoint.requests[-1])


@pytest.mark.parametrize("memory", [False, True])
async def test_memory_across_conversations_is_opt_in(endpoint, make_brain_config, memory):
    endpoint.script = lambda body: (
        make_text_response("Table 12.")
        if len(body["messages"]) > 2
        else make_tool_call_response("memory_search", query="table")
    )
    async with open_assistant(make_brain_config(endpoint.url, memory=memory)) as assistant:
        for _ in range(2):
            async with open_harness(assistant) as harness:
                await send_turns(harness, BOOKING)
    assert ("Table 12" in get_last_content(endpoint.requests[-1])) == memory


FAILURES = {
    "401": (lambda key: (401, [f"bad key {key}".encode()]), "refused my key", "bad key [key]", 1),
    "429": (lambda _: (429, [b"slow down"]), "too busy", "slow down", 3),
    "500": (lambda _: (500, [b"bad input: Rumpel"]), "had an error", "bad input: Rumpel", 1),
    "malformed": (lambda _: [b"data: {nope\n\n"], "garbled", "malformed", 1),
    "truncated": (lambda _: [make_delta_chunk(content="It is")], "garbled", "ended before", 1),
    "long answer": (lambda _: [make_delta_chunk(content="word " * 2000)], "too long", "8000", 1),
    "endless line": (lambda _: [b"x" * (5 << 20)], "too long", "bytes", 1),
}


@pytest.mark.parametrize("name", FAILURES)
async def test_endpoint_failure_is_spoken_briefly_and_kept_out_of_default_log(
    kiosk_assistant, endpoint, key, caplog, name
):
    make_response, expected_speech, expected_detail, request_count = FAILURES[name]
    caplog.set_level("DEBUG", "duplexrt")
    endpoint.script = lambda _: make_response(key)
    async with open_harness(kiosk_assistant) as harness:
        await send_turns(harness, BOOKING)
        assert expected_speech in harness.get_texts(ReplyEnded)[-1]
        assert len(endpoint.requests) == request_count
        endpoint.script = lambda _: make_text_response("Booked.")
        await send_turns(harness, BOOKING)
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["failed", "completed"]
    assert expected_detail in harness.get_texts(TaskEnded)[0]
    assert expected_detail in caplog.text
    assert key not in caplog.text + repr(harness.event_log)
    default_log = " ".join(record.message for record in caplog.records if record.levelname != "DEBUG")
    assert "a task failed" in default_log
    assert "Rumpel" not in default_log


async def test_silent_endpoint_times_out_and_next_task_completes(endpoint, make_brain_config, key, caplog):
    caplog.set_level("DEBUG", "duplexrt")
    endpoint.script = lambda _: endpoint.gate.wait() and []
    config = make_brain_config(endpoint.url, model="first", timeout_s=4)
    async with open_assistant(config) as assistant, open_harness(assistant) as harness:
        await send_turns(harness, BOOKING)
        await harness.wait_until(lambda: endpoint.requests)
        assert "took too long" in harness.get_texts(ReplyEnded)[-1]
        assert len(endpoint.requests) == 1
        endpoint.script = lambda _: make_text_response("Booked.")
        await send_turns(harness, BOOKING)
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["failed", "completed"]
    assert "4 s" in caplog.text
    assert key not in caplog.text + repr(harness.event_log)
