"""The events that a conversation emits. `t` is in seconds on the conversation's audio clock."""

from typing import Literal

import msgspec

UserState = Literal["idle", "nonidle", "backchannel", "complete", "incomplete"]
# "generated": a model wrote the text. "canned": it is fixed, such as a configured reply or a retrieved fact.
ReplyOrigin = Literal["generated", "canned"]
TaskUpdateType = Literal[
    "correction", "side_question", "side_answer", "progress", "permission", "granted", "denied", "error"
]
TaskStatus = Literal["completed", "partial", "failed", "cancelled"]


class Event(msgspec.Struct, frozen=True, tag_field="type"):
    t: float

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class UserStateChanged(Event, frozen=True, tag="user.state", omit_defaults=True):
    state: UserState
    # Set after an endpoint prediction: the turn is due to end at `silent_from + wait_s`.
    silent_from: float | None = None
    wait_s: float | None = None


class UserTranscript(Event, frozen=True, tag="user.transcript"):
    """The interim transcript of the open turn. Each one replaces the previous one."""

    text: str


class UserWords(Event, frozen=True, tag="user.words"):
    """From the SoulX-Duplug Listener: the transcript of the last 160 ms (`new`) and 3.2 s (`recent`)."""

    new: str
    recent: str


class UserTurn(Event, frozen=True, tag="user.turn"):
    text: str


class UserUnfinished(Event, frozen=True, tag="user.unfinished"):
    """The conversation was closed or reset before this turn ended."""

    text: str


class UserStop(Event, frozen=True, tag="user.stop"):
    """The user said a stop command. Emitted before the turn ends."""


class ReplyStarted(Event, frozen=True, tag="reply.started"):
    """The reply became audible. `latency_s` and `stages` are set only for a reply to a spoken turn."""

    latency_s: float | None = None  # From the end of speech, as the Listener detected it.
    stages: dict[str, float] = {}  # The `t` at which each stage completed.
    origin: ReplyOrigin | None = None  # Of the reply's first words. None for a task's speech.


class ReplyProgress(Event, frozen=True, tag="reply.progress"):
    """The text of the reply that has been played so far."""

    text: str


class ReplyEnded(Event, frozen=True, tag="reply.ended"):
    text: str  # The played part of the reply.
    interrupted: bool
    gap_s: float = 0.0  # The total duration of playback underruns.


class TaskStarted(Event, frozen=True, tag="task.started"):
    task: str
    text: str


class TaskUpdated(Event, frozen=True, tag="task.updated"):
    task: str
    kind: TaskUpdateType
    text: str


class TaskEnded(Event, frozen=True, tag="task.ended"):
    task: str
    status: TaskStatus
    text: str  # The result, or the full error message.
    summary: str = ""  # What the user is told. It is safe to display.


class BrainChanged(Event, frozen=True, tag="brain.changed"):
    """The connection to the brain host was lost or restored."""

    connected: bool


class WakeChanged(Event, frozen=True, tag="wake.changed"):
    """The wake gate opened or closed. Emitted only if a wake phrase is configured."""

    awake: bool


class Forgotten(Event, frozen=True, tag="conversation.forgotten"):
    """The history was cleared by a reset or the idle timeout. Clear any display of the last visitor's text."""


class AudioDropped(Event, frozen=True, tag="audio.dropped"):
    """The input ring overran, and `duration_s` of audio was lost."""

    duration_s: float


class DeviceChanged(Event, frozen=True, tag="device.changed"):
    """The audio devices disconnected or reconnected. The clock does not advance in between."""

    connected: bool
