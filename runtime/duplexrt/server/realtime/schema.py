"""The supported Realtime client events. Decoding rejects any other field or value, and names it."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from duplexrt.conversation import MAX_TEXT_CHARACTERS
from duplexrt.server.connection import JSON_DECODE_ERRORS

RATE_HZ = 24_000
MAX_TOOLS = 64

BoundedText = Annotated[str, Meta(max_length=MAX_TEXT_CHARACTERS)]
Identifier = Annotated[str, Meta(max_length=512)]
Modalities = Annotated[list[Literal["audio", "text"]], Meta(min_length=1, max_length=2)]


class RealtimeError(Exception):
    """An invalid request. It is sent to the client as an `error` event, and the session continues."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param


class StrictStruct(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    pass


class AudioFormat(StrictStruct):
    type: Literal["audio/pcm"] = "audio/pcm"
    rate: Literal[24_000] = 24_000


class InputTranscription(StrictStruct):
    model: Identifier | None = None
    language: Identifier | None = None


class NoiseReduction(StrictStruct):
    type: Literal["near_field", "far_field"] | None = None


class TurnDetection(StrictStruct):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    silence_duration_ms: Annotated[int, Meta(ge=0, le=60_000)] | None = None
    threshold: float | None = None
    prefix_padding_ms: int | None = None
    idle_timeout_ms: None = None
    create_response: Literal[True] | None = None
    interrupt_response: Literal[True] | None = None


class AudioInputConfig(StrictStruct):
    format: AudioFormat | None = None
    transcription: InputTranscription | None = None
    noise_reduction: NoiseReduction | None = None
    turn_detection: TurnDetection | UnsetType | None = UNSET


class AudioOutputConfig(StrictStruct):
    format: AudioFormat | None = None
    voice: Identifier | None = None
    speed: Annotated[float, Meta(ge=1, le=1)] = 1


class AudioConfig(StrictStruct):
    input: AudioInputConfig = msgspec.field(default_factory=AudioInputConfig)
    output: AudioOutputConfig = msgspec.field(default_factory=AudioOutputConfig)


class FunctionTool(StrictStruct):
    name: Annotated[str, Meta(pattern=r"\A[a-zA-Z0-9_-]{1,64}\Z")]
    type: Literal["function"] = "function"
    description: BoundedText = ""
    parameters: dict[str, Any] | None = None


class SessionConfig(StrictStruct):
    type: Literal["realtime"] = "realtime"
    object: Literal["realtime.session"] = "realtime.session"
    id: Identifier | None = None
    model: Identifier | None = None
    instructions: BoundedText | None = None
    output_modalities: Modalities | None = None
    audio: AudioConfig = msgspec.field(default_factory=AudioConfig)
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    max_output_tokens: Literal["inf"] = "inf"
    truncation: Literal["auto"] = "auto"
    tracing: None = None
    prompt: None = None
    include: None = None


class ContentPart(StrictStruct):
    type: Literal["input_text", "output_text", "text", "input_image"]
    text: BoundedText = ""
    image_url: str = ""
    detail: Literal["auto", "low", "high"] | None = None


class ConversationItem(StrictStruct, tag_field="type", kw_only=True):
    id: Identifier | None = None
    object: Literal["realtime.item"] | None = None
    status: Literal["completed", "incomplete", "in_progress"] | None = None


class MessageItem(ConversationItem, tag="message", kw_only=True):
    role: Literal["user", "assistant", "system"]
    content: list[ContentPart]


class FunctionOutputItem(ConversationItem, tag="function_call_output", kw_only=True):
    call_id: Identifier
    output: str


class ResponseConfig(StrictStruct):
    output_modalities: Modalities | None = None
    instructions: BoundedText | None = None
    conversation: Literal["auto"] = "auto"


class ClientEvent(StrictStruct, tag_field="type", kw_only=True):
    event_id: Identifier | None = None


class SessionUpdateEvent(ClientEvent, tag="session.update", kw_only=True):
    session: SessionConfig


class AudioAppendEvent(ClientEvent, tag="input_audio_buffer.append", kw_only=True):
    audio: bytes


class AudioCommitEvent(ClientEvent, tag="input_audio_buffer.commit", kw_only=True):
    pass


class AudioClearEvent(ClientEvent, tag="input_audio_buffer.clear", kw_only=True):
    pass


class ItemCreateEvent(ClientEvent, tag="conversation.item.create", kw_only=True):
    item: MessageItem | FunctionOutputItem
    previous_item_id: None = None


class ItemRetrieveEvent(ClientEvent, tag="conversation.item.retrieve", kw_only=True):
    item_id: Identifier


class ItemTruncateEvent(ClientEvent, tag="conversation.item.truncate", kw_only=True):
    item_id: Identifier
    audio_end_ms: Annotated[int, Meta(ge=0)]
    content_index: Literal[0] = 0


class ResponseCreateEvent(ClientEvent, tag="response.create", kw_only=True):
    response: ResponseConfig | None = None


class ResponseCancelEvent(ClientEvent, tag="response.cancel", kw_only=True):
    response_id: Identifier | None = None


class _EventEnvelope(msgspec.Struct):
    event_id: Identifier | None = None


_EVENT_DECODER = msgspec.json.Decoder(
    SessionUpdateEvent
    | AudioAppendEvent
    | AudioCommitEvent
    | AudioClearEvent
    | ItemCreateEvent
    | ItemRetrieveEvent
    | ItemTruncateEvent
    | ResponseCreateEvent
    | ResponseCancelEvent
)


def decode_event(message: str | bytes) -> ClientEvent:
    """Decode a client event, or raise a RealtimeError whose `param` is the path of the invalid field."""
    try:
        event: ClientEvent = _EVENT_DECODER.decode(message)
    except msgspec.ValidationError as error:
        reason, _, field_path = str(error).partition(" - at `$.")
        unknown_fields = re.findall("unknown field `(.*)`", reason)
        param = ".".join(filter(None, [field_path.rstrip("`"), *unknown_fields]))[:200] or None
        code = "unknown_parameter" if unknown_fields else "invalid_value"
        raise RealtimeError(
            code, f"`{param or 'event'}` is invalid or not supported: {reason[:200]}", param
        ) from None
    except JSON_DECODE_ERRORS as error:
        raise RealtimeError("invalid_json", f"The event is not valid JSON: {error}") from None
    return event


def extract_event_id(message: str | bytes) -> str | None:
    """Return the `event_id` of a message that may be otherwise invalid."""
    try:
        return msgspec.json.decode(message, type=_EventEnvelope).event_id
    except JSON_DECODE_ERRORS:
        return None


def get_pcm_duration_s(pcm: bytes) -> float:
    return len(pcm) / 2 / RATE_HZ
