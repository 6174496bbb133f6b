"""The interfaces that the supervisor depends on.

A model family implements Listener, Responder or both. The task layer implements TaskHandler.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from duplexrt.audio.types import InputBlock, SpeechChunk
from duplexrt.commands.schema import CommandContext, ParsedTurn
from duplexrt.config import Config
from duplexrt.duplex.signals import Turn
from duplexrt.duplex.state_machine import DuplexState
from duplexrt.events import Event, ReplyOrigin
from duplexrt.utils.steps import Steps
from duplexrt.video.frames import Frame


@dataclass(frozen=True)
class TaskSnapshot:
    """The task state that intent routing needs. It is passed with every turn, so KV eviction cannot lose it."""

    running_requests: tuple[str, ...] = ()
    has_recent_result: bool = False
    has_open_question: bool = False  # The brain's last message was a question.
    has_open_permission: bool = False
    has_session_grant: bool = False
    has_device_tools: bool = False  # A running task may still call one.


class Intent(Enum):
    """The routing decision for a turn. It carries no text: a brain receives only the user's transcript."""

    CHAT = "chat"
    FACT = "fact"
    DISMISS = "hush"
    START = "start"
    MAIN = "main"  # Corrects a running task.
    FORK = "fork"  # Asks a side question about a task.
    CANCEL = "cancel"
    ALLOW_ONCE = "allow_once"
    ALLOW_SESSION = "allow_session"
    DENY = "deny"

    @property
    def is_local(self) -> bool:
        """Whether the Responder answers the turn itself."""
        return self in (Intent.CHAT, Intent.FACT, Intent.DISMISS)


GRANT_INTENTS = (Intent.ALLOW_ONCE, Intent.ALLOW_SESSION)
ALL_TASKS = "*"


@dataclass(frozen=True)
class TargetTask:
    """May precede an Intent, to identify the task that it applies to."""

    task_id: str


@dataclass(frozen=True)
class OriginMarker:
    """Declares the origin of the text that follows. `ReplyStarted` reports the last one before the first audio."""

    origin: ReplyOrigin


GENERATED = OriginMarker("generated")
CANNED = OriginMarker("canned")


class Pending:
    """The next item is not available yet. The step is retried after the next audio block."""


PENDING = Pending()
Clauses = Iterable[str | OriginMarker | Pending]

# Yields text once it is decided, audio with word timestamps, and None after any other inference step.
ReplySteps = Iterator[TargetTask | Intent | OriginMarker | str | SpeechChunk | Pending | None]


class Listener(Protocol):
    """Converts input audio to ListenerSignals. Runs on the supervisor thread and submits slow work as jobs."""

    def push_audio(self, block: InputBlock, is_replying: bool, /) -> None: ...

    def set_last_reply(self, text: str, /) -> None:
        """Set the text that the assistant last played, which the next turn may answer."""

    def close_turn(self) -> None:
        """Discard the state of the open turn. The next speech opens a new turn."""


class Responder(ABC):
    """Converts a turn to speech. Runs on the scheduler thread, except where a method states otherwise.

    Any generator may be abandoned between steps, so only `commit_exchange` appends to the history. A Responder
    without history needs only `generate_reply` and `synthesize_clauses`.
    """

    def on_event(self, event: Event | Frame | None, /) -> None:
        """Receive an event, a new video frame, or None when no frame is in view. Runs on the supervisor thread."""

    def prefill_turn(self, turn: Turn) -> Steps[None]:
        """Prefill the KV cache speculatively for a turn that is likely to start with `turn.text`."""
        yield from ()

    def route_command(
        self, turn: Turn, task_snapshot: TaskSnapshot, context: CommandContext, /
    ) -> ParsedTurn | Intent | None:
        """Return the calls of the device's tools that `turn` requests, or its Intent. Has no side effects.

        It is called before `generate_reply` if there are tools, and any result but None replaces that call.
        """
        if not context.has_brain:
            logging.getLogger("duplexrt").warning(
                "with these models, tools need a brain, and `brain.url` is not set"
            )
        return None

    @abstractmethod
    def generate_reply(self, turn: Turn, task_snapshot: TaskSnapshot | None = None, /) -> ReplySteps:
        """Generate the reply to `turn`.

        `task_snapshot` is given if a brain is configured. An Intent must then be yielded first, and speech only
        after a local Intent. GENERATED or CANNED should precede the speech.
        """

    @abstractmethod
    def synthesize_clauses(self, clauses: Clauses) -> ReplySteps:
        """Synthesize `clauses` verbatim, passing each OriginMarker and Pending through."""

    def generate_unprompted_reply(self, reply_id: int, /) -> ReplySteps:
        """Return the steps of an accepted UnpromptedReply. Called on the supervisor thread, inside the signal."""
        return iter(())

    def commit_exchange(self, turn: Turn | None, played_text: str, /) -> None:
        """Append `turn` and the played part of its reply to the history."""

    def truncate_last_reply(self, played_text: str, /) -> None:
        """Replace the last committed reply with its prefix `played_text`."""

    def set_system_prompt(self, persona: str) -> None:
        """Use `persona` from the next reply on, truncated to the model's token budget."""

    def clear_history(self) -> None:
        """Discard all committed text, audio and frames."""


@dataclass(frozen=True)
class ConversationContext:
    """The services that the supervisor provides to a TaskHandler."""

    post_callback: Callable[[Callable[[], None]], None]  # Thread-safe. Runs it on the supervisor thread.
    emit_event: Callable[[Event], None]
    get_time_s: Callable[[], float]


class TaskHandler(Protocol):
    """Binds turns to tasks and supplies the tasks' announcements. Runs on the supervisor thread."""

    @property
    def is_busy(self) -> bool:
        """Whether a task is running or an announcement is queued."""

    @property
    def is_idle_reset_deferred(self) -> bool:
        """Whether the idle reset must wait for a task that the current visitor is still attending."""

    @property
    def is_routing(self) -> bool:
        """Whether a turn has ended and its Intent has not been dispatched yet."""

    @property
    def has_announcement(self) -> bool: ...

    def generate_reply(self, turn: Turn, /) -> ReplySteps: ...

    def generate_announcement(self) -> ReplySteps:
        """Return the steps of the next announcement. Requires `has_announcement`."""

    def on_tick(self, state: DuplexState, /) -> None: ...

    def on_unprompted_reply(self) -> None: ...

    def on_reply_released(self, state: DuplexState, /) -> None: ...

    def on_reply_ended(self, played_text: str, is_complete: bool, /) -> None: ...

    def on_reply_discarded(self) -> None: ...

    def on_interrupt(self) -> None:
        """Drop the queued announcements. Called for `Conversation.interrupt`, after the reply has ended."""

    def answer_permission(self, task_id: str, action: str, is_granted: bool, /) -> bool:
        """Resolve a permission request. Return whether the current reply is the prompt for that request."""

    def cancel_task(self, task_id: str, /) -> None: ...

    def cancel_tool_calls(self) -> None: ...

    def get_tool_task_ids(self) -> list[str]:
        """Return the IDs of the tasks with a device tool call that is running or about to start."""

    def cancel_detached_tasks(self) -> None:
        """Cancel the tasks of visitors who have left. `reset` does not, so that they outlive the idle reset."""

    def record_activity(self) -> None:
        """Record input from the visitor that is not a turn, such as a tap."""

    def append_exchange(self, user_text: str, assistant_text: str, /) -> None: ...

    def truncate_last_reply(self, played_text: str, /) -> None: ...

    def set_config(self, config: Config, /) -> None: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...
