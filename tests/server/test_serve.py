"""The /turn service, with the default listener and real clients."""

import asyncio
import base64
import json
import os
import signal

import numpy as np
import pytest
import websocket
from helpers.cli import run_cli_expect_error, start_cli
from helpers.harness import make_silence, open_assistant_sync, trim_silence
from helpers.websocket_status import get_handshake_status
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from duplexrt import Config
from duplexrt.server import turn_service
from duplexrt.server.app import serving
from duplexrt.utils.auth import SERVE_TOKEN_ENV_VAR

pytestmark = pytest.mark.slow

TOKEN = "0123456789abcdef"
SESSION_UUID = "6f1c0b1e8a3d4c52b7e94f0a2d5c8e31"


def encode_request(samples, session_id="one"):
    return json.dumps(
        {"type": "audio", "session_id": session_id, "audio": base64.b64encode(samples).decode()}
    )


async def request_state(connection, samples, session_id="one"):
    await connection.send(encode_request(samples, session_id))
    return json.loads(await connection.recv())["state"]


async def get_close_code(url, text):
    async with connect(url) as connection:
        with pytest.raises(ConnectionClosed) as error_info:
            await connection.send(text)
            await connection.recv()
    return error_info.value.rcvd and error_info.value.rcvd.code


@pytest.fixture(scope="module")
def silent_assistant(bundle):
    with open_assistant_sync(Config(), silent=True) as assistant:
        yield assistant


@pytest.fixture
async def url(silent_assistant, monkeypatch):
    monkeypatch.setattr(turn_service, "MAX_LAG_S", 60)  # Makes the states independent of CPU load.
    monkeypatch.setattr(turn_service, "RESUME_TIMEOUT_S", 600)
    monkeypatch.setattr(turn_service, "SWEEP_INTERVAL_S", 0.05)
    async with serving(silent_assistant, "127.0.0.1", 0) as port:
        yield f"ws://127.0.0.1:{port}/turn"


def test_turns_only_command_serves_upstream_client_library(bundle, synthesize_user):
    server = start_cli("serve", "--turns-only", "--port", 0)
    try:
        client = websocket.create_connection(server.stdout.readline().split()[-1])
        audio = np.concatenate(
            [make_silence(0.5), synthesize_user("What time do you close?"), make_silence(8)]
        )
        responses = []
        for start in range(0, len(audio), 2560):
            client.send(encode_request(audio[start:][:2560]))
            responses.append(json.loads(client.recv()))
    finally:
        server.send_signal(signal.SIGINT)
    client.close()
    assert (server.communicate(timeout=30)[1], server.returncode) == ("", 0)
    assert {(response["type"], response["session_id"]) for response in responses} == {("turn_state", "one")}
    states = [response["state"] for response in responses]
    assert "nonidle" in [state["state"] for state in states]
    assert [state["text"] for state in states if state["state"] == "speak"] == ["What time do you close?"]
    assert states[-2] == {"state": "idle", "asr_segment": "", "asr_buffer": ""}


async def test_session_is_isolated_and_resumes_after_reconnect(url, synthesize_user):
    speech, session_id = synthesize_user("Where is the nearest toilet?"), SESSION_UUID
    async with connect(url) as connection:
        assert (await request_state(connection, make_silence(0.1), session_id))["state"] == "blank"
        assert (await request_state(connection, speech[:12_345], session_id))["state"] == "nonidle"
        assert (await request_state(connection, make_silence(3), "two"))["state"] == "idle"
    async with connect(url) as connection:
        state = await request_state(
            connection, np.concatenate([speech[12_345:], make_silence(3)]), session_id
        )
    assert (state["state"], state["text"]) == ("speak", "Where is the nearest toilet?")


@pytest.mark.parametrize(
    ("session_id", "is_first_client_connected", "second_client_host", "resume_timeout_s"),
    [
        ("test-session-001", True, "127.0.0.1", 600),
        ("test-session-001", False, "127.0.0.1", 600),
        (SESSION_UUID, True, "127.0.0.1", 600),
        (SESSION_UUID, False, "127.0.0.2", 600),
        (SESSION_UUID, False, "127.0.0.1", 0),
    ],
)
async def test_second_client_with_same_session_id_receives_no_words(
    url,
    synthesize_user,
    monkeypatch,
    session_id,
    is_first_client_connected,
    second_client_host,
    resume_timeout_s,
):
    monkeypatch.setattr(turn_service, "RESUME_TIMEOUT_S", resume_timeout_s)
    async with connect(url) as first:
        await request_state(first, trim_silence(synthesize_user("My name is Anna.")), session_id)
        if not is_first_client_connected:
            await first.close()
        async with connect(url, local_addr=(second_client_host, 0)) as second:
            state = await request_state(second, make_silence(2.5), session_id)
        assert state == {"state": "idle", "asr_segment": "", "asr_buffer": ""}
        if is_first_client_connected:
            assert "Anna" in (await request_state(first, make_silence(2.5), session_id))["text"]


async def test_non_audio_message_is_ignored_and_invalid_message_closes_connection(url):
    async with connect(url) as connection:
        for ignored in {"type": "hello"}, {"type": "audio", "session_id": "one", "audio": "AAA"}:
            await connection.send(json.dumps(ignored))
        assert (await request_state(connection, np.full(2560, np.nan, np.float32)))["state"] == "idle"
    for text in "{", "[]", '{"type": "audio", "audio": ""}', encode_request(make_silence(0), "x" * 999):
        assert await get_close_code(url, text) == 1007
    # The close frame is lost if the server closes while the client is still sending.
    assert await get_close_code(url, encode_request(make_silence(13))) in (1009, None)


async def test_session_limit_rejects_new_session_until_idle_one_expires(url, monkeypatch):
    monkeypatch.setattr(turn_service, "MAX_SESSIONS", 1)
    async with connect(url) as connection:
        await request_state(connection, make_silence(0.1))
        assert await get_close_code(url, encode_request(make_silence(0.1), "two")) == 1013
        monkeypatch.setattr(turn_service, "SESSION_IDLE_TIMEOUT_S", 0)
        await asyncio.sleep(0.5)
        assert (await request_state(connection, make_silence(0.1), "two"))["state"] == "blank"


async def test_handshake_requires_loopback_origin_or_token(silent_assistant, url):
    origins = "http://localhost:3000", "https://example.com", "null"
    assert [await get_handshake_status(url, origin=origin) for origin in origins] == [101, 403, 403]
    assert await get_handshake_status(url.removesuffix("turn")) == 404
    async with serving(silent_assistant, "127.0.0.1", 0, TOKEN) as port:
        url = f"ws://127.0.0.1:{port}/turn"
        assert [
            await get_handshake_status(f"{url}{query}") for query in ("", "?token=x", f"?token={TOKEN}")
        ] == [
            401,
            401,
            101,
        ]
        assert await get_handshake_status(url, additional_headers={"Authorization": f"Bearer {TOKEN}"}) == 101


def test_non_loopback_host_requires_token():
    assert SERVE_TOKEN_ENV_VAR in run_cli_expect_error(
        "serve", "--host", "0.0.0.0", env=os.environ | {SERVE_TOKEN_ENV_VAR: ""}
    )
