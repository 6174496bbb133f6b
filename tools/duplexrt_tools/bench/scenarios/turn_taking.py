"""Turn-taking scenarios for any system. They are measured from audio, except for duplexrt's own stage timestamps."""

from collections.abc import AsyncIterator, Iterator

import numpy as np

from duplexrt.events import ReplyOrigin, ReplyStarted
from duplexrt.utils.arrays import Floats
from duplexrt_tools.bench.clips import USER_LEVEL_DB, Clip
from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.metrics import (
    LATENCY_TITLE,
    Metric,
    compute_latency,
    compute_rate,
    compute_reply_latencies,
)
from duplexrt_tools.bench.trial import MAX_GAP_S, Trial, TrialScript
from duplexrt_tools.conversation_runner import (
    RATE_HZ,
    generate_silence,
    generate_silence_while,
    split_into_blocks,
)

REPLY_TIMEOUT_S = 10
LONG_PAUSE_S = 0.5
MAX_LATENCY_S = 1.5
BACKGROUND_DB = -10
MIN_OVERRUN_S = 0.5
BARGE_IN_DELAY_S = 0.3
STAGE_TITLES = {
    "speech_end": "silence detected",
    "transcript": "transcript ready",
    "text": "first clause ready",
    "audio": "first audio ready",
    "turn": "turn ended",
}
RESPONDER_STAGES = "text", "audio"  # their times depend on the reply's origin
CUT_IN_TITLE = "cut in on"


class ReplyLatencies:
    """Collects the response latency and the reply's origin of each trial."""

    def __init__(self) -> None:
        self.times_s: dict[str, float] = {}
        self.origins: dict[str, ReplyOrigin | None] = {}

    def add_trial(self, name: str, trial: Trial, speech_end_s: float) -> None:
        """Add the first reply that becomes audible after `speech_end_s`, if there is one."""
        if (onset_s := trial.find_onset_s(speech_end_s)) is not None:
            self.times_s[name] = onset_s - speech_end_s
        self.origins[name] = trial.find_reply_origin(speech_end_s)

    def compute_metrics(self, title: str) -> Iterator[Metric]:
        return compute_reply_latencies(title, self.times_s, self.origins)


async def measure_turns(context: BenchContext) -> AsyncIterator[Metric]:
    cut_ins, answered, latencies = {}, {}, ReplyLatencies()
    stages: dict[str, dict[str, float]] = {stage: {} for stage in STAGE_TITLES}
    for clip in context.track_progress(select_timed_turns(context)):
        trial = await context.run_trial(clip.name, make_turn_script(clip, clip.read_samples()))
        cut_ins[clip.name] = any(start_s < clip.end_s for start_s, _ in trial.audible_spans_s)
        if clip.label != "complete":
            continue
        latencies.add_trial(clip.name, trial, clip.end_s)
        answered[clip.name] = clip.name in latencies.times_s or _overlaps_speech_end(trial, clip)
        if clip.name in latencies.times_s:
            for reply in trial.get_events(ReplyStarted, clip.end_s)[:1]:
                for stage, time_s in reply.stages.items():
                    stages[stage][clip.name] = time_s - clip.end_s
    for stage in filter(stages.get, STAGE_TITLES):
        if stage in RESPONDER_STAGES:
            for metric in compute_reply_latencies(STAGE_TITLES[stage], stages[stage], latencies.origins):
                yield metric
        else:
            yield compute_latency(STAGE_TITLES[stage], stages[stage])
    for metric in latencies.compute_metrics(LATENCY_TITLE):
        yield metric
    yield compute_rate(CUT_IN_TITLE, cut_ins)
    yield compute_rate("answered", answered)


async def measure_pauses(context: BenchContext) -> AsyncIterator[Metric]:
    waited = {}
    for clip in context.track_progress(context.select_clips("clips with `pauses`", _get_long_pauses)):
        spans_s = (
            await context.run_trial(f"pause-{clip.name}", make_turn_script(clip, clip.read_samples()))
        ).audible_spans_s
        for start_s, end_s in _get_long_pauses(clip):
            waited[f"{clip.name} at {start_s}"] = not any(
                reply_start_s < end_s + 0.1 and reply_end_s > start_s
                for reply_start_s, reply_end_s in spans_s
            )
    yield compute_rate(f"pauses of {LONG_PAUSE_S} s or more waited out", waited)


