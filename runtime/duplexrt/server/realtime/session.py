"""Executes a Realtime client's events on a conversation."""

import asyncio
import base64
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from websockets.http11 import Request

from duplexrt import events
from duplexrt.assistant import Assistant
from duplexrt.conversation import MAX_TEXT_CHARACTERS, Conversation
from duplexrt.errors import PictureError
from duplexrt.server.connection import RateLimitedConnection
from duplexrt.server.realtime import schema
from duplexrt.server.realtime.event_translator import EventTranslator
from duplexrt.server.realtime.items import ItemStore, generate_id
from duplexrt.server.realtime.schema import RATE_HZ, RealtimeError
from duplexrt.server.realtime.settings import RealtimeSettings
from duplexrt.server.remote_conversation import RemoteConversation, open_remote_conversation
from duplexrt.text.words import join_words

TOOL_TIMEOUT_S = 120
COMMIT_SILENCE_S = 2.5  # Exceeds the longest endpointing delay at a delay scale of 1.
# The user turn for a `response.create` that has no user text to answer.
DEFAULT_USER_TEXT = "Hello."
DEFAULT_IMAGE_QUESTION = "What is this?"


async def handle_connection(
    assistant: Assistant,
    connection: RateLimitedConnection,
    _request: Request,
    record_event: Callable[[events.Event], None],
) -> None:
    items = ItemStore(connection)
    async with AsyncExitStack() as exit_stack:
        session = _RealtimeSession(assistant, items, record_event, exit_stack)
        async for message in connection.receive_messages():
            try:
                await session.dispatch_event(schema.decode_event(message))
            except RealtimeError as error:
                details = {
                    "type": "invalid_request_error",
                    "code": error.code,
                    "message": str(error),
                    "param": error.param,
                    "event_id": schema.extract_event_id(message),
                }
                items.send_event("error", error=details)


