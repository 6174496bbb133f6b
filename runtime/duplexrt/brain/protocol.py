"""The interface between the task layer and a brain client. Every method runs on the brain's asyncio loop."""

import asyncio
import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, Protocol

import msgspec

MAX_ANSWER_CHARACTERS = 8000
log = logging.getLogger("duplexrt")

# The values are part of the host protocol.
BrainErrorCode = Literal[
    "unreachable",
    "timeout",
    "refused",  # authentication failed
    "busy",
    "failed",
    "garbled",  # the response could not be parsed
    "too_long",  # the answer was truncated, or exceeded a limit
    "lost",  # the connection dropped, so the outcome is unknown
    "forbidden",  # the agent requested a change on a read-only host
    "declined",  # the model or agent refused the request
    "filtered",  # a content filter stopped the answer
]


class BrainError(Exception):
    """A failed run. `error_code` selects the message that is spoken.

    `detail` may quote the user, so it is logged only at DEBUG. `log_message` must contain no conversation text.
    """

    def __init__(self, error_code: BrainErrorCode, detail: str, log_message: str = "") -> None:
        super().__init__(detail)
        self.error_code: BrainErrorCode = error_code
        self.detail = detail
        self.log_message = log_message

    def log_failure(self) -> None:
        log.error("a task failed (%s): %s", self.error_code, self.log_message or "details are at DEBUG level")
        log.debug("task failure details: %s", self.detail)


def make_brain_error(error_code: BrainErrorCode, message: str) -> BrainError:
    """Return an error whose `message` has no text from the server or the user, and so may be logged."""
    return BrainError(error_code, message, message)


def log_exception(context: str, error: BaseException) -> None:
    """Log the type and origin of `error`. Its message may quote the user, so the traceback is logged at DEBUG."""
    frames = traceback.extract_tb(error.__traceback__)
    origin = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    log.error("%s: %s%s", context, type(error).__name__, origin)
    log.debug("%s", context, exc_info=error)


class ToolDefinition(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema


class BrainRequest(msgspec.Struct, frozen=True):
    run_id: str = msgspec.field(name="run")
    # Runs with the same thread ID share a message history.
    thread_id: str = msgspec.field(name="thread")
    # The user's transcript, unmodified.
    text: str
    # The persona, the facts and the recent messages. Used only to start a thread.
    system_prompt: str = msgspec.field(name="briefing")
    tools: list[ToolDefinition]
    # A side question reads the thread and has no side effects.
    is_side_question: bool = msgspec.field(name="side_question", default=False)
    # JPEG frames captured during the user's turn.
    images: list[bytes] = msgspec.field(name="pictures", default=[])


class RunContext(ABC):
    """One run of the brain.

    Its text and tool calls are tagged with `applied_correction_count`, so the device can discard any output that
    predates a correction.
    """

    def __init__(self, request: BrainRequest) -> None:
        self.request = request
        self.corrections: list[str] = []
        self.applied_correction_count = 0  # set by the client once the brain has received them
        self._correction_added = asyncio.Event()

    def add_correction(self, text: str) -> None:
        self.corrections.append(text)
        self._correction_added.set()

    async def wait_for_corrections(self, start_index: int) -> list[str]:
        """Wait until `corrections[start_index:]` is not empty, and return it."""
        while len(self.corrections) <= start_index:
            self._correction_added.clear()
            await self._correction_added.wait()
        return self.corrections[start_index:]

    @abstractmethod
    def emit_text(self, text: str) -> None:
        """Append `text` to the answer."""

    @abstractmethod
    async def request_permission(self, action: str, tool_name: str = "") -> bool:
        """Ask the user to allow `action`, which the brain would execute itself.

        A lasting grant covers `tool_name`, or only the identical `action` if `tool_name` is empty.
        """

    @abstractmethod
    async def call_tool(self, tool: str, arguments: str) -> str:
        """Run one of `request.tools` with JSON `arguments`. Returns its result, or a description of the failure."""


class Brain(Protocol):
    async def maintain_connection(self, on_connection_change: Callable[[bool], None], /) -> None:
        """Run until cancelled, reporting when a persistent connection is lost (False) and restored (True)."""

    async def run(self, context: RunContext, /) -> None:
        """Return once the whole answer has been emitted, or raise BrainError. Cancellation aborts the run."""

    def release_thread(self, thread_id: str, /) -> None:
        """Discard the message history of `thread_id`."""
