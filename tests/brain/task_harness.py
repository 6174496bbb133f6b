"""Runs the real task layer and turn state machine on one thread, with a scripted brain and no models.

The brain's loop advances only when the harness steps it, so no result depends on the wall clock.
"""

import asyncio
import json
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass

from duplexrt import Config, events
from duplexrt.brain.dispatcher import TaskDispatcher
from duplexrt.brain.protocol import BrainError, ToolDefinition
from duplexrt.brain.task import TaskDependencies
from duplexrt.brain.tools import DeviceTool
from duplexrt.duplex.protocols import PENDING, ConversationContext, Intent
from duplexrt.duplex.state_machine import (
    ActionType,
    ControlSignal,
    DuplexState,
    PrepareReply,
    TextInput,
    Tick,
    apply_signal,
)
from duplexrt.utils.arrays import ms_to_samples, samples_to_seconds

TICK_S = 0.25  # one clause is played in each tick
LOOP_ITERATIONS = 6  # more than the longest chain of callbacks between two signals


class ScriptedBrain:
    """Executes the queued commands of its latest run in order, as a chat endpoint would."""

    def __init__(self):
        self.commands = asyncio.Queue()
        self.tool_results = []

    async def run(self, context):
        commands = self.commands
        while True:
            command, *arguments = await commands.get()
            context.applied_correction_count = len(context.corrections)
            if command == "text":
                context.emit_text(*arguments)
            elif command == "call":
                self.tool_results.append(await context.call_tool(arguments[0], json.dumps(arguments[1])))
            elif command == "permission":
                self.tool_results.append(await context.request_permission(*arguments))
            elif command == "error":
                raise BrainError(*arguments)
            else:
                return

    def release_thread(self, thread_id):
        pass


@dataclass
class Execution:
    tool_name: str
    arguments: dict
    result_future: asyncio.Future


class GatedTool(DeviceTool):
    """Each call runs until the test resolves its future."""

    def __init__(self, name, executions, is_safe=False, is_interruptible=False):
        super().__init__(ToolDefinition(name, "", {}), print, is_safe, 0)
        self._executions, self._is_interruptible = executions, is_interruptible

    @property
    def is_interruptible(self):
        return self._is_interruptible

    async def run(self, arguments):
        self._executions.append(execution := Execution(self.definition.name, arguments, asyncio.Future()))
        return await execution.result_future


class SteppedBrainService:
    def __init__(self, loop, ledger, tools):
        self.brain, self.ledger = ScriptedBrain(), ledger
        self.device_tools = {tool.definition.name: tool for tool in tools}
        self.connection_observers, self.is_disconnected = set(), False
        self.call_soon, self._loop = loop.call_soon, loop

    def submit_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


class IntentResponder:
    """Routes a turn by its text, which is the value of an Intent. Its speech is the clauses themselves."""

    def generate_reply(self, turn, snapshot):
        yield Intent(turn.text)

    def synthesize_clauses(self, clauses):
        return iter(clauses)


class TaskHarness:
    def __init__(self, loop, ledger, config):
        self.event_log, self.executions, self.played_clauses = [], [], []
        self._loop, self._config = loop, config
        self._callbacks = deque()
        self._state = DuplexState()
        self._reply_steps, self._reply_start_index = None, 0
        tools = [
            GatedTool("place_order", self.executions),
            GatedTool("move_arm", self.executions, is_interruptible=True),
            GatedTool("look_up", self.executions, is_safe=True),
        ]
        service = SteppedBrainService(loop, ledger, tools)
        context = ConversationContext(
            self._callbacks.append, self.event_log.append, lambda: samples_to_seconds(self._state.now_samples)
        )
        self.brain = service.brain
        self.dispatcher = TaskDispatcher(TaskDependencies(service, config, context, {}), IntentResponder())

    @property
    def spoken_text(self):
        return " ".join(self.played_clauses)

    @property
    def running_executions(self):
        return [execution for execution in self.executions if not execution.result_future.done()]

    def get_events(self, event_type):
        return [event for event in self.event_log if isinstance(event, event_type)]

    def get_permission_requests(self):
        return [update for update in self.get_events(events.TaskUpdated) if update.kind == "permission"]

    def send_turn(self, intent):
        if intent is Intent.START:
            self.brain.commands = asyncio.Queue()
        self.send_signal(TextInput(intent.value))
        self.advance_clock(TICK_S)

    def send_brain_commands(self, *commands):
        for command in commands:
            self.brain.commands.put_nowait(command)
        self.run_pending_callbacks()

    def tap_answer(self, request, is_granted=True):
        if self.dispatcher.answer_permission(request.task, request.text, is_granted):
            self.send_signal(ControlSignal.PROMPT_ANSWERED)
        self.run_pending_callbacks()

    def tap_cancel(self):
        self.dispatcher.cancel_task(self.get_events(events.TaskStarted)[-1].task)
        self.run_pending_callbacks()

    def finish_tool(self, error=None):
        result_future = self.running_executions[0].result_future
        if error:
            result_future.set_exception(error)
        else:
            result_future.set_result("ok")
        self.run_pending_callbacks()

    def advance_clock(self, duration_s):
        for _ in range(round(duration_s / TICK_S)):
            self._play_next_clause()
            self.send_signal(Tick(self._state.now_samples + ms_to_samples(1000 * TICK_S)))
            self.dispatcher.on_tick(self._state)
            if self.dispatcher.has_announcement:
                self.send_signal(ControlSignal.ANNOUNCEMENT_READY)
            self.run_pending_callbacks()

    def run_pending_callbacks(self):
        async def yield_to_loop():
            for _ in range(LOOP_ITERATIONS):
                await asyncio.sleep(0)

        self._loop.run_until_complete(yield_to_loop())
        while self._callbacks:
            while self._callbacks:
                self._callbacks.popleft()()
            self._loop.run_until_complete(yield_to_loop())

    def send_signal(self, signal):
        self._state, actions = apply_signal(self._state, signal, self._config.turns)
        for action in actions:
            match action:
                case PrepareReply():
                    self._start_reply(self.dispatcher.generate_reply(action.turn))
                case ActionType.PREPARE_ANNOUNCEMENT:
                    self._start_reply(self.dispatcher.generate_announcement())
                case ActionType.RELEASE_REPLY:
                    self.dispatcher.on_reply_released(self._state)
                case ActionType.END_REPLY:
                    played_text = " ".join(self.played_clauses[self._reply_start_index :])
                    self._reply_steps = None
                    self.dispatcher.on_reply_ended(played_text, signal is ControlSignal.REPLY_PLAYED)
                case ActionType.DROP_ANNOUNCEMENTS:
                    self.dispatcher.on_interrupt()
                case ActionType.CLEAR_HISTORY:
                    self.dispatcher.reset()

    def _start_reply(self, steps):
        self._reply_steps, self._reply_start_index = steps, len(self.played_clauses)

    def _play_next_clause(self):
        if self._reply_steps:
            clause = next(self._reply_steps, None)
            if clause is None:
                self.send_signal(ControlSignal.REPLY_PLAYED)
            elif clause is not PENDING:
                self.played_clauses.append(clause)


@contextmanager
def open_task_harness(ledger, config=None):
    with closing(asyncio.new_event_loop()) as loop:
        harness = TaskHarness(loop, ledger, config or Config())
        try:
            yield harness
        finally:
            harness.dispatcher.close()
            harness.run_pending_callbacks()
            for task in asyncio.all_tasks(loop):
                task.cancel()
            harness.run_pending_callbacks()
