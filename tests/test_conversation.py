"""The Conversation API, with the real models."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.harness import LONG_REPLY, RATE_HZ, make_silence, open_harness, run_conversation

from duplexrt import DuplexError
from duplexrt.audio.resample import resample_audio
from duplexrt.duplex.scheduler import Priority
from duplexrt.events import (
    ReplyEnded,
    ReplyStarted,
    UserStateChanged,
    UserTranscript,
    UserTurn,
    UserUnfinished,
)

QUESTION = "What is the capital of France?"


async def test_spoken_question_is_transcribed_live_and_answered(assistant, synthesize_user):
    harness = await run_conversation(assistant, make_silence(0.5), synthesize_user(QUESTION))
    ((turn,), (started,), (ended,)) = map(harness.get_events, (UserTurn, ReplyStarted, ReplyEnded))
    assert turn.text == QUESTION
    assert harness.get_events(UserTranscript)[0].t < 0.5 + len(synthesize_user(QUESTION)) / RATE_HZ
    assert [event.state for event in harness.get_events(UserStateChanged)][-3:] == [
        "nonidle",
        "complete",
        "idle",
    ]
    assert "Paris" in ended.text
    assert (ended.interrupted, ended.gap_s) == (False, 0)
    assert np.flatnonzero(harness.speaker_samples)[0] / RATE_HZ == pytest.approx(started.t, abs=0.02)


async def test_speculative_reply_is_discarded_when_speech_resumes(assistant, synthesize_user):
    harness = await run_conversation(
        assistant,
        synthesize_user("Tell me the name of the"),
        make_silence(0.6),
        synthesize_user("capital of Italy."),
    )
    ((turn,), (ended,)) = harness.get_events(UserTurn), harness.get_events(ReplyEnded)
    assert turn.text.lower().startswith("tell me")
    assert "Rome" in ended.text


async def test_barge_in_stops_reply_and_is_answered(assistant, synthesize_user):
    harness = await run_conversation(
        assistant, make_silence(2.5), synthesize_user(QUESTION), initial_reply=LONG_REPLY
    )
    interrupted_reply, answer = harness.get_events(ReplyEnded)
    assert interrupted_reply.interrupted
    assert LONG_REPLY.startswith(interrupted_reply.text)
    assert 4 <= len(interrupted_reply.text.split()) <= 9
    assert not harness.speaker_samples[round(2.8 * RATE_HZ) : 4 * RATE_HZ].any()
    assert "Paris" in answer.text


async def test_typed_turns_stay_in_history_until_reset(assistant):
    async with open_harness(assistant) as harness:
        for text in "My dog is called Biscuit.", "What is my dog called?", None, "What is my dog called?":
            if text:
                harness.conversation.send_text(text)
            else:
                harness.conversation.reset()
            await harness.run_until_idle()
    assert ["Biscuit" in event.text for event in harness.get_events(ReplyEnded)[1:]] == [True, False]


async def test_interrupt_ends_reply_and_drops_queued_text(assistant):
    async with open_harness(assistant) as harness:
        harness.conversation.say(LONG_REPLY)
        harness.conversation.say("Never heard.")
        await harness.push_audio(make_silence(1))
        harness.conversation.interrupt()
        await harness.run_until_idle()
    assert [event.interrupted for event in harness.get_events(ReplyEnded)] == [True]
    assert not harness.speaker_samples[round(1.05 * RATE_HZ) :].any()


async def test_mute_discards_input_audio(assistant, synthesize_user):
    async with open_harness(assistant) as harness:
        harness.conversation.mute()
        await harness.push_audio(synthesize_user("This is private."), make_silence(1))
        harness.conversation.mute(False)
        await harness.push_audio(synthesize_user(QUESTION))
        await harness.run_until_idle()
    assert [event.text for event in harness.get_events(UserTurn)] == [QUESTION]


async def test_close_with_open_turn_emits_user_unfinished(assistant, synthesize_user):
    async with open_harness(assistant) as harness:
        await harness.push_audio(synthesize_user(LONG_REPLY)[: 3 * RATE_HZ])
    assert "museum" in harness.get_events(UserUnfinished)[0].text


@pytest.mark.parametrize("rate_hz", [8000, 44_100])
async def test_int16_burst_at_any_rate_gives_same_turns(assistant, synthesize_user, rate_hz):
    audio = np.concatenate(
        [synthesize_user(QUESTION), make_silence(3), synthesize_user("Thank you very much."), make_silence(3)]
    )
    async with assistant.conversation(rate_hz) as conversation:
        conversation.exchange((resample_audio(audio, RATE_HZ, rate_hz) * 32767).astype(np.int16))
        await conversation.process(make_silence(0))
    turns = [event.text async for event in conversation if isinstance(event, UserTurn)]
    assert turns == [QUESTION, "Thank you very much."]


async def test_reply_plays_while_event_loop_is_blocked(assistant):
    async with assistant.conversation() as conversation:
        conversation.say("Hello.")
        output_blocks = []
        for _ in range(50):  # No iteration yields to the event loop.
            conversation._supervisor.create_idle_future(*Priority).result()
            output_blocks.append(conversation.exchange(make_silence(0.01)))
    assert np.any(output_blocks)


async def test_concurrent_conversations_have_independent_state(assistant, synthesize_user):
    questions = [synthesize_user(f"What is the capital of {country}?") for country in ("Spain", "Japan")]
    spain, japan = await asyncio.gather(*(run_conversation(assistant, question) for question in questions))
    assert "Madrid" in spain.get_events(ReplyEnded)[0].text
    assert "Tokyo" in japan.get_events(ReplyEnded)[0].text


async def test_invalid_input_raises_and_conversation_continues(assistant, synthesize_user):
    async with open_harness(assistant) as harness:
        with pytest.raises(DuplexError, match="mono"):
            harness.conversation.exchange(np.zeros((2, 160), np.float32))
        with pytest.raises(ValueError, match="blank"):
            harness.conversation.say(" ")
        harness.conversation.say("🙂")
        await harness.push_audio(
            np.full(800, np.nan, np.float32), make_silence(0.5), synthesize_user(QUESTION)
        )
        await harness.run_until_idle()
    assert "Paris" in harness.get_events(ReplyEnded)[0].text


async def test_tap_exception_is_logged_once_and_audio_continues(assistant, monkeypatch, caplog):
    audio_callbacks, tapped_blocks, output_blocks = [], [], []

    def open_fake_stream(devices, settings, audio_callback, on_connection_change):
        audio_callbacks.append(audio_callback)
        return nullcontext()

    def failing_tap(microphone, speaker):
        tapped_blocks.append(speaker)
        raise OSError("No space left on device")

    monkeypatch.setattr("duplexrt.assistant.AudioDevices", lambda settings: SimpleNamespace(rate_hz=RATE_HZ))
    monkeypatch.setattr("duplexrt.assistant.stream_with_reconnect", open_fake_stream)
    async with assistant.talk(failing_tap) as conversation:
        conversation.say("Hello.")
        for _ in range(5):
            await conversation.process(make_silence(0))
            output_blocks.append(await asyncio.to_thread(audio_callbacks[0], make_silence(0.1)))
    assert np.any(output_blocks)
    assert len(tapped_blocks) == len(output_blocks)
    assert [str(record.exc_info[1]) for record in caplog.records] == ["No space left on device"]
