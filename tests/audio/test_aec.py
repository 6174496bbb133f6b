"""Acoustic echo cancellation, with simulated rooms and real recordings."""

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
from duplexrt.audio.aec.canceller import EchoCanceller
from duplexrt.audio.resample import resample_audio
from duplexrt.config import Devices
from duplexrt.events import ReplyEnded, UserStateChanged, UserTurn

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


@pytest.mark.parametrize(("delay_s", "repeat_count"), [(0.25, 2), (0.02, 9)])
async def test_aec_ignores_echo_and_detects_barge_in(assistant, synthesize_user, delay_s, repeat_count):
    async with open_harness(assistant, EchoSimulator(delay_s)) as harness:
        harness.conversation.say(" ".join([LONG_REPLY] * repeat_count))
        await harness.run_until_idle(max_duration_s=120)
        assert harness.now_s > 6.7 * repeat_count
        harness.conversation.say(LONG_REPLY)
        await harness.push_audio(make_silence(2), synthesize_user(QUESTION))
        await harness.run_until_idle()
    assert [reply.interrupted for reply in harness.get_events(ReplyEnded)] == [False, True, False]
    assert harness.get_texts(UserTurn) == [QUESTION]


@pytest.mark.parametrize(
    "echo_simulator",
    [
        EchoSimulator(0.075),
        EchoSimulator(0.06, gain=2.5),
        EchoSimulator(0.03),
        EchoSimulator(0.2),
    ],
    ids=["later", "louder", "sooner", "much later"],
)
async def test_aec_after_delay_or_gain_change_opens_no_turn(assistant, echo_simulator):
    async with open_harness(assistant, EchoSimulator(0.06)) as harness:
        for _ in range(2):
            harness.conversation.say("Tickets are sold at the desk beside the main entrance.")
            await harness.run_until_idle()
            await harness.push_audio(make_silence(0.5))
            harness.echo_simulator = echo_simulator
    assert [reply.interrupted for reply in harness.get_events(ReplyEnded)] == [False, False]
    assert not harness.get_events(UserTurn)


def test_aec_marks_gated_silence_as_echo(synthesize_user):
    """The VAD stays active briefly after the assistant's last word."""
    clause, canceller = synthesize_user("The museum has three floors."), EchoCanceller()
    far_end = np.concatenate([clause, make_silence(0.1), clause])
    blocks = list(
        canceller.process_audio(np.concatenate([make_silence(0.08), far_end])[: len(far_end)], far_end)
    )
    gap_blocks = blocks[len(clause) // 160 + 9 :][:8]
    assert [(block.samples.any(), block.is_echo) for block in gap_blocks] == [(False, True)] * 8


def test_aec_with_subsample_jitter_detects_no_double_talk(synthesize_user):
    """A sound server synchronizes two clocks by occasionally inserting or dropping a sample."""
    far_end = resample_audio(synthesize_user(f"{LONG_REPLY} {LONG_REPLY}"), RATE_HZ, 48_000)
    near_end = np.insert(np.pad(far_end, (4800, 0)), np.arange(100_000, len(far_end), 50_000), 0)[
        : len(far_end)
    ]
    blocks = EchoCanceller().process_audio(
        *(resample_audio(signal, 48_000, RATE_HZ) for signal in (near_end, far_end))
    )
    assert [index for index, block in enumerate(blocks) if not block.is_echo] == []


def test_aec_while_converging_detects_short_word(synthesize_user, load_recordings):
    far_end = synthesize_user(LONG_REPLY)[: 3 * RATE_HZ]
    missed_words = []
    stop_words = [
        scale_to_level(trim_silence(clip), -26)
        for clip, entry in load_recordings("short")
        if entry["text"] == "stop"
    ]
    for impulse_response, room in load_recordings("rir"):
        echo = scale_to_level(
            np.convolve(far_end, impulse_response[np.abs(impulse_response).argmax() :])[: len(far_end)], -26
        )
        for index, word in enumerate(stop_words):
            onset = 24_000 + 1600 * index
            near_end = echo + np.pad(word, (onset, len(echo)))[: len(echo)]
            echo_flags = [block.is_echo for block in EchoCanceller().process_audio(near_end, far_end)]
            assert all(echo_flags[: onset // 160])
            if all(echo_flags[onset // 160 :][: len(word) // 160]):
                missed_words.append((room["file"], index))
    assert missed_words == []


def test_aec_after_room_change_reconverges_within_1500_ms(synthesize_user):
    far_end = synthesize_user(f"{LONG_REPLY} {LONG_REPLY}")[: 7 * RATE_HZ]
    canceller, double_talk_times_s = EchoCanceller(), []
    rooms = EchoSimulator(0.06), EchoSimulator(0.06, seed=1)
    for index, block in enumerate(far_end.reshape(-1, 160)):
        room = rooms[index >= 300]
        for output_block in canceller.process_audio(room.mix_microphone(make_silence(0.01)), block):
            if not output_block.is_echo and np.abs(output_block.samples).max() > 0.02:
                double_talk_times_s.append(index / 100)
        room.push_far_end(block)
    assert 3 < min(double_talk_times_s) <= max(double_talk_times_s) < 4.5


async def test_echo_with_aec_disabled_is_detected_as_speech(bundle):
    config = Config(devices=Devices(echo_cancellation=False))
    async with open_assistant(config) as assistant, open_harness(assistant, EchoSimulator(0.06)) as harness:
        harness.conversation.say(LONG_REPLY)
        await harness.push_audio(make_silence(1))
    assert harness.get_events(UserStateChanged)


@pytest.mark.parametrize("delay_s", [0.12, 0.02, 0.25])
async def test_cold_aec_with_clipping_detects_no_speech_in_first_second(assistant, delay_s):
    harness = await run_conversation(
        assistant, initial_reply=LONG_REPLY, echo_simulator=EchoSimulator(delay_s, clip_level=0.1)
    )
    assert all(event.t > 1.1 for event in harness.get_events(UserStateChanged))
    assert harness.get_texts(ReplyEnded) == [LONG_REPLY]


async def test_aec_excludes_late_echo_from_transcript(assistant, synthesize_user):
    async with open_harness(assistant, EchoSimulator(0.25)) as harness:
        harness.conversation.say("Tickets are sold at the desk beside the main entrance.")
        await harness.wait_for_event(ReplyEnded)
        await harness.push_audio(make_silence(0.2), synthesize_user(QUESTION))
        await harness.run_until_idle()
    assert harness.get_texts(UserTurn) == [QUESTION]


def test_aec_on_real_recordings_attenuates_far_end_and_preserves_near_end(load_recordings):
    tracks = {(entry["group"], entry["role"]): samples for samples, entry in load_recordings("echo")}

    def measure_attenuation_db(group):
        length = min(len(tracks[group, role]) for role in ("mic", "far"))
        near_end, far_end = (tracks[group, role][:length] for role in ("mic", "far"))
        output = np.concatenate([block.samples for block in EchoCanceller().process_audio(near_end, far_end)])
        return 10 * np.log10(
            np.square(near_end[3 * RATE_HZ :]).sum() / np.square(output[3 * RATE_HZ :]).sum()
        )

    assert measure_attenuation_db("aec_farend_only") > 12
    assert measure_attenuation_db("aec_nearend_only") < 0.5
