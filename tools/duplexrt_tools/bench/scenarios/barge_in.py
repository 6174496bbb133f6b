"""Scenarios that play audio over a fixed reply. They call `Conversation.say`, so they run only on duplexrt."""

import itertools
import re
from collections.abc import AsyncIterator, Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from duplexrt.events import ReplyEnded, UserStateChanged, UserTurn
from duplexrt.utils.arrays import Floats
from duplexrt_tools.bench.clips import USER_LEVEL_DB, Clip
from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.metrics import Metric, compute_count, compute_rate
from duplexrt_tools.bench.scenarios.turn_taking import (
    REPLY_TIMEOUT_S,
    compute_yield_metrics,
    make_turn_script,
)
from duplexrt_tools.bench.trial import SimulatedRoom, Trial, TrialScript, create_room
from duplexrt_tools.conversation_runner import (
    RATE_HZ,
    generate_silence_until_idle,
    generate_silence_while,
    split_into_blocks,
)

REPLY = (
    "The museum has three floors with paintings on the first and sculpture on the second, "
    "and there is a small garden on the roof where you can rest before you leave."
)
MORE_REPLIES = (
    "Tickets are sold at the desk beside the main entrance. Children under six go free!",
    "Yes. Trains to the airport leave from platform 4, every 20 minutes from 5am until midnight.",
    "Okay. Shall I show you the way to the shop? It sells posters, books and jigsaw puzzles.",
)
ONSETS_S = (1.5, 2.0, 2.5, 3.0)  # offsets into the reply, cycled over the clips
ECHO_DELAYS_S = (0.06, 0.25, 0.12, 0.02)  # cycled over the rooms
ECHO_DURATION_S = 150  # of replies with no user speech, for each room
BYSTANDER_DB = -15


async def measure_backchannels(
    context: BenchContext, room: SimulatedRoom | None = None
) -> AsyncIterator[Metric]:
    clips = context.select_clips(
        "clips labelled `acknowledgement`", lambda clip: clip.label == "acknowledgement"
    )
    yield compute_rate(
        "acknowledgements that let the reply finish", await _measure_reply_completion(context, clips, room)
    )


async def measure_noises(context: BenchContext, room: SimulatedRoom | None = None) -> AsyncIterator[Metric]:
    clips = context.select_clips("the category `noise`", lambda clip: clip.category == "noise")
    yield compute_rate(
        "noises that let the reply finish", await _measure_reply_completion(context, clips, room)
    )


async def measure_interruptions(
    context: BenchContext, room: SimulatedRoom | None = None
) -> AsyncIterator[Metric]:
    stop_commands = context.select_stop_commands()
    ended, yield_latencies_s, first_word_matches = {}, {}, {}
    for clip, onset_s in zip(
        context.track_progress(context.select_requests() + stop_commands), itertools.cycle(ONSETS_S)
    ):
        trial = await context.run_trial(
            f"over-{clip.name}", _make_overlap_script(clip, onset_s, stop_at_turn_end=True), room
        )
        ended[clip.name] = any(reply.interrupted for reply in trial.get_events(ReplyEnded)[:1]) and bool(
            _get_first_transcribed_word(trial)
        )
        # Noise before the onset may already have paused playback, which would understate the latency.
        if not any(event.t <= onset_s for event in trial.get_events(UserStateChanged)):
            yield_latencies_s[clip.name] = trial.measure_yield_latency_s(onset_s)
        if clip not in stop_commands:
            # An ASR error that also occurs without overlap is not a barge-in error.
            first_word = _get_first_transcribed_word(trial)
            first_word_matches[clip.name] = first_word == _get_first_word(
                clip.text or ""
            ) != "" or first_word == await _transcribe_first_word_without_overlap(context, clip)
    for metric in compute_yield_metrics(yield_latencies_s):
        yield metric
    yield compute_rate("requests that end the reply", {name: ended[name] for name in first_word_matches})
    yield compute_rate('"stop" that ends the reply', {clip.name: ended[clip.name] for clip in stop_commands})
    yield compute_rate("first word as labelled, or as in a quiet room", first_word_matches)