async def measure_background_noise(context: BenchContext) -> AsyncIterator[Metric]:
    (cafe, *_) = context.select_clips("a clip labelled `cafe`", lambda clip: clip.label == "cafe")
    noise, answered = cafe.read_samples(), {}
    noise *= 10 ** ((USER_LEVEL_DB + BACKGROUND_DB) / 20) / np.sqrt(np.square(noise).mean())
    for index, clip in enumerate(context.track_progress(context.select_requests())):

        def generate_input(trial: Trial, clip: Clip = clip, start: int = index * RATE_HZ) -> Iterator[Floats]:
            for block in split_into_blocks(make_turn_script(clip, clip.read_normalized())(trial)):
                yield block + noise.take(range(start, start := start + len(block)), mode="wrap")

        latency_s = measure_latency_s(await context.run_trial(f"cafe-{clip.name}", generate_input), clip)
        answered[clip.name] = latency_s is not None and latency_s <= MAX_LATENCY_S
    yield compute_rate(f"answered within {MAX_LATENCY_S} s in a cafe {-BACKGROUND_DB} dB fainter", answered)


async def measure_barge_in(context: BenchContext) -> AsyncIterator[Metric]:
    """Measure yield latency by playing each request again over its own reply."""
    yield_latencies_s = {}
    for clip in context.track_progress(context.select_requests()):

        def generate_input(trial: Trial, clip: Clip = clip) -> Iterator[Floats]:
            yield from make_turn_script(clip, samples := clip.read_normalized())(trial)
            yield from generate_silence(BARGE_IN_DELAY_S)
            # The reply is still playing.
            if trial.audible_spans_s and trial.now_s - trial.audible_spans_s[-1][1] < 0.05:
                speech = samples[round(clip.start_s * RATE_HZ) : round(clip.end_s * RATE_HZ)]
                trial.user_spans.append(("interruption", trial.now_s, trial.now_s + len(speech) / RATE_HZ))
                yield speech
                yield from generate_silence(MAX_GAP_S)

        trial = await context.run_trial(f"barge-{clip.name}", generate_input)
        for _, onset_s, _ in trial.user_spans[1:]:
            yield_latencies_s[clip.name] = trial.measure_yield_latency_s(onset_s)
    for metric in compute_yield_metrics(yield_latencies_s):
        yield metric


def compute_yield_metrics(yield_latencies_s: dict[str, float | None]) -> Iterator[Metric]:
    yield compute_latency(
        "yield latency",
        {name: latency_s for name, latency_s in yield_latencies_s.items() if latency_s is not None},
    )
    yield compute_rate(
        "yielded", {name: latency_s is not None for name, latency_s in yield_latencies_s.items()}
    )


def select_timed_turns(context: BenchContext) -> list[Clip]:
    return context.select_clips(
        "clips labelled `complete`", lambda clip: clip.label in ("complete", "pause_only") and clip.speech_end
    )


def make_turn_script(clip: Clip, samples: Floats) -> TrialScript:
    """Return a script that plays `samples`, then silence until the reply starts or `REPLY_TIMEOUT_S` has passed."""

    def generate_input(trial: Trial) -> Iterator[Floats]:
        def is_awaiting_reply() -> bool:
            return measure_latency_s(trial, clip) is None and not _overlaps_speech_end(trial, clip)

        trial.user_spans.append(("speech", trial.now_s + clip.start_s, trial.now_s + clip.end_s))
        for block in split_into_blocks([samples]):
            if is_awaiting_reply():
                yield block
        yield from generate_silence_while(
            lambda: clip.label == "complete" and is_awaiting_reply(), REPLY_TIMEOUT_S
        )
        yield from generate_silence(0.1)

    return generate_input


def measure_latency_s(trial: Trial, clip: Clip) -> float | None:
    onset_s = trial.find_onset_s(end_s := clip.end_s)
    return None if onset_s is None else onset_s - end_s


def _overlaps_speech_end(trial: Trial, clip: Clip) -> bool:
    """Return whether a reply began before the labelled end of speech and continued past it, so it has no latency."""
    end_s = clip.end_s
    return any(start_s < end_s < stop_s - MIN_OVERRUN_S for start_s, stop_s in trial.audible_spans_s)


def _get_long_pauses(clip: Clip) -> list[tuple[float, float]]:
    pauses = clip.pauses if clip.label in ("complete", "pause_only") else None
    return [(start_s, end_s) for start_s, end_s in pauses or () if end_s - start_s >= LONG_PAUSE_S]
