"""Connection limits, isolation from faulty clients, and authorization."""

import asyncio
import base64
import json
import os
import socket
import ssl
import subprocess
from contextlib import AsyncExitStack, suppress

import httpx
import psutil
import pytest
from helpers.websocket_status import get_handshake_status
from realtime_client import connect_client
from server_process import LONG_FACT, LONG_QUESTION, SHORT_QUESTION, ServerProcess, wait_until
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

TOKEN = "0123456789abcdef"
SILENCE_EVENT = json.dumps(
    {"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(960)).decode()}
)


async def get_close_code(connection, messages):
    with pytest.raises(ConnectionClosed) as error_info:
        for message in messages:
            await connection.send(message)
        while True:
            await asyncio.wait_for(connection.recv(), 30)
    return error_info.value.rcvd and error_info.value.rcvd.code


async def send_malformed_messages(server):
    async with connect(server.realtime_url) as connection:
        await connection.recv()
        for message in "{", "[]", "null", '{"type": 7}', b"\xff\x00", "[" * 100_000, '{"type": "\\ud800"}':
            await connection.send(message)
            assert json.loads(await connection.recv())["type"] == "error"
        connection.transport.write(b"\xff" * 64)
        assert await get_close_code(connection, []) == 1002
    async with connect(server.realtime_url) as connection:
        # The close frame is lost if the server closes while the client is still sending.
        assert await get_close_code(connection, ["x" * (1 << 21)]) in (1009, None)
    async with connect(server.realtime_url) as connection:
        assert await get_close_code(connection, [SILENCE_EVENT + " " * (1 << 19)] * 20) in (1008, None)
    async with connect(server.realtime_url.replace("v1/realtime", "conversation?rate=16000")) as connection:
        await connection.recv()
        for message in "{", '{"type": "text", "text": " "}', b"\0":
            await connection.send(message)
            assert json.loads(await connection.recv())["type"] == "error"


async def stop_reading_responses(server):
    tcp_socket = socket.socket()
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    tcp_socket.connect(("127.0.0.1", server.port))
    item = {
        "id": "big",
        "type": "message",
        "role": "user",
        "content": [{"type": "input_text", "text": "a" * 9999}],
    }
    async with connect(server.realtime_url, sock=tcp_socket, close_timeout=0) as connection:
        connection.transport.pause_reading()
        await connection.send(json.dumps({"type": "conversation.item.create", "item": item}))
        with pytest.raises(ConnectionClosed):
            for _ in range(3000):
                await connection.send(json.dumps({"type": "conversation.item.retrieve", "item_id": "big"}))
                await asyncio.sleep(0.001)


async def churn_connections(server, count):
    """Open and abort `count` connections. Every twentieth opens a conversation first."""
    for index in range(count):
        with suppress(InvalidStatus):  # Earlier connections may still hold every slot.
            connection = await connect(server.realtime_url)
            if index % 20 == 0:
                await connection.send(json.dumps({"type": "input_audio_buffer.clear"}))
                await connection.recv(), await connection.recv()
            connection.transport.abort()


async def test_faulty_clients_do_not_disturb_conversation_or_leak_resources(server, record_metric):
    async def measure_resources():
        await server.wait_until_idle()
        await asyncio.sleep(0.3)
        process = psutil.Process(server.process.pid)
        return process.memory_info().rss / 1e6, process.num_fds()

    await churn_connections(server, 200)
    before = await measure_resources()
    async with connect_client(server) as client:
        await client.send_text(LONG_QUESTION)
        await send_malformed_messages(server)
        await stop_reading_responses(server)
        await churn_connections(server, 1000)
        done = await client.wait_for_event("response.done")
    assert (done.response.status, done.response.output[0].content[0].transcript) == ("completed", LONG_FACT)
    after = await measure_resources()
    record_metric(f"server RSS before and after 1,000 connections: {before[0]:.0f} and {after[0]:.0f} MB")
    assert after[0] < before[0] + 50
    assert after[1] <= before[1]


async def test_handshake_above_conversation_limit_returns_503(server):
    await server.wait_until_idle()
    async with AsyncExitStack() as exit_stack:
        for _ in range(4):
            await (await exit_stack.enter_async_context(connect(server.realtime_url))).recv()
        assert await get_handshake_status(server.realtime_url) == 503
        assert httpx.get(f"{server.url}/health").json() == {"healthy": True, "conversations": 4, "limit": 4}
    await server.wait_until_idle()
    assert await get_handshake_status(server.realtime_url) == 101


async def test_server_with_token_and_tls_checks_token_and_origin(bundle, tmp_path):
    pem_path = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kiosk -addext subjectAltName=IP:127.0.0.1"
    pem_path.write_bytes(
        subprocess.check_output([*command.split(), "-keyout", "-"], stderr=subprocess.DEVNULL)
    )
    tls_context = ssl.create_default_context(cafile=pem_path)
    config = '[serve]\norigins = ["https://Shop.example/"]\nlog_transcripts = true'
    with ServerProcess(
        tmp_path, config, "--certificate", pem_path, env=os.environ | {"DUPLEXRT_SERVE_TOKEN": TOKEN}
    ) as server:
        with httpx.Client(base_url=server.url, verify=tls_context) as http:
            paths = "/", "/health", "/metrics", f"/metrics?token={TOKEN}"
            assert [http.get(path).status_code for path in paths] == [200, 200, 401, 200]
        assert await get_handshake_status(server.realtime_url, ssl=tls_context) == 401
        url = f"{server.realtime_url}?token={TOKEN}"
        origins = "https://shop.example", "https://other.example"
        assert [await get_handshake_status(url, ssl=tls_context, origin=origin) for origin in origins] == [
            101,
            403,
        ]
        async with connect(url, ssl=tls_context) as connection:
            await connection.send(
                json.dumps({"type": "response.create", "response": {"instructions": SHORT_QUESTION}})
            )
            await wait_until(lambda: SHORT_QUESTION in json.dumps(server.log_records))
    assert TOKEN not in json.dumps(server.log_records)
