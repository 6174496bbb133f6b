"""Routes a turn: to a local reply, to a new or running task of the brain, or to an open permission request."""

from collections.abc import Sequence

from duplexrt.dialogue import consent
from duplexrt.dialogue.fact_retriever import FactRetriever
from duplexrt.dialogue.guardrails import places_order, requests_action
from duplexrt.dialogue.intent_classifier import IntentClassifier
from duplexrt.duplex.protocols import Intent, TaskSnapshot
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.text.stop_classifier import StopLabel, classify_last_sentence, contains_stop_phrase
from duplexrt.turn_detection import barge_in

CHAT_PENALTY = 0.05  # An uncertain turn is delegated to the brain.
# While a task runs, the task labels get TASK_BIAS plus this weight times the turn's similarity to the request.
TASK_SIMILARITY_WEIGHT = 0.8
TASK_BIAS = -0.05
FACT_SIMILARITY_WEIGHT = 0.6  # For "ask", on the margin by which a fact is more similar than the request.
# The similarity that a fact needs to answer a question about the venue ("ask") or about the world ("lookup").
MIN_FACT_SIMILARITY = {"ask": 0.32, "lookup": 0.55}

TASK_LABELS = ("main", "fork", "cancel")
GRANT_LABELS = ("allow_once", "allow_session")
# The candidate labels in each state.
IDLE_LABEL_SET = ("chat", "ask", "lookup", "do")
TASK_LABEL_SET = (*IDLE_LABEL_SET, *TASK_LABELS)
PERMISSION_LABEL_SET = (*TASK_LABEL_SET, *GRANT_LABELS, "doubt")


class IntentRouter:
    def __init__(
        self, encoder: SentenceEncoder, fact_retriever: FactRetriever, stop_phrases: Sequence[str] = ()
    ) -> None:
        self._stop_phrases = stop_phrases
        self._encoder = encoder
        self._fact_retriever = fact_retriever
        self._classifier = IntentClassifier(encoder, [IDLE_LABEL_SET, TASK_LABEL_SET, PERMISSION_LABEL_SET])

    def route_turn(self, user_text: str, tasks: TaskSnapshot) -> Intent:
        label = self._classify_turn(user_text, tasks)
        stop_label = StopLabel.OTHER  # A longer turn may also say what to do instead.
        if contains_stop_phrase(user_text, self._stop_phrases):
            stop_label = StopLabel.STOP
        elif barge_in.is_brief(user_text):
            stop_label = classify_last_sentence(user_text)
        if intent := _route_control_turn(user_text, label, stop_label, tasks):
            return intent
        if (label == "cancel" and tasks.running_requests) or (
            label == "fork" and not tasks.has_open_question
        ):
            return Intent(label)
        if label in TASK_LABELS or tasks.has_open_question:
            return Intent.MAIN
        if requests_action(user_text) or places_order(user_text):
            return Intent.START
        if label in MIN_FACT_SIMILARITY and (match := self._fact_retriever.find_match(user_text)):
            is_covered = match.similarity >= MIN_FACT_SIMILARITY[label] and not match.lacks_price
            return Intent.FACT if is_covered else Intent.START
        return Intent.CHAT if label == "chat" else Intent.START

    def _classify_turn(self, user_text: str, tasks: TaskSnapshot) -> str:
        label_set: tuple[str, ...] = IDLE_LABEL_SET
        if tasks.has_open_permission:
            label_set = PERMISSION_LABEL_SET
        elif tasks.running_requests or tasks.has_recent_result:
            label_set = TASK_LABEL_SET
        embedding = self._encoder.encode(user_text)
        scores = self._classifier.score_labels(user_text, embedding, label_set)
        scores["chat"] -= CHAT_PENALTY
        if tasks.running_requests and not tasks.has_open_permission:
            task_similarity = max(
                float(self._encoder.encode(request) @ embedding) for request in tasks.running_requests
            )
            if match := self._fact_retriever.find_match(user_text):
                scores["ask"] += FACT_SIMILARITY_WEIGHT * max(match.similarity - task_similarity, 0)
            for label in TASK_LABELS:
                scores[label] += TASK_BIAS + TASK_SIMILARITY_WEIGHT * task_similarity
        return max(scores, key=scores.__getitem__)


def _route_control_turn(
    user_text: str, label: str, stop_label: StopLabel, tasks: TaskSnapshot
) -> Intent | None:
    """Return the intent of a permission answer, a stop request or a backchannel, or None for any other turn."""
    predicted_grant = Intent(label) if label in GRANT_LABELS else None
    if tasks.has_open_permission and (grant := consent.parse_consent(user_text, predicted_grant)):
        return grant
    if tasks.has_session_grant and consent.is_revocation(user_text):
        return Intent.DENY
    if stop_label is not StopLabel.OTHER:
        if tasks.running_requests and stop_label in (StopLabel.STOP, StopLabel.CANCEL):
            return Intent.CANCEL
        if tasks.has_open_permission:
            return Intent.DENY
        # A task cannot be paused, and would call a tool after "wait" had been acknowledged.
        is_call_possible = tasks.running_requests and tasks.has_device_tools
        return Intent.CANCEL if stop_label is StopLabel.HOLD and is_call_possible else Intent.DISMISS
    if barge_in.is_backchannel(user_text) and not tasks.has_open_question:
        return Intent.DENY if tasks.has_open_permission else Intent.CHAT
    if tasks.has_open_permission and (
        label in ("chat", "doubt", *GRANT_LABELS)
        or (label != "main" and consent.is_ambiguous_answer(user_text))
    ):
        return Intent.DENY
    return None
