"""Binds the thinker's turns and tool calls to the user's turn, and synthesizes its text with the talker."""

import logging
from itertools import chain

from tokenizers.decoders import DecodeStream

from duplexrt import events
from duplexrt.audio.types import SpeechChunk, WordTimestamp
from duplexrt.dialogue.reply_policy import DialogueResources, find_canned_reply, find_local_reply
from duplexrt.duplex.protocols import (
    CANNED,
    GENERATED,
    GRANT_INTENTS,
    PENDING,
    Clauses,
    Intent,
    ReplySteps,
    Responder,
    TargetTask,
    TaskSnapshot,
)
from duplexrt.duplex.signals import Turn
from duplexrt.models.gander.hift import RATE_HZ
from duplexrt.models.gander.talker import UNIT_S, TalkerStream
from duplexrt.pipelines.gander.task_tools import TaskOperation, make_rejection
from duplexrt.pipelines.gander.thinker_loop import (
    MAX_TEXT_TOKENS,
    ModelTurn,
    PendingToolCall,
    PendingUserTurn,
    ThinkerLoop,
)
from duplexrt.text.words import join_words, split_words
from duplexrt.video.frames import Frame

REPLY_TIMEOUT_UNITS = 3  # A user turn that has ended waits this many units for the model's reply.
logger = logging.getLogger("duplexrt")


def warn_if_persona_is_set(persona: str) -> None:
    if persona.strip():
        logger.warning(
            "`persona` is ignored, because Gander runs only with the system prompt it was trained on"
        )


