"""Endpointing: a logistic regression on acoustic and lexical features predicts whether a pause ends the turn.

`duplex/state_machine.py` converts the probability into an endpoint delay.
"""

import math
import re
from typing import NamedTuple

from duplexrt.text.lexicons import chinese, compile_union, english
from duplexrt.text.stop_classifier import StopLabel, classify_last_sentence
from duplexrt.text.words import is_question
from duplexrt.turn_detection.barge_in import ACKNOWLEDGEMENTS, is_brief
from duplexrt.utils.arrays import compute_clamped_logit

DANGLING_ENDING = re.compile(f"({english.DANGLING_ENDING}|{chinese.DANGLING_ENDING})$")
# "What is it for?" is complete, but ASR also punctuates half a question this way. It sets two opposing features.
STRANDED_FUNCTION_WORD = re.compile(rf"{english.FUNCTION_WORDS}\?$")
DICTATION_ENDING = compile_union(
    # Fewer digits than a telephone number has, excluding prices and times.
    r"(?<![$£€\d.,:-])(?<!\d[,.] )(?<!\d )(\d[ ,.-]*){3,9}\W*$",
    r"(\b[a-z][ ,.-]+){2}[a-z]\W*$",  # Spelled letters.
    english.DIGIT_SEQUENCE_ENDING,
    chinese.DIGIT_SEQUENCE_ENDING,
)
PREAMBLE = re.compile(
    rf"\W*({english.OPENERS}|{english.NO_WORD}\b(?=\W*$)|{ACKNOWLEDGEMENTS}|{chinese.OPENERS})"
)
OPENERS_ONLY = re.compile(rf"({english.OPENERS}\W*)+")
TURN_YIELDING = compile_union(english.TURN_YIELDING, chinese.TURN_YIELDING)
FINITE_VERB = re.compile(english.FINITE_VERBS)
DETAIL_REQUEST = re.compile(rf"({english.DETAIL_NOUNS}|{chinese.DETAIL_NOUNS})[^.!。]*\W*$")


class EndpointFeatures(NamedTuple):
    acoustic_logit: float  # From the acoustic turn model.
    is_dangling: float  # The last word or mark requires a continuation.
    is_dictating: float  # The user is reading out digits or letters.
    yields_turn: float  # The text has a question, a request or a closing.
    is_preamble: float  # The text starts with a greeting or an acknowledgement, and does not yield the turn.
    is_statement: float  # Any other clause with a finite verb. A bare phrase is more likely to be an answer.
    longest_pause_s: float  # This speaker's longest recent pause within a turn.
    is_short_answer: float  # The last reply was a question, and the text is brief.
    is_detail_requested: float  # The last reply asked for a number, an address or a spelling.


# From tools/fit_turn_weights.py. docs/turn-taking.md says which weights are fitted and which are fixed.
WEIGHTS = EndpointFeatures(
    acoustic_logit=0.2,
    is_dangling=-1.88,
    is_dictating=-3.0,
    yields_turn=1.43,
    is_preamble=-3.09,
    is_statement=-1.0,
    longest_pause_s=-0.2,
    is_short_answer=2.0,
    is_detail_requested=-1.0,
)
BIAS = 0.51
MAX_PAUSE_S = 1.5


def extract_features(
    acoustic_probability: float, transcript: str, longest_pause_s: float, last_reply: str
) -> EndpointFeatures:
    text = transcript.lower().replace("’", "'")[-400:]
    is_dangling = bool(DANGLING_ENDING.search(text))
    is_dictating = bool(DICTATION_ENDING.search(text[-40:])) and not is_question(text)
    # ASR often puts a question mark after a lone "no" or "okay".
    corrected_text = text.rstrip("?") if PREAMBLE.fullmatch(text.rstrip("?")) else text
    is_opener_only = bool(OPENERS_ONLY.fullmatch(text))
    # A request to wait announces more speech.
    is_stop_request = classify_last_sentence(text) not in (StopLabel.OTHER, StopLabel.HOLD)
    has_yield_cue = bool(TURN_YIELDING.search(corrected_text)) or is_stop_request
    yields_turn = has_yield_cue and not (is_dangling or is_dictating)
    is_detail_requested = bool(DETAIL_REQUEST.search(last_reply[-100:].lower()))
    is_short_answer = (
        is_question(last_reply)
        and is_brief(text)
        and not (is_dangling or is_detail_requested or is_opener_only)
    )
    has_preamble = bool(PREAMBLE.match(text))
    return EndpointFeatures(
        acoustic_logit=compute_clamped_logit(acoustic_probability, max_probability=0.99),
        is_dangling=is_dangling or bool(STRANDED_FUNCTION_WORD.search(text)),
        is_dictating=is_dictating,
        yields_turn=yields_turn,
        is_preamble=has_preamble and not (yields_turn or is_short_answer),
        is_statement=bool(FINITE_VERB.search(text)) and not (yields_turn or is_short_answer or has_preamble),
        longest_pause_s=min(longest_pause_s, MAX_PAUSE_S),
        is_short_answer=is_short_answer,
        is_detail_requested=is_detail_requested,
    )


def predict_end_of_turn(features: EndpointFeatures) -> float:
    """Return the probability that the user has finished the turn."""
    logit = BIAS + sum(weight * value for weight, value in zip(WEIGHTS, features, strict=True))
    return 1 / (1 + math.exp(-logit))
