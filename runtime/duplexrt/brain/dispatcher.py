"""The supervisor's TaskHandler: binds task operations to the user's turns, and schedules the tasks' announcements."""

from dataclasses import dataclass, field, replace
from functools import partial

from duplexrt import events
from duplexrt.brain.announcements import Announcement, AnnouncementStream
from duplexrt.brain.command_dialogue import CommandDialogue, CommandReply, CommandSnapshot
from duplexrt.brain.history import ChatMessage
from duplexrt.brain.task import Task, TaskDependencies
from duplexrt.brain.task_manager import TaskManager
from duplexrt.brain.tool_calls import CallState
from duplexrt.brain.turn_actions import RoutedTurn, TurnEffect, execute_turn
from duplexrt.commands.schema import ParsedTurn
from duplexrt.config import Config
from duplexrt.duplex.protocols import CANNED, Intent, ReplySteps, Responder, TargetTask, TaskSnapshot
from duplexrt.duplex.signals import Turn
from duplexrt.duplex.state_machine import DuplexState
from duplexrt.models.asr import AsrHints
from duplexrt.text.words import is_question
from duplexrt.utils.arrays import ms_to_samples, samples_to_seconds

ACKNOWLEDGEMENT_DELAY_SAMPLES = ms_to_samples(1200)  # an answer that starts sooner needs no "One moment"
CLAUSE_TIMEOUT_SAMPLES = ms_to_samples(1500)  # then the reply ends, and the rest is announced later
FOLLOW_UP_WINDOW_SAMPLES = ms_to_samples(120_000)
MAX_DETACHED_MANAGERS = 4  # the tasks of the oldest beyond this count are cancelled


@dataclass(eq=False)
class ReplyContext:
    """A reply that answers a turn or speaks an announcement."""

    turn: Turn | None = None
    stream: AnnouncementStream = field(default_factory=AnnouncementStream)
    intent: Intent | None = None  # written by the scheduler thread
    target_task_id: str = ""  # written by the scheduler thread
    command_reply: CommandReply | None = None  # written by the scheduler thread, before `intent`
    is_released: bool = False
    effect: TurnEffect | None = None  # set once the turn has been executed

    @property
    def has_unexecuted_turn(self) -> bool:
        return bool(self.turn and not self.effect)


