"""Turn-taking on short answers, backchannels, noises, pauses and background speakers, with the real models."""

import re
from difflib import SequenceMatcher

import numpy as np
import pytest
from helpers.harness import (
    LONG_REPLY,
    RATE_HZ,
    EchoSimulator,
    make_silence,
    open_harness,
    run_conversation,
    scale_to_level,
    trim_silence,
)

from duplexrt import Config, open_assistant
from duplexrt.config import Turns
from duplexrt.events import ReplyEnded, ReplyStarted, UserStateChanged, UserTurn
from duplexrt.models.whisper import Whisper, WhisperStream

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def load_clip(load_recordings):
    """A function that returns the named recording, trimmed to its speech."""
    recordings_by_file = {
        entry["file"]: (samples, entry)
        for samples, entry in load_recordings("short") + load_recordings("noise")
    }

    def load_trimmed(name):
        samples, entry = recordings_by_file[f"{name}.flac"]
        if entry["category"] == "noise":
            return trim_silence(samples)
        return scale_to_level(
            samples[round(entry["speech_start"] * RATE_HZ) : round(entry["speech_end"] * RATE_HZ)], -26
        )

    return load_trimmed


@pytest.mark.parametrize("delay_s", [0, 0.1, 0.3])
@pytest.mark.parametrize(("name", "word"), [("word_yes_51055bda", "yes"), ("word_no_2f813234", "no")])
async def test_very_short_answer_is_one_turn(assistant, load_clip, name, word, delay_s):
    assert len(load_clip(name)) < 0.31 * RATE_HZ
    async with open_harness(assistant, EchoSimulator(0.06)) as harness:
        harness.conversation.say("Would you like a receipt for that?")
        await harness.wait_for_event(ReplyEnded)
        await harness.push_audio(make_silence(delay_s), load_clip(name))
        await harness.run_until_idle()
    (turn,) = harness.get_texts(UserTurn)
    assert turn.lower().startswith(word)


@pytest.mark.parametrize("word", ["Okay.", "Uh-huh.", "Right."])
async def test_backchannel_neither_ends_reply_nor_is_answered(assistant, synthesize_user, word):
    harness = await run_conversation(
        assistant, make_silence(2), synthesize_user(word), initial_reply=LONG_REPLY
    )
    assert harness.get_events(UserStateChanged)
    assert (harness.get_texts(ReplyEnded), harness.get_texts(UserTurn)) == ([LONG_REPLY], [])


async def test_backchannel_followed_by_request_joins_its_turn(assistant, synthesize_user):
    request = trim_silence(synthesize_user("Where can I buy a ticket for the garden on the roof?"))
    harness = await run_conversation(
        assistant,
        make_silence(2),
        trim_silence(synthesize_user("Okay.")),
        make_silence(0.7),
        request,
        initial_reply=LONG_REPLY,
    )
    assert "backchannel" in [event.state for event in harness.get_events(UserStateChanged)]
    assert harness.get_texts(UserTurn)[0].lower().startswith("ok")


async def test_backchannel_is_excluded_from_turn_after_reply_ends(assistant, synthesize_user):
    async with open_harness(assistant) as harness:
        harness.conversation.say(LONG_REPLY)
        await harness.push_audio(make_silence(2), trim_silence(synthesize_user("Okay.")), make_silence(0.6))
        harness.conversation.interrupt()
        await harness.push_audio(
            trim_silence(synthesize_user("Where can I buy a ticket for the garden on the roof?"))
        )
        await harness.run_until_idle()
    assert "backchannel" in [event.state for event in harness.get_events(UserStateChanged)]
    assert harness.get_texts(UserTurn)[0].startswith("Where")


async def test_stop_command_ends_reply(assistant, synthesize_user):
    harness = await run_conversation(
        assistant, make_silence(2), synthesize_user("Stop."), initial_reply=LONG_REPLY
    )
    assert harness.get_events(ReplyEnded)[0].interrupted
    assert harness.get_texts(ReplyEnded)[1:] == ["Okay."]


