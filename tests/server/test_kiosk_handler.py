"""The kiosk page's WebSocket handler, in lock step with its conversation."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from helpers.harness import make_silence
from msgspec.structs import replace
from websockets.asyncio.client import connect

from duplexrt import events, serving
from duplexrt.config import Visitors
from duplexrt.server.remote_conversation import RemoteConversation

pytestmark = pytest.mark.slow


@asynccontextmanager
async def connect_page(assistant, monkeypatch):
    """Yield the page's side of the socket and the conversation, whose clock only the test advances."""
    monkeypatch.setattr(RemoteConversation, "run_output_loop", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(assistant, "config", replace(assistant.config, visitors=Visitors(forget_after_s=2)))
    async with (
        serving(assistant, port=0) as port,
        connect(f"ws://127.0.0.1:{port}/conversation?rate=16000") as connection,
    ):
        assert json.loads(await connection.recv())["forget_after_s"] == 2
        (conversation,) = assistant.conversations
        yield connection, conversation


async def receive_until_pong(connection):
    """Return the types of the messages that precede the response to a ping."""
    await connection.send('{"type": "ping"}')
    message_types = []
    while (message_type := json.loads(await connection.recv())["type"]) != "pong":
        message_types.append(message_type)
    return message_types


async def test_activity_command_starts_and_restarts_idle_timeout(assistant, monkeypatch):
    async with connect_page(assistant, monkeypatch) as (connection, conversation):
        for _ in range(3):
            await connection.send('{"type": "activity"}')
            assert await receive_until_pong(connection) == []
            await conversation.process(make_silence(1.5))
        assert await receive_until_pong(connection) == []
        await conversation.process(make_silence(1))
        assert await receive_until_pong(connection) == ["conversation.forgotten"]


async def test_events_of_task_from_before_reset_are_not_sent_to_page(assistant, monkeypatch):
    async with connect_page(assistant, monkeypatch) as (connection, conversation):
        for event in (
            events.TaskStarted(0, "old", "Book a room."),
            events.Forgotten(1),
            events.TaskStarted(2, "new", "Order a tea."),
            events.TaskUpdated(3, "old", "progress", "Charging the card."),
            events.TaskEnded(4, "old", "completed", "Booked for Anna."),
            events.TaskEnded(5, "new", "completed", "Ordered."),
        ):
            conversation._emit_event(event)
        expected_types = ["task.started", "conversation.forgotten", "task.started", "task.ended"]
        assert await receive_until_pong(connection) == expected_types