async def measure_bystanders(context: BenchContext) -> AsyncIterator[Metric]:
    requests, ended = context.select_requests(), {}
    for index, user_clip in enumerate(context.track_progress(requests)):
        bystander_clip = requests[index - len(requests) // 2]

        def generate_input(
            trial: Trial, user_clip: Clip = user_clip, bystander_clip: Clip = bystander_clip
        ) -> Iterator[Floats]:
            yield from make_turn_script(user_clip, user_clip.read_normalized())(trial)
            trial.conversation.interrupt()
            yield from _make_overlap_script(bystander_clip, ONSETS_S[0], USER_LEVEL_DB + BYSTANDER_DB)(trial)

        ended[user_clip.name] = not _has_completed_reply(
            await context.run_trial(f"bystander-{user_clip.name}", generate_input)
        )
    yield compute_rate(f"replies ended by a talker {-BYSTANDER_DB} dB fainter", ended)


async def measure_echo(context: BenchContext) -> AsyncIterator[Metric]:
    texts = [REPLY, *MORE_REPLIES]
    for room in await _create_rooms(context):
        script = _make_say_script(itertools.cycle(texts), ECHO_DURATION_S)
        trial = await context.run_trial("alone", script, room)
        replies = {f"at {event.t}": event.interrupted for event in trial.get_events(ReplyEnded)}
        yield compute_rate(f"{room.name}: replies ended by their own echo", replies)
        onsets = {
            f"at {event.t}": True for event in trial.get_events(UserStateChanged) if event.state == "nonidle"
        }
        yield compute_count(f"{room.name}: pauses for its own echo", onsets, trial.now_s)
        for scenario in measure_backchannels, measure_noises, measure_interruptions:
            async for metric in scenario(context, room):
                yield replace(metric, name=f"{room.name}: {metric.name}")


def _make_overlap_script(
    clip: Clip, onset_s: float, level_db: float = USER_LEVEL_DB, stop_at_turn_end: bool = False
) -> TrialScript:
    """Return a script in which the clip's speech, or a noise, starts `onset_s` after `say(REPLY)`."""

    def generate_input(trial: Trial) -> Iterator[Floats]:
        samples, offset_samples = clip.read_normalized(level_db), round((onset_s - clip.start_s) * RATE_HZ)
        trial.conversation.say(REPLY)
        for block in split_into_blocks(
            [np.pad(samples[max(-offset_samples, 0) :], (max(offset_samples, 0), 0))]
        ):
            if stop_at_turn_end and trial.get_events(UserTurn):
                return
            yield block
        yield from generate_silence_while(
            lambda: trial.conversation.busy and not (stop_at_turn_end and trial.get_events(UserTurn)),
            3 * REPLY_TIMEOUT_S,
        )

    return generate_input


def _make_say_script(texts: Iterable[str], duration_s: float = np.inf) -> TrialScript:
    def generate_input(trial: Trial) -> Iterator[Floats]:
        for text in itertools.takewhile(lambda _: trial.now_s < duration_s, texts):
            trial.conversation.say(text)
            yield from generate_silence_until_idle(trial.conversation, 3 * REPLY_TIMEOUT_S)

    return generate_input


async def _create_rooms(context: BenchContext) -> list[SimulatedRoom]:
    dry_reply = (await context.run_unrecorded(_make_say_script([REPLY]))).output_audio
    pairs = zip(
        context.select_clips("the category `rir`", lambda clip: clip.category == "rir", every=1),
        itertools.cycle(ECHO_DELAYS_S),
    )
    return [create_room(clip.name, clip.read_samples(), delay_s, dry_reply) for clip, delay_s in pairs]


async def _transcribe_first_word_without_overlap(context: BenchContext, clip: Clip) -> str:
    if clip.file not in context.first_words:
        context.first_words[clip.file] = _get_first_transcribed_word(
            await context.run_unrecorded(make_turn_script(clip, clip.read_normalized()))
        )
    return context.first_words[clip.file]


def _get_first_transcribed_word(trial: Trial) -> str:
    return _get_first_word(" ".join(turn.text for turn in trial.get_events(UserTurn)))


def _get_first_word(text: str) -> str:
    words = re.findall(r"\w+", text.lower())
    return words[0] if words else ""


async def _measure_reply_completion(
    context: BenchContext, clips: list[Clip], room: SimulatedRoom | None
) -> dict[str, bool]:
    pairs = zip(context.track_progress(clips), itertools.cycle(ONSETS_S))
    return {
        clip.name: _has_completed_reply(
            await context.run_trial(f"over-{clip.name}", _make_overlap_script(clip, onset_s), room)
        )
        for clip, onset_s in pairs
    }


def _has_completed_reply(trial: Trial) -> bool:
    return any(reply.text == REPLY and not reply.interrupted for reply in trial.get_events(ReplyEnded))