async def test_okay_after_question_is_a_turn(assistant, synthesize_user):
    async with open_harness(assistant) as harness:
        harness.conversation.say("Shall I go on?")
        await harness.wait_for_event(ReplyEnded)
        await harness.push_audio(synthesize_user("Okay."))
        await harness.run_until_idle()
    assert (len(harness.get_events(UserTurn)), len(harness.get_events(ReplyEnded))) == (1, 2)


async def test_reply_resumes_after_noise_with_every_word_once(assistant, load_clip, bundle, engine):
    sneeze = load_clip("sneeze_2-130979-A")
    harness = await run_conversation(assistant, make_silence(2), sneeze, initial_reply=LONG_REPLY)
    paused_s, resumed_s = (
        event.t for event in (harness.get_events(UserStateChanged)[index] for index in (0, -1))
    )
    assert paused_s < resumed_s < 2 + len(sneeze) / RATE_HZ + 1
    assert harness.get_texts(ReplyEnded) == [LONG_REPLY]
    played_audio = harness.speaker_samples[
        np.convolve(harness.speaker_samples != 0, np.ones(160), "same") > 0
    ]
    words = (
        WhisperStream(Whisper(engine, bundle.get_model_directory("recogniser")), "en")
        .transcribe(played_audio)
        .text.split()
    )
    assert abs(len(words) - len(LONG_REPLY.split())) <= 1


@pytest.mark.parametrize("offset_s", [0.05, 0.2, 0.35, 0.45, 0.6])
async def test_noise_after_question_gives_exactly_one_reply(assistant, synthesize_user, load_clip, offset_s):
    harness = await run_conversation(
        assistant,
        trim_silence(synthesize_user(QUESTION)),
        make_silence(offset_s),
        load_clip("sneeze_2-119102-A"),
    )
    complete_replies = [reply.text for reply in harness.get_events(ReplyEnded) if not reply.interrupted]
    assert len(complete_replies) == 1
    assert "Paris" in complete_replies[0]


async def test_spoken_thank_you_is_a_turn(assistant, synthesize_user):
    assert (await run_conversation(assistant, synthesize_user("Thank you."))).get_texts(UserTurn) == [
        "Thank you."
    ]


@pytest.mark.parametrize("reply", ["", LONG_REPLY])
async def test_asr_input_has_pre_roll_and_no_duplicate_sample(assistant, synthesize_user, monkeypatch, reply):
    asr_inputs, transcribe_steps = [], WhisperStream.transcribe_steps

    def record_asr_input(self, samples, draft):
        asr_inputs.append(samples.copy())
        return transcribe_steps(self, samples, draft)

    monkeypatch.setattr(WhisperStream, "transcribe_steps", record_asr_input)
    speech = trim_silence(synthesize_user(QUESTION))
    await run_conversation(assistant, make_silence(2), speech, initial_reply=reply)
    onset = np.flatnonzero(asr_inputs[-1])[0]
    assert onset >= 0.25 * RATE_HZ
    from_onset = asr_inputs[-1][onset:]
    np.testing.assert_allclose(from_onset[: len(speech)], speech[: len(from_onset)], atol=1e-6)
    assert not from_onset[len(speech) :].any()


@pytest.mark.parametrize("prompt", ["", "What is your phone number?"])
async def test_digits_in_groups_make_one_turn(assistant, synthesize_user, prompt):
    groups = ["Four one five", "seven two six", "three eight nine two."]
    async with open_harness(assistant) as harness:
        if prompt:
            harness.conversation.say(prompt)
            await harness.run_until_idle()
        await harness.push_audio(
            *(
                piece
                for group in groups
                for piece in (make_silence(0.9), trim_silence(synthesize_user(group)))
            )
        )
        await harness.run_until_idle()
    assert len(harness.get_events(UserTurn)) == 1
    assert len(harness.get_events(ReplyStarted)) == 1 + bool(prompt)


