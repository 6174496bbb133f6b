"""Tool schemas, threads, and the text that describes a call."""

import asyncio
import itertools
import sys
import threading

import pytest

from duplexrt.brain import tools
from duplexrt.brain.action_text import format_call, verbalize_call, verbalize_symbols
from duplexrt.brain.tools import TypedTool
from duplexrt.text.clause_splitter import split_clauses


def test_tool_without_annotations_is_rejected():
    def untyped(value):
        return value

    with pytest.raises(TypeError, match="`untyped` needs"):
        TypedTool(untyped)


async def test_hung_tools_block_neither_other_tools_nor_name_lookups_nor_exit(monkeypatch):
    monkeypatch.setattr(tools, "MAX_HUNG_THREADS", 40)  # more than asyncio's default pool ever has
    release_event = threading.Event()

    def hang_forever() -> None:
        release_event.wait()

    def is_daemon_thread() -> bool:
        return threading.current_thread().daemon

    hung_tool = TypedTool(hang_forever, deadline_s=0.001)
    try:
        for _ in range(tools.MAX_HUNG_THREADS):
            with pytest.raises(asyncio.TimeoutError):
                await hung_tool.run({})
        assert await TypedTool(is_daemon_thread).run({}) == "true"
        assert await asyncio.wait_for(asyncio.get_running_loop().getaddrinfo("127.0.0.1", None), 60)
        with pytest.raises(RuntimeError, match="40 earlier calls"):
            await hung_tool.run({})
    finally:
        release_event.set()


async def test_tool_whose_body_never_runs_is_not_successful():
    async def place_order() -> None:
        pass

    def call_without_await() -> object:
        return place_order()

    def yield_progress() -> object:
        yield "Ordered."

    for function in call_without_await, yield_progress:
        with pytest.raises(TypeError, match="not run"):
            await TypedTool(function).run({})


async def test_tool_that_exits_raises_ordinary_error():
    def exit_process() -> None:
        sys.exit(3)

    with pytest.raises(RuntimeError, match="SystemExit"):
        await TypedTool(exit_process).run({})


@pytest.mark.parametrize(
    ("command", "expected_speech"),
    [
        ("rm -rf .", "rm space dash rf space dot"),
        ("rm -rf ..", "rm space dash rf space dot dot"),
        ("rm -Rf / tmp", "rm space dash capital R f space slash space tmp"),
        ("don't pay -2.50 at 7:30", "don't pay space minus 2.50 at 7:30"),
        ("a\u202eb", "a right-to-left override b"),
    ],
)
def test_verbalize_symbols_names_each_symbol(command, expected_speech):
    assert verbalize_symbols(command) == expected_speech


def test_different_commands_have_different_speech():
    commands = [
        "rm" + "".join(characters) + "x" for characters in itertools.product("a .-_/*'\\?,;\n", repeat=3)
    ]
    spoken_commands = {tuple(split_clauses(f"{verbalize_symbols(command)}.")) for command in commands}
    assert len(spoken_commands) == len(commands)


def test_call_text_keeps_values_unchanged():
    arguments = {"file_name": "my_file", "note": "a, force True", "items": [{"size": 2}], "tag": ""}
    assert format_call("send_file", arguments) == (
        "send file, file name my_file, note 'a, force True', items ((size 2)), tag ''"
    )
    assert verbalize_call("send_file", arguments) == (
        "send file, file name my underscore file, note a comma space force True, items ((size 2)), tag empty"
    )
