"""The kiosk page's static files and WebSocket protocol.

Binary frames carry 16-bit mono PCM in both directions. Text frames carry JSON: commands in, events out.
"""

import asyncio
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath

import msgspec
from websockets import CloseCode
from websockets.http11 import Request

from duplexrt import events
from duplexrt.assistant import Assistant
from duplexrt.conversation import Conversation
from duplexrt.errors import PictureError
from duplexrt.server.connection import JSON_DECODE_ERRORS, RateLimitedConnection
from duplexrt.server.remote_conversation import open_remote_conversation
from duplexrt.utils.auth import get_query_parameter

MIN_RATE_HZ = 8000
MAX_RATE_HZ = 96_000
CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


class PageCommand(msgspec.Struct, tag_field="type"):
    """A message from the page. Tags and field names are the wire format."""


class TextCommand(PageCommand, tag="text"):
    text: str


class InterruptCommand(PageCommand, tag="interrupt"):
    pass


class ResetCommand(PageCommand, tag="reset"):
    pass


class PushToTalkCommand(PageCommand, tag="press"):
    is_pressed: bool = msgspec.field(name="down")


class PresenceCommand(PageCommand, tag="presence"):
    is_present: bool = msgspec.field(name="present")


class PermissionCommand(PageCommand, tag="answer"):
    task_id: str = msgspec.field(name="task")
    action: str
    is_granted: bool = msgspec.field(name="allow")


class CancelTaskCommand(PageCommand, tag="cancel"):
    task_id: str = msgspec.field(name="task")


class FrameCommand(PageCommand, tag="see"):
    image: bytes | None = msgspec.field(name="picture")


class ActivityCommand(PageCommand, tag="activity"):
    """The visitor is typing or has toggled mute."""


class PingCommand(PageCommand, tag="ping"):
    """Requests a `pong` message, by which the page detects a frozen or unhealthy server."""


_COMMAND_DECODER = msgspec.json.Decoder(
    TextCommand
    | InterruptCommand
    | ResetCommand
    | PushToTalkCommand
    | PresenceCommand
    | PermissionCommand
    | CancelTaskCommand
    | FrameCommand
    | ActivityCommand
    | PingCommand
)


def load_static_files() -> dict[str, tuple[str, str]]:
    """Return the content type and text of each of the page's files, by URL path."""
    return {
        f"/{file.name.removesuffix('index.html')}": (
            f"{content_type}; charset=utf-8",
            file.read_text("utf-8"),
        )
        for file in files(__package__).iterdir()
        if (content_type := CONTENT_TYPES.get(PurePath(file.name).suffix))
    }


async def handle_connection(
    assistant: Assistant,
    connection: RateLimitedConnection,
    request: Request,
    record_event: Callable[[events.Event], None],
) -> None:
    visitor_task_ids: set[str] = set()

    def forward_event(event: events.Event) -> None:
        record_event(event)
        match event:
            case events.TaskStarted(task=task_id):
                visitor_task_ids.add(task_id)
            case events.Forgotten():
                visitor_task_ids.clear()
            case events.TaskUpdated(task=task_id) | events.TaskEnded(task=task_id):
                if task_id not in visitor_task_ids:  # The task outlived a reset, and is an earlier visitor's.
                    return
        connection.send(event)

    rate, config = get_query_parameter(request, "rate"), assistant.config
    if not (rate.isdecimal() and len(rate) < 7 and MIN_RATE_HZ <= int(rate) <= MAX_RATE_HZ):
        reason = f"`rate` must be between {MIN_RATE_HZ} and {MAX_RATE_HZ}"
        await connection.close(CloseCode.INVALID_DATA, reason)
        return
    async with open_remote_conversation(
        assistant, config, int(rate), connection.send, forward_event
    ) as remote:
        connection.send(
            {
                "type": "ready",
                "title": config.serve.title,
                "camera": config.serve.camera,
                "wake_phrase": config.visitors.wake_phrase.strip(),
                "push_to_talk": config.visitors.push_to_talk,
                "forget_after_s": config.visitors.forget_after_s,
                "healthy": assistant.healthy,
            }
        )
        async for message in connection.receive_messages():
            try:
                if isinstance(message, bytes):
                    remote.push_audio(message)
                elif isinstance(command := _COMMAND_DECODER.decode(message), PingCommand):
                    is_healthy = assistant.healthy and remote.conversation.healthy
                    connection.send({"type": "pong", "healthy": is_healthy})
                else:
                    await _dispatch_command(remote.conversation, command)
            except (ValueError, PictureError, *JSON_DECODE_ERRORS) as error:
                connection.send({"type": "error", "message": str(error)[:200]})


async def _dispatch_command(conversation: Conversation, command: PageCommand) -> None:
    match command:
        case TextCommand(text):
            conversation.send_text(text)
        case InterruptCommand():
            conversation.interrupt()
        case ResetCommand():
            conversation.reset()
        case PushToTalkCommand(is_pressed):
            conversation.press(is_pressed)
        case PresenceCommand(is_present):
            conversation.presence(is_present)
        case PermissionCommand(task_id, action, is_granted):
            conversation.answer(task_id, action, allow=is_granted)
        case CancelTaskCommand(task_id):
            conversation.cancel(task_id)
        case ActivityCommand():
            conversation.report_activity()
        case FrameCommand(image):
            if not conversation.config.serve.camera:
                raise ValueError("camera frames require `serve.camera = true`")
            await asyncio.to_thread(conversation.see, image)
