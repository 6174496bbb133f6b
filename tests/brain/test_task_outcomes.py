"""What the user is told about a task, and when its tools may run. Uses the task layer without models."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from task_harness import open_task_harness

from duplexrt import Config
from duplexrt.brain.ledger import Ledger
from duplexrt.config import Visitors
from duplexrt.duplex.protocols import Intent
from duplexrt.duplex.state_machine import ControlSignal
from duplexrt.events import TaskEnded, TaskStarted, TaskUpdated

ORDER = ("call", "place_order", {"drink": "tea"})
OTHER_ORDER = ("call", "place_order", {"drink": "milk"})
MOVE = ("call", "move_arm", {})
LOOKUP = ("call", "look_up", {"key": "internal"})
CLAIM = ("text", "All sorted. ")
END = ("end",)
ERROR = ("error", "failed", "HTTP 500: Rumpelstiltskin")
ORDERED = "This was carried out: place order, drink tea."


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    with closing(Ledger(tmp_path_factory.mktemp("ledger") / "ledger.sqlite")) as ledger:
        yield ledger


@pytest.fixture
def harness(ledger):
    """A harness with one running task."""
    with open_task_harness(ledger) as harness:
        harness.send_turn(Intent.START)
        harness.advance_clock(3)
        harness.played_clauses.clear()
        yield harness


def run_steps(harness, *steps):
    """Each step is a brain command, an Intent, or the name of an action. The speech it causes is played."""
    actions = {
        "allow": lambda: harness.tap_answer(harness.get_permission_requests()[-1]),
        "deny": lambda: harness.tap_answer(harness.get_permission_requests()[-1], False),
        "cancel": harness.tap_cancel,
        "return": harness.finish_tool,
        "raise": lambda: harness.finish_tool(ValueError("Rumpelstiltskin")),
        "timeout": lambda: harness.finish_tool(asyncio.TimeoutError()),
    }
    for step in steps:
        if isinstance(step, Intent):
            harness.send_turn(step)
        elif isinstance(step, tuple):
            harness.send_brain_commands(step)
        else:
            actions[step]()
        harness.advance_clock(4)


OUTCOMES = {
    "answer": ([ORDER, "allow", "return", CLAIM, END], "completed", "All sorted."),
    "empty answer": ([ORDER, "allow", "return", END], "completed", "Done."),
    "no call and no answer": (
        [END],
        "failed",
        "The server gave no answer, so that may not have been carried out.",
    ),
    "tool raises": ([ORDER, "allow", "raise", END], "failed", "This failed: place order, drink tea."),
    "false claim": ([LOOKUP, "raise", CLAIM, END], "failed", "This failed: look up."),
    "unknown tool": ([("call", "fly", {}), CLAIM, END], "failed", "This was not carried out: fly."),
    "timeout": ([LOOKUP, "timeout", END], "failed", "This did not finish, and may have partly run: look up."),
    "denied": ([ORDER, "deny", CLAIM, END], "cancelled", "This was not carried out: place order, drink tea."),
    "question after a failure": (
        [LOOKUP, "raise", CLAIM, ("text", "Which one do you mean?"), END],
        "failed",
        "This failed: look up. Which one do you mean?",
    ),
    "retry": ([LOOKUP, "raise", LOOKUP, "return", CLAIM, END], "completed", "All sorted."),
    "corrected": (
        [ORDER, Intent.MAIN, OTHER_ORDER, "allow", "return", CLAIM, END],
        "completed",
        "All sorted.",
    ),
    "error after the order": (
        [ORDER, "allow", "return", ERROR],
        "completed",
        f"{ORDERED} The server had an error.",
    ),
    "error after a lookup": (
        [LOOKUP, "return", ERROR],
        "partial",
        "This was carried out: look up. The server had an error.",
    ),
    "cancel after the order": ([ORDER, "allow", "return", "cancel"], "completed", ORDERED),
    "cancel during the order": ([ORDER, "allow", Intent.CANCEL, "return"], "completed", ORDERED),
    "cancel interrupts": (
        [MOVE, "allow", "cancel"],
        "cancelled",
        "This did not finish, and may have partly run: move arm.",
    ),
    "one of two": (
        [ORDER, "allow", "return", OTHER_ORDER, "deny", CLAIM, END],
        "partial",
        f"{ORDERED} This was not carried out: place order, drink milk.",
    ),
    "agent declines": ([("error", "declined", "")], "failed", "The server declined that request."),
    "agent is silent": (
        [("permission", "run make"), "allow", END],
        "partial",
        "This was started, and I don't know how it ended: run make.",
    ),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_status_summary_and_speech_follow_tool_outcomes(harness, caplog, name):
    steps, expected_status, expected_summary = OUTCOMES[name]
    run_steps(harness, *steps)
    (ended,) = harness.get_events(TaskEnded)
    assert (ended.status, ended.summary) == (expected_status, expected_summary)
    assert harness.spoken_text.endswith(expected_summary)
    for claim in "All sorted.", "Done.":
        assert (claim in harness.spoken_text + ended.text) == (claim in expected_summary)
    assert "stopped" not in harness.spoken_text
    assert "Rumpelstiltskin" not in caplog.text


NOT_ORDERED = "This was not carried out: place order, drink tea."
EARLY_CLAIM = ("text", "Your order is placed.\n")


@pytest.mark.parametrize(
    ("steps", "expected_report"),
    [
        ([ORDER, "cancel"], NOT_ORDERED),
        ([ORDER, Intent.CANCEL], NOT_ORDERED),
        ([ORDER, "deny", END], NOT_ORDERED),
        ([ORDER, "deny", "cancel"], NOT_ORDERED),
        ([ORDER, "allow", "raise", CLAIM, END], "This failed: place order, drink tea."),
        ([ERROR], "The server had an error. Please don't rely on what I just said."),
    ],
)
def test_claim_spoken_before_call_is_followed_by_real_outcome(harness, steps, expected_report):
    run_steps(harness, EARLY_CLAIM, *steps)
    assert harness.spoken_text.startswith("Your order is placed.")
    assert harness.spoken_text.endswith(expected_report)
    assert harness.get_events(TaskEnded)[0].summary == expected_report


def test_claimed_call_that_correction_rejects_before_its_prompt_is_reported(harness):
    run_steps(harness, EARLY_CLAIM)
    harness.send_brain_commands(ORDER)
    run_steps(harness, Intent.MAIN, ("text", "Noted. "), END)
    assert not harness.get_permission_requests()
    assert harness.spoken_text.endswith(NOT_ORDERED)


def test_withdrawn_request_has_no_retraction(ledger):
    with open_task_harness(ledger) as harness:
        harness.send_turn(Intent.START)
        harness.send_brain_commands(EARLY_CLAIM, ORDER)
        harness.advance_clock(0.5)
        assert harness.spoken_text == "Your order is placed."
        harness.dispatcher.on_reply_discarded()
        (ended,) = harness.get_events(TaskEnded)
        assert (ended.status, ended.summary) == ("cancelled", "")


def test_interrupt_keeps_unplayed_report_that_contradicts_spoken_claim(harness):
    run_steps(harness, EARLY_CLAIM, ORDER, "deny")
    harness.send_brain_commands(END)
    harness.send_signal(ControlSignal.INTERRUPT)
    harness.advance_clock(4)
    assert harness.spoken_text.endswith(NOT_ORDERED)


def test_tool_exception_reaches_brain_and_debug_log(harness, caplog):
    caplog.set_level("DEBUG", "duplexrt")
    run_steps(harness, LOOKUP, "raise")
    assert "Rumpelstiltskin" in harness.brain.tool_results[0]
    assert "Rumpelstiltskin" in caplog.text
    assert "`look_up` failed: ValueError" in caplog.records[0].message


def test_side_answer_about_failed_task_ends_with_report(harness):
    run_steps(harness, LOOKUP, "raise", END, Intent.FORK, ("text", "It went well."), END)
    assert harness.spoken_text.endswith("It went well. This failed: look up.")


def test_filtered_answer_is_not_spoken_as_result(harness):
    harness.send_brain_commands(("text", "The code is. "), ("error", "filtered", ""))
    harness.advance_clock(4)
    assert harness.spoken_text == "The server's content filter stopped the answer."


def test_repeated_tap_does_not_allow_identical_next_request(harness):
    run_steps(harness, ORDER, "allow", "return", ORDER)
    first_request, second_request = harness.get_permission_requests()
    harness.tap_answer(first_request)
    assert len(harness.executions) == 1
    assert second_request.text == "place order, drink tea (request 2)"
    harness.tap_answer(second_request)
    assert len(harness.executions) == 2


def test_session_grant_covers_only_its_tool_until_revoked(harness):
    run_steps(harness, ORDER, Intent.ALLOW_SESSION, "return", OTHER_ORDER, "return", MOVE)
    assert [execution.tool_name for execution in harness.executions] == ["place_order"] * 2
    run_steps(harness, Intent.DENY, ORDER)
    assert len(harness.executions) == 2


def test_session_grant_for_agent_covers_only_its_tool_or_action(harness):
    run_steps(harness, ("permission", "run ls", "execute"), Intent.ALLOW_SESSION)
    run_steps(harness, ("permission", "run pwd", "execute"), ("permission", "edit a"), Intent.ALLOW_SESSION)
    run_steps(harness, ("permission", "edit a"), ("permission", "edit b"))
    assert harness.brain.tool_results == [True] * 4


def test_interrupt_drops_rest_of_streaming_answer(harness):
    harness.send_brain_commands(("text", "First. Second. Third. Fourth. "))
    while not harness.played_clauses:
        harness.advance_clock(0.25)
    harness.send_signal(ControlSignal.INTERRUPT)
    run_steps(harness, ("text", "Fifth."), END)
    assert harness.spoken_text == "First."
    assert not harness.dispatcher.is_busy


def test_interrupted_prompt_is_not_repeated_and_times_out(harness):
    harness.send_brain_commands(ORDER)
    while not harness.played_clauses:
        harness.advance_clock(0.25)
    harness.send_signal(ControlSignal.INTERRUPT)
    harness.advance_clock(17)
    assert harness.played_clauses[1:] == ["I'll take that as a no."]
    assert not harness.executions


def test_unattended_task_finishes_without_speech_or_consent(harness):
    run_steps(harness, ORDER, "allow")
    harness.played_clauses.clear()
    harness.advance_clock(60)
    assert not harness.dispatcher.is_idle_reset_deferred
    harness.send_signal(ControlSignal.RESET)
    run_steps(harness, Intent.CHAT, "return", OTHER_ORDER, ERROR)
    (ended,) = harness.get_events(TaskEnded)
    assert (ended.status, ended.summary, harness.spoken_text) == ("partial", "", "")
    assert (len(harness.executions), len(harness.get_permission_requests())) == (1, 1)
    assert not harness.dispatcher.is_busy


@pytest.mark.parametrize(("forget_after_s", "is_spoken"), [(60, False), (100, True), (0, True)])
def test_late_result_is_spoken_only_within_reset_time(ledger, forget_after_s, is_spoken):
    with open_task_harness(ledger, Config(visitors=Visitors(forget_after_s=forget_after_s))) as harness:
        harness.send_turn(Intent.START)
        harness.advance_clock(40)
        run_steps(harness, ("text", "Still working. "))  # the assistant's own speech is not visitor activity
        harness.advance_clock(30)
        run_steps(harness, CLAIM, END)
    assert ("All sorted." in harness.spoken_text) == is_spoken
    assert "All sorted." in harness.get_events(TaskEnded)[0].text


def test_stop_command_cancels_detached_task(harness):
    run_steps(harness, MOVE, "allow")
    harness.advance_clock(60)
    assert harness.running_executions
    harness.dispatcher.cancel_tool_calls()
    harness.run_pending_callbacks()
    assert not harness.running_executions
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["cancelled"]


class UserModel:
    """Drives one task with arbitrary operations, and records independently what was consented to and what ran."""

    def __init__(self, harness):
        self.harness = harness
        self.consented_requests = set()
        self.session_tool_names = set()
        self.outcomes = []  # of the executions that the test finished: True if the tool returned
        self.call_count = 0
        self.has_correction = False

    @property
    def has_ended(self):
        return bool(self.harness.get_events(TaskEnded))

    def apply_operation(self, operation):
        harness, (name, value) = self.harness, operation
        requests = harness.get_permission_requests()
        if name == "call":
            self.call_count += 1
            harness.send_brain_commands(("call", value, {"serial": self.call_count}))
            harness.advance_clock(0.25)
        elif name == "brain":
            harness.send_brain_commands(*value)
        elif name == "tool" and harness.running_executions:
            self.outcomes.append(value is None)
            harness.finish_tool(value and value())
        elif name == "tap" and requests:
            request = requests[max(-len(requests), value[0])]
            if value[1]:
                self.consented_requests.add(request.text)
            harness.tap_answer(request, value[1])
        elif name == "turn" and not (value is Intent.MAIN and self.has_ended):
            self._send_turn(value, requests)
        elif name == "prompted turn":
            self.apply_operation(("wait", 3))
            self.apply_operation(("turn", value))
            self.apply_operation(("wait", 1.5))
        elif name == "cancel":
            harness.tap_cancel()
        elif name == "interrupt":
            harness.send_signal(ControlSignal.INTERRUPT)
        elif name == "stop":
            harness.dispatcher.cancel_tool_calls()
            harness.run_pending_callbacks()
        elif name == "wait":
            harness.advance_clock(value)

    def _send_turn(self, intent, requests):
        self.has_correction |= intent is Intent.MAIN
        if intent in (Intent.ALLOW_ONCE, Intent.ALLOW_SESSION) and requests:
            request_text = requests[-1].text
            if f"{request_text}. Is that what you want?" in self.harness.spoken_text:
                self.consented_requests.add(request_text)
                if intent is Intent.ALLOW_SESSION:
                    self.session_tool_names.add(request_text.split(",")[0])
        self.harness.send_turn(intent)

    def check_consent(self):
        runs = Counter(
            (execution.tool_name.replace("_", " "), execution.arguments["serial"])
            for execution in self.harness.executions
        )
        for (tool_name, serial), run_count in runs.items():
            assert run_count == 1
            has_consent = f"{tool_name}, serial {serial}" in self.consented_requests
            assert has_consent or tool_name in {"look up", *self.session_tool_names}

    def check_status(self):
        harness = self.harness
        (ended,) = harness.get_events(TaskEnded)
        assert not harness.running_executions
        updates = Counter(update.kind for update in harness.get_events(TaskUpdated))
        assert updates["permission"] == updates["granted"] + updates["denied"]
        assert (ended.status in ("completed", "partial")) == any(self.outcomes) or not (
            harness.executions or updates["permission"]
        )
        unsuccessful_count = updates["denied"] + len(harness.executions) - sum(self.outcomes)
        if unsuccessful_count and not self.has_correction:
            assert ended.status != "completed"
            assert "All sorted." not in harness.spoken_text + ended.summary
        if "Done." in harness.spoken_text:
            assert ended.status == "completed"
            assert any(self.outcomes)
        if "I've stopped that." in harness.spoken_text:
            assert not any(self.outcomes)


# Repeated entries are weights, which make long runs with several executed calls likely.
OPERATIONS = [
    *[("call", tool_name) for tool_name in ("place_order", "move_arm", "look_up")] * 3,
    *[("brain", commands) for commands in ([CLAIM, END], [END], [ERROR], [("text", "Working on it. ")])],
    *[("tool", error_type) for error_type in (None, None, None, None, ValueError, asyncio.TimeoutError)],
    *[("tap", (index, is_granted)) for index, is_granted in [(-1, True)] * 5 + [(-2, True), (-1, False)]],
    *[("turn", intent) for intent in Intent if intent not in (Intent.START, Intent.FORK, Intent.FACT)],
    *[
        ("prompted turn", intent)
        for intent in (Intent.ALLOW_ONCE, Intent.ALLOW_SESSION, Intent.ALLOW_SESSION)
    ],
    *[("wait", duration_s) for duration_s in (0.5, 3, 3, 3, 16)],
    *[(name, None) for name in ("cancel", "interrupt", "stop")],
]


@settings(max_examples=200)
@given(operations=st.lists(st.sampled_from(OPERATIONS), min_size=12, max_size=30))
def test_any_operation_order_respects_consent_and_reports_what_ran(ledger, operations):
    with open_task_harness(ledger, Config(visitors=Visitors(forget_after_s=0))) as harness:
        harness.send_turn(Intent.START)
        harness.advance_clock(1)
        user = UserModel(harness)
        for operation in operations:
            if len(harness.get_events(TaskStarted)) > 1:  # a correction after the run's end starts a new task
                return
            user.apply_operation(operation)
            user.check_consent()
        if len(harness.get_events(TaskStarted)) > 1:
            return
        harness.send_brain_commands(CLAIM, END)
        for _ in range(user.call_count + 1):
            for operation in ("wait", 1.5), ("tap", (-1, False)), ("tool", None):
                user.apply_operation(operation)
        harness.advance_clock(4)
        user.check_consent()
        user.check_status()
