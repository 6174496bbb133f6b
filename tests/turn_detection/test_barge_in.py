"""Utterance classification for barge-in."""

import pytest

from duplexrt.models.asr import AsrResult
from duplexrt.turn_detection.barge_in import (
    bias_toward_stop,
    is_low_confidence,
    is_noise,
)
from duplexrt.turn_detection.speaker_gate import VadStats


@pytest.mark.parametrize(
    ("text", "alternatives", "expected"),
    [
        ("Jump!", ("Jump", "Stop"), "Stop."),
        ("Jump!", ("Jump", "Dump"), "Jump!"),
        ("Stop talking.", ("Stop",), "Stop talking."),
        ("停车", ("停",), "停车"),
    ],
)
def test_bias_toward_stop_replaces_only_single_word_with_stop_alternative(text, alternatives, expected):
    result = AsrResult(text, first_log_probability=-2, alternatives=alternatives)
    assert bias_toward_stop(result, VadStats(0.5, 1)).text == expected


@pytest.mark.parametrize("rounding_error", [-0.1, 0, 0.1])
@pytest.mark.parametrize(
    ("text", "no_speech_probability", "first_log_probability", "vad_stats", "is_speech"),
    [
        ("Ha-hoo!", 0.28, -1.4, VadStats(0.32, 0.785), False),  # A sneeze.
        ("I'm going to try it again.", 0.54, -1.4, VadStats(1.31, 0.944), False),  # Cafe noise.
        ("Thank you.", 0.46, -1.06, VadStats(0.22, 0.88), False),  # A ticking clock.
        ("No.", 0.55, -0.82, VadStats(0.16, 0.947), True),
        ("Stop.", 0.37, -1.24, VadStats(0.29, 0.841), True),
        ("Marvin.", 0.2, -2.5, VadStats(0.5, 0.999), True),
    ],
)
def test_noise_classification_is_stable_under_rounding_error(
    text, no_speech_probability, first_log_probability, vad_stats, is_speech, rounding_error
):
    result = AsrResult(text, (), no_speech_probability, first_log_probability + rounding_error)
    assert (not (is_noise(result, vad_stats) or is_low_confidence(result, vad_stats))) == is_speech
