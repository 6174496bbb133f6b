"""Accuracy on two domains that shaped no weight. The room set has since exposed a rule, so is development data."""

import inspect
import json
import math
import runpy
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from duplexrt.brain.tools import TypedTool
from duplexrt.commands.schema import CommandContext
from train_commands import list_speech_act_examples, load_test_keys, load_utterances, normalize_text

DATA_DIRECTORY = Path(__file__).parents[1] / "data/commands"
# (right commands of 60, wrong calls of 90): the measured figures, with a margin of one.
LIMITS = {"robot": (52, 2), "room": (41, 4)}


def load_domain(domain):
    """Return the domain's functions by name, and its labelled utterances."""
    functions = runpy.run_path(str(DATA_DIRECTORY / f"{domain}_tools.py"))["TOOLS"]
    lines = (DATA_DIRECTORY / f"{domain}.jsonl").read_text().splitlines()
    return {function.__name__: function for function in functions}, [json.loads(line) for line in lines]


def score_calls(functions, case, calls):
    """Return "right", "missed" or "wrong" for `calls`, which are (tool name, arguments) pairs."""

    def list_values(name, arguments):
        bound = inspect.signature(functions[name]).bind(**arguments)
        bound.apply_defaults()
        return [name, *msgspec.to_builtins(list(bound.arguments.values()))]

    def is_equal(value, other):
        is_numeric = isinstance(value, int | float) and isinstance(other, int | float)
        return math.isclose(value, other, abs_tol=0.01) if is_numeric else value == other

    actual = [value for call in calls for value in list_values(*call)]
    expected = [value for call in case["calls"] for value in list_values(call["tool"], call["arguments"])]
    if len(actual) == len(expected) and all(map(is_equal, actual, expected)):
        return "right"
    return "wrong" if calls else "missed"


@pytest.mark.parametrize("domain", LIMITS)
def test_held_out_accuracy(parser, domain, record_metric):
    functions, cases = load_domain(domain)
    context = CommandContext(tuple(TypedTool(function).spec for function in functions.values()))
    counts = Counter()
    for case in cases:
        parsed = parser.parse_turn(case["text"], context)
        commands = parsed.commands if parsed and parsed.is_confident and not parsed.open_command else ()
        calls = [(command.tool.name, command.arguments) for command in commands]
        counts[case["kind"], score_calls(functions, case, calls)] += 1
    record_metric(f"commands, {domain}: {dict(counts)}")
    min_right_count, max_wrong_count = LIMITS[domain]
    assert counts["command", "right"] >= min_right_count
    assert sum(count for (_, outcome), count in counts.items() if outcome == "wrong") <= max_wrong_count
    assert counts["question", "wrong"] + counts["small_talk", "wrong"] == 0


def test_training_examples_exclude_held_out_utterances():
    training_keys = {normalize_text(text) for _, text in list_speech_act_examples(load_utterances())}
    test_keys = load_test_keys()
    assert len(test_keys) > 170
    assert not training_keys & test_keys
