"""Runs the thinker one unit at a time, and buffers its turns and tool calls until the Responder claims them.

The methods run on the scheduler thread. The Responder sets the public input attributes, some of them from the
supervisor thread. The Listener submits `run_unit`, and otherwise only reads.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from duplexrt import events
from duplexrt.models.gander.encoders import AudioEncoderStream
from duplexrt.models.gander.talker import TalkerChunk
from duplexrt.models.gander.thinker import Thinker, ThinkerStream, encode_compact_json
from duplexrt.pipelines.gander.constrained_sampler import ConstrainedSampler
from duplexrt.pipelines.gander.task_tools import TaskOperation, TaskToolAdapter, ToolMessage, make_rejection
from duplexrt.utils.arrays import Floats
from duplexrt.utils.steps import Steps
from duplexrt.video.frames import Frame

CHUNK_TOKENS = 8
MAX_TEXT_TOKENS = 256  # The limit of a tool call, a tool response, a delivery or a typed turn.
MAX_SPOKEN_UNITS = 64
MAX_PENDING_CALL_UNITS = 5  # A tool call is rejected if no user turn claims it within this many units.


@dataclass(eq=False)
class ModelTurn:
    """One turn of the model. The thinker generates its text ahead of the talker's audio."""

    forced_tokens: list[int] | None = None  # The remaining tokens, if the text is force-decoded.
    is_backchannel: bool = False
    turn_id: int = field(default_factory=itertools.count().__next__)
    chunks: deque[TalkerChunk] = field(default_factory=deque)
    unit_count: int = 0
    is_claimed: bool = False  # A reply is synthesizing it.
    is_dropped: bool = False


@dataclass(eq=False)
class PendingToolCall:
    operation: TaskOperation
    unit_count: int = 0
    turn_text: str = ""  # The transcript of the user turn that the call is bound to.
    is_done: bool = False
    tool_response: ToolMessage | None = None  # Overrides the response that the task layer's events imply.


@dataclass(eq=False)
class PendingUserTurn:
    """A user turn that awaits the model's decision."""

    typed_tokens: list[int]
    forced_tokens: list[int] | None  # The text of the reply, if the model decides to reply.
    unit_count: int = 0
    is_answered: bool = False


