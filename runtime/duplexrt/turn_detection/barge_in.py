"""Classifies an utterance for barge-in: noise, backchannel, fragment, stop command or complete turn."""

import re

from duplexrt.models.asr import AsrResult
from duplexrt.text.lexicons import chinese, compile_union, english
from duplexrt.text.stop_classifier import StopLabel, classify_last_sentence
from duplexrt.text.words import split_lowercase_words, split_words
from duplexrt.turn_detection.speaker_gate import VadStats
from duplexrt.utils.arrays import compute_clamped_logit

ACKNOWLEDGEMENTS = f"{english.ACKNOWLEDGEMENTS}|{chinese.ACKNOWLEDGEMENTS}"
BACKCHANNEL = re.compile(rf"(\W*({ACKNOWLEDGEMENTS})){{1,4}}\W*")
STANDALONE_WORDS = compile_union(english.STANDALONE_WORDS, chinese.STANDALONE_WORDS)
ASR_HALLUCINATION = re.compile(rf"\W*({english.ASR_HALLUCINATIONS}|{chinese.ASR_HALLUCINATIONS})\W*")
STOP_WORDS = english.STOP_WORD, chinese.STOP_WORD

MAX_BRIEF_WORDS = 4
MAX_FRAGMENT_WORDS = 2
# The first token's log probability is rarely below this for clear speech, and rarely above it for noise.
MIN_FIRST_TOKEN_LOG_PROBABILITY = -1.4
MAX_STOP_BIAS_DURATION_S = 1.2
# The speech score is a weighted sum, so that no single feature decides. See docs/turn-taking.md.
FIRST_TOKEN_WEIGHT = 1.5
NO_SPEECH_WEIGHT = 3.0
LEXICAL_WEIGHT = 1.5
MAX_VAD_PROBABILITY = 0.999
LOW_CONFIDENCE_THRESHOLD = 0.75
NOISE_THRESHOLD = -1.0


def is_backchannel(text: str) -> bool:
    return len(text) < 60 and bool(BACKCHANNEL.fullmatch(text.lower()))


def ends_with_stop_request(text: str) -> bool:
    """Return whether the last sentence asks the assistant to stop or wait, as "be quiet" and "hold on" do."""
    return classify_last_sentence(text) is not StopLabel.OTHER


def is_bare_no(text: str) -> bool:
    return split_lowercase_words(text) in ([english.NO_WORD], [chinese.NO_WORD])


def is_brief(text: str) -> bool:
    return len(split_words(text)) <= MAX_BRIEF_WORDS


def is_fragment(text: str) -> bool:
    """Return whether `text` is too short to be a turn by itself."""
    if len(split_words(text)) > MAX_FRAGMENT_WORDS:
        return False
    return not (STANDALONE_WORDS.search(text.lower()) or ends_with_stop_request(text))


def bias_toward_stop(result: AsrResult, vad_stats: VadStats) -> AsrResult:
    """Return a "Stop." result if a short utterance has a stop word among its alternatives, or else `result`.

    ASR often misrecognizes a single short word, and a missed "stop" costs more than a false one.
    """
    if vad_stats.duration_s > MAX_STOP_BIAS_DURATION_S:
        return result
    if not (is_fragment(result.text) or has_uncertain_first_token(result)):
        return result
    words = split_lowercase_words(result.text)
    if len(words) > 1 and words[0] in STOP_WORDS:  # "Stop talking" keeps its second word.
        return result
    stop_words = [word for word in result.alternatives if word.lower() in STOP_WORDS]
    return AsrResult(f"{stop_words[0].capitalize()}.") if stop_words else result


def is_low_confidence(result: AsrResult, vad_stats: VadStats) -> bool:
    """Return whether the utterance could equally be a rare word, such as a name, or a cough."""
    is_below_threshold = _compute_speech_score(result, vad_stats) < LOW_CONFIDENCE_THRESHOLD
    return is_below_threshold and not ends_with_stop_request(result.text)


def is_noise(result: AsrResult, vad_stats: VadStats) -> bool:
    return _compute_speech_score(result, vad_stats) < NOISE_THRESHOLD


def has_uncertain_first_token(result: AsrResult) -> bool:
    return result.first_log_probability < MIN_FIRST_TOKEN_LOG_PROBABILITY


def _compute_speech_score(result: AsrResult, vad_stats: VadStats) -> float:
    lexical_score = 0
    # A real "no" or "stop" is often too short for a high score from either the VAD or the ASR model.
    if is_bare_no(result.text) or ends_with_stop_request(result.text):
        lexical_score += 1
    if ASR_HALLUCINATION.fullmatch(result.text.lower()):
        lexical_score -= 1
    return (
        compute_clamped_logit(vad_stats.peak_probability, MAX_VAD_PROBABILITY)
        + FIRST_TOKEN_WEIGHT * result.first_log_probability
        - NO_SPEECH_WEIGHT * result.no_speech_probability
        + LEXICAL_WEIGHT * lexical_score
    )
