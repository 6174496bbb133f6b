"""The lexical features of the endpointing model."""

import pytest

from duplexrt.turn_detection.endpointing import extract_features, predict_end_of_turn


@pytest.mark.parametrize(
    ("text", "expected_features"),
    [
        ("Bring me a towel.", ["yields_turn"]),
        ("Okay, turn off the lights.", ["yields_turn"]),
        ("Yesterday my card was declined.", ["is_statement"]),
        ("It's for my daughter.", ["is_statement"]),
        ("Hello, this is Ann.", ["is_preamble"]),
        ("Wait.", ["is_preamble"]),
        ("Stop.", ["yields_turn"]),
        ("The children's menu.", []),
    ],
)
def test_extract_features_distinguishes_imperative_statement_and_preamble(text, expected_features):
    features = extract_features(0.5, text, 0, "")
    active_features = [
        name for name in ("yields_turn", "is_statement", "is_preamble") if getattr(features, name)
    ]
    assert active_features == expected_features


def test_question_with_stranded_preposition_scores_between_incomplete_and_complete():
    texts = "Can I pay with", "Can I pay with?", "Can I pay?"
    incomplete, ambiguous, complete = (
        predict_end_of_turn(extract_features(0.5, text, 0, "")) for text in texts
    )
    assert incomplete < ambiguous < complete
