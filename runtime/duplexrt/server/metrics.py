"""Prometheus metrics, and the server's JSON Lines log."""

import logging
import time
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from duplexrt import events

LATENCY_BUCKETS_S = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.5, 2, 3, 5)
HIGH_RATE_EVENTS = events.UserStateChanged | events.UserTranscript | events.UserWords | events.ReplyProgress
# An allowlist, so that a text field added to an event later is not logged by default.
NON_TRANSCRIPT_FIELDS = {
    "type", "t", "latency_s", "stages", "interrupted", "gap_s", "task", "kind", "status", "connected",
    "duration_s", "awake",
}  # fmt: skip

log = logging.getLogger("duplexrt.server")


def log_event(event_type: str, /, **fields: Any) -> None:
    record = {"time": round(time.time(), 3), "type": event_type, **fields}
    log.info("%s", msgspec.json.encode(record).decode())


class ServerMetrics:
    def __init__(self, log_transcripts: bool) -> None:
        self._log_transcripts = log_transcripts
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)

        def add_metric(metric_type: Any, name: str, description: str, *labels: str, **options: Any) -> Any:
            return metric_type(f"duplexrt_{name}", description, labels, registry=self._registry, **options)

        self.conversations = add_metric(Gauge, "conversations", "Open conversations")
        self.rejections = add_metric(Counter, "refusals", "Rejected requests", "status")
        self._response_latency = add_metric(
            Histogram, "response_seconds", "End of speech to first reply audio", buckets=LATENCY_BUCKETS_S
        )
        self._stage_latency = add_metric(
            Histogram, "stage_seconds", "End of speech to end of stage", "stage", buckets=LATENCY_BUCKETS_S
        )
        self._replies = add_metric(Counter, "replies", "Ended replies", "interrupted")
        self._underruns = add_metric(Counter, "underruns", "Replies with a playback underrun")
        self._underrun_duration = add_metric(Counter, "underrun_seconds", "Duration of playback underruns")
        self._dropped_duration = add_metric(Counter, "dropped_audio_seconds", "Duration of dropped input")
        self._running_tasks = add_metric(Gauge, "tasks_running", "Running tasks")
        self._ended_tasks = add_metric(Counter, "tasks", "Ended tasks", "status")

    def render_text(self) -> str:
        """Return the metrics in Prometheus's text exposition format."""
        return generate_latest(self._registry).decode()

    def record_event(self, conversation_id: str, event: events.Event) -> None:
        """Update the metrics from `event`, and log it unless it is a high-rate event."""
        match event:
            case events.ReplyStarted(latency_s=float(latency_s), stages=stages):
                self._response_latency.observe(latency_s)
                for stage in stages.keys() - {"speech_end"}:
                    self._stage_latency.labels(stage).observe(stages[stage] - stages["speech_end"])
            case events.ReplyEnded(interrupted=interrupted, gap_s=gap_s):
                self._replies.labels(str(interrupted).lower()).inc()
                if gap_s > 0:
                    self._underruns.inc()
                    self._underrun_duration.inc(gap_s)
            case events.AudioDropped(duration_s=duration_s):
                self._dropped_duration.inc(duration_s)
            case events.TaskStarted():
                self._running_tasks.inc()
            case events.TaskEnded(status=status):
                self._running_tasks.dec()
                self._ended_tasks.labels(status).inc()
        if not isinstance(event, HIGH_RATE_EVENTS):
            fields = {
                name: value
                for name, value in msgspec.to_builtins(event).items()
                if self._log_transcripts or name in NON_TRANSCRIPT_FIELDS
            }
            log_event(fields.pop("type"), conversation=conversation_id, **fields)
