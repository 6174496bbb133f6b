"""The record of a task's tool calls, and the status and report that are derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from duplexrt.events import TaskStatus

GrantScope = tuple[bool, str, str]


class CallState(Enum):
    DEFERRED = auto()  # until the user's turn is final
    AWAITING_CONSENT = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    UNCONFIRMED = auto()  # started, but the device cannot observe the result
    FAILED = auto()  # raised an exception
    TIMED_OUT = auto()
    INTERRUPTED = auto()
    DENIED = auto()
    INVALID = auto()  # an unknown tool, or arguments that fail validation
    SKIPPED = auto()  # the run stopped waiting before the call started


PENDING_STATES = (CallState.DEFERRED, CallState.AWAITING_CONSENT)
EXECUTED_STATES = (CallState.SUCCEEDED, CallState.UNCONFIRMED)
NOT_STARTED_STATES = (*PENDING_STATES, CallState.DENIED, CallState.INVALID, CallState.SKIPPED)
# Each key is a status message that lists the calls in these states.
REPORT_GROUPS = {
    "calls_succeeded": (CallState.SUCCEEDED,),
    "calls_unconfirmed": (CallState.UNCONFIRMED,),
    "calls_interrupted": (CallState.INTERRUPTED, CallState.TIMED_OUT),
    "calls_failed": (CallState.FAILED,),
    "calls_not_run": NOT_STARTED_STATES,
}


class EndReason(Enum):
    """How the brain's run ended."""

    ANSWERED = auto()
    NO_ANSWER = auto()  # the text after the last call was empty or withheld
    ERROR = auto()
    CANCELLED = auto()


@dataclass(frozen=True)
class ToolCall:
    id: str
    tool_name: str  # empty if the tool is unknown
    text: str  # for display
    spoken_text: str
    needs_consent: bool = True
    is_remote: bool = False  # an agent executes it, and the device only gives permission
    is_interruptible: bool = True
    state: CallState = CallState.DEFERRED
    revision: int = 0  # the task's revision when the call was requested
    is_abandoned: bool = False  # the brain stopped waiting, so it does not know the result
    prompt_end_samples: int | None = None  # when the permission prompt stopped playing
    prompt: str = ""  # the spoken confirmation, if it is not the generic permission request
    consent_text: str = ""  # displayed in place of `text`, if the consent also covers later calls
    is_grant_ignored: bool = False  # the request was uncertain, so "don't ask again" does not cover it

    @property
    def grant_scope(self) -> GrantScope:
        """What "don't ask again" covers: this tool, or only this action if the tool has no name."""
        return self.is_remote, self.tool_name, "" if self.tool_name else self.text

    @property
    def has_started(self) -> bool:
        return self.state not in NOT_STARTED_STATES


@dataclass(frozen=True)
class ReportLine:
    message_key: str
    calls: tuple[ToolCall, ...] = ()


def drop_superseded_calls(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Return `calls` without the unsuccessful ones that a later call has replaced."""
    return [
        call
        for index, call in enumerate(calls)
        if call.state in EXECUTED_STATES
        or not any(_is_replaced_by(call, later) for later in calls[index + 1 :])
    ]


def _is_replaced_by(call: ToolCall, later: ToolCall) -> bool:
    if later.state not in EXECUTED_STATES:
        return False
    if call.state is CallState.INVALID:
        return call.tool_name in ("", later.tool_name)
    is_retry_or_correction = later.text == call.text or later.revision > call.revision
    return call.state in (CallState.FAILED, CallState.DENIED, CallState.SKIPPED) and is_retry_or_correction


def derive_status(calls: Sequence[ToolCall], end_reason: EndReason) -> TaskStatus:
    """Return the status of a task whose `calls` have all finished."""
    calls = drop_superseded_calls(calls)
    states = {call.state for call in calls}
    if states.isdisjoint(EXECUTED_STATES):
        return _derive_unexecuted_status(calls, end_reason)
    if end_reason is EndReason.ANSWERED:
        return "completed" if states.issubset(EXECUTED_STATES) else "partial"
    # Without the brain's answer, a call that needed no consent may have been only a lookup.
    is_request_fulfilled = end_reason is EndReason.NO_ANSWER or any(call.needs_consent for call in calls)
    return "completed" if is_request_fulfilled and states == {CallState.SUCCEEDED} else "partial"


def _derive_unexecuted_status(calls: Sequence[ToolCall], end_reason: EndReason) -> TaskStatus:
    def was_stopped_by_user(call: ToolCall) -> bool:
        is_stop_command = not call.is_abandoned and end_reason is not EndReason.ERROR
        return call.state is CallState.DENIED or (call.state is CallState.INTERRUPTED and is_stop_command)

    if any(call.state is CallState.INTERRUPTED for call in calls):  # later calls were skipped because of it
        calls = [call for call in calls if call.state is not CallState.SKIPPED]
    if end_reason is EndReason.CANCELLED or (calls and all(map(was_stopped_by_user, calls))):
        return "cancelled"
    return "completed" if end_reason is EndReason.ANSWERED and not calls else "failed"


def build_report(calls: Sequence[ToolCall], end_reason: EndReason) -> list[ReportLine]:
    """Return what the user must be told about `calls`, in addition to the brain's answer."""
    status = derive_status(calls, end_reason)
    if status == "completed" and end_reason is EndReason.ANSWERED:
        return []
    if status == "completed" and end_reason is EndReason.NO_ANSWER:
        return [ReportLine("done")]
    if end_reason is EndReason.NO_ANSWER and not calls:
        return [ReportLine("no_result")]
    if end_reason is EndReason.CANCELLED and not any(call.has_started for call in calls):
        return []
    calls = drop_superseded_calls(calls)
    if end_reason is EndReason.ANSWERED:  # the agent's answer reports on its own actions
        calls = [call for call in calls if call.state is not CallState.UNCONFIRMED]
    lines = (
        ReportLine(message_key, tuple(call for call in calls if call.state in states))
        for message_key, states in REPORT_GROUPS.items()
    )
    return [line for line in lines if line.calls]


def build_retraction(calls: Sequence[ToolCall], end_reason: EndReason) -> list[ReportLine]:
    """Return what `build_report` omits, and a user who heard the brain's text must be told.

    That text precedes the calls' outcomes, so it may have claimed a call that never started or never arrived.
    """
    if end_reason is EndReason.ERROR and not calls:
        return [ReportLine("retraction")]
    if end_reason is EndReason.CANCELLED and calls and not any(call.has_started for call in calls):
        return [ReportLine("calls_not_run", tuple(calls))]
    return []
