"""OpenAiChatClient against a scripted endpoint that reproduces the behavior of real servers."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate

import httpx2
import pytest
from helpers.fake_openai import (
    make_delta_chunk,
    make_text_response,
    make_tool_call_response,
    serve_fake_openai,
)
from helpers.recording_run import RecordingRun

from duplexrt.brain import service
from duplexrt.brain.clients.chat_transport import get_retry_after_s
from duplexrt.brain.clients.openai_chat import OpenAiChatClient
from duplexrt.brain.protocol import BrainError
from duplexrt.config import BrainSettings
from duplexrt.errors import ConfigError

TEA, COFFEE = '{"drink":"tea"}', '{"drink":"coffee"}'
ANSWER = make_text_response("It is ordered.")
LLAMA_CPP_OVERFLOW = (400, [b'{"error": {"type": "exceed_context_size_error"}}'])


@pytest.fixture(scope="module")
def shared_server():
    with serve_fake_openai() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.requests.clear()
    shared_server.model_ids = ["llama3"]
    return shared_server


@asynccontextmanager
async def open_client(server, **settings):
    client = OpenAiChatClient(server.url, "secret-key", BrainSettings(**settings))
    connection_task = asyncio.ensure_future(client.maintain_connection(print))
    try:
        yield client
    finally:
        connection_task.cancel()
        with suppress(asyncio.CancelledError):
            await connection_task


def set_responses(server, *responses):
    remaining_responses = iter(responses)
    server.script = lambda _: next(remaining_responses)


async def run_with_responses(server, *responses, **settings):
    set_responses(server, *responses)
    async with open_client(server, **settings) as client:
        await client.run(run := RecordingRun())
    return run


def make_call_delta(name=None, arguments=None, **fields):
    return fields | {"function": {"name": name, "arguments": arguments}}


def make_call_stream(*deltas):
    return [*(make_delta_chunk(tool_calls=[delta]) for delta in deltas), make_delta_chunk("stop")]


def get_last_assistant_message(server):
    return [message for message in server.requests[-1]["messages"] if message["role"] == "assistant"][-1]


async def test_reasoning_block_is_not_emitted(server):
    run = await run_with_responses(
        server, make_text_response("<think>The user is rude.</think>It is ordered.")
    )
    assert run.answer == "It is ordered."
    assert len(run.text_chunks) > 1


@pytest.mark.parametrize(
    "model_id", ["Qwen3-8B", "DeepSeek-R1-Distill-Llama-8B", "kiosk", "llama.cpp/model.gguf"]
)
async def test_reasoning_without_opening_tag_is_not_emitted(server, model_id):
    run = await run_with_responses(
        server, make_text_response("The user is rude.</think>Hello."), model=model_id
    )
    assert run.answer == "Hello."


async def test_client_learns_whether_output_starts_in_reasoning(server):
    runs = [RecordingRun() for _ in range(4)]
    set_responses(server, ANSWER, ANSWER, *[make_text_response("Plan it.</think>Hello.")] * 2)
    async with open_client(server, model="Qwen3-8B") as client:
        for run in runs:
            await client.run(run)
    assert runs[0].text_chunks == ["It is ordered."]
    assert len(runs[1].text_chunks) > 1
    assert runs[3].answer == "Hello."


async def test_textual_tool_call_is_executed_and_not_emitted(server):
    text = f'<tool_call>{{"name": "order", "arguments": {TEA}}}</tool_call>'
    run = await run_with_responses(server, make_text_response(text), ANSWER)
    assert (run.tool_calls, run.answer) == ([("order", TEA)], "It is ordered.")


TWO_CALL_STREAMS = {
    "shared index": [
        make_call_delta("order", TEA, index=0, id="a"),
        make_call_delta("order", COFFEE, index=0, id="b"),
    ],
    "no index": [make_call_delta("order", TEA, id="a"), make_call_delta("order", COFFEE, id="b")],
    "no index or ID": [make_call_delta("order", TEA, id=""), make_call_delta("order", COFFEE, id="")],
    "shared ID": [make_call_delta("order", TEA, id="0"), make_call_delta("order", COFFEE, id="0")],
    "fragments without index": [
        make_call_delta("order", TEA[:5], id="a"),
        make_call_delta(None, TEA[5:]),
        make_call_delta("order", "", id="b"),
        make_call_delta(None, COFFEE),
    ],
    "interleaved, with repeated names": [
        make_call_delta("order", TEA[:5], index=0, id="a"),
        make_call_delta("order", COFFEE[:5], index=1, id="b"),
        make_call_delta("order", TEA[5:], index=0, id="a"),
        make_call_delta("order", COFFEE[5:], index=1, id="b"),
    ],
    "repeated complete call": [
        make_call_delta("order", TEA, index=0, id="a"),
        make_call_delta("order", TEA, index=0, id="a"),
        make_call_delta("order", COFFEE, index=1, id="b"),
    ],
    "object arguments": [
        make_call_delta("order", json.loads(TEA), index=0, id="a"),
        make_call_delta("order", json.loads(COFFEE), index=1, id="b"),
    ],
}


@pytest.mark.parametrize("name", TWO_CALL_STREAMS)
async def test_tool_calls_are_separated_and_have_unique_ids(server, name):
    run = await run_with_responses(server, make_call_stream(*TWO_CALL_STREAMS[name]), ANSWER)
    assert run.tool_calls == [("order", TEA), ("order", COFFEE)]
    call_ids = [call["id"] for call in get_last_assistant_message(server)["tool_calls"]]
    assert [message["tool_call_id"] for message in server.requests[-1]["messages"][-2:]] == call_ids
    assert len(set(call_ids) - {""}) == 2


@pytest.mark.parametrize("arguments", ['{"drink": "te', "[1]", ""])
async def test_malformed_arguments_reach_the_device_but_not_the_history(server, arguments):
    run = await run_with_responses(
        server, make_call_stream(make_call_delta("order", arguments, id="a")), ANSWER
    )
    assert run.tool_calls == [("order", arguments)]
    assert get_last_assistant_message(server)["tool_calls"][0]["function"]["arguments"] == "{}"


async def test_provider_fields_are_sent_back(server):
    signature = {"google": {"thought_signature": "c2ln"}}
    reasoning = [
        make_delta_chunk(reasoning_content=text, reasoning_details=[{"text": text}])
        for text in ("Use ", "order.")
    ]
    calls = make_call_stream(make_call_delta("order", TEA, id="a"), {"extra_content": signature})
    run = await run_with_responses(server, reasoning + calls, ANSWER)
    message = get_last_assistant_message(server)
    assert [call["extra_content"] for call in message["tool_calls"]] == [signature]
    assert message["reasoning_content"] == "Use order."
    assert message["reasoning_details"] == [{"text": "Use "}, {"text": "order."}]
    assert run.answer == "It is ordered."


async def test_non_streamed_responses_are_accepted(server):
    def make_response(**message):
        body = json.dumps({"choices": [{"message": message}]}, indent=2).encode()
        return 200, [b"\n", body[:9], body[9:]], {"Content-Type": "application/json"}

    calls = [make_call_delta("order", TEA, id="a"), make_call_delta("pay", "{}", id="b")]
    run = await run_with_responses(server, make_response(tool_calls=calls), make_response(content="Paid."))
    assert (run.tool_calls, run.answer) == ([("order", TEA), ("pay", "{}")], "Paid.")


async def test_event_stream_with_comments_multiline_data_and_carriage_returns_is_parsed(server):
    stream = ': ping\r\n\r\ndata: {"choices":\rdata: [{"delta": {"content": "Caf\u00e9\u2028ok"}}]}\r\rdata: [DONE]'
    run = await run_with_responses(server, [bytes([byte]) for byte in stream.encode()])
    assert run.answer == "Caf\u00e9\u2028ok"


@pytest.mark.parametrize(
    "chunk",
    [
        make_delta_chunk(content=""),
        make_delta_chunk(tool_calls=[{"index": 0}]),
        {"choices": []},
        b": ping\n\n",
    ],
)
async def test_chunks_without_content_do_not_extend_timeout(server, chunk):
    def send_slowly():
        for _ in range(500):  # for much longer than the timeout
            yield chunk
            time.sleep(0.01)
        yield from ANSWER

    with pytest.raises(BrainError) as raised:
        await run_with_responses(server, send_slowly(), timeout_s=0.2)
    assert raised.value.error_code == "timeout"


@pytest.mark.parametrize(
    ("response", "error_code"),
    [
        ([make_delta_chunk(content="First, take"), make_delta_chunk("content_filter")], "filtered"),
        ((400, [b'{"error": {"code": "content_filter"}}']), "filtered"),
        ([make_delta_chunk(refusal="I cannot."), make_delta_chunk("stop")], "declined"),
        ([make_delta_chunk(content="First, take"), make_delta_chunk("length")], "too_long"),
        ([make_delta_chunk(content="First, take"), make_delta_chunk("abort")], "failed"),
        ([make_delta_chunk(content="First, take"), {"error": "context size exceeded"}], "too_long"),
        (LLAMA_CPP_OVERFLOW, "too_long"),
        (make_text_response("I ordered it. <tool_call><function=order></tool_call>"), "garbled"),
        (make_text_response("<think>Never closed"), "garbled"),
        ((429, [], {"Retry-After": "3600"}), "busy"),
    ],
)
async def test_incomplete_answer_raises_matching_error_without_retry(server, response, error_code):
    with pytest.raises(BrainError) as raised:
        await run_with_responses(server, response)
    assert (raised.value.error_code, len(server.requests)) == (error_code, 1)


@pytest.mark.parametrize(
    "response",
    [
        (500, [b"cannot parse 'Jo Smith' with secret-key"]),
        [{"error": {"message": "cannot parse 'Jo Smith' with secret-key"}}],
        [make_delta_chunk(refusal="Not for Jo Smith."), make_delta_chunk("stop")],
    ],
)
async def test_server_text_is_in_error_detail_but_not_in_default_log(server, response, caplog):
    caplog.set_level("INFO")
    with pytest.raises(BrainError) as raised:
        await run_with_responses(server, response)
    raised.value.log_failure()
    assert "a task failed" in caplog.text and "Jo Smith" not in caplog.text
    assert "Jo Smith" in raised.value.detail and "secret-key" not in raised.value.detail


async def test_retry_waits_for_retry_after(server):
    start_s = time.monotonic()
    run = await run_with_responses(server, (429, [], {"Retry-After": "1"}), ANSWER)
    assert time.monotonic() - start_s >= 1
    assert run.answer == "It is ordered."


@pytest.mark.parametrize(
    ("status", "header", "expected_s"),
    [
        (429, "7", 7),
        (503, "7", 7),
        (429, formatdate(1030, usegmt=True), 30),
        (429, "nan", 0),
        (429, "soon", 0),
        (503, "", None),
        (500, "7", None),
    ],
)
def test_retry_after_accepts_seconds_and_dates(status, header, expected_s, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert get_retry_after_s(httpx2.Response(status, headers={"Retry-After": header})) == expected_s


async def test_model_selection_skips_models_that_cannot_chat(server):
    server.model_ids = ["nomic-embed-text:latest", "vectors", "llama3"]
    await run_with_responses(server, (400, [b'{"error": "\\"vectors\\" does not support chat"}']), ANSWER)
    assert [request["model"] for request in server.requests] == ["vectors", "llama3"]


async def test_context_overflow_drops_oldest_exchanges(server):
    server.script = lambda body: LLAMA_CPP_OVERFLOW if len(body["messages"]) > 4 else ANSWER
    async with open_client(server) as client:
        for index in range(4):
            await client.run(run := RecordingRun(f"Request {index}."))
            assert run.answer == "It is ordered."
    contents = [message["content"] for message in server.requests[-1]["messages"]]
    assert contents == ["Be brief.", "Request 2.", "It is ordered.", "Request 3."]


async def test_context_overflow_truncates_tool_result_and_does_not_repeat_call(server):
    def respond_to_request(body):
        if body["messages"][-1]["role"] == "user":
            return make_tool_call_response("order")
        is_too_long = len(body["messages"][-1]["content"]) > 1000
        return (400, [b"This model's maximum context length is 512 tokens."]) if is_too_long else ANSWER

    server.script = respond_to_request
    async with open_client(server) as client:
        await client.run(run := RecordingRun(tool_result="Ordered. " * 400))
    assert (len(run.tool_calls), run.answer) == (1, "It is ordered.")
    assert server.requests[-1]["messages"][-1]["content"].endswith("[truncated]")


async def test_loopback_endpoint_bypasses_proxy_from_environment(server, monkeypatch):
    with serve_fake_openai() as proxy:
        proxy.script = lambda _: ANSWER
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        await run_with_responses(server, ANSWER)
    assert (len(proxy.requests), len(server.requests)) == (0, 1)


@pytest.mark.parametrize("scheme", ["http", "ws"])
def test_key_over_plaintext_to_remote_host_needs_opt_in(server, scheme, monkeypatch):
    def create_client(url_scheme, **settings):
        return service.create_brain_client(
            BrainSettings(url=server.url.replace("http", url_scheme), **settings)
        )

    assert create_client(scheme)
    monkeypatch.setattr(service, "is_loopback", lambda _: False)  # the test's own server counts as remote
    with pytest.raises(ConfigError, match=r"brain\.allow_plaintext_key"):
        create_client(scheme)
    assert create_client(scheme, allow_plaintext_key=True)
    assert create_client(f"{scheme}s")
    assert create_client("http", key_variable="DUPLEXRT_TEST_UNSET_KEY")