@pytest.mark.parametrize("gap_s", [0.6, 1.6, 0.3, 0.9, 1.2, 2.2])
async def test_premature_endpoint_is_merged_and_answered_once(assistant, synthesize_user, monkeypatch, gap_s):
    async with open_harness(assistant) as harness:
        committed_exchanges = record_committed_exchanges(harness, monkeypatch)
        await harness.push_audio(
            trim_silence(synthesize_user("My name is John")), make_silence(gap_s), synthesize_user("Smith.")
        )
        await harness.run_until_idle(max_duration_s=20)
    ((turn, answer),) = committed_exchanges
    assert "John" in turn.text
    assert "Smith" in turn.text
    assert [reply.text for reply in harness.get_events(ReplyEnded) if not reply.interrupted] == [answer]
    assert " ".join(harness.get_texts(UserTurn)).count("John") == 1


@pytest.mark.parametrize("played_s", [2.9, 1.3, 4.4])
async def test_interrupted_reply_is_committed_within_one_word_of_playback(
    assistant, bundle, engine, monkeypatch, played_s
):
    async with open_harness(assistant) as harness:
        committed_exchanges = record_committed_exchanges(harness, monkeypatch)
        harness.conversation.say(LONG_REPLY)
        await harness.push_audio(make_silence(played_s))
        harness.conversation.interrupt()
        await harness.run_until_idle()
    played = (
        WhisperStream(Whisper(engine, bundle.get_model_directory("recogniser")), "en")
        .transcribe(harness.speaker_samples)
        .text
    )
    # ASR may hallucinate the end of a truncated sentence.
    words = (re.findall(r"\w+", text.lower()) for text in (LONG_REPLY, played))
    match = SequenceMatcher(None, *words).find_longest_match()
    assert abs(len(committed_exchanges[0][1].split()) - (match.a + match.size)) <= 1


@pytest.mark.parametrize(("attenuation_db", "is_barge_in"), [(15, False), (3, True)])
async def test_background_speaker_does_not_barge_in(assistant, synthesize_user, attenuation_db, is_barge_in):
    async with open_harness(assistant) as harness:
        await harness.push_audio(scale_to_level(synthesize_user(QUESTION), -26))
        await harness.run_until_idle()
        harness.conversation.say(LONG_REPLY)
        await harness.push_audio(
            make_silence(1),
            scale_to_level(synthesize_user("Did you remember to feed the cat?"), -26 - attenuation_db),
        )
        await harness.run_until_idle()
    assert harness.get_events(ReplyEnded)[1].interrupted == is_barge_in


async def test_background_speaker_does_not_join_turn(assistant, synthesize_user):
    background_speech = scale_to_level(
        trim_silence(synthesize_user("Did you remember to feed the cat this morning?")), -41
    )
    harness = await run_conversation(
        assistant,
        scale_to_level(trim_silence(synthesize_user(QUESTION)), -26),
        make_silence(0.25),
        background_speech,
    )
    assert harness.get_texts(UserTurn) == [QUESTION]
    assert "Paris" in harness.get_texts(ReplyEnded)[0]


async def test_patience_setting_scales_endpoint_delay(assistant, synthesize_user):
    async with open_assistant(Config(turns=Turns(patience=2))) as slow_assistant:
        harnesses = [
            await run_conversation(instance, synthesize_user(QUESTION))
            for instance in (assistant, slow_assistant)
        ]
    default_latency_s, scaled_latency_s = (
        harness.get_events(ReplyStarted)[0].latency_s for harness in harnesses
    )
    assert scaled_latency_s == pytest.approx(2 * default_latency_s, abs=0.05)


def record_committed_exchanges(harness, monkeypatch):
    committed_exchanges, responder = [], harness.conversation._supervisor._responder
    commit_exchange = responder.commit_exchange

    def record_exchange(*exchange):
        committed_exchanges.append(exchange)
        commit_exchange(*exchange)

    monkeypatch.setattr(responder, "commit_exchange", record_exchange)
    return committed_exchanges
