"""Metrics with their confidence intervals, and report format 1. Field names and metric titles are stored in reports."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from duplexrt.events import ReplyOrigin

FORMAT_VERSION = 1
BOOTSTRAP_RESAMPLE_COUNT = 2000
Z_95 = 1.96
LATENCY_TITLE = "response latency"
ORIGIN_TITLES: dict[ReplyOrigin, str] = {"generated": "generated", "canned": "canned or retrieved"}
POOLED_NOTE = (
    "A ratio compares replies of one origin, over the n clips that both runs answered that way. "
    "Measure a system that does not report origins with --reply-origin."
)


class Metric(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    unit: Literal["ms", "share", "count"]
    value: float | None  # the median, the rate or the count; None if no clip has a value
    interval: tuple[float, float] | None  # 95% confidence interval
    text: str
    clips: dict[str, float]  # each clip's value, by clip name
    is_pooled: bool = False  # a latency over replies of any origin


class BenchReport(msgspec.Struct, frozen=True):
    name: str
    system: str
    machine: str
    date: str
    scenarios: dict[str, list[Metric]]
    format_version: int = FORMAT_VERSION

    def get_metric(self, scenario: str, name: str) -> Metric | None:
        return next(
            (metric for metric in self.scenarios.get(scenario, []) if metric.name == name and metric.clips),
            None,
        )


def compute_rate(name: str, outcomes: dict[str, bool]) -> Metric:
    """Return the rate of true outcomes, with its Wilson score interval."""
    clips, success_count, clip_count = (
        {clip: float(outcome) for clip, outcome in outcomes.items()},
        sum(outcomes.values()),
        len(outcomes),
    )
    if not clip_count:
        return Metric(name, "share", None, None, "no clips", clips)
    center = (success_count + Z_95**2 / 2) / (clip_count + Z_95**2)
    half_width = (
        Z_95
        * math.sqrt(success_count * (clip_count - success_count) / clip_count + Z_95**2 / 4)
        / (clip_count + Z_95**2)
    )
    interval = max(center - half_width, 0), min(center + half_width, 1)
    return Metric(
        name,
        "share",
        success_count / clip_count,
        interval,
        f"{success_count} of {clip_count} ({success_count / clip_count:.1%})",
        clips,
    )


def compute_latency(name: str, times_s: dict[str, float], *, with_mean: bool = False) -> Metric:
    clips = {clip: float(round(1000 * time_s)) for clip, time_s in times_s.items()}
    if not (times_ms := list(clips.values())):
        return Metric(name, "ms", None, None, "no clips", clips)
    p50, p90 = np.percentile(times_ms, [50, 90]).tolist()
    text = f"p50 {p50:.0f} ms, p90 {p90:.0f} ms"
    if with_mean:
        text += f", mean {np.mean(times_ms):.0f} ms"
    return Metric(name, "ms", p50, bootstrap_interval(times_ms), text, clips)


def compute_reply_latencies(
    name: str,
    times_s: dict[str, float],
    origins: Mapping[str, ReplyOrigin | None],
    *,
    with_mean: bool = False,
) -> Iterator[Metric]:
    """Yield the latency of all replies, then that of each origin that occurs. `origins` is keyed by clip name."""
    yield replace(compute_latency(name, times_s, with_mean=with_mean), is_pooled=True)
    for origin, origin_title in ORIGIN_TITLES.items():
        if selected_s := {clip: time_s for clip, time_s in times_s.items() if origins[clip] == origin}:
            metric = compute_latency(f"{name}, {origin_title}", selected_s, with_mean=with_mean)
            yield replace(metric, text=f"{metric.text} (n = {len(selected_s)})")


def compute_count(name: str, occurrences: dict[str, bool], duration_s: float) -> Metric:
    text = f"{len(occurrences)} in {duration_s:.0f} s"
    return Metric(name, "count", len(occurrences), None, text, dict.fromkeys(occurrences, 1))


def bootstrap_interval(
    values: Sequence[float], statistic: Literal["median", "mean"] = "median"
) -> tuple[float, float]:
    samples = np.random.default_rng(0).choice(values, (BOOTSTRAP_RESAMPLE_COUNT, len(values)))
    low, high = np.percentile(getattr(np, statistic)(samples, axis=1), [2.5, 97.5]).tolist()
    return low, high


def format_interval(metric: Metric) -> str:
    if not metric.interval:
        return ""
    return " to ".join(
        f"{bound:.1%}" if metric.unit == "share" else f"{bound:.0f}" for bound in metric.interval
    )


def format_difference(first: Metric, second: Metric) -> str:
    """Describe `second` minus `first`, paired over the clips that both have. A pooled latency gets no ratio."""
    if first.unit == "count" or not (shared_clips := [clip for clip in first.clips if clip in second.clips]):
        return ""
    differences = [second.clips[clip] - first.clips[clip] for clip in shared_clips]
    if first.unit == "share":
        low, high = bootstrap_interval(differences, "mean")
        return f"{100 * np.mean(differences):+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
    low, high = bootstrap_interval(differences)
    text = f"{np.median(differences):+.0f} ms ({low:+.0f} to {high:+.0f})"
    before, after = (np.median([metric.clips[clip] for clip in shared_clips]) for metric in (first, second))
    # A report with no `is_pooled` fields records no origins, so its response latency is pooled too.
    if first.is_pooled or second.is_pooled or first.name == LATENCY_TITLE or before <= 0:
        return text
    return f"{text}, {after / before:.2f}x (n = {len(shared_clips)})"
