"""Maps the intent of a user's turn to task operations.

A turn is provisional at first, because the user may continue it. A request is sent at once and can be withdrawn,
while a grant, a denial or a cancellation is applied only when the turn is final.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from duplexrt.brain.announcements import Announcement
from duplexrt.brain.permissions import PermissionRequest
from duplexrt.brain.task import Task
from duplexrt.brain.task_manager import TaskManager
from duplexrt.duplex.protocols import ALL_TASKS, GRANT_INTENTS, Intent
from duplexrt.duplex.signals import Turn
from duplexrt.text.words import build_alternation, is_refusal, split_lowercase_words

MAX_ACTIVE_TASKS = 4
RETRACTION = "(Ignore the last message. The user was cut off, and the whole of it follows.)"
ALL_TASKS_PATTERN = re.compile(build_alternation("all, both, everything") + "|全部|所有|都")


@dataclass(frozen=True)
class RoutedTurn:
    turn: Turn
    intent: Intent
    target_task_id: str = ""  # set if the responder named a task
    questioning_task_id: str = ""  # the task whose answer ended with a question
    continued_task: Task | None = None  # the task of an earlier turn that this one completes


@dataclass(frozen=True)
class TurnEffect:
    """What a turn did, and what remains to be done when it becomes final or is withdrawn."""

    acknowledgement: str = ""  # the key of the status message that is spoken if no answer arrives in time
    task: Task | None = None
    run_id: str = ""  # the run whose first output is the reply
    announcement: Announcement | None = None  # an existing announcement that is the reply
    on_final: tuple[Callable[[], None], ...] = ()
    on_withdrawn: Callable[[], None] | None = None


def execute_turn(manager: TaskManager, routed: RoutedTurn) -> TurnEffect:
    if routed.intent in GRANT_INTENTS:
        if not routed.turn.is_low_confidence:
            return _grant_permission(manager, for_session=routed.intent is Intent.ALLOW_SESSION)
        routed = replace(routed, intent=Intent.DENY)
    request = manager.permissions.current_request
    is_doubt = routed.intent is Intent.DENY and not is_refusal(routed.turn.text)
    if request and is_doubt and not request.was_doubted:
        return TurnEffect("unclear_answer", on_final=(partial(_ask_again, manager, request),))
    effect = _dispatch_intent(manager, routed)
    if request and (request.was_prompt_played or routed.intent is Intent.DENY):  # only a clear yes is consent
        return replace(
            effect, on_final=(partial(manager.answer_permission, request, False), *effect.on_final)
        )
    return effect


def _ask_again(manager: TaskManager, request: PermissionRequest) -> None:
    request.was_doubted = True
    manager.repeat_permission_prompt()


def _dispatch_intent(manager: TaskManager, routed: RoutedTurn) -> TurnEffect:
    if routed.intent is Intent.DENY:
        manager.permissions.session_grants.clear()
        return TurnEffect("denied" if manager.permissions.current_request else "okay")
    if routed.intent is Intent.DISMISS:
        return TurnEffect(on_final=(partial(_drop_attempted_announcements, manager),))
    if routed.intent is Intent.CANCEL:
        return _cancel_tasks(manager, routed)
    if routed.intent.is_local:
        return TurnEffect()
    task = None
    if routed.intent is not Intent.START:
        task = _resolve_target_task(routed, [*manager.finished_tasks, *manager.active_tasks])
    if task and routed.intent is Intent.FORK:
        return _ask_side_question(manager, task, routed.turn)
    return _send_request(manager, routed.continued_task or task, routed.turn)


def _grant_permission(manager: TaskManager, for_session: bool) -> TurnEffect:
    request = manager.permissions.current_request
    if not (request and request.was_prompt_played):  # the user must hear the whole prompt first
        manager.repeat_permission_prompt()
        return TurnEffect()
    grant = partial(manager.answer_permission, request, True, for_session)
    return TurnEffect("session_granted" if for_session else "okay", on_final=(grant,))


def _ask_side_question(manager: TaskManager, task: Task, turn: Turn) -> TurnEffect:
    unspoken = [queued for queued in manager.announcements if queued.is_ready and queued.task_id == task.id]
    if unspoken and task.state.status:  # the task's result answers the question
        return TurnEffect("waiting", announcement=unspoken[-1])
    handle = manager.start_side_question(task, turn.text, turn.frames)
    return TurnEffect("waiting", run_id=handle.id, on_withdrawn=partial(manager.cancel_side_question, task))


def _send_request(manager: TaskManager, task: Task | None, turn: Turn) -> TurnEffect:
    if task and task.plan:  # the device could not apply the correction, so the brain takes over
        return replace(_send_request(manager, None, turn), on_final=(partial(manager.cancel_task, task),))
    if task and task in manager.active_tasks:
        manager.correct_task(task, turn.text)
        retract = partial(_retract_correction, manager, task)
        return TurnEffect("okay", task, task.main_run.id, on_withdrawn=retract)
    if len(manager.active_tasks) >= MAX_ACTIVE_TASKS:
        return TurnEffect("too_many")
    task = manager.start_task(turn.text, turn.frames, task if task in manager.finished_tasks else None)
    return TurnEffect("waiting", task, task.main_run.id, on_withdrawn=partial(retract_request, manager, task))


def retract_request(manager: TaskManager, task: Task) -> None:
    manager.cancel_task(task)
    manager.discard_output(task)


def _retract_correction(manager: TaskManager, task: Task) -> None:
    if task in manager.active_tasks:
        manager.correct_task(task, RETRACTION)
    else:
        manager.discard_output(task)


def _cancel_tasks(manager: TaskManager, routed: RoutedTurn) -> TurnEffect:
    tasks = manager.active_tasks
    if routed.target_task_id:
        means_all_tasks = routed.target_task_id == ALL_TASKS
    else:
        means_all_tasks = bool(ALL_TASKS_PATTERN.search(routed.turn.text.lower()))
    if not means_all_tasks:
        target_task = _resolve_target_task(routed, tasks)
        tasks = [target_task] if target_task else []
    if not tasks:
        return TurnEffect("nothing_running")
    # If a tool has started, the task's report says what happened, so the acknowledgement claims nothing.
    has_started_call = any(call.has_started for task in tasks for call in task.state.calls)
    return TurnEffect(
        "okay" if has_started_call else "cancelled",
        on_final=tuple(partial(manager.cancel_task, task) for task in tasks),
    )


def _drop_attempted_announcements(manager: TaskManager) -> None:
    for announcement in manager.announcements:
        if announcement.was_attempted and announcement.topic != "permission":
            announcement.close()


def _resolve_target_task(routed: RoutedTurn, candidates: list[Task]) -> Task | None:
    """Return the candidate that the turn refers to, or None if there is none.

    Uses `routed.target_task_id` if set. Otherwise prefers the task with an open question, then the largest word
    overlap with the turn, then the most recent.
    """
    if routed.target_task_id:
        return next((task for task in candidates if task.id == routed.target_task_id), None)
    keywords = {
        word for word in split_lowercase_words(routed.turn.text) if len(word) > 3 or not word.isascii()
    }

    def score_task(task: Task) -> tuple[bool, int]:
        overlap_count = len(keywords.intersection(split_lowercase_words(task.text)))
        return task.id == routed.questioning_task_id, overlap_count

    return max(reversed(candidates), key=score_task, default=None)
