"""A task's lifecycle as a pure function: (state, signal) gives (state, actions). Time is counted in samples.

This module decides when a tool may run, which of the brain's text is spoken, and how the task ends.
"""

import re
from dataclasses import dataclass, replace

from duplexrt.brain.protocol import BrainError
from duplexrt.brain.tool_calls import (
    EXECUTED_STATES,
    PENDING_STATES,
    CallState,
    EndReason,
    ReportLine,
    ToolCall,
    build_report,
    build_retraction,
    derive_status,
    drop_superseded_calls,
)
from duplexrt.events import TaskStatus
from duplexrt.utils.arrays import ms_to_samples

CONSENT_TIMEOUT_SAMPLES = ms_to_samples(15_000)
# A last sentence that is a question with a single clause, so that it cannot also claim a result.
TRAILING_QUESTION = re.compile(r"(?:\A|[.!?]\s|[\n。！？])\s*(\w[\w '’]*[?？])\s*\Z")


@dataclass(frozen=True)
class TextDelta:
    text: str
    applied_correction_count: int = 0


@dataclass(frozen=True)
class CallRequested:
    call: ToolCall  # in the state DEFERRED or INVALID
    applied_correction_count: int = 0


@dataclass(frozen=True)
class CallAbandoned:
    """The brain stopped waiting for the call, for example because the connection dropped."""

    call_id: str


@dataclass(frozen=True)
class CallFinished:
    call_id: str
    state: CallState


@dataclass(frozen=True)
class RunEnded:
    error: BrainError | None = None
    applied_correction_count: int = 0


@dataclass(frozen=True)
class CorrectionAdded:
    text: str


@dataclass(frozen=True)
class ConsentAnswered:
    call_id: str
    is_granted: bool


@dataclass(frozen=True)
class FinalTurnTick:
    """A clock tick while the user is silent and their last turn is final. No call starts during a provisional turn."""

    now_samples: int
    prompted_call_id: str = ""  # the call whose permission prompt has stopped playing


@dataclass(frozen=True)
class CancelRequested:
    """Ends the task once its running calls have finished, or at once if `is_immediate`."""

    is_immediate: bool = False


RunSignal = TextDelta | CallRequested | CallAbandoned | CallFinished | RunEnded
TaskSignal = RunSignal | CorrectionAdded | ConsentAnswered | FinalTurnTick | CancelRequested


@dataclass(frozen=True)
class ResolveCall:
    """Starts or rejects a call. It is emitted exactly once for each valid call."""

    call_id: str
    is_allowed: bool


@dataclass(frozen=True)
class RequestConsent:
    call: ToolCall


@dataclass(frozen=True)
class CloseConsent:
    call_id: str
    is_granted: bool
    has_timed_out: bool = False


@dataclass(frozen=True)
class AppendAnswer:
    text: str


@dataclass(frozen=True)
class DropAnswer:
    """Discards the part of the answer that has not been played."""


@dataclass(frozen=True)
class SendCorrection:
    text: str


@dataclass(frozen=True)
class RestartRun:
    """Starts a new run on the same thread, with corrections that the previous run ended too early to apply."""

    text: str


@dataclass(frozen=True)
class CancelRun:
    """Aborts the brain's run, and interrupts its running calls where possible."""


@dataclass(frozen=True)
class EndTask:
    status: TaskStatus
    answer: str  # empty unless the brain's answer stands
    report: tuple[ReportLine, ...]  # spoken after the answer
    question: str  # the brain's follow-up question, if the rest of its answer was withheld
    error: BrainError | None
    retraction: tuple[ReportLine, ...] = ()  # added to the report if any of the brain's text was spoken


TaskAction = (
    ResolveCall
    | RequestConsent
    | CloseConsent
    | AppendAnswer
    | DropAnswer
    | SendCorrection
    | RestartRun
    | CancelRun
    | EndTask
)