class TaskDispatcher:
    def __init__(self, dependencies: TaskDependencies, responder: Responder) -> None:
        self._dependencies = dependencies
        self._context = dependencies.context
        self._responder = responder
        self._now_samples = 0
        self._detached_managers: list[TaskManager] = []  # of visitors who have left
        self._start_session()
        service = dependencies.service
        service.connection_observers.add(self._post_connection_change)
        if service.is_disconnected:
            self._post_connection_change(False)
        if (service.brain or service.device_tools) and service.ledger.has_unreported_crash:
            self._manager.queue_notice("restarted").on_close = lambda _: service.ledger.mark_crash_reported()

    def _start_session(self) -> None:
        self._manager = TaskManager(self._dependencies)
        self._commands = CommandDialogue(self._manager, self._dependencies.service.brain is not None)
        self._reply: ReplyContext | None = None  # being generated or played
        self._provisional_reply: ReplyContext | None = None  # its turn may still be continued
        self._continued_task: Task | None = None
        self._questioning_task_id = ""
        self._task_active_samples = self._user_active_samples = self._now_samples

    @property
    def is_busy(self) -> bool:
        return self.is_idle_reset_deferred or bool(self._detached_managers)

    @property
    def is_idle_reset_deferred(self) -> bool:
        return self._manager.is_busy or self._provisional_reply is not None

    @property
    def is_routing(self) -> bool:
        """Whether a turn has ended and its intent is not known yet."""
        return bool(self._reply and self._reply.is_released and self._reply.has_unexecuted_turn)

    @property
    def has_announcement(self) -> bool:
        is_any_ready = any(announcement.is_ready for announcement in self._manager.announcements)
        return is_any_ready and not self._manager.permissions.is_awaiting_answer

    def reset(self) -> None:
        self._manager.close()
        self._start_session()

    def close(self) -> None:
        self._dependencies.service.connection_observers.discard(self._post_connection_change)
        self._manager.close()
        self.cancel_detached_tasks()

    def set_config(self, config: Config) -> None:
        self._dependencies.config = config

    def append_exchange(self, user_text: str, assistant_text: str) -> None:
        self._manager.history.append_message(ChatMessage("user", user_text))
        self._manager.history.append_message(ChatMessage("assistant", assistant_text))

    def truncate_last_reply(self, played_text: str) -> None:
        self._manager.history.truncate_last_reply(played_text)

    def record_activity(self) -> None:
        """Record that the visitor is present, which restarts the timeout for detaching their tasks."""
        self._user_active_samples = self._now_samples

    def cancel_tool_calls(self) -> None:
        self._manager.cancel_tool_calls()
        self.cancel_detached_tasks()  # no turn can refer to them, so a stop command must end them

    def get_tool_task_ids(self) -> list[str]:
        return [
            task.id
            for manager in (self._manager, *self._detached_managers)
            for task in manager.active_tasks
            if any(not call.is_remote for call in task.state.get_calls(CallState.RUNNING, CallState.DEFERRED))
        ]

    def get_asr_hints(self) -> AsrHints:
        return self._commands.get_asr_hints(self._dependencies.device_tools.values())

    def cancel_detached_tasks(self) -> None:
        while self._detached_managers:
            self._detached_managers.pop().close()

    def cancel_task(self, task_id: str) -> None:
        for manager in self._manager, *self._detached_managers:
            for task in manager.active_tasks:
                if task.id == task_id:
                    manager.cancel_task(task)

    def answer_permission(self, task_id: str, action: str, is_granted: bool) -> bool:
        """Resolve the open request if it is the one named. Returns whether its prompt is being spoken."""
        request = self._manager.permissions.current_request
        if not request or (request.task_id, request.text) != (task_id, action):
            return False
        self._manager.answer_permission(request, is_granted)
        return bool(self._reply and self._reply.stream.announcement is request.prompt)

    def generate_reply(self, turn: Turn) -> ReplySteps:
        has_brain = self._dependencies.service.brain is not None
        if not (has_brain or self._dependencies.device_tools):
            return self._responder.generate_reply(turn)
        self._reply = reply = ReplyContext(turn)
        manager, idle_samples = self._manager, self._now_samples - self._task_active_samples
        snapshot = TaskSnapshot(
            running_requests=tuple(task.text for task in manager.active_tasks),
            has_recent_result=bool(manager.finished_tasks) and idle_samples < FOLLOW_UP_WINDOW_SAMPLES,
            has_open_question=bool(self._questioning_task_id),
            has_open_permission=manager.permissions.current_request is not None,
            has_session_grant=bool(manager.permissions.session_grants),
            has_device_tools=bool(self._dependencies.device_tools),
        )
        commands, command_snapshot = self._commands, self._take_command_snapshot()

        def route_locally() -> Intent | None:
            if not command_snapshot:
                return None
            route = self._responder.route_command(turn, snapshot, command_snapshot.context)
            if not isinstance(route, ParsedTurn):
                return route
            if command_reply := commands.plan_reply(route, command_snapshot):
                reply.command_reply, reply.stream.announcement = command_reply, command_reply.announcement
                return Intent.START
            return None

        def generate_routed_steps() -> ReplySteps:
            if intent := route_locally():
                yield from (intent, CANNED)
            elif has_brain:
                yield from self._responder.generate_reply(turn, snapshot)
            else:
                yield Intent.CHAT
                yield from self._responder.generate_reply(turn)

        def generate_steps() -> ReplySteps:
            for step in generate_routed_steps():
                if isinstance(step, Intent):
                    reply.intent = step
                elif isinstance(step, TargetTask):
                    reply.target_task_id = step.task_id
                else:
                    yield step
            if reply.intent and not reply.intent.is_local:
                yield from self._responder.synthesize_clauses(reply.stream.generate_clauses())

        return generate_steps()

    def generate_announcement(self) -> ReplySteps:
        announcement = next(queued for queued in self._manager.announcements if queued.is_ready)
        self._reply = ReplyContext(stream=AnnouncementStream(announcement, self._now_samples))
        return self._responder.synthesize_clauses(self._reply.stream.generate_clauses())

    def on_unprompted_reply(self) -> None:
        self._reply = ReplyContext(intent=Intent.CHAT)
        self._manager.repeat_permission_prompt()  # a yes after this reply might be an answer to it

    def on_reply_released(self, state: DuplexState) -> None:
        if self._reply:
            self._reply.is_released = True
        else:  # the application is speaking, and a yes might be an answer to that
            self._manager.repeat_permission_prompt()
        self.on_tick(state)

    def on_reply_ended(self, played_text: str, is_complete: bool) -> None:
        reply, self._reply = self._reply or ReplyContext(), None
        reply.stream.record_reply_end(played_text, is_complete)
        if reply.intent is not Intent.CHAT:
            self._manager.history.append_message(ChatMessage("assistant", played_text))
        announcement = reply.stream.announcement
        self._questioning_task_id = ""
        if announcement and announcement.topic in ("result", "notice") and is_question(played_text):
            self._questioning_task_id = announcement.task_id

    def on_reply_discarded(self) -> None:
        reply, self._reply = self._reply, None
        if not (reply and reply.effect):
            return
        if self._manager.history.messages:
            self._manager.history.messages.pop()
        if reply is not self._provisional_reply:  # a tool may have run, so the merged turn corrects the task
            self._continued_task = reply.effect.task
            return
        self._provisional_reply = None
        if announcement := reply.stream.announcement:
            announcement.has_started = False  # the merged turn repeats the request, so no retraction is due
            if not announcement.task_id:
                announcement.close()
        if reply.effect.on_withdrawn:
            reply.effect.on_withdrawn()

    def on_interrupt(self) -> None:
        """Drop the queued announcements, except a permission prompt or a corrective report that has not played.

        A permission request stays open until it is answered or times out.
        """
        for announcement in self._manager.announcements:
            is_required = announcement.topic == "permission" or announcement.is_corrective
            if announcement.was_attempted or not is_required:
                announcement.close()

    def on_tick(self, state: DuplexState) -> None:
        self._now_samples, reply = state.now_samples, self._reply
        if self._manager.active_tasks:
            self._task_active_samples = state.now_samples
        if reply and reply.turn and reply.is_released:
            self.record_activity()
            if reply.intent and not reply.effect:
                self._execute_turn(reply, reply.turn, reply.intent)
        if state.is_turn_final and not (reply and reply.has_unexecuted_turn):
            self._finalize_turn()
            for manager in self._manager, *self._detached_managers:
                manager.on_final_turn_tick(state.now_samples)
        if reply and not reply.has_unexecuted_turn and not (reply.intent and reply.intent.is_local):
            self._update_stream(reply)
        if not state.is_busy and self._are_tasks_unattended():
            self._manager.detach_tasks()
            self._detached_managers.append(self._manager)
            self._start_session()
        self._close_finished_managers()

    def _take_command_snapshot(self) -> CommandSnapshot | None:
        """Return None if the turn is not offered to the device's own tools."""
        dependencies = self._dependencies
        if dependencies.service.brain and (
            not dependencies.config.brain.local_calls
            or self._questioning_task_id
            # The turn may be meant for a task of the brain.
            or any(not task.plan for task in self._manager.active_tasks)
        ):
            return None
        is_recent = self._now_samples - self._task_active_samples < FOLLOW_UP_WINDOW_SAMPLES
        snapshot = self._commands.take_snapshot(
            dependencies.device_tools.values(), is_recent, self._continued_task
        )
        return snapshot if snapshot.context.tools else None

    def _execute_turn(self, reply: ReplyContext, turn: Turn, intent: Intent) -> None:
        self._finalize_turn()
        routed = RoutedTurn(
            turn, intent, reply.target_task_id, self._questioning_task_id, self._continued_task
        )
        self._provisional_reply, self._continued_task = reply, None
        if reply.command_reply:
            reply.effect = self._commands.execute_reply(reply.command_reply, turn, routed.continued_task)
        else:
            effect = execute_turn(self._manager, routed)
            reply.effect = replace(effect, on_final=(*effect.on_final, self._commands.drop_question))
        reply.stream.announcement = reply.effect.announcement
        reply.stream.last_clause_samples = self._now_samples
        self._manager.history.append_message(ChatMessage("user", turn.text))

    def _finalize_turn(self) -> None:
        reply, self._provisional_reply = self._provisional_reply, None
        if reply and reply.effect:
            for operation in reply.effect.on_final:
                operation()

    def _update_stream(self, reply: ReplyContext) -> None:
        stream, effect = reply.stream, reply.effect or TurnEffect()
        if not stream.announcement:
            stream.announcement = self._select_announcement(
                effect, stream.update_wait_samples(self._now_samples)
            )
        has_timed_out = stream.update_wait_samples(self._now_samples) > CLAUSE_TIMEOUT_SAMPLES
        if stream.announcement:
            is_exhausted = stream.announcement.is_complete or bool(stream.announcement.outcome)
        else:
            is_exhausted = not effect.acknowledgement
        # The turn state machine merges a continued turn only while its reply lasts.
        stream.is_finished = (is_exhausted or has_timed_out) and reply is not self._provisional_reply

    def _select_announcement(self, effect: TurnEffect, wait_samples: int) -> Announcement | None:
        """Return the first output of the turn's run, or its acknowledgement, or None to keep waiting."""
        if effect.run_id:
            for announcement in self._manager.announcements:
                is_own_prompt = (
                    announcement.topic == "permission"
                    and effect.task
                    and announcement.task_id == effect.task.id
                )
                if announcement.is_ready and (announcement.run_id == effect.run_id or is_own_prompt):
                    return announcement
        if effect.acknowledgement and (not effect.run_id or wait_samples > ACKNOWLEDGEMENT_DELAY_SAMPLES):
            return Announcement("notice").finish_text(self._manager.messages[effect.acknowledgement])
        return None

    def _are_tasks_unattended(self) -> bool:
        """Return whether the visitor has been silent for the reset time, so another visitor may be present."""
        silence_s = samples_to_seconds(self._now_samples - self._user_active_samples)
        return (
            0 < self._dependencies.config.visitors.forget_after_s <= silence_s
            and self._manager.has_task_work
            and not (self._provisional_reply or self._manager.permissions.is_awaiting_answer)
        )

    def _close_finished_managers(self) -> None:
        for manager in list(self._detached_managers):
            if not manager.has_task_work or len(self._detached_managers) > MAX_DETACHED_MANAGERS:
                self._detached_managers.remove(manager)
                manager.close()

    def _post_connection_change(self, is_connected: bool) -> None:
        self._context.post_callback(partial(self._on_connection_change, is_connected))

    def _on_connection_change(self, is_connected: bool) -> None:
        self._context.emit_event(events.BrainChanged(self._context.get_time_s(), is_connected))
        self._manager.queue_notice("connection_restored" if is_connected else "connection_lost")
