"""Runs the Python snippets of the README and the docs as they are written, on the real models."""

import ast
import asyncio
import inspect
import re
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.harness import RATE_HZ, ConversationHarness, make_silence

import duplexrt
from duplexrt.audio.resample import resample_audio
from duplexrt.brain.tools import TypedTool

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"
SNIPPET_COUNTS = {
    "README.md": 1,
    "tools.md": 1,
    "api.md": 3,
    "brain.md": 1,
    "realtime.md": 1,
    "ros.md": 1,
    "visitors.md": 1,
}
TESTED_ELSEWHERE = {"adding-a-family.md"}

SNIPPETS = {
    path.name: snippets
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if (snippets := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL))
}


async def run_snippet(page, index=0, **names):
    code = compile(SNIPPETS[page][index], page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    names |= {"duplexrt": duplexrt, "events": duplexrt.events, "open_assistant": duplexrt.open_assistant}
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, names)
    else:
        await asyncio.to_thread(exec, code, names)  # It may call asyncio.run.
    return names


@pytest.fixture
def scripted_talk(bundle, synthesize_user, monkeypatch, tmp_path):
    """Replace the sound devices of `Assistant.talk` with one question, pushed in lock step."""

    @asynccontextmanager
    async def talk(assistant):
        async def ask_question():
            async with assistant.conversation() as conversation:
                opened.set_result(conversation)
                for samples in make_silence(4), synthesize_user(QUESTION), make_silence(4):
                    await conversation.process(samples)

        opened = asyncio.get_running_loop().create_future()
        task = asyncio.ensure_future(ask_question())
        yield await opened
        await task

    monkeypatch.setattr(duplexrt.Assistant, "talk", talk)
    monkeypatch.chdir(tmp_path)
    Path("kiosk.toml").write_text('facts = ["The capital of France is Paris."]')


def create_microphone(speech, rate_hz, is_done):
    async def generate_blocks():
        yield resample_audio(speech, RATE_HZ, rate_hz)
        for _ in range(5000):  # 50 s of audio, which is less than the input buffer holds.
            if is_done():
                return
            yield make_silence(0.01 * rate_hz / RATE_HZ)
            await asyncio.sleep(0.02)

    return generate_blocks


def test_every_snippet_has_a_test():
    assert {page: len(SNIPPETS[page]) for page in SNIPPETS.keys() - TESTED_ELSEWHERE} == SNIPPET_COUNTS


@pytest.mark.parametrize(("page", "expected"), [("README.md", "is Paris."), ("api.md", QUESTION)])
async def test_talk_snippet_prints_events(scripted_talk, capsys, page, expected):
    await run_snippet(page)
    assert expected in capsys.readouterr().out


async def test_exchange_snippet_plays_a_reply(bundle, synthesize_user):
    peaks = [0]
    microphone = create_microphone(synthesize_user(QUESTION), 48_000, lambda: max(peaks) > 0.05)
    await run_snippet("api.md", 1, microphone_blocks=microphone, play=lambda block: peaks.append(block.max()))
    assert max(peaks) > 0.05


async def test_listener_snippet_passes_on_the_turn(bundle, synthesize_user):
    turns = []
    microphone = create_microphone(synthesize_user(QUESTION), RATE_HZ, lambda: turns)
    await run_snippet(
        "api.md", 2, microphone_blocks=microphone, your_system=SimpleNamespace(answer=turns.append)
    )
    assert turns == [QUESTION]


async def test_device_tool_snippet_registers_stop_callback(assistant, synthesize_user):
    halts = []
    arm = SimpleNamespace(halt=lambda: halts.append(True))
    async with assistant.conversation() as conversation:
        await run_snippet("brain.md", assistant=assistant, conversation=conversation, arm=arm)
        harness = ConversationHarness(conversation, None)
        await harness.push_audio(synthesize_user("Stop."))
        await harness.wait_until(lambda: halts)
    assert halts == [True]


async def test_presence_snippet_resets_the_conversation(assistant):
    async with assistant.conversation() as conversation:
        conversation.send_text("Hello.")
        harness = ConversationHarness(conversation, None)
        await harness.run_until_idle()
        await run_snippet(
            "visitors.md", assistant=assistant, sensor=SimpleNamespace(sees_someone=lambda: False)
        )
        await harness.push_audio(make_silence(0.1))
    assert harness.get_events(duplexrt.events.Forgotten)


@pytest.mark.slow
async def test_realtime_snippet_constructs_both_clients():
    from openai import AsyncOpenAI
    from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService

    names = await run_snippet(
        "realtime.md", AsyncOpenAI=AsyncOpenAI, OpenAIRealtimeLLMService=OpenAIRealtimeLLMService
    )
    assert names["client"].base_url.path == "/v1/"
    assert "/v1/realtime" in names["service"].base_url


@pytest.mark.slow
async def test_ros_snippet_registers_action_and_publishes_events(assistant, scripted_talk, monkeypatch):
    from test_msgs.action import Fibonacci

    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    names = await run_snippet("ros.md", assistant=assistant, Spin=Fibonacci)
    assert "spin" in names["conversation"].tools
    assert isinstance(names["event"], duplexrt.events.Event)


async def test_tools_snippet_defines_a_tool_that_needs_no_brain():
    tools = []
    await run_snippet(
        "tools.md", assistant=SimpleNamespace(add_tool=lambda function: tools.append(TypedTool(function)))
    )
    assert [parameter.type for parameter in tools[0].spec.parameters] == ["choice", "integer"]
