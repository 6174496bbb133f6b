"""Writes a run's trials, end to end, in the Chrome trace format that Perfetto opens."""

from itertools import pairwise
from typing import Any

import msgspec

from duplexrt import events
from duplexrt_tools.bench.trial import Trial

TRACKS = ("clips", "user", "system's sound", "user state", "stages")


class PerfettoTrace:
    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": index, "args": {"name": name}}
            for index, name in enumerate(TRACKS, 1)
        ]
        self._start_s = 0.0

    def add_trial(self, trial: Trial) -> None:
        self._add_span("clips", trial.name, 0, trial.now_s)
        for user_span in trial.user_spans:
            self._add_span("user", *user_span)
        for start_s, end_s in trial.audible_spans_s:
            self._add_span("system's sound", "speech", start_s, end_s)
        for state, next_state in pairwise(trial.get_events(events.UserStateChanged)):
            self._add_span("user state", state.state, state.t, next_state.t)
        for reply in trial.get_events(events.ReplyStarted):
            for (_, start_s), (stage, end_s) in pairwise(
                sorted(reply.stages.items(), key=lambda pair: pair[1])
            ):
                self._add_span("stages", stage, start_s, end_s)
        self._start_s += trial.now_s + 1

    def to_json(self, title: str) -> bytes:
        process = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}
        return msgspec.json.encode({"traceEvents": [process, *self._events]})

    def _add_span(self, track: str, name: str, start_s: float, end_s: float) -> None:
        start_us, end_us = (round(1e6 * (self._start_s + time_s)) for time_s in (start_s, end_s))
        track_ids = {"pid": 1, "tid": TRACKS.index(track) + 1}
        self._events.append({"ph": "X", "name": name, "ts": start_us, "dur": end_us - start_us} | track_ids)