class GanderResponder(Responder):
    """The thinker's KV cache is the history, so `commit_exchange` adds nothing to it. Its prompt is fixed."""

    def __init__(self, resources: DialogueResources, thinker_loop: ThinkerLoop, talker: TalkerStream) -> None:
        self.thinker_loop = thinker_loop
        self._resources = resources
        self._talker = talker
        self._talker_turn: ModelTurn | None = None

    def on_event(self, event: events.Event | Frame | None) -> None:
        thinker_loop = self.thinker_loop
        match event:
            case Frame() | None:
                thinker_loop.frame = event
            case events.UserStateChanged():
                thinker_loop.is_user_turn_open = event.state != "idle"
                if event.state == "nonidle" and (stale_turn := thinker_loop.unclaimed_turn):
                    stale_turn.is_dropped = True
            case events.TaskStarted() | events.TaskUpdated() | events.TaskEnded():
                thinker_loop.task_events.append(event)
            case events.WakeChanged():
                thinker_loop.is_asleep = not event.awake
            case events.Forgotten():
                thinker_loop.requested_reset_count += 1

    def commit_exchange(self, turn: Turn | None, played_text: str) -> None:
        if self.thinker_loop.tool_call:
            self.thinker_loop.tool_call.turn_text = ""

    def set_system_prompt(self, persona: str) -> None:
        warn_if_persona_is_set(persona)

    def clear_history(self) -> None:
        self.thinker_loop.reset()

    def generate_reply(self, turn: Turn, task_snapshot: TaskSnapshot | None = None) -> ReplySteps:
        thinker_loop, resources, routed_intent = self.thinker_loop, self._resources, Intent.CHAT
        # The facts are not in the thinker's prompt, so a reply from them is force-decoded.
        if task_snapshot and resources.intent_router:
            routed_intent = resources.intent_router.route_turn(turn.text, task_snapshot)
            forced_text = find_local_reply(resources, routed_intent, turn.text)
        else:
            forced_text = find_canned_reply(resources, turn.text)
        typed_tokens = [] if len(turn.samples) else thinker_loop.model.encode(turn.text)[-MAX_TEXT_TOKENS:]
        user_turn = PendingUserTurn(
            typed_tokens, thinker_loop.model.encode(forced_text) if forced_text else None
        )
        thinker_loop.user_turn = user_turn
        try:
            decision: PendingToolCall | ModelTurn | None
            if task_snapshot and task_snapshot.has_session_grant and routed_intent is Intent.DENY:
                # A revocation never waits for the model.
                decision = PendingToolCall(TaskOperation(Intent.DENY))
            else:
                while not (decision := self._find_decision(turn)):
                    if not thinker_loop.is_user_turn_open and user_turn.unit_count >= REPLY_TIMEOUT_UNITS:
                        break
                    yield PENDING
            if isinstance(decision, PendingToolCall):
                yield from self._dispatch_tool_call(decision, turn, routed_intent, user_turn)
                return
            if task_snapshot:
                yield routed_intent if forced_text else Intent.CHAT
            if not decision:
                return
            user_turn.is_answered = True
            yield CANNED if forced_text else GENERATED
            if forced_text and decision.forced_tokens is None:  # It started before the transcript was final.
                decision.is_dropped = True
                yield from self.synthesize_clauses([forced_text])
            else:
                yield from self._synthesize_turn(decision)
        finally:
            if thinker_loop.user_turn is user_turn:
                thinker_loop.user_turn = None

    def generate_unprompted_reply(self, reply_id: int) -> ReplySteps:
        model_turn = self.thinker_loop.model_turn
        if model_turn and model_turn.turn_id == reply_id:
            return chain([GENERATED], self._synthesize_turn(model_turn))
        return iter(())

    def synthesize_clauses(self, clauses: Clauses) -> ReplySteps:
        """Force-decode `clauses` in the thinker, which puts them in its context and gives their hidden states."""
        self.thinker_loop.forced_reply_count += 1
        try:
            buffered_clauses: list[str] = []
            for clause in clauses:
                if isinstance(clause, str):
                    buffered_clauses.append(clause)
                    continue
                yield from self._force_decode(join_words(buffered_clauses))
                buffered_clauses.clear()
                yield clause
            yield from self._force_decode(join_words(buffered_clauses))
        finally:
            self.thinker_loop.forced_reply_count -= 1

    def _find_decision(self, turn: Turn) -> PendingToolCall | ModelTurn | None:
        """Return the tool call or model turn that answers `turn`, if the thinker has produced one."""
        call = self.thinker_loop.tool_call
        # A turn that continues after a premature endpoint keeps the tool call of its first part.
        if call and call.turn_text and turn.text.startswith(call.turn_text):
            return call
        if call := self.thinker_loop.pending_tool_call:
            return call
        model_turn = self.thinker_loop.unclaimed_turn
        return model_turn if model_turn and not model_turn.is_backchannel else None

    def _dispatch_tool_call(
        self, call: PendingToolCall, turn: Turn, routed_intent: Intent, user_turn: PendingUserTurn
    ) -> ReplySteps:
        intent = call.operation.intent
        # A grant needs both the model's tool call and explicit consent in the transcript, and gets the narrower.
        if intent in GRANT_INTENTS and routed_intent not in GRANT_INTENTS:
            intent, call.tool_response = Intent.DENY, make_rejection(reason="no_clear_yes")
        elif intent in GRANT_INTENTS and routed_intent is not intent:
            intent = Intent.ALLOW_ONCE
        yield TargetTask(call.operation.task_id)
        yield intent
        user_turn.is_answered = True
        while self.thinker_loop.is_user_turn_open:
            yield PENDING
        call.turn_text, call.is_done = turn.text, True

    def _force_decode(self, text: str) -> ReplySteps:
        if text:
            self.thinker_loop.forced_turn = forced_turn = ModelTurn(self.thinker_loop.model.encode(text))
            yield from self._synthesize_turn(forced_turn)

    def _synthesize_turn(self, model_turn: ModelTurn) -> ReplySteps:
        model_turn.is_claimed, self._talker_turn = True, model_turn
        try:
            self._talker.start_turn()
            for step in self._synthesize_chunks(model_turn):
                yield step
                if self._talker_turn is not model_turn:  # A newer reply has taken over the talker.
                    return
        finally:
            model_turn.is_dropped = True

    def _synthesize_chunks(self, model_turn: ModelTurn) -> ReplySteps:
        """Synthesize the chunks of `model_turn` as the thinker generates them.

        The model gives no text-to-audio alignment, so the words of each unit are spread evenly over UNIT_S.
        """
        model, detokenizer, text = self.thinker_loop.model, DecodeStream(skip_special_tokens=True), ""
        while model_turn.chunks or not model_turn.is_dropped:
            if not model_turn.chunks:
                yield PENDING
                continue
            chunk = model_turn.chunks.popleft()
            text_tokens = (token for token in chunk.tokens if token != model.controls.turn_end)
            text += "".join(detokenizer.step(model.tokenizer, token) or "" for token in text_tokens)
            yield text
            words = split_words(text)
            # The last word may be incomplete, so it is carried over to the next chunk.
            text = "" if chunk.is_last or not words else text[text.rindex(words.pop()) :]
            timestamps = tuple(
                WordTimestamp(word, UNIT_S * (index + 0.5) / len(words)) for index, word in enumerate(words)
            )
            for samples in self._talker.synthesize(chunk):
                if samples is None:
                    yield None
                else:
                    yield SpeechChunk(samples, RATE_HZ, timestamps)
                    timestamps = ()
            if chunk.is_last:
                return
