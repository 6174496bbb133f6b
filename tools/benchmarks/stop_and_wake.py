"""Scores spoken stop commands and wake phrases through the public API, in lock step.

docs/benchmarks.md describes each measurement. The user's speech is synthesized with the test voice.
"""

import argparse
import asyncio
import json
import random
import statistics
import threading
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np

from duplexrt import Assistant, Config, open_assistant
from duplexrt.audio.files import read_audio
from duplexrt.config import Visitors
from duplexrt.events import Event, ReplyEnded, UserStop, UserTurn, WakeChanged
from duplexrt.text.words import split_lowercase_words
from duplexrt.utils.arrays import Floats
from duplexrt_tools.conversation_runner import RATE_HZ
from duplexrt_tools.synthetic_user import synthesize_user_speech

USER_LEVEL_DB = -26
TELEVISION_LEVEL_DB = USER_LEVEL_DB - 12
TELEVISION_LEAD_S, TELEVISION_TAIL_S = 3, 5
MIN_TURN_SIMILARITY = 0.8

Case = dict[str, Any]


def make_silence(duration_s: float) -> Floats:
    return np.zeros(round(duration_s * RATE_HZ), np.float32)


def trim_and_scale(samples: Floats, level_db: float = USER_LEVEL_DB) -> Floats:
    audible_indices = np.flatnonzero(np.abs(samples) > 0.02 * np.abs(samples).max())
    samples = samples[audible_indices[0] : audible_indices[-1]]
    return samples * np.float32(10 ** (level_db / 20) / np.sqrt(np.square(samples).mean()))


def synthesize_texts(texts: Sequence[str]) -> list[Floats]:
    return [trim_and_scale(samples) for samples in synthesize_user_speech(Config(), texts)]


def load_recordings(directory: Path) -> list[Floats]:
    """Return the recordings of `directory`, except telephone speech."""
    entries = map(json.loads, (directory / "manifest.jsonl").read_text("utf-8").splitlines())
    return [read_audio(directory / entry["file"], RATE_HZ) for entry in entries if not entry.get("band")]


async def run_wake_trial(assistant: Assistant, phrase: str, samples: Floats) -> list[Event]:
    async with assistant.conversation(RATE_HZ, Config(visitors=Visitors(wake_phrase=phrase))) as conversation:
        await conversation.process(samples)
        return conversation.take_events()


def has_woken(events: Sequence[Event]) -> bool:
    return any(isinstance(event, WakeChanged) and event.awake for event in events)


async def measure_stop(assistant: Assistant, cases: list[Case], _: Path) -> None:
    """A request to wait is spoken while a tool runs, and so is every sentence that must not fire."""
    latencies_s, false_texts = [], []
    is_running = threading.Event()

    def drive_forward(cancelled: threading.Event) -> None:
        """Drive forward."""
        is_running.set()
        cancelled.wait()

    for case, speech in zip(cases, synthesize_texts([case["text"] for case in cases]), strict=True):
        is_running.clear()
        async with assistant.conversation(RATE_HZ) as conversation:
            conversation.add_tool(drive_forward, safe=True, deadline_s=600)
            conversation.send_text("Drive forward.")
            while not is_running.is_set():
                if conversation.now_s > 20:
                    raise RuntimeError("drive_forward did not start within 20 s of audio")
                await conversation.process(make_silence(0.1))
                await asyncio.sleep(0.01)  # The tool starts on another thread.
            conversation.interrupt()
            speech_end_s = conversation.now_s + len(speech) / RATE_HZ
            await conversation.process(np.concatenate([speech, make_silence(0.5)]))
            times_s = [event.t for event in conversation.take_events() if isinstance(event, UserStop)]
        if case["label"] == "other":
            false_texts += [case["text"]] * bool(times_s)
        else:
            latencies_s += [time_s - speech_end_s for time_s in times_s[:1]]
    other_count = sum(case["label"] == "other" for case in cases)
    print(
        f"fired: {len(latencies_s)} of {len(cases) - other_count}, p50 {statistics.median(latencies_s):.3f} s"
    )
    print(f"false: {len(false_texts)} of {other_count}")