@dataclass(frozen=True)
class TaskState:
    corrections: tuple[str, ...] = ()  # of the current run
    revision: int = 0  # the number of corrections over all runs
    calls: tuple[ToolCall, ...] = ()
    answer: str = ""  # the text released for speech
    has_final_answer: bool = False  # words have been released since the last call
    withheld_text: str = ""  # since the last call
    end_reason: EndReason | None = None  # set when the run is over; calls may still be running
    error: BrainError | None = None
    status: TaskStatus | None = None  # set when the task has ended

    @property
    def is_answer_withheld(self) -> bool:
        """Whether a device tool has not succeeded, so the brain's text might claim an action that did not happen."""
        return any(
            call.state not in EXECUTED_STATES or call.is_abandoned
            for call in drop_superseded_calls(self.calls)
            if not call.is_remote and call.revision == self.revision
        )

    def get_calls(self, *states: CallState) -> list[ToolCall]:
        return [call for call in self.calls if call.state in states]

    def find_call(self, call_id: str) -> ToolCall | None:
        return next((call for call in self.calls if call.id == call_id), None)


TaskTransition = tuple[TaskState, list[TaskAction]]


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def apply_task_signal(state: TaskState, signal: TaskSignal) -> TaskTransition:
    actions: list[TaskAction] = []
    state = _handle_signal(state, signal, actions)
    if state.end_reason and not state.status and not state.get_calls(CallState.RUNNING):
        state = _end_task(state, state.end_reason, actions)
    return state, actions


def _handle_signal(state: TaskState, signal: TaskSignal, actions: list[TaskAction]) -> TaskState:
    """Return the next state. This function and its helpers append to `actions`."""
    match signal:
        case CallRequested():
            return _add_call(state, signal, actions)
        case _ if state.status:
            return state
        case CallFinished(call_id, call_state) if call := state.find_call(call_id):
            return _finish_call(state, call, call_state, actions)
        case CallAbandoned(call_id) if call := state.find_call(call_id):
            if call.state in PENDING_STATES:
                return _resolve_call(state, call, CallState.SKIPPED, actions)
            return _update_call(state, replace(call, is_abandoned=True))
        case CancelRequested(is_immediate):
            return _cancel_task(state, is_immediate, actions)
        case _ if state.end_reason:
            return state
        case TextDelta(text, applied_count) if applied_count == len(state.corrections):
            return _add_text(state, text, actions)
        case ConsentAnswered(call_id, is_granted) if call := state.find_call(call_id):
            if call.state is CallState.AWAITING_CONSENT:
                return _resolve_call(
                    state, call, CallState.RUNNING if is_granted else CallState.DENIED, actions
                )
        case FinalTurnTick():
            for call in state.get_calls(*PENDING_STATES):
                state = _advance_pending_call(state, call, signal, actions)
        case CorrectionAdded(text):
            return _add_correction(state, text, actions)
        case RunEnded():
            return _end_run(state, signal, actions)
    return state


def _add_text(state: TaskState, text: str, actions: list[TaskAction]) -> TaskState:
    if state.is_answer_withheld:
        return replace(state, withheld_text=state.withheld_text + text)
    actions.append(AppendAnswer(text))
    return replace(
        state, answer=state.answer + text, has_final_answer=state.has_final_answer or has_words(text)
    )


def _drop_answer(state: TaskState, actions: list[TaskAction]) -> TaskState:
    actions.append(DropAnswer())
    return replace(state, answer="", has_final_answer=False)


def _add_call(state: TaskState, signal: CallRequested, actions: list[TaskAction]) -> TaskState:
    call = replace(signal.call, revision=state.revision)
    if state.end_reason or signal.applied_correction_count != len(state.corrections):
        if call.state is CallState.DEFERRED:
            actions.append(ResolveCall(call.id, False))
        return state
    state = replace(state, calls=(*state.calls, call), has_final_answer=False, withheld_text="")
    return _drop_answer(state, actions) if call.state is CallState.INVALID else state


def _update_call(state: TaskState, updated: ToolCall) -> TaskState:
    return replace(state, calls=tuple(updated if call.id == updated.id else call for call in state.calls))


def _advance_pending_call(
    state: TaskState, call: ToolCall, tick: FinalTurnTick, actions: list[TaskAction]
) -> TaskState:
    if not call.needs_consent:
        return _resolve_call(state, call, CallState.RUNNING, actions)
    if call.state is CallState.DEFERRED:
        actions.append(RequestConsent(call))
        return _update_call(state, replace(call, state=CallState.AWAITING_CONSENT))
    if call.id != tick.prompted_call_id:
        return _update_call(state, replace(call, prompt_end_samples=None))
    if call.prompt_end_samples is None:
        return _update_call(state, replace(call, prompt_end_samples=tick.now_samples))
    if tick.now_samples - call.prompt_end_samples > CONSENT_TIMEOUT_SAMPLES:
        return _resolve_call(state, call, CallState.DENIED, actions, has_timed_out=True)
    return state


