"""Properties of the pure task state machine, over signals in any order."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from duplexrt.brain import task_state as machine
from duplexrt.brain.protocol import BrainError
from duplexrt.brain.task_state import CONSENT_TIMEOUT_SAMPLES, TaskState, apply_task_signal
from duplexrt.brain.tool_calls import CallState, ToolCall

FINISHED_STATES = [CallState.SUCCEEDED] * 3 + [CallState.FAILED, CallState.TIMED_OUT, CallState.INTERRUPTED]


def make_call(call_id, needs_consent=True):
    return ToolCall(call_id, "tool", call_id, call_id, needs_consent)


def generate_signal(random, state, call_ids, now_samples):
    """Return a signal that may be stale, repeated or out of order. Appends any new call to `call_ids`."""
    call_id = random.choice(call_ids[-2:] or [""])
    applied_count = len(state.corrections) - (bool(state.corrections) and random.random() < 0.3)
    weighted_signals = [
        (4, machine.CallRequested(make_call(str(len(call_ids)), random.random() < 0.7), applied_count)),
        (8, machine.FinalTurnTick(now_samples, call_id)),
        (6, machine.ConsentAnswered(call_id, random.random() < 0.8)),
        (6, machine.CallFinished(call_id, random.choice(FINISHED_STATES))),
        (3, machine.TextDelta("Text. ", applied_count)),
        (1, machine.CallAbandoned(call_id)),
        (1, machine.CorrectionAdded("correction")),
        (1, machine.RunEnded(random.choice([None, None, BrainError("failed", "")]), applied_count)),
        (0.5, machine.CancelRequested()),
    ]
    weights, signals = zip(*weighted_signals, strict=True)
    (signal,) = random.choices(signals, weights)
    if isinstance(signal, machine.CallRequested):
        call_ids.append(signal.call.id)
    return signal


@settings(max_examples=500)
@given(st.randoms(use_true_random=True))
def test_any_signal_order_resolves_each_call_once_and_ends_once(random):
    state, call_ids, resolutions, endings = TaskState(), [], Counter(), []
    prompted_ids, running_ids, outcomes = set(), set(), []
    for index in range(80):
        if index < 40:
            signal = generate_signal(random, state, call_ids, index * CONSENT_TIMEOUT_SAMPLES // 4)
        elif index == 40:
            signal = machine.CancelRequested()
        elif running_ids:
            signal = machine.CallFinished(min(running_ids), CallState.FAILED)
        else:
            break
        if isinstance(signal, machine.CallFinished) and signal.call_id in running_ids:
            running_ids.remove(signal.call_id)
            outcomes.append(signal.state)
        state, actions = apply_task_signal(state, signal)
        for action in actions:
            assert not endings or action == machine.ResolveCall(call_ids[-1], False)
            match action:
                case machine.RequestConsent(call):
                    assert isinstance(signal, machine.FinalTurnTick)
                    prompted_ids.add(call.id)
                case machine.ResolveCall(call_id, is_allowed):
                    resolutions[call_id] += 1
                    if is_allowed and state.find_call(call_id).needs_consent:
                        assert (signal, call_id in prompted_ids) == (
                            machine.ConsentAnswered(call_id, True),
                            True,
                        )
                    elif is_allowed:
                        assert isinstance(signal, machine.FinalTurnTick)
                    if is_allowed:
                        running_ids.add(call_id)
                case machine.AppendAnswer():
                    assert signal.applied_correction_count == len(state.corrections)
                    assert not any(
                        state.find_call(call_id).revision == state.revision for call_id in running_ids
                    )
                case machine.EndTask():
                    assert not running_ids
                    endings.append(action)
    (ending,) = endings
    assert resolutions == Counter(call_ids)
    if state.calls:
        assert (ending.status in ("completed", "partial")) == (CallState.SUCCEEDED in outcomes)
    if {CallState.TIMED_OUT, CallState.INTERRUPTED} & set(outcomes):
        assert ending.status != "completed"


def apply_signals(*signals):
    state, actions = TaskState(), []
    for signal in signals:
        state, actions = apply_task_signal(state, signal)
    return actions


def test_consent_timeout_starts_when_prompt_ends():
    signals = [
        machine.CallRequested(make_call("a")),
        machine.FinalTurnTick(0),
        machine.FinalTurnTick(900, "a"),
    ]
    deadline_samples = 900 + CONSENT_TIMEOUT_SAMPLES
    assert apply_signals(*signals, machine.FinalTurnTick(deadline_samples, "a")) == []
    actions = apply_signals(*signals, machine.FinalTurnTick(deadline_samples + 1, "a"))
    assert actions[:2] == [
        machine.CloseConsent("a", False, has_timed_out=True),
        machine.ResolveCall("a", False),
    ]


def test_run_that_missed_correction_is_restarted():
    actions = apply_signals(
        machine.CorrectionAdded("For four."), machine.TextDelta("For two."), machine.RunEnded()
    )
    assert actions == [machine.RestartRun("For four.")]


def test_answer_is_withheld_if_brain_missed_tool_result():
    *_, ending = apply_signals(
        machine.CallRequested(make_call("a", needs_consent=False)),
        machine.FinalTurnTick(0),
        machine.CallAbandoned("a"),
        machine.CallFinished("a", CallState.SUCCEEDED),
        machine.TextDelta("It was stopped."),
        machine.RunEnded(),
    )
    assert (ending.status, ending.answer) == ("completed", "")