class _RealtimeSession:
    def __init__(
        self,
        assistant: Assistant,
        items: ItemStore,
        record_event: Callable[[events.Event], None],
        exit_stack: AsyncExitStack,
    ) -> None:
        self._assistant = assistant
        self._items = items
        self._record_event = record_event
        self._exit_stack = exit_stack
        self._settings = RealtimeSettings(assistant.config, assistant.voice_name)
        self._translator = EventTranslator(items, lambda text: self._conversation.amend_reply(text))
        self._has_conversation = False
        # Transcribes the input while `turn_detection` is null.
        self._asr_listener: Conversation | None = None
        self._uncommitted_audio_s = 0.0
        self._unanswered_text = ""
        self._has_unanswered_image = False
        self._is_reply_pending = False  # A reply is already triggered, so `response.create` adds no turn.
        self._tool_results: dict[str, asyncio.Future[str]] = {}  # By `call_id`.
        items.send_event("session.created", session=self._settings.serialize())

    async def dispatch_event(self, event: schema.ClientEvent) -> None:
        if not self._has_conversation:  # Opened lazily, so that a connection with no events costs nothing.
            await self._open_conversation()
        match event:
            case schema.SessionUpdateEvent(session=update):
                self._settings.apply_update(update)
                await self._configure_conversation()
                self._items.send_event("session.updated", session=self._settings.serialize())
            case schema.AudioAppendEvent(audio=pcm):
                self._append_audio(pcm)
            case schema.AudioCommitEvent():
                await self._commit_audio()
            case schema.AudioClearEvent():
                await self._clear_audio()
            case schema.ItemCreateEvent(item=item):
                await self._create_item(item)
            case schema.ItemRetrieveEvent(item_id=item_id):
                self._retrieve_item(item_id)
            case schema.ItemTruncateEvent(item_id=item_id, audio_end_ms=audio_end_ms):
                self._truncate_item(item_id, audio_end_ms)
            case schema.ResponseCreateEvent(response=response_config):
                self._create_response(response_config or schema.ResponseConfig())
            case schema.ResponseCancelEvent(response_id=response_id):
                self._cancel_response(response_id)

    async def _open_conversation(self) -> None:
        config = self._assistant.config
        config = replace(config, greeting="", visitors=replace(config.visitors, push_to_talk=False))
        self._remote: RemoteConversation = await self._exit_stack.enter_async_context(
            open_remote_conversation(
                self._assistant, config, RATE_HZ, self._on_audio, self._on_event, self._on_tick
            )
        )
        self._conversation: Conversation = self._remote.conversation
        self._exit_stack.push_async_callback(self._close_asr_listener)
        self._has_conversation = True

    async def _configure_conversation(self) -> None:
        settings, conversation = self._settings, self._conversation
        conversation.configure(persona=settings.persona, patience=settings.delay_scale)
        self._translator.has_audio_output = settings.has_audio_output
        definitions = msgspec.to_builtins(settings.enabled_tools)
        conversation.set_client_tools(definitions, self._call_client_tool, deadline_s=TOOL_TIMEOUT_S)
        if settings.turn_detection:
            await self._close_asr_listener()
        elif not self._asr_listener:
            self._asr_listener = self._assistant.listener(RATE_HZ)

    async def _close_asr_listener(self) -> None:
        if self._asr_listener:
            await self._asr_listener.close()
            self._asr_listener = None

    def _on_audio(self, pcm: bytes) -> None:
        self._translator.ensure_response().append_audio(pcm)

    def _on_event(self, event: events.Event) -> None:
        if isinstance(event, events.ReplyEnded) and not self._remote.is_paced:
            event = replace(event, gap_s=0.0)  # Text output has no playback that could underrun.
        self._record_event(event)
        self._translator.translate_event(event)
        if isinstance(event, events.Forgotten):
            self._unanswered_text, self._has_unanswered_image = "", False
        elif isinstance(event, events.UserTurn):
            self._is_reply_pending = self._has_unanswered_image = False

    def _on_tick(self) -> None:
        response = self._translator.active_response
        self._remote.is_paced = not response or response.has_audio
        if response and not self._conversation.busy and not self._conversation.has_events:
            self._translator.finish_response()  # The turn produced no reply.

    def _append_audio(self, pcm: bytes) -> None:
        if len(pcm) % 2:
            message = f"`audio` has {len(pcm)} bytes, which is not a whole number of 16-bit samples."
            raise RealtimeError("invalid_value", message, "audio")
        self._uncommitted_audio_s += schema.get_pcm_duration_s(pcm)
        if self._asr_listener:
            self._asr_listener.hear(np.frombuffer(pcm, "<i2"))
        else:
            self._remote.push_audio(pcm)

    async def _commit_audio(self) -> None:
        if not self._uncommitted_audio_s:
            raise RealtimeError("input_audio_buffer_commit_empty", "The input audio buffer is empty.")
        duration_s, self._uncommitted_audio_s = self._uncommitted_audio_s, 0.0
        if self._asr_listener:
            await self._asr_listener.finish_turn()
            transcript = join_words(
                event.text for event in self._asr_listener.take_events() if isinstance(event, events.UserTurn)
            )
            self._items.add_user_speech(generate_id("item"), transcript, duration_s)
            self._append_unanswered_text(transcript)
        else:
            self._is_reply_pending = True
            self._conversation.hear(np.zeros(round(COMMIT_SILENCE_S * RATE_HZ), np.float32))

    async def _clear_audio(self) -> None:
        self._uncommitted_audio_s = 0.0
        if self._asr_listener:
            await self._asr_listener.drop_turn()
            self._asr_listener.take_events()
        else:
            await self._conversation.drop_turn()
        self._items.send_event("input_audio_buffer.cleared")

    async def _create_item(self, item: schema.MessageItem | schema.FunctionOutputItem) -> None:
        if isinstance(item, schema.FunctionOutputItem):
            self._resolve_tool_call(item)
        else:
            await self._apply_message(item)
            for part in item.content:
                part.image_url = ""  # Stored items must not retain image data.
        self._items.finish_item(self._items.add_item(msgspec.to_builtins(item)))

    def _resolve_tool_call(self, item: schema.FunctionOutputItem) -> None:
        if all(item.call_id != stored.get("call_id") for stored in self._items.items_by_id.values()):
            raise RealtimeError("invalid_value", "No function call has this `call_id`.", "item.call_id")
        if (result := self._tool_results.pop(item.call_id, None)) and not result.done():
            result.set_result(item.output)
        self._is_reply_pending = True

    async def _apply_message(self, item: schema.MessageItem) -> None:
        text = join_words(part.text for part in item.content)
        _validate_text_length("The message", text)
        if item.role == "user":
            if images := [part for part in item.content if part.type == "input_image"]:
                await self._set_frame(images[-1].image_url)  # A conversation has one current frame.
            self._append_unanswered_text(text)
        elif item.role == "assistant":
            self._conversation.remember(self._unanswered_text, text)
            self._unanswered_text = ""
        else:
            persona = f"{self._settings.persona}\n{text}".strip()
            _validate_text_length("`instructions` with this system message", persona)
            self._settings.persona = persona
            self._conversation.configure(persona=persona)

    async def _set_frame(self, image_url: str) -> None:
        """Decode a data URI into the current frame. No other URL is ever fetched."""
        header, _, payload = image_url.partition(",")
        try:
            if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
                raise PictureError("`image_url` must be a base64 data URI")
            await asyncio.to_thread(self._conversation.see, base64.b64decode(payload))
        except (PictureError, ValueError) as error:
            raise RealtimeError("invalid_value", f"Invalid image: {error}.", "item.content") from None
        self._has_unanswered_image = True

    def _append_unanswered_text(self, text: str) -> None:
        self._unanswered_text = join_words([self._unanswered_text, text])[-MAX_TEXT_CHARACTERS:].strip()

    def _retrieve_item(self, item_id: str) -> None:
        if item_id not in self._items.items_by_id:
            raise RealtimeError("item_retrieve_invalid_item_id", "No item has this `item_id`.", "item_id")
        self._items.send_event("conversation.item.retrieved", item=self._items.items_by_id[item_id])

    def _truncate_item(self, item_id: str, audio_end_ms: int) -> None:
        item = self._items.items_by_id.get(item_id, {})
        if item.get("role") != "assistant":
            raise RealtimeError("invalid_value", "No assistant message has this `item_id`.", "item_id")
        active, last = self._translator.active_response, self._translator.last_message_response
        if active and active.message and active.message["id"] == item_id:
            active.pending_truncation_ms = audio_end_ms
            self._conversation.interrupt()
        elif last and last.message and last.message["id"] == item_id:
            self._conversation.amend_reply(last.truncate(audio_end_ms))
        elif item["content"]:  # Empty content was cleared by a reset, and needs no truncation.
            raise RealtimeError("unsupported_value", "Only the latest reply can be truncated.", "item_id")
        self._items.send_event(
            "conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=audio_end_ms
        )

    def _create_response(self, config: schema.ResponseConfig) -> None:
        translator, instructions = self._translator, (config.instructions or "").strip()
        if instructions and (self._unanswered_text or self._is_reply_pending):
            message = "`response.instructions` cannot be combined with a user message; use `session.update`."
            raise RealtimeError("unsupported_value", message, "response.instructions")
        text = self._unanswered_text or instructions
        if translator.active_response and (text or not self._is_reply_pending):
            raise RealtimeError("conversation_already_has_active_response", "A response is in progress.")
        translator.ensure_response("audio" in config.output_modalities if config.output_modalities else None)
        was_reply_pending, self._is_reply_pending = self._is_reply_pending, False
        if text:
            self._send_user_text(text)
        elif was_reply_pending or translator.is_user_speaking:
            return
        elif self._has_unanswered_image:
            self._send_user_text(DEFAULT_IMAGE_QUESTION)
        elif greeting := self._assistant.config.greeting.strip():
            self._conversation.say(greeting)
        else:
            self._send_user_text(DEFAULT_USER_TEXT)

    def _send_user_text(self, text: str) -> None:
        self._unanswered_text = ""
        self._translator.client_turns.append(text)
        self._conversation.send_text(text)

    def _cancel_response(self, response_id: str | None) -> None:
        response = self._translator.active_response
        if not response or response_id not in (None, response.id):
            raise RealtimeError("response_cancel_not_active", "The response is not in progress.")
        self._conversation.interrupt()
        if not response.message:
            self._translator.finish_response("client_cancelled")

    async def _call_client_tool(self, name: str, /, **arguments: Any) -> str:
        """Send a function call to the client, and wait for its `function_call_output`."""
        response = self._translator.ensure_response()
        call_id = response.add_function_call(name, msgspec.json.encode(arguments).decode())
        self._tool_results[call_id] = asyncio.Future()
        if not response.message:
            self._translator.finish_response()
        try:
            return await self._tool_results[call_id]
        finally:
            self._tool_results.pop(call_id, None)


def _validate_text_length(subject: str, text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        message = f"{subject} has {len(text)} characters; the limit is {MAX_TEXT_CHARACTERS}."
        raise RealtimeError("invalid_value", message, "item.content")
