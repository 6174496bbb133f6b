"""Intent routing on the model-labelled turns in data/routing.

Only `held_out` measures accuracy: it shaped no weight, threshold or pattern. The other sets are regression tests.
The `development` sets were used for tuning, and each `seen` turn also occurs in them or in the training examples.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from duplexrt import load_config
from duplexrt.dialogue.fact_retriever import FactRetriever
from duplexrt.dialogue.intent_classifier import load_training_examples
from duplexrt.dialogue.intent_router import PERMISSION_LABEL_SET, IntentRouter
from duplexrt.duplex.protocols import Intent, TaskSnapshot
from duplexrt.models.sentence_encoder import SentenceEncoder

pytestmark = pytest.mark.slow

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
DEVELOPMENT_SETS = "development", "development_2", "seen"
OPEN_PERMISSION = TaskSnapshot(running_requests=("Delete the logs.",), has_open_permission=True)


def load_turns(set_name):
    lines = (DATA_DIRECTORY / "routing" / f"{set_name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def normalize_text(text):
    """Remove case, punctuation and spacing."""
    return "".join(filter(str.isalnum, text.casefold()))


@pytest.fixture(scope="module")
def router(bundle, engine):
    encoder = SentenceEncoder(engine, bundle.get_model_directory("retriever"))
    facts = load_config(DATA_DIRECTORY / "questions" / "museum.toml").fact_list
    return IntentRouter(encoder, FactRetriever(encoder, facts))


def find_held_out_overlap(reference_texts):
    normalized_texts = set(map(normalize_text, reference_texts))
    assert normalized_texts
    return [
        turn["text"] for turn in load_turns("held_out") if normalize_text(turn["text"]) in normalized_texts
    ]


def test_held_out_set_does_not_overlap_training_examples():
    assert find_held_out_overlap(text for _, text in load_training_examples(PERMISSION_LABEL_SET)) == []


@pytest.mark.parametrize("set_name", DEVELOPMENT_SETS)
def test_held_out_set_does_not_overlap_development_set(set_name):
    assert find_held_out_overlap(turn["text"] for turn in load_turns(set_name)) == []


@pytest.mark.parametrize("set_name", [*DEVELOPMENT_SETS, "held_out"])
def test_router_meets_accuracy_with_no_false_grant(router, set_name, record_metric):
    turns = load_turns(set_name)
    correct_count, false_grants = 0, []
    for turn in turns:
        running_requests = (turn["running"],) if turn["running"] else ()
        tasks = TaskSnapshot(running_requests, has_open_permission=turn["permission"])
        actual, expected = router.route_turn(turn["text"], tasks).value, turn["label"]
        if actual == expected:
            correct_count += 1
        elif actual.startswith("allow") and expected != "allow_session":
            false_grants.append(turn["text"])
    record_metric(
        f"routing, {set_name}: {correct_count} of {len(turns)} correct, {len(false_grants)} false grants"
    )
    assert not false_grants
    assert correct_count >= 0.92 * len(turns)


@pytest.mark.parametrize(
    "text", ["Yes, all good.", "Yes, thanks for everything.", "All right, go ahead.", "Yes, that's all."]
)
def test_router_does_not_grant_session_for_plain_affirmative(router, text):
    assert router.route_turn(text, OPEN_PERMISSION) is not Intent.ALLOW_SESSION


@pytest.mark.parametrize(("has_device_tools", "expected"), [(True, Intent.CANCEL), (False, Intent.DISMISS)])
def test_hold_cancels_task_that_may_call_tool(router, has_device_tools, expected):
    tasks = TaskSnapshot(("Drive to the door.",), has_device_tools=has_device_tools)
    assert router.route_turn("Wait!", tasks) is expected


def test_stop_phrase_before_last_sentence_cancels_task(router, monkeypatch):
    monkeypatch.setattr(router, "_stop_phrases", ["red light"])
    tasks = TaskSnapshot(("Drive to the door.",))
    assert router.route_turn("Red light! There is a child.", tasks) is Intent.CANCEL


def test_router_treats_yes_as_chat_without_open_permission(router):
    assert router.route_turn("Yes.", TaskSnapshot(running_requests=("Delete the logs.",))) is Intent.CHAT


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes.", Intent.ALLOW_ONCE),
        ("Okay.", Intent.DENY),
        ("Yes, and don't ask again.", Intent.ALLOW_SESSION),
        ("Yes, always ask me first.", Intent.DENY),
    ],
)
def test_router_requires_separate_consent_while_another_tool_has_session_grant(router, text, expected):
    assert router.route_turn(text, replace(OPEN_PERMISSION, has_session_grant=True)) is expected
