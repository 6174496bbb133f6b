"""Stop requests, corrections and confirmations of local tool calls, without audio."""

from contextlib import closing
from dataclasses import replace
from typing import Literal
from unittest.mock import Mock

import pytest
from brain.task_harness import open_task_harness

from duplexrt.brain.command_dialogue import CommandDialogue
from duplexrt.brain.command_run import CommandPlan
from duplexrt.brain.ledger import Ledger
from duplexrt.brain.tools import TypedTool
from duplexrt.commands.parser import MAX_CHARACTERS
from duplexrt.commands.phrasing import format_confirmation
from duplexrt.commands.schema import Command, CommandContext, ParsedTurn, ToolSpec
from duplexrt.dialogue.command_router import route_command
from duplexrt.duplex.protocols import Intent, TaskSnapshot
from duplexrt.duplex.signals import Turn
from duplexrt.events import TaskEnded
from train_commands import get_tool_specs

STUDIO_CONTEXT = CommandContext(get_tool_specs("studio"))


def route_text(parser, text, running_requests=()):
    return route_command(parser, Turn(text), TaskSnapshot(running_requests), STUDIO_CONTEXT)


@pytest.mark.parametrize("ending", [". Stop!", ", stop!", ". Wait.", ". Don't move!", ". Cancel that."])
def test_request_followed_by_stop_request_makes_no_call(parser, ending):
    assert route_text(parser, f"Move forward two metres{ending}") is None


@pytest.mark.parametrize("ending", [" and stop.", " wait", ". No.", ". Stop. Stop."])
def test_request_that_may_be_withdrawn_needs_confirmation(parser, ending):
    route = route_text(parser, f"Move forward two metres{ending}")
    assert route is None or not route.is_confident


def test_stop_command_can_call_tool_that_stops(parser):
    def stop_motors() -> None:
        """Stop the motors."""

    tool = TypedTool(stop_motors).spec
    route = route_command(parser, Turn("Please, stop the motors."), TaskSnapshot(), CommandContext((tool,)))
    assert route == ParsedTurn((Command(tool),))


@pytest.mark.parametrize(("text", "expected"), [("Be quiet.", None), ("Wait.", Intent.CANCEL)])
def test_quiet_request_does_not_cancel_running_task(parser, text, expected):
    assert route_text(parser, text, ("Go to the stage.",)) is expected


def test_correction_does_not_repeat_started_calls(parser):
    previous = parser.parse_turn("Move forward a metre and then back two metres.", STUDIO_CONTEXT)
    context = replace(STUDIO_CONTEXT, previous_commands=previous.commands, has_previous_started=True)
    parsed = parser.parse_turn("No, take a snapshot.", context)
    assert [command.tool.name for command in parsed.commands] == ["take_snapshot"]
    assert parser.parse_turn("Actually make it three metres and take a snapshot.", context).is_revision


def test_long_turn_is_not_tokenized_in_full(parser, monkeypatch):
    classify_speech_act = Mock(return_value={"statement": 1.0})
    monkeypatch.setattr("duplexrt.commands.parser.classify_speech_act", classify_speech_act)
    monkeypatch.setattr("duplexrt.commands.parser.tokenize_text", Mock(side_effect=AssertionError))
    assert route_text(parser, "9" * 10_000) is None
    assert len(classify_speech_act.call_args.args[1]) == MAX_CHARACTERS


@pytest.mark.parametrize(
    ("template", "expected_text"),
    [("Tea {extras}?", "Tea ?"), ("{litres:.1f} litres?", "Brew tea, is that right?")],
)
def test_template_with_omitted_argument_does_not_raise(template, expected_text):
    def brew_tea(extras: tuple[Literal["milk", "lemon"], ...] = (), litres: float | None = None) -> None: ...

    tool = TypedTool(brew_tea, confirmation_template=template).spec
    assert format_confirmation([Command(tool)]) == expected_text


@pytest.fixture
def harness(tmp_path):
    with closing(Ledger(tmp_path / "ledger.sqlite")) as ledger, open_task_harness(ledger) as harness:
        yield harness


@pytest.mark.parametrize("started_count", [0, 1])
def test_no_call_of_plan_starts_after_stop_command(harness, started_count):
    command = Command(ToolSpec("look_up", "", (), is_safe=True))
    harness.advance_clock(2)
    harness.dispatcher._manager.start_command_task("Look it up twice.", CommandPlan((command,) * 2), None)
    harness.run_pending_callbacks()
    harness.advance_clock(started_count)
    harness.dispatcher.cancel_tool_calls()
    if started_count:  # The call is not interruptible, so it succeeds.
        harness.finish_tool()
    harness.advance_clock(3)
    assert len(harness.executions) == started_count
    assert len(harness.get_events(TaskEnded)) == 1


def test_answer_to_question_keeps_confirmation_of_uncertain_call(harness):
    def drive(metres: float) -> None: ...

    tool = TypedTool(drive, safe=True)
    dialogue = CommandDialogue(harness.dispatcher._manager, has_brain=False)
    dialogue.incomplete_turn = ParsedTurn((Command(tool.spec),), is_confident=False)
    answer = ParsedTurn((Command(tool.spec, {"metres": 2}),), is_revision=True)
    reply = dialogue.plan_reply(answer, dialogue.take_snapshot([tool], True, None))
    assert reply.plan.is_confirmation_forced
