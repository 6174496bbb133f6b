"""The wake phrase, push-to-talk, presence, the idle reset, and the listen-only conversation."""

from contextlib import asynccontextmanager

import numpy as np
import pytest
from helpers.harness import LONG_REPLY, make_silence, open_harness, trim_silence
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexrt import Config
from duplexrt.config import Visitors
from duplexrt.events import (
    Forgotten,
    ReplyEnded,
    ReplyStarted,
    UserStop,
    UserTranscript,
    UserTurn,
    WakeChanged,
)
from duplexrt.text.phonetic_match import extract_text_after_phrase

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


@pytest.fixture
def open_visitor_harness(assistant):
    @asynccontextmanager
    async def open_with_settings(greeting="", **settings):
        async with open_harness(
            assistant, config=Config(greeting=greeting, visitors=Visitors(**settings))
        ) as harness:
            yield harness

    return open_with_settings


@pytest.mark.parametrize(
    ("phrase", "text", "expected_text"),
    [
        ("hey robot", "So anyway. Hey, Robot! Go left.", "Go left."),
        ("Hey Jarvis", "Hey, Jarviss.", ""),
        ("hello duplex", "Hello Du Plex, what's on?", "what's on?"),
        ("Hey Reachy", "Hey, Richie, wave.", "wave."),
        ("Hello Kairo", "Hello, Cairo!", ""),
        ("hey robot", "Are they robots or people?", None),
        ("hey robot", "A robot took my job.", None),
        ("hey robot", "The robot is broken.", None),
        ("hey robot", "Hey, Rob, come here.", None),
    ],
)
def test_extract_text_after_phrase_tolerates_spelling(phrase, text, expected_text):
    assert extract_text_after_phrase(phrase, text) == expected_text


@pytest.mark.parametrize(
    ("text", "expected_text"), [("你好，晓鸣，几点了？", "几点了？"), ("你好，老王", None)]
)
def test_extract_text_after_phrase_matches_mandarin_homophones(text, expected_text):
    assert extract_text_after_phrase("你好小明", text, "zh") == expected_text


@settings(deadline=None)
@given(st.text("xyz ,"), st.lists(st.text("abc", min_size=4), max_size=5))
def test_extract_text_after_phrase_drops_preceding_text(prefix, following_words):
    assert extract_text_after_phrase(
        "hey robot", f"{prefix} hey robot {' '.join(following_words)}"
    ) == " ".join(following_words)


async def test_wake_gate_passes_speech_from_phrase_until_sleep_timeout(open_visitor_harness, synthesize_user):
    async with open_visitor_harness(wake_phrase="Hey robot", sleep_after_s=3) as harness:
        await harness.push_audio(
            synthesize_user("My card number is on the table."),
            make_silence(2),
            synthesize_user("Stop!"),
            make_silence(2),
        )
        assert [type(event) for event in harness.event_log] == [UserStop]
        await harness.push_audio(synthesize_user(f"Hey robot, {QUESTION}"))
        await harness.run_until_idle()
        await harness.push_audio(make_silence(1), synthesize_user("Thank you very much."))
        await harness.run_until_idle()
        await harness.push_audio(
            make_silence(4),
            synthesize_user(QUESTION),
            make_silence(2),
            synthesize_user("Hey robot."),
            make_silence(1),
            synthesize_user("Good morning."),
        )
        await harness.run_until_idle()
    assert [text.lower() for text in harness.get_texts(UserTurn)] == [
        QUESTION.lower(),
        "thank you very much.",
        "good morning.",
    ]
    assert [event.awake for event in harness.get_events(WakeChanged)][:3] == [True, False, True]


async def test_push_to_talk_gates_input_and_release_ends_turn(open_visitor_harness, synthesize_user):
    async with open_visitor_harness(push_to_talk=True) as harness:
        await harness.push_audio(synthesize_user("Not for you."), make_silence(1))
        assert not harness.get_events(UserTranscript)
        harness.conversation.say(LONG_REPLY)
        await harness.push_audio(make_silence(1))
        harness.conversation.press()
        await harness.push_audio(
            synthesize_user("Hello there."),
            make_silence(3),
            trim_silence(synthesize_user(QUESTION)),
            make_silence(0.03),
        )
        harness.conversation.press(False)
        released_s = harness.now_s
        await harness.run_until_idle()
    assert harness.get_texts(UserTurn) == [f"Hello there. {QUESTION}"]
    assert [event.interrupted for event in harness.get_events(ReplyEnded)] == [True, False]
    assert 0 < harness.get_events(ReplyStarted)[1].t - released_s < 0.3


async def test_presence_greets_on_arrival_and_resets_on_departure(open_visitor_harness, synthesize_user):
    async with open_visitor_harness(greeting="Welcome.") as harness:
        harness.conversation.presence(False)
        await harness.push_audio(synthesize_user(QUESTION), make_silence(2))
        for _ in range(2):  # A sensor may repeat a value.
            harness.conversation.presence(True)
        await harness.run_until_idle()
        harness.conversation.presence(False)
        await harness.run_until_idle()
    assert (
        harness.get_texts(UserTurn),
        harness.get_texts(ReplyEnded),
        len(harness.get_events(Forgotten)),
    ) == (
        [],
        ["Welcome."],
        2,
    )


@pytest.mark.parametrize(("silence_s", "is_history_kept"), [(50, True), (61, False)])
async def test_idle_timer_clears_history_after_60_s_by_default(assistant, silence_s, is_history_kept):
    async with open_harness(assistant) as harness:
        harness.conversation.remember("My name is Priscilla.", "Nice to meet you, Priscilla.")
        harness.conversation.say("Hello.")
        await harness.run_until_idle()
        await harness.push_audio(make_silence(silence_s))
        harness.conversation.send_text("What is my name?")
        await harness.run_until_idle()
    assert ("Priscilla" in harness.get_texts(ReplyEnded)[-1], not harness.get_events(Forgotten)) == (
        is_history_kept,
        is_history_kept,
    )


async def test_listener_emits_turns_and_no_audio(assistant, synthesize_user):
    async with assistant.listener() as listener:
        listener.hear(
            np.concatenate([synthesize_user("Good morning."), make_silence(3), synthesize_user(QUESTION)])
        )
        await listener.finish_turn()
        assert not len(listener.play(160))
        turns = [event.text for event in listener.take_events() if isinstance(event, UserTurn)]
    assert turns == ["Good morning.", QUESTION]