class ThinkerLoop:
    def __init__(self, model: Thinker, window_tokens: int, rng: np.random.Generator) -> None:
        self.model = model
        self.sampler = ConstrainedSampler(model, rng)
        self.stream = ThinkerStream(model, window_tokens)
        self._audio_encoder = AudioEncoderStream(model.audio_encoder, model.spec.audio_encoder)
        # The inputs, which the Responder sets.
        self.task_events: deque[events.Event] = deque()
        self.frame: Frame | None = None
        self.user_turn: PendingUserTurn | None = None
        self.forced_turn: ModelTurn | None = None  # It starts with the next unit.
        self.forced_reply_count = 0  # While it is positive, the model may not start a turn of its own.
        self.is_asleep = self.is_user_turn_open = False
        # While a requested reset has not run, the buffered turn belongs to the previous visitor.
        self.requested_reset_count = self._completed_reset_count = 0
        self._reset_outputs()

    def reset(self) -> None:
        for model_turn in filter(None, [self.model_turn, self._open_turn]):
            model_turn.is_dropped = True
            model_turn.chunks.clear()
        self.stream.window.clear()
        self._audio_encoder.reset()
        self.sampler.recent_tokens.clear()
        self.task_events.clear()
        self._reset_outputs()
        self._completed_reset_count += 1

    def _reset_outputs(self) -> None:
        self._task_tools = TaskToolAdapter()
        self.model_turn: ModelTurn | None = None  # The latest.
        self.tool_call: PendingToolCall | None = None  # The latest.
        self._open_turn: ModelTurn | None = None
        self._tool_response: ToolMessage | None = None  # It is prefilled with the next unit.
        self._is_awaiting_response = False
        self._encoded_frame: Frame | None = None

    @property
    def unclaimed_turn(self) -> ModelTurn | None:
        turn = self.model_turn if self._completed_reset_count >= self.requested_reset_count else None
        return turn if turn and not (turn.is_claimed or turn.is_dropped) else None

    @property
    def pending_tool_call(self) -> PendingToolCall | None:
        call = self.tool_call
        return call if self._is_awaiting_response and call and not call.is_done else None

    def run_unit(self, samples: Floats, is_user_speaking: bool) -> Steps[bool]:
        """Process one second of `samples`, and return whether the model decided to stop speaking."""
        controls, frame = self.model.controls, self.frame
        if (stale_turn := self.unclaimed_turn) and (is_user_speaking or stale_turn.is_backchannel):
            stale_turn.is_dropped = True
        audio_embeddings, image_embeddings = self._audio_encoder.encode(samples), None
        yield
        if frame and frame is not self._encoded_frame:
            image_embeddings, self._encoded_frame = self.model.encode_image(frame.pixels), frame
            yield
        self._apply_task_events()
        self.stream.set_slate(self._task_tools.slate)
        allowed_actions, text_tokens = self._prepare_unit()
        logits = self.stream.open_unit(audio_embeddings, image_embeddings, text_tokens)
        yield
        action = self.sampler.sample_token(logits, allowed_actions)
        if self.user_turn and self.user_turn.forced_tokens and action == controls.call:
            action = controls.speak
        if action == controls.call:
            yield from self._generate_tool_call()
        elif action == controls.interrupt or (action == controls.listen and not self._open_turn):
            if self._open_turn:
                self._open_turn.is_dropped, self._open_turn = True, None
            self.stream.close_unit([action])
        else:
            yield from self._generate_chunk(controls.continue_turn if action == controls.listen else action)
        if self.user_turn:
            self.user_turn.unit_count += 1
        return action == controls.interrupt and len(allowed_actions) > 1

    def encode_tool_response(self, message: ToolMessage) -> list[int]:
        """Return `message` as at most MAX_TEXT_TOKENS tokens, truncating its `content` so the JSON stays valid."""
        controls = self.model.controls
        while len(tokens := self.model.encode(f"\n{encode_compact_json(message)}\n")) > MAX_TEXT_TOKENS - 2:
            if not (content := message.get("content")):
                break
            message = message | {"content": content[: min(len(content) * 3 // 4, 2000)]}
        return [controls.response, *tokens[: MAX_TEXT_TOKENS - 2], controls.response_end]

    def _apply_task_events(self) -> None:
        call = self.tool_call
        while self.task_events:
            self._task_tools.record_event(self.task_events.popleft(), call.operation.name if call else "")
        if call and self._is_awaiting_response:
            call.unit_count += 1
            if call.is_done:
                self._tool_response = call.tool_response or self._task_tools.build_tool_response(
                    call.operation
                )
                self._is_awaiting_response = False
            elif call.unit_count > MAX_PENDING_CALL_UNITS:
                self._tool_response, self._is_awaiting_response = make_rejection(reason="no_user_turn"), False

    def _prepare_unit(self) -> tuple[list[int], list[int]]:
        """Start any forced turn, and return the unit's allowed action tokens and its input text tokens."""
        controls, user_turn, open_turn = self.model.controls, self.user_turn, self._open_turn
        if open_turn and (open_turn.is_dropped or self.forced_turn):
            return [controls.interrupt], []
        if self.forced_turn and not self.forced_turn.is_dropped:
            self.model_turn = self._open_turn = open_turn = self.forced_turn
            if not self._tool_response:
                self._tool_response, self._task_tools.delivery = self._task_tools.delivery, None
        self.forced_turn = None
        text_tokens = self.encode_tool_response(self._tool_response) if self._tool_response else []
        self._tool_response = None
        if open_turn and open_turn.forced_tokens is not None:
            return [controls.speak], text_tokens
        if user_turn and user_turn.typed_tokens and not (text_tokens or open_turn):
            actions, text_tokens, user_turn.typed_tokens = [controls.speak], user_turn.typed_tokens, []
        else:
            actions = [controls.listen, controls.interrupt]
            if not self.forced_reply_count and (open_turn or not self.unclaimed_turn):
                actions += [controls.speak, controls.backchannel]
        if self.model.has_tools and not self._is_awaiting_response:
            actions.append(controls.call)
        return actions, text_tokens

    def _generate_chunk(self, action: int) -> Steps[None]:
        controls, user_turn = self.model.controls, self.user_turn
        if not self._open_turn:
            is_backchannel = action == controls.backchannel
            forced_tokens = user_turn.forced_tokens if user_turn and not is_backchannel else None
            self.model_turn = self._open_turn = ModelTurn(forced_tokens, is_backchannel)
        turn = self._open_turn
        turn.unit_count += 1
        if turn.forced_tokens is None:
            tokens, hidden_states = yield from self._sample_chunk(action, turn.unit_count >= MAX_SPOKEN_UNITS)
        else:
            tokens, turn.forced_tokens = turn.forced_tokens[:CHUNK_TOKENS], turn.forced_tokens[CHUNK_TOKENS:]
            if not turn.forced_tokens:
                tokens.append(controls.turn_end)
            hidden_states = np.array(self.stream.feed_tokens([action, *tokens])[1][1:])
        is_last = controls.turn_end in tokens
        turn.chunks.append(TalkerChunk(tokens, hidden_states, is_last))
        self._open_turn = None if is_last else turn
        self.stream.close_unit([controls.chunk_end])

    def _sample_chunk(self, action: int, must_end_turn: bool) -> Steps[tuple[list[int], Floats]]:
        """Return up to CHUNK_TOKENS text tokens and any end-of-turn token, with their hidden states."""
        controls = self.model.controls
        end_tokens = [controls.turn_end] if must_end_turn else [controls.turn_end, controls.chunk_end]
        tokens: list[int] = []
        hidden_states = []
        logits, _ = self.stream.feed_tokens([action])
        while controls.turn_end not in tokens:
            yield
            token = self.sampler.sample_token(logits[0], end_tokens, allow_text=len(tokens) < CHUNK_TOKENS)
            if token == controls.chunk_end:
                break
            logits, (hidden_state,) = self.stream.feed_tokens([token])
            tokens.append(token)
            hidden_states.append(hidden_state)
        return tokens, np.array(hidden_states)

    def _generate_tool_call(self) -> Steps[None]:
        controls = self.model.controls
        if self._open_turn:  # A tool call ends the model's turn.
            self._open_turn.chunks.append(TalkerChunk([], np.zeros(0, np.float32), is_last=True))
            self._open_turn = None
        tokens, delimiters = [controls.call], [controls.call, controls.call_end, controls.chunk_end]
        while tokens[-1] != controls.chunk_end:
            logits, _ = self.stream.feed_tokens(tokens[-1:])
            yield
            if len(tokens) >= MAX_TEXT_TOKENS:
                tokens.append(controls.chunk_end)
            else:
                tokens.append(self.sampler.sample_token(logits[0], delimiters, allow_text=True))
        result = self._parse_tool_call(tokens)
        if isinstance(result, TaskOperation):
            self.tool_call, self._is_awaiting_response = PendingToolCall(result), True
        else:
            self._tool_response = result
        self.stream.close_unit(tokens[-1:])

    def _parse_tool_call(self, tokens: Sequence[int]) -> TaskOperation | ToolMessage:
        controls = self.model.controls
        if tokens.count(controls.call) > 1:
            return make_rejection(reason="one_call_for_each_turn")
        if controls.call_end not in tokens:
            return make_rejection(reason="unfinished_call")
        return self._task_tools.parse_call(
            self.model.tokenizer.decode(tokens[1 : tokens.index(controls.call_end)])
        )
