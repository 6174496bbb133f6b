"""The host's state of one ACP session: the agent's messages, its tool calls and its permission requests."""

import asyncio
import secrets
import shlex
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from acp import schema

from duplexrt.brain.protocol import MAX_ANSWER_CHARACTERS, BrainError, RunContext, make_brain_error
from duplexrt.text.tag_filter import remove_tagged_blocks

MAX_MESSAGE_CHARACTERS = 1 << 20  # before reasoning blocks are removed
MAX_RECENT_REQUESTS = 4
READ_ONLY_TOOL_KINDS = ("read", "search", "fetch", "think")
TOOL_CALL_FIELDS = ("name", "kind", "title", "status", "locations", "raw_input")


@dataclass(eq=False)
class AcpSession:
    mcp_key: str = field(default_factory=secrets.token_urlsafe)
    id: str = ""  # empty until the agent has created the session
    active_run: RunContext | None = None
    turn_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    recent_requests: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_RECENT_REQUESTS))
    injected_corrections: list[str] = field(default_factory=list)  # since the last permission request
    has_forbidden_request: bool = False  # the agent requested a permission on a read-only host
    has_forbidden_change: bool = False  # the tool of such a request was not one of READ_ONLY_TOOL_KINDS
    has_denied_request: bool = False
    _last_message_id: str | None = None
    _last_message: str = ""  # the answer; earlier messages of the turn are commentary
    _tool_calls: dict[str, schema.ToolCallUpdate] = field(default_factory=dict)
    _permission_tasks: set[asyncio.Task[bool]] = field(default_factory=set)

    def start_run(self, context: RunContext) -> None:
        self.active_run, self.has_forbidden_request, self.has_denied_request = context, False, False
        self.has_forbidden_change = False
        self.recent_requests.append(context.request.text)

    def end_run(self) -> None:
        """Detach the run. ACP requires pending permission requests to be answered with `cancelled`."""
        self.active_run = None
        for task in self._permission_tasks:
            task.cancel()

    def detach_from_agent(self) -> None:
        """Make the next run create a new agent session, and revoke the old one's access to the tools."""
        self.id, self.mcp_key = "", secrets.token_urlsafe()

    def start_turn(self) -> None:
        self._last_message, self.injected_corrections = "", []
        self._tool_calls.clear()

    def apply_update(self, update: Any) -> None:
        match update:
            case schema.ToolCallStart():
                self._last_message = ""
                self._merge_tool_call(update)
            case schema.ToolCallProgress():
                self._merge_tool_call(update)
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                if update.message_id != self._last_message_id:
                    self._last_message_id, self._last_message = update.message_id, ""
                self._last_message = (self._last_message + text)[:MAX_MESSAGE_CHARACTERS]

    def summarize_progress(self) -> str:
        """Describe the session for an agent that cannot fork it."""
        lines = [f"Request: {text}" for text in self.recent_requests]
        lines += [f"Step ({call.status}): {call.title}" for call in self._tool_calls.values()]
        lines.append(f"Latest message: {remove_tagged_blocks(self._last_message)}")
        return "The work so far:\n" + "\n".join(lines)[:MAX_ANSWER_CHARACTERS]

    async def decide_permission(self, update: schema.ToolCallUpdate, allow_changes: bool) -> bool | None:
        """Return whether the tool call is allowed, or None if the run has ended or was cancelled."""
        if not self.active_run:
            return None
        self.injected_corrections = []
        call = self._merge_tool_call(update)
        if not allow_changes:
            self.has_forbidden_request = True
            is_side_question = self.active_run.request.is_side_question
            self.has_forbidden_change |= not (is_side_question or call.kind in READ_ONLY_TOOL_KINDS)
            return False
        task = asyncio.ensure_future(
            self.active_run.request_permission(_describe_tool_call(call), _get_tool_name(call))
        )
        self._permission_tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._permission_tasks.remove(task)
            task.cancel()
        if task.cancelled() or not self.active_run:
            return None
        if not task.result():
            self.has_denied_request = True
        return task.result()

    def get_answer(self, stop_reason: schema.StopReason) -> str:
        """Return the answer of the finished turn. Raises BrainError if the turn did not complete the request."""
        # Codex ends its turn as cancelled when a permission request is rejected.
        answer = "" if stop_reason == "cancelled" else remove_tagged_blocks(self._last_message).strip()
        message = f"the agent stopped with reason `{stop_reason}`"
        if stop_reason == "refusal":
            raise BrainError("declined", f"{message}: {answer}", message)
        if stop_reason in ("max_tokens", "max_turn_requests"):
            raise make_brain_error("too_long", message)
        # The device has no record of a request that the host denied, so an answer would complete the task.
        if self.has_forbidden_change or (self.has_forbidden_request and not answer):
            message = "the agent requested a change, and the host has no --allow-changes"
            raise BrainError("forbidden", f"{message}: {answer}" if answer else message, message)
        if answer or self.has_denied_request:
            return answer
        if stop_reason == "cancelled":
            raise make_brain_error("failed", message)
        if any(call.status != "completed" for call in self._tool_calls.values()):
            raise make_brain_error(
                "failed", "the agent gave no answer, and one of its tool calls did not complete"
            )
        return answer

    def _merge_tool_call(
        self, update: schema.ToolCallStart | schema.ToolCallProgress | schema.ToolCallUpdate
    ) -> schema.ToolCallUpdate:
        """Merge `update`, which has only the changed fields, into the stored call and return that call."""
        call = self._tool_calls.setdefault(
            update.tool_call_id, schema.ToolCallUpdate(tool_call_id=update.tool_call_id)
        )
        for name in TOOL_CALL_FIELDS:
            if (value := getattr(update, name)) is not None:
                setattr(call, name, value)
        return call


def _get_tool_name(call: schema.ToolCallUpdate) -> str:
    """Return the scope of a lasting grant, or an empty string for none. The space keeps it apart from device tools."""
    if call.name:
        return f"agent {call.name}"
    return f"agent {call.kind}" if call.kind and call.kind != "other" else ""


def _describe_tool_call(call: schema.ToolCallUpdate) -> str:
    """Return the literal command if there is one, and otherwise the agent's title and the affected paths."""
    command = call.raw_input.get("command") if isinstance(call.raw_input, dict) else None
    if command:
        return f"run {shlex.join(command) if isinstance(command, list) else command}"
    return ", ".join(filter(None, [call.title, *(location.path for location in call.locations or ())]))
