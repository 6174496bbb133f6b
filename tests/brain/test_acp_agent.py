"""AcpAgent against a scripted agent process: stop reasons, capabilities and cancellation."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import pytest
from helpers.recording_run import RecordingRun

from duplexrt.brain.clients.host_client import HostClient
from duplexrt.brain.host import acp_agent
from duplexrt.brain.host.acp_agent import AcpAgent
from duplexrt.brain.host.server import serve_brain
from duplexrt.brain.host_messages import EndPayload
from duplexrt.brain.protocol import BrainError

ALL_CAPABILITIES = {
    "promptCapabilities": {"image": True},
    "mcpCapabilities": {"http": True},
    "sessionCapabilities": {"fork": {}, "close": {}, "delete": {}},
}


@asynccontextmanager
async def open_agent(directory, capabilities=ALL_CAPABILITIES, allow_changes=True, version=1):
    result = json.dumps({"protocolVersion": version, "agentCapabilities": capabilities})
    command = [
        sys.executable,
        str(Path(__file__).with_name("fake_acp_agent.py")),
        str(directory / "log"),
        result,
    ]
    agent = AcpAgent(command, directory, os.environ, allow_changes)
    async with agent.open_process():
        yield agent


def read_received_messages(directory, method=None):
    """Return what the agent has received: its requests of `method`, or by default all messages."""
    messages = map(json.loads, (directory / "log").read_text().splitlines())
    return [message for message in messages if method in (None, message.get("method"))]


async def get_error_code(brain, text):
    run = RecordingRun(text)
    with pytest.raises(BrainError) as raised:
        await brain.run(run)
    assert not run.answer
    return raised.value.error_code


async def cancel_at_permission_request(agent, text):
    run = RecordingRun(text, is_granted=None)
    run_task = asyncio.ensure_future(agent.run(run))
    await run.permission_requested.wait()
    run_task.cancel()
    await asyncio.wait([run_task])


async def test_unfinished_turn_is_reported_as_error(tmp_path):
    expected = {
        "stop refusal": "declined",
        "stop max_tokens": "too_long",
        "stop cancelled": "failed",
        "fail": "failed",
        "delete": "forbidden",
        "claim": "forbidden",  # the agent answers "Deleted." after the denial
    }
    async with open_agent(tmp_path, allow_changes=False) as agent:
        assert {text: await get_error_code(agent, text) for text in expected} == expected


async def test_host_forwards_permission_scope_and_refusal_without_logging_text(tmp_path, key, caplog):
    async with open_agent(tmp_path) as agent, serve_brain(agent, key, "127.0.0.1", 0) as port:
        client, run = HostClient(f"ws://127.0.0.1:{port}", key, 60), RecordingRun("delete")
        connection_task = asyncio.ensure_future(client.maintain_connection(print))
        try:
            await client._is_connected.wait()
            await client.run(run)
            assert await get_error_code(client, "stop refusal") == "declined"
        finally:
            connection_task.cancel()
    assert (run.permission_requests, run.answer) == ([("run rm notes", "agent execute")], "Deleted.")
    assert "refusal" in caplog.text and "Half of an answer" not in caplog.text


def test_extended_error_code_is_sent_as_failed_for_earlier_devices():
    assert msgspec.to_builtins(EndPayload.from_error(BrainError("declined", "")))["fault"] == "failed"


@pytest.mark.parametrize("has_capabilities", [False, True])
async def test_optional_methods_are_used_only_if_advertised(tmp_path, has_capabilities):
    async with open_agent(tmp_path, ALL_CAPABILITIES if has_capabilities else {}) as agent:
        await agent.run(run := RecordingRun("Write a report.", images=[b"jpeg"]))
        await agent.run(side_run := RecordingRun("How is it going?", is_side_question=True))
        await asyncio.gather(*agent._cleanup_tasks)
    assert run.answer == side_run.answer == "Hello."
    for method in "session/fork", "session/close", "session/delete":
        assert bool(read_received_messages(tmp_path, method)) == has_capabilities
    server = read_received_messages(tmp_path, "session/new")[0]["params"]["mcpServers"][0]
    assert (server.get("type") == "http") == has_capabilities
    prompt, side_prompt = (
        request["params"]["prompt"] for request in read_received_messages(tmp_path, "session/prompt")
    )
    assert (prompt[-1]["type"] == "image") == has_capabilities
    assert ("Write a report." in side_prompt[0]["text"]) != has_capabilities


async def test_agent_without_http_mcp_calls_device_tools_over_stdio(tmp_path):
    async with open_agent(tmp_path, {}) as agent:
        await agent.run(run := RecordingRun("use mcp"))
    assert (run.tool_calls, run.answer) == ([("order", '{"drink": "tea"}')], "Ordered.")


async def test_agent_with_other_protocol_version_is_rejected(tmp_path):
    with pytest.raises(ConnectionError, match="ACP version 9"):
        async with open_agent(tmp_path, version=9):
            pass


async def test_cancellation_answers_pending_permission_request_with_cancelled(tmp_path):
    async with open_agent(tmp_path) as agent:
        await cancel_at_permission_request(agent, "delete")
        await agent.run(RecordingRun())
    responses = [message["result"] for message in read_received_messages(tmp_path) if "result" in message]
    assert responses == [{"outcome": {"outcome": "cancelled"}}]
    assert len(read_received_messages(tmp_path, "session/cancel")) == 1


async def test_session_that_ignores_cancellation_gets_no_new_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(acp_agent, "CANCEL_TIMEOUT_S", 0.2)
    async with open_agent(tmp_path, {}) as agent:
        await cancel_at_permission_request(agent, "hang")
        await agent.run(run := RecordingRun())
    first, second = (request["params"] for request in read_received_messages(tmp_path, "session/prompt"))
    assert first["sessionId"] != second["sessionId"]
    assert "Be brief." in second["prompt"][0]["text"] and run.answer == "Hello."
