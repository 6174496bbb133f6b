"""The device's side of one brain run. It lives on the brain's loop, executes tools, and emits RunSignals."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec

from duplexrt.brain.action_text import format_call, verbalize_call, verbalize_symbols
from duplexrt.brain.ledger import generate_id
from duplexrt.brain.protocol import (
    MAX_ANSWER_CHARACTERS,
    BrainError,
    BrainRequest,
    RunContext,
    log_exception,
)
from duplexrt.brain.task_state import (
    CallAbandoned,
    CallFinished,
    CallRequested,
    RunEnded,
    RunSignal,
    TextDelta,
)
from duplexrt.brain.tool_calls import CallState, ToolCall
from duplexrt.brain.tools import DeviceTool, TypedTool
from duplexrt.commands.phrasing import format_confirmation
from duplexrt.commands.schema import Command

MAX_TOOL_NAME_CHARACTERS = 64


class CallResult(NamedTuple):
    state: CallState
    text: str  # for the brain


REJECTED_RESULT = CallResult(
    CallState.DENIED, "Not run: the user did not allow it, or has changed the request."
)
INTERRUPTED_RESULT = CallResult(CallState.INTERRUPTED, "Stopped by the user. It may have partly run.")


CallExecutor = Callable[[], Awaitable[CallResult]]


class _PendingCall(NamedTuple):
    call: ToolCall
    execute: CallExecutor
    result_future: asyncio.Future[CallResult]


class DeviceRun(RunContext):
    def __init__(
        self,
        request: BrainRequest,
        builtin_tools: Mapping[str, DeviceTool],
        device_tools: Mapping[str, DeviceTool],
        emit_signal: Callable[[RunSignal], None],
        is_english: bool = True,
    ) -> None:
        """Create a run in which `builtin_tools` execute at once, and `device_tools` wait for `resolve_call`."""
        super().__init__(request)
        self._builtin_tools = builtin_tools
        self._device_tools = device_tools
        self._emit_signal = emit_signal
        self._is_english = is_english
        self._answer_length = 0
        self._has_ended = False
        self._pending_calls: dict[str, _PendingCall] = {}
        self._running_calls: dict[asyncio.Future[CallResult], ToolCall] = {}

    async def run(self, drive_run: Callable[["DeviceRun"], Awaitable[None]]) -> None:
        """Execute this run with `drive_run`, which is a brain's `run` or a CommandPlan's `execute`."""
        run_error = None
        try:
            await drive_run(self)
        except BrainError as error:
            run_error = error
        except Exception as error:  # the user must be told about any failure
            log_exception("the brain client failed", error)
            run_error = BrainError("failed", repr(error), type(error).__name__)
        finally:
            self._has_ended = True
            self.cancel_tool_calls()
        self._emit_signal(RunEnded(run_error, self.applied_correction_count))

    def cancel_tool_calls(self, call_id: str = "") -> None:
        """Interrupt the running calls, or only `call_id`. An uninterruptible call goes on and reports its outcome."""
        for execution, call in self._running_calls.items():
            if call.is_interruptible and call_id in ("", call.id):
                execution.cancel()

    def resolve_call(self, call_id: str, is_allowed: bool) -> None:
        call, execute, result_future = self._pending_calls.pop(call_id)
        if is_allowed and not (result_future.done() or self._has_ended):
            execution = asyncio.ensure_future(execute())
            self._running_calls[execution] = call
            execution.add_done_callback(partial(self._on_call_done, result_future))
            return
        if is_allowed:
            self._emit_signal(CallFinished(call_id, CallState.SKIPPED))
        if not result_future.done():
            result_future.set_result(REJECTED_RESULT)

    def emit_text(self, text: str) -> None:
        self._answer_length += len(text)
        if self._answer_length > MAX_ANSWER_CHARACTERS:
            message = f"the answer exceeds {MAX_ANSWER_CHARACTERS} characters"
            raise BrainError("too_long", message, message)
        self._emit_signal(TextDelta(text, self.applied_correction_count))

    async def request_permission(self, action: str, tool_name: str = "") -> bool:
        async def grant_permission() -> CallResult:
            return CallResult(CallState.UNCONFIRMED, "")

        if self.request.is_side_question:
            return False
        call = ToolCall(
            generate_id(),
            tool_name,
            action,
            verbalize_symbols(action),
            is_remote=True,
            is_interruptible=False,
        )
        return (await self.request_call(call, grant_permission)).state is CallState.UNCONFIRMED

    async def call_tool(self, tool_name: str, arguments: str) -> str:
        tool = self._device_tools.get(tool_name) or self._builtin_tools.get(tool_name)
        if not tool:
            self._record_invalid_call(tool_name)
            return f"Not run: there is no tool `{tool_name}`."
        is_builtin = tool_name not in self._device_tools
        try:
            if is_builtin:
                return (await _execute_tool(tool, tool.parse_arguments(arguments))).text
            call, execute = self.prepare_call(tool_name, arguments)
        except msgspec.DecodeError as error:
            if not is_builtin:
                self._record_invalid_call(tool_name)
            return f"Not run: {error}"
        return (await self.request_call(call, execute)).text

    def prepare_call(self, tool_name: str, arguments: str) -> tuple[ToolCall, CallExecutor]:
        """Validate the JSON `arguments` of a device tool. Raises msgspec.DecodeError."""
        tool = self._device_tools[tool_name]
        values = tool.parse_arguments(arguments)
        plain_values = msgspec.to_builtins(values)
        call = ToolCall(
            generate_id(),
            tool_name,
            format_call(tool_name, plain_values),
            verbalize_call(tool_name, plain_values),
            needs_consent=not tool.is_safe,
            is_interruptible=tool.is_interruptible,
            prompt=self._format_prompt(tool, plain_values),
        )
        return call, partial(_execute_tool, tool, values)

    def record_call(self, call: ToolCall) -> None:
        """Add a call that will not be executed to the task's record."""
        self._emit_signal(CallRequested(call, self.applied_correction_count))

    def _format_prompt(self, tool: DeviceTool, values: dict[str, Any]) -> str:
        """Return the confirmation, or an empty string if the generic request must spell the call out."""
        if not isinstance(tool, TypedTool):
            return ""
        text_names = tool.spec.text_parameter_names
        if not (tool.spec.confirmation_template or (self._is_english and not text_names)):
            return ""
        spoken_texts = {name: verbalize_symbols(str(values[name])) for name in text_names}
        return format_confirmation([Command(tool.spec, values | spoken_texts)])

    def _record_invalid_call(self, tool_name: str) -> None:
        text = format_call(tool_name[:MAX_TOOL_NAME_CHARACTERS], {})
        known_name = tool_name if tool_name in self._device_tools else ""
        call = ToolCall(generate_id(), known_name, text, verbalize_symbols(text), state=CallState.INVALID)
        self.record_call(call)

    async def request_call(self, call: ToolCall, execute: CallExecutor) -> CallResult:
        if self._has_ended:
            return REJECTED_RESULT
        result_future: asyncio.Future[CallResult] = asyncio.Future()
        self._pending_calls[call.id] = _PendingCall(call, execute, result_future)
        self._emit_signal(CallRequested(call, self.applied_correction_count))
        try:
            return await result_future
        except asyncio.CancelledError:
            self._emit_signal(CallAbandoned(call.id))
            self.cancel_tool_calls(call.id)
            raise

    def _on_call_done(
        self, result_future: asyncio.Future[CallResult], execution: asyncio.Future[CallResult]
    ) -> None:
        result = INTERRUPTED_RESULT if execution.cancelled() else execution.result()
        self._emit_signal(CallFinished(self._running_calls.pop(execution).id, result.state))
        if not result_future.done():
            result_future.set_result(result)


async def _execute_tool(tool: DeviceTool, arguments: dict[str, Any]) -> CallResult:
    try:
        return CallResult(CallState.SUCCEEDED, await tool.run(arguments))
    except asyncio.TimeoutError:
        return CallResult(CallState.TIMED_OUT, "Stopped at its deadline. It may have partly run.")
    except Exception as error:
        log_exception(f"the tool `{tool.definition.name}` failed", error)
        return CallResult(CallState.FAILED, f"Failed: {error!r}")