def _resolve_call(
    state: TaskState,
    call: ToolCall,
    next_state: CallState,
    actions: list[TaskAction],
    has_timed_out: bool = False,
) -> TaskState:
    """Move a pending call to RUNNING, DENIED or SKIPPED."""
    is_allowed = next_state is CallState.RUNNING
    if call.state is CallState.AWAITING_CONSENT:
        actions.append(CloseConsent(call.id, is_allowed, has_timed_out))
    actions.append(ResolveCall(call.id, is_allowed))
    state = _update_call(state, replace(call, state=next_state))
    return state if is_allowed else _drop_answer(state, actions)


def _finish_call(
    state: TaskState, call: ToolCall, next_state: CallState, actions: list[TaskAction]
) -> TaskState:
    if call.state is not CallState.RUNNING:
        return state
    state = _update_call(state, replace(call, state=next_state))
    is_answer_valid = next_state in EXECUTED_STATES or call.revision != state.revision
    return state if is_answer_valid else _drop_answer(state, actions)


def _reject_pending_calls(state: TaskState, next_state: CallState, actions: list[TaskAction]) -> TaskState:
    for call in state.get_calls(*PENDING_STATES):
        state = _resolve_call(state, call, next_state, actions)
    return state


def _add_correction(state: TaskState, text: str, actions: list[TaskAction]) -> TaskState:
    # The correction is sent first, so the brain has it when it learns that its calls were rejected.
    actions.append(SendCorrection(text))
    # The user never saw a deferred call, so it is left out of the record, unless the answer may have claimed it.
    unseen_ids = {
        call.id
        for call in state.get_calls(CallState.DEFERRED)
        if not (call.needs_consent and has_words(state.answer))
    }
    state = _drop_answer(_reject_pending_calls(state, CallState.DENIED, actions), actions)
    return replace(
        state,
        calls=tuple(call for call in state.calls if call.id not in unseen_ids),
        corrections=(*state.corrections, text),
        revision=state.revision + 1,
        withheld_text="",
    )


def _end_run(state: TaskState, signal: RunEnded, actions: list[TaskAction]) -> TaskState:
    state = _reject_pending_calls(state, CallState.SKIPPED, actions)
    if signal.error:
        return replace(_drop_answer(state, actions), end_reason=EndReason.ERROR, error=signal.error)
    if unapplied_corrections := state.corrections[signal.applied_correction_count :]:
        actions.append(RestartRun("\n\n".join(unapplied_corrections)))
        return replace(state, corrections=())
    return replace(state, end_reason=EndReason.ANSWERED)


def _cancel_task(state: TaskState, is_immediate: bool, actions: list[TaskAction]) -> TaskState:
    if not state.end_reason:
        actions.append(CancelRun())
        state = _drop_answer(_reject_pending_calls(state, CallState.DENIED, actions), actions)
        state = replace(state, end_reason=EndReason.CANCELLED)
    if is_immediate:
        for call in state.get_calls(CallState.RUNNING):
            last_state = CallState.INTERRUPTED if call.is_interruptible else CallState.UNCONFIRMED
            state = _update_call(state, replace(call, state=last_state))
    return state


def _end_task(state: TaskState, end_reason: EndReason, actions: list[TaskAction]) -> TaskState:
    question = ""
    if end_reason is EndReason.ANSWERED and not state.has_final_answer:
        end_reason = EndReason.NO_ANSWER
        if match := TRAILING_QUESTION.search(state.withheld_text):
            question = match[1]
    status, report = derive_status(state.calls, end_reason), build_report(state.calls, end_reason)
    if state.error:
        report.append(ReportLine(state.error.error_code))
    answer = state.answer.strip() if end_reason is EndReason.ANSWERED else ""
    retraction = build_retraction(state.calls, end_reason)
    actions.append(EndTask(status, answer, tuple(report), question, state.error, tuple(retraction)))
    return replace(state, status=status)
