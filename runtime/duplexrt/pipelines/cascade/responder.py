"""The cascade Responder: an LLM generates the text and a TTS model synthesizes it clause by clause."""

import numpy as np

from duplexrt.audio.types import SpeechChunk
from duplexrt.dialogue.reply_policy import DialogueResources, generate_guarded_reply
from duplexrt.dialogue.responder import RoutingResponder
from duplexrt.duplex.protocols import Clauses, ReplySteps
from duplexrt.duplex.signals import Turn
from duplexrt.models.chat_context import ChatContext, PromptPrefix
from duplexrt.models.piper import Piper
from duplexrt.text.clause_splitter import SENTENCE_TERMINATORS
from duplexrt.utils.steps import Steps

SENTENCE_PAUSE_S = 0.25
CLAUSE_PAUSE_S = 0.06


class CascadeResponder(RoutingResponder):
    def __init__(self, resources: DialogueResources, prefix: PromptPrefix, tts: Piper) -> None:
        super().__init__(resources)
        self._tts = tts
        self._context = ChatContext(prefix)
        self._persona = resources.persona

    def prefill_turn(self, turn: Turn) -> Steps[None]:
        # The last word of an interim transcript, and its punctuation, usually change.
        yield from self._context.prefill(turn.text.rpartition(" ")[0])

    def generate_chat_reply(self, turn: Turn) -> ReplySteps:
        clauses = generate_guarded_reply(self._resources, self._context, self._persona, turn.text)
        return self.synthesize_clauses(clauses)

    def commit_exchange(self, turn: Turn | None, played_text: str) -> None:
        if turn or played_text:
            self._context.append_exchange(turn.text if turn else "", played_text)

    def truncate_last_reply(self, played_text: str) -> None:
        self._context.truncate_last_reply(played_text)

    def set_system_prompt(self, persona: str) -> None:
        self._persona = persona
        self._context.set_system_prompt(self._resources.build_system_prompt(persona))

    def clear_history(self) -> None:
        self._context.clear()

    def synthesize_clauses(self, clauses: Clauses) -> ReplySteps:
        rate_hz, pause_s = self._tts.spec.rate_hz, 0.0
        for clause in clauses:
            yield clause
            if clause and isinstance(clause, str):
                # The pause precedes the next clause, so that a reply has no trailing silence.
                if pause_s:
                    yield SpeechChunk(np.zeros(round(pause_s * rate_hz), np.float32), rate_hz)
                yield from self._tts.synthesize_stream(clause)
                pause_s = SENTENCE_PAUSE_S if clause.endswith(SENTENCE_TERMINATORS) else CLAUSE_PAUSE_S
