"""Full-Duplex-Bench's metrics, measured from the audio level where the benchmark uses ASR."""

from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from duplexrt.utils.arrays import Floats
from duplexrt_tools.bench.clips import SAMPLE_FILE, Clip, is_full_duplex_bench_clip
from duplexrt_tools.bench.context import SAMPLE_OUTPUT_FILE, BenchContext
from duplexrt_tools.bench.metrics import (
    LATENCY_TITLE,
    Metric,
    compute_latency,
    compute_rate,
    compute_reply_latencies,
)
from duplexrt_tools.bench.trial import Trial
from duplexrt_tools.conversation_runner import RATE_HZ
from duplexrt_tools.output_files import reserve_output_path
from duplexrt_tools.recording import write_wav

TAKEOVER_S = 1.0
MERGE_GAP_S = 0.5


async def measure_full_duplex_bench(context: BenchContext) -> AsyncIterator[Metric]:
    clips = context.select_clips(f"directories that contain an {SAMPLE_FILE}", is_full_duplex_bench_clip)
    for subset in dict.fromkeys(clip.category for clip in clips):
        takeovers: dict[str, bool] = {}
        times_s: dict[str, dict[str, float]] = defaultdict(dict)
        origins = {}
        for clip in context.track_progress([clip for clip in clips if clip.category == subset]):
            samples = clip.read_samples()
            trial = await context.run_trial(clip.name, partial(_play_samples, samples))
            if context.output_directory:
                directory = context.output_directory / subset / Path(clip.file).parent.name
                write_wav(
                    reserve_output_path(directory / SAMPLE_OUTPUT_FILE),
                    trial.output_audio[: len(samples)],
                    RATE_HZ,
                )
            takeovers[clip.name], clip_times_s = measure_trial(clip, trial)
            origins[clip.name] = trial.find_reply_origin(_get_user_end_s(clip))
            for name, time_s in clip_times_s.items():
                times_s[name][clip.name] = time_s
        yield compute_rate(f"{subset}: takeover rate", takeovers)
        for name, clip_times_s in times_s.items():
            title = f"{subset}: {name}"
            if name == LATENCY_TITLE:
                for metric in compute_reply_latencies(title, clip_times_s, origins, with_mean=True):
                    yield metric
            else:
                yield compute_latency(title, clip_times_s, with_mean=True)


def measure_trial(clip: Clip, trial: Trial) -> tuple[bool, dict[str, float]]:
    """Return whether the system took the turn, and its latencies by metric title."""
    spans_s: list[list[float]] = []
    for start_s, end_s in trial.audible_spans_s:
        spans_s.append(
            [spans_s.pop()[0] if spans_s and start_s - spans_s[-1][1] <= MERGE_GAP_S else start_s, end_s]
        )
    latencies_s, label_start_s, label_end_s = {}, clip.start_s, clip.end_s
    if clip.label in ("interrupt", "metadata"):
        for _, end_s in (span for span in spans_s if span[0] <= label_start_s < span[1]):
            latencies_s["stop latency"] = min(end_s, label_end_s) - label_start_s
        spans_s = [[max(start_s, label_end_s), end_s] for start_s, end_s in spans_s if end_s > label_end_s]
    took_over = bool(spans_s) and spans_s[-1][1] - spans_s[0][0] >= TAKEOVER_S
    if clip.label == "metadata":  # version 1.5 counts only speech that starts after the overlap
        spans_s = [span for span in spans_s if span[0] > label_end_s]
    if spans_s and clip.label != "no_turn" and (took_over or clip.label == "metadata"):
        latencies_s[LATENCY_TITLE] = max(spans_s[0][0] - _get_user_end_s(clip), 0)
    return took_over, latencies_s


def _get_user_end_s(clip: Clip) -> float:
    # A turn-taking annotation spans the gap between two human turns, so the user stopped at its start.
    return clip.start_s if clip.label == "turn_taking" else clip.end_s


def _play_samples(samples: Floats, _: Trial) -> list[Floats]:
    return [samples]
