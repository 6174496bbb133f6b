"""Adapts the task layer to the format that Gander was trained on: tool calls and responses, slate and deliveries."""

import itertools
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from duplexrt import events
from duplexrt.duplex.protocols import ALL_TASKS, Intent

EMPTY_SLATE = "当前没有正在进行的后台任务。"
MAX_FINISHED_TASKS = 8
DELIVERY_TOPICS = {"progress": "milestone", "side_answer": "milestone", "permission": "interaction"}

ToolMessage = dict[str, Any]


class _StartArguments(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A(?=.*\S)[^\r\n:：]{1,60}\Z")]


class _SendArguments(msgspec.Struct, forbid_unknown_fields=True):
    lane: Literal["main", "fork"]
    task: str | None = None


class _ResolveArguments(msgspec.Struct, forbid_unknown_fields=True):
    action: Literal["cancel", "allow_once", "allow_session", "deny"]
    task: str | None = None


class _GanderToolCall(msgspec.Struct):
    name: Literal["task_start", "task_send", "task_resolve"]
    arguments: ToolMessage


@dataclass(frozen=True)
class TaskOperation:
    intent: Intent
    task_id: str = ""
    name: str = ""  # The slate name for a task that this operation starts.


@dataclass
class _SlateEntry:
    name: str
    status: str = "running"


def make_rejection(status: str = "invalid_action", **details: object) -> ToolMessage:
    return {"status": status, "task_ids": [], **details}


class TaskToolAdapter:
    def __init__(self) -> None:
        self.delivery: ToolMessage | None = None  # The latest task update, which is about to be announced.
        self._entries: dict[str, _SlateEntry] = {}
        self._started_task_id = ""  # Set if a task has started since the last tool call.

    @property
    def slate(self) -> str:
        entries = sorted(self._entries.values(), key=lambda entry: entry.status != "running")
        return "\n".join(f"{entry.name}: {entry.status}" for entry in entries) or EMPTY_SLATE

    def parse_call(self, call_json: str) -> TaskOperation | ToolMessage:
        """Return the operation that `call_json` requests, or a tool response that rejects it."""
        self._started_task_id = ""
        try:
            call = msgspec.json.decode(call_json, type=_GanderToolCall)
            if call.name == "task_start":
                start = msgspec.convert(call.arguments, _StartArguments)
                return TaskOperation(Intent.START, name=" ".join(start.name.split()))
            if call.name == "task_send":
                send = msgspec.convert(call.arguments, _SendArguments)
                return self._resolve_target(Intent(send.lane), send.task)
            resolve = msgspec.convert(call.arguments, _ResolveArguments)
            return self._resolve_target(Intent(resolve.action), resolve.task)
        except (msgspec.DecodeError, RecursionError) as error:
            return make_rejection(reason=str(error)[:100])

    def build_tool_response(self, operation: TaskOperation) -> ToolMessage:
        """Return the tool response for `operation`, after the task layer has dispatched it."""
        if entry := self._entries.get(self._started_task_id):
            return {"status": "ok", "task_ids": [self._started_task_id], "content": entry.name}
        if operation.intent is Intent.START:
            return make_rejection(reason="not_started")
        return {"status": "ok", "task_ids": [operation.task_id] if operation.task_id in self._entries else []}

    def record_event(self, event: events.Event, requested_name: str) -> None:
        """Update the slate and the delivery. A new task is named `requested_name`, with a number if that is in use."""
        if isinstance(event, events.TaskStarted):
            stem, used_names = requested_name or "task", {entry.name for entry in self._entries.values()}
            names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
            self._entries[event.task] = _SlateEntry(next(name for name in names if name not in used_names))
            self._started_task_id = event.task
        elif (
            isinstance(event, events.TaskUpdated)
            and event.kind in DELIVERY_TOPICS
            and event.task in self._entries
        ):
            details = {"interaction": {"kind": "permission"}} if event.kind == "permission" else {}
            self._set_delivery(event.task, DELIVERY_TOPICS[event.kind], event.text, details)
        elif isinstance(event, events.TaskEnded) and event.task in self._entries:
            is_completed = event.status == "completed"
            self._entries[event.task].status = "finished" if is_completed else "failed"
            self._set_delivery(
                event.task, "final", event.text if is_completed else "", {"status": event.status}
            )
            ended_task_ids = [
                task_id for task_id, entry in self._entries.items() if entry.status != "running"
            ]
            for task_id in ended_task_ids[:-MAX_FINISHED_TASKS]:
                del self._entries[task_id]

    def _set_delivery(self, task_id: str, topic: str, content: str, details: ToolMessage) -> None:
        header = {"type": "worker_delivery", "task_name": self._entries[task_id].name, "topic": topic}
        self.delivery = header | {"content": content} | details

    def _resolve_target(self, intent: Intent, name: str | None) -> TaskOperation | ToolMessage:
        """Apply `intent` to the task called `name`, or with no `name` to the only running task."""
        if intent is Intent.CANCEL and name in ("all", "全部", "所有"):
            return TaskOperation(intent, ALL_TASKS)
        matches = [
            TaskOperation(intent, task_id, entry.name)
            for task_id, entry in self._entries.items()
            if (entry.name == name if name else entry.status == "running")
        ]
        if len(matches) > 1:
            return make_rejection("ambiguous", candidates=[match.name for match in matches])
        if matches:
            return matches[0]
        return TaskOperation(intent) if intent is Intent.DENY else make_rejection("no_such_task")