async def measure_wake(assistant: Assistant, cases: list[Case], _: Path) -> None:
    for key in "positives", "negatives":
        trials = [(case["phrase"], text) for case in cases for text in case[key]]
        results = []
        for (phrase, _text), speech in zip(
            trials, synthesize_texts([text for _, text in trials]), strict=True
        ):
            samples = np.concatenate([make_silence(0.2), speech, make_silence(0.4)])
            results.append(has_woken(await run_wake_trial(assistant, phrase, samples)))
        print(
            f"{key} that wake: {sum(results)} of {len(results)}",
            "".join(map(str, map(int, results))),
            flush=True,
        )


async def measure_false_wakes(assistant: Assistant, cases: list[Case], audio_directory: Path) -> None:
    """Each recording is played once, with the phrases in rotation."""
    recordings = load_recordings(audio_directory / "asr_en") + load_recordings(audio_directory / "vad")
    wake_count = 0
    for index, recording in enumerate(recordings):
        samples = np.concatenate([recording, make_silence(0.4)])
        wake_count += has_woken(await run_wake_trial(assistant, cases[index % len(cases)]["phrase"], samples))
    print(f"false wakes: {wake_count} in {sum(map(len, recordings)) / RATE_HZ:.0f} s")


async def measure_television(assistant: Assistant, cases: list[Case], audio_directory: Path) -> None:
    """An exchange is clean if it has one turn, whose words match the request, and no interrupted reply."""
    recordings = [
        trim_and_scale(clip, TELEVISION_LEVEL_DB) for clip in load_recordings(audio_directory / "asr_en")
    ]
    clean_count, generator = 0, random.Random(0)
    for case, speech in zip(cases, synthesize_texts([case["positives"][1] for case in cases]), strict=True):
        mixture = np.concatenate([make_silence(TELEVISION_LEAD_S), speech, make_silence(TELEVISION_TAIL_S)])
        clips = generator.sample(recordings, 10)
        mixture += np.concatenate([np.append(clip, make_silence(0.3)) for clip in clips])[: len(mixture)]
        events = await run_wake_trial(assistant, case["phrase"], mixture)
        turns = [event.text for event in events if isinstance(event, UserTurn)]
        request = split_lowercase_words(case["positives"][1])[len(split_lowercase_words(case["phrase"])) :]
        similarity = SequenceMatcher(None, request, split_lowercase_words(" ".join(turns))).ratio()
        is_interrupted = any(isinstance(event, ReplyEnded) and event.interrupted for event in events)
        is_clean = len(turns) == 1 and similarity >= MIN_TURN_SIMILARITY and not is_interrupted
        clean_count += is_clean
        print(f"{is_clean=} {has_woken(events)=} {is_interrupted=} {turns}", flush=True)
    print(f"clean exchanges: {clean_count} of {len(cases)}")


MEASUREMENTS = {
    "stop": measure_stop,
    "wake": measure_wake,
    "false-wakes": measure_false_wakes,
    "television": measure_television,
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("cases", type=Path, help="tests/data/stop.jsonl or tests/data/wake.jsonl")
    parser.add_argument("--audio", type=Path, default=Path(), help="the directory with asr_en/ and vad/")
    parser.add_argument("--count", type=int, help="score a seeded sample of this many cases")
    arguments = parser.parse_args()
    cases = [json.loads(line) for line in arguments.cases.read_text("utf-8").splitlines()]
    if arguments.count:
        cases = random.Random(0).sample(cases, arguments.count)
    async with open_assistant(silent="wake" in arguments.measurement) as assistant:
        await MEASUREMENTS[arguments.measurement](assistant, cases, arguments.audio)


if __name__ == "__main__":
    asyncio.run(main())
