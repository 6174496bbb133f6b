"""/health, when a fault in a shared model ends every conversation."""

import asyncio
import json
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from duplexrt import serving
from duplexrt.duplex.scheduler import MAX_CONSECUTIVE_FAILURES
from duplexrt.pipelines.cascade.responder import CascadeResponder

pytestmark = pytest.mark.slow


def fetch_health(port):
    try:
        response = urlopen(f"http://127.0.0.1:{port}/health")
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)["healthy"]


async def run_typed_turn(assistant):
    """Play a greeting and a canned reply, neither of which uses the LLM, and then request a generated reply."""
    async with assistant.conversation() as conversation:
        conversation.say("Hi.")
        await conversation.finish_turn()
        conversation.send_text("Stop.")
        await conversation.finish_turn()
        conversation.send_text("Hello.")
        await conversation.finish_turn()


async def test_health_is_503_after_consecutive_reply_failures_until_a_reply_succeeds(assistant, monkeypatch):
    def raise_engine_error(*_):
        raise RuntimeError("engine failure")
        yield

    async with serving(assistant, port=0) as port:
        with monkeypatch.context() as patch:
            patch.setattr(CascadeResponder, "generate_chat_reply", raise_engine_error)
            for _ in range(MAX_CONSECUTIVE_FAILURES):
                assert await asyncio.to_thread(fetch_health, port) == (200, True)
                with pytest.raises(RuntimeError, match="engine failure"):
                    await run_typed_turn(assistant)
        assert await asyncio.to_thread(fetch_health, port) == (503, False)
        await run_typed_turn(assistant)
        assert await asyncio.to_thread(fetch_health, port) == (200, True)
