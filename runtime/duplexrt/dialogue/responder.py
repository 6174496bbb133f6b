"""The base class of Responders that route a turn before they run their model."""

from abc import abstractmethod

from duplexrt.commands.schema import CommandContext, ParsedTurn
from duplexrt.dialogue.command_router import route_command
from duplexrt.dialogue.reply_policy import DialogueResources, find_canned_reply, find_local_reply
from duplexrt.dialogue.vision_intent import is_vision_query
from duplexrt.duplex.protocols import CANNED, GENERATED, Intent, ReplySteps, Responder, TaskSnapshot
from duplexrt.duplex.signals import Turn
from duplexrt.text.clause_splitter import split_clauses


class RoutingResponder(Responder):
    """Speaks facts and canned replies, leaves task intents to the brain, and sends other turns to the model."""

    has_vision = False

    def __init__(self, resources: DialogueResources) -> None:
        self._resources = resources

    @abstractmethod
    def generate_chat_reply(self, turn: Turn) -> ReplySteps:
        """Generate and synthesize the model's own reply to `turn`."""

    def route_command(
        self, turn: Turn, tasks: TaskSnapshot, context: CommandContext
    ) -> ParsedTurn | Intent | None:
        if parser := self._resources.command_parser:
            return route_command(parser, turn, tasks, context, self._resources.stop_phrases)
        return super().route_command(turn, tasks, context)

    def generate_reply(self, turn: Turn, tasks: TaskSnapshot | None = None) -> ReplySteps:
        resources, intent = self._resources, Intent.CHAT
        is_answer_expected = tasks and (tasks.has_open_permission or tasks.has_open_question)
        if self.has_vision and not is_answer_expected and is_vision_query(turn.text):
            canned_reply = None if turn.frames else resources.replies.blind
        elif tasks and resources.intent_router:
            intent = resources.intent_router.route_turn(turn.text, tasks)
            canned_reply = find_local_reply(resources, intent, turn.text)
        else:
            canned_reply = find_canned_reply(resources, turn.text)
        if tasks:
            yield intent
        if canned_reply is not None:
            yield CANNED
            yield from self.synthesize_clauses(split_clauses(canned_reply))
        elif intent is Intent.CHAT:
            yield GENERATED
            yield from self.generate_chat_reply(turn)
