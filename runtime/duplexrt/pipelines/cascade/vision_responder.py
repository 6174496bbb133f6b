"""A cascade Responder with a vision-language model. It encodes and prefills a frame while the user speaks."""

from collections.abc import Iterator

from duplexrt._kernels import MEDIA_ID
from duplexrt.dialogue.reply_policy import DialogueResources, generate_guarded_reply
from duplexrt.dialogue.vision_intent import convert_to_second_person, is_about_user, may_need_vision
from duplexrt.duplex.protocols import ReplySteps
from duplexrt.duplex.signals import Turn
from duplexrt.models.chat_context import MAX_MESSAGE_TOKENS, WINDOW_TOKENS, PromptPrefix, generate_greedy
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.piper import Piper
from duplexrt.models.siglip import Siglip
from duplexrt.pipelines.cascade.responder import CascadeResponder
from duplexrt.utils.arrays import ms_to_samples
from duplexrt.utils.steps import Steps
from duplexrt.video.frames import Frame

MAX_FRAME_AGE_SAMPLES = ms_to_samples(3000)  # Relative to the newest frame.


class ImageContext:
    """An LLM context that holds one image and one question, without the chat history."""

    def __init__(self, model: LanguageModel, encoder: Siglip) -> None:
        self.model = model
        self._encoder = encoder
        self._stream = DecoderStream(model.decoder, WINDOW_TOKENS + 128)
        self._image_tokens = 0
        self.clear()

    def clear(self) -> None:
        self._prefilled_frame: Frame | None = None
        self._pending_prefill: tuple[Frame, Steps[None]] | None = None

    def prefill_frame(self, frames: tuple[Frame, ...]) -> Steps[None]:
        """Ensure that a recent one of `frames` is in the KV cache. The next call resumes a cancelled prefill."""

        def is_reusable(frame: Frame) -> bool:
            age_samples = frames[-1].timestamp_samples - frame.timestamp_samples
            return frame in frames and age_samples <= MAX_FRAME_AGE_SAMPLES

        if self._prefilled_frame and is_reusable(self._prefilled_frame):
            return
        if not (self._pending_prefill and is_reusable(self._pending_prefill[0])):
            self._pending_prefill = frames[-1], self._encode_frame(frames[-1])
        for _ in self._pending_prefill[1]:  # `yield from` would close the generator on cancellation.
            yield

    def generate_reply(self, user_text: str, penalties: dict[int, float], max_tokens: int) -> Iterator[str]:
        self._stream.window.rollback(self._image_tokens)
        question = self.model.encode(user_text)[-MAX_MESSAGE_TOKENS:] + self.model.chat.after_user
        return generate_greedy(
            self.model, lambda tokens: self._stream.run_on_device(tokens)[0], question, penalties, max_tokens
        )

    def _encode_frame(self, frame: Frame) -> Steps[None]:
        embeddings = yield from self._encoder.encode_steps(frame.pixels)
        yield
        spec = self._encoder.spec
        self._stream.window.clear()
        tokens = [*spec.prefix_tokens, *[MEDIA_ID] * len(embeddings), *spec.suffix_tokens]
        self._stream.run_on_device(tokens, media=embeddings)
        self._prefilled_frame, self._image_tokens = frame, self._stream.window.length


class VisionResponder(CascadeResponder):
    has_vision = True

    def __init__(
        self, resources: DialogueResources, prefix: PromptPrefix, tts: Piper, encoder: Siglip
    ) -> None:
        super().__init__(resources, prefix, tts)
        self.image_context = ImageContext(prefix.model, encoder)

    def prefill_turn(self, turn: Turn) -> Steps[None]:
        if turn.frames:
            yield from self.image_context.prefill_frame(turn.frames)
        yield from super().prefill_turn(turn)

    def generate_chat_reply(self, turn: Turn) -> ReplySteps:
        if not (turn.frames and may_need_vision(turn.text)):
            yield from super().generate_chat_reply(turn)
            return
        yield from self.image_context.prefill_frame(turn.frames)
        clauses = generate_guarded_reply(self._resources, self.image_context, self._persona, turn.text)
        if is_about_user(turn.text):
            clauses = (
                convert_to_second_person(clause) if isinstance(clause, str) else clause for clause in clauses
            )
        yield from self.synthesize_clauses(clauses)

    def clear_history(self) -> None:
        super().clear_history()
        self.image_context.clear()
