"""The dialogue around the device's own tool calls: questions for arguments, corrections and confirmations.

`plan_reply` has no side effects, so it may run speculatively. Its reply is synthesized during the user's pause, and
`execute_reply` starts the task only once that reply is released.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from duplexrt.brain.announcements import Announcement
from duplexrt.brain.command_run import CommandPlan
from duplexrt.brain.task import Task
from duplexrt.brain.task_manager import TaskManager
from duplexrt.brain.tool_calls import GrantScope
from duplexrt.brain.tools import DeviceTool, TypedTool
from duplexrt.brain.turn_actions import MAX_ACTIVE_TASKS, TurnEffect, retract_request
from duplexrt.commands.phrasing import format_question
from duplexrt.commands.schema import Command, CommandContext, ParsedTurn, format_choice
from duplexrt.duplex.signals import Turn
from duplexrt.models.asr import AsrHints

MAX_REPEATED_QUESTIONS = 1


@dataclass(frozen=True)
class CommandSnapshot:
    """The state that a turn is planned in, copied on the supervisor thread."""

    context: CommandContext
    previous_task: Task | None  # whose calls are `context.previous_commands`
    session_grants: frozenset[GrantScope]
    started_commands: tuple[Command, ...]  # of an earlier part of this turn, so they must not run again
    is_task_limit_reached: bool
    is_previous_uncertain: bool  # `context.previous_commands` need a confirmation, and have not had one


@dataclass(frozen=True)
class CommandReply:
    announcement: Announcement
    plan: CommandPlan | None = None
    incomplete_turn: ParsedTurn | None = None  # `announcement` asks for one of its arguments
    replaced_task: Task | None = None


class CommandDialogue:
    def __init__(self, manager: TaskManager, has_brain: bool) -> None:
        self.incomplete_turn: ParsedTurn | None = None
        self._manager, self._has_brain = manager, has_brain
        self._repeat_count = 0
        self._last_task: Task | None = None  # until a turn that is about something else

    def take_snapshot(
        self, tools: Iterable[DeviceTool], is_recent: bool, continued_task: Task | None
    ) -> CommandSnapshot:
        """`is_recent` is whether a task was active lately. `continued_task` came from this turn's first part."""
        specs = tuple(tool.spec for tool in tools if isinstance(tool, TypedTool))
        context, task = CommandContext(specs, self._has_brain), self._last_task
        is_previous_uncertain = False
        if self.incomplete_turn:
            is_previous_uncertain = not self.incomplete_turn.is_confident
            can_repeat = self._repeat_count < MAX_REPEATED_QUESTIONS
            context = replace(
                context, previous_commands=self.incomplete_turn.commands, can_repeat_question=can_repeat
            )
        elif task and task.plan and is_recent and task is not continued_task:
            has_started = bool(task.started_commands)
            is_previous_uncertain = task.plan.is_confirmation_forced and not has_started
            if has_started or not task.state.end_reason:
                context = replace(
                    context, previous_commands=task.plan.commands, has_previous_started=has_started
                )
        return CommandSnapshot(
            context,
            task if context.previous_commands and not self.incomplete_turn else None,
            frozenset(self._manager.permissions.session_grants),
            continued_task.started_commands if continued_task else (),
            len(self._manager.active_tasks) >= MAX_ACTIVE_TASKS,
            is_previous_uncertain,
        )

    def plan_reply(self, parsed: ParsedTurn, snapshot: CommandSnapshot) -> CommandReply | None:
        """Return the reply to `parsed`, or None to leave the turn to the brain. Runs on the scheduler thread."""
        messages, context = self._manager.messages, snapshot.context
        replaced_task = snapshot.previous_task if parsed.is_revision else None
        is_too_late = parsed.is_revision and context.has_previous_started
        done_commands = snapshot.started_commands
        if is_too_late and replaced_task:
            done_commands = replaced_task.started_commands
        commands = tuple(command for command in parsed.commands if command not in done_commands)
        # A second call would add to the first one's effect, where the user means to replace it.
        is_cumulative = is_too_late and not all(command.tool.is_setter for command in commands)
        is_uncertain = (
            not parsed.is_confident
            or is_cumulative
            or (parsed.is_revision and snapshot.is_previous_uncertain)
        )
        if self._has_brain and (is_uncertain or parsed.open_command):
            return None
        if is_cumulative and not all(command.tool.is_safe for command in commands):
            return CommandReply(_create_notice(messages["too_late"]))
        if command := parsed.open_command:
            incomplete_turn = replace(parsed, commands=commands, is_confident=not is_uncertain)
            return CommandReply(
                _create_notice(format_question(command)), None, incomplete_turn, replaced_task
            )
        if not commands or (snapshot.is_task_limit_reached and not replaced_task):
            return CommandReply(_create_notice(messages["too_many" if commands else "okay"]))
        plan = CommandPlan(commands, is_uncertain)
        text, is_prompt = plan.format_opening(snapshot.session_grants)
        announcement = Announcement("permission" if is_prompt else "notice").finish_text(text)
        return CommandReply(announcement, plan, None, replaced_task)

    def execute_reply(self, reply: CommandReply, turn: Turn, continued_task: Task | None) -> TurnEffect:
        manager = self._manager
        on_final = [
            partial(manager.cancel_task, task) for task in (reply.replaced_task, continued_task) if task
        ]
        if request := manager.permissions.current_request:  # only a clear yes is consent
            on_final.append(partial(manager.answer_permission, request, False))
        task = None
        if reply.plan:
            prompt = reply.announcement if reply.announcement.topic == "permission" else None
            task = manager.start_command_task(turn.text, reply.plan, prompt)
        return TurnEffect(
            task=task,
            announcement=reply.announcement,
            on_final=(*on_final, partial(self._commit_turn, reply.incomplete_turn, task)),
            on_withdrawn=partial(retract_request, manager, task) if task else None,
        )

    def get_asr_hints(self, tools: Iterable[DeviceTool]) -> AsrHints:
        """Return the values of `tools`, and what the open question expects."""
        phrases = tuple(
            phrase for tool in tools if isinstance(tool, TypedTool) for phrase in tool.spec.value_phrases
        )
        command = self.incomplete_turn.open_command if self.incomplete_turn else None
        if parameter := command.open_parameter if command else None:
            answers = ("yes", "no", "on", "off") if parameter.type == "boolean" else parameter.choices
            return AsrHints(phrases, tuple(map(format_choice, answers)), parameter.is_numeric)
        # A confirmation expects no answer, since a bias toward "yes" would weaken consent.
        return AsrHints(phrases)

    def drop_question(self) -> None:
        self.incomplete_turn = None

    def _commit_turn(self, incomplete_turn: ParsedTurn | None, task: Task | None) -> None:
        previous = self.incomplete_turn
        is_repeat = bool(incomplete_turn and previous and incomplete_turn.commands == previous.commands)
        self._repeat_count = self._repeat_count + 1 if is_repeat else 0
        self.incomplete_turn, self._last_task = incomplete_turn, task


def _create_notice(text: str) -> Announcement:
    return Announcement("notice").finish_text(text)
