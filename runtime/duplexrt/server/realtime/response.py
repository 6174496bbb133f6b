"""One response, from `response.created` to `response.done`: at most one message, and any function calls."""

from duplexrt.events import ReplyOrigin
from duplexrt.server.realtime.items import ItemStore, Json, build_item, generate_id
from duplexrt.server.realtime.schema import get_pcm_duration_s


class RealtimeResponse:
    def __init__(self, items: ItemStore, has_audio: bool) -> None:
        self.id = generate_id("resp")
        self.has_audio = has_audio
        self.message: Json | None = None
        self.pending_truncation_ms: int | None = None  # Applied when the response finishes.
        self.origin: ReplyOrigin | None = None  # Known just after the first audio is sent.
        self._text = ""
        self._items = items
        self._send_event = items.send_event
        self._output_items: list[Json] = []
        self._sent_audio_ms = 0.0
        self._text_timeline: list[tuple[int, int]] = []  # (audio sent in ms, text length at that time)
        self._send_event("response.created", response=self._build_response_object("in_progress"))

    def append_audio(self, pcm: bytes) -> None:
        content_ids = self._ensure_message()
        self._sent_audio_ms += 1000 * get_pcm_duration_s(pcm)
        if self.has_audio:
            extension = {"origin": self.origin} if self.origin else {}
            self._send_event("response.output_audio.delta", **content_ids, **extension, delta=pcm)

    def update_text(self, full_text: str) -> None:
        """Send the suffix of `full_text` that has not been sent yet."""
        if delta := full_text[len(self._text) :]:
            channel = "output_audio_transcript" if self.has_audio else "output_text"
            self._send_event(f"response.{channel}.delta", **self._ensure_message(), delta=delta)
            self._text = full_text
            self._text_timeline.append((int(self._sent_audio_ms), len(full_text)))

    def add_function_call(self, name: str, arguments: str) -> str:
        """Send a complete function call, and return its `call_id`."""
        call_id = generate_id("call")
        call = {"call_id": call_id, "name": name, "arguments": arguments}
        item = self._add_output_item({"type": "function_call", **call, "arguments": ""})
        item_ids = self._get_item_ids(item)
        self._send_event(
            "response.function_call_arguments.delta", **item_ids, call_id=call_id, delta=arguments
        )
        self._send_event("response.function_call_arguments.done", **item_ids, **call)
        self._finish_output_item(item, status="completed", arguments=arguments)
        return call_id

    def truncate(self, audio_end_ms: int) -> str:
        """Keep only the text that was played by `audio_end_ms`, and return it."""
        lengths = (length for sent_ms, length in self._text_timeline if sent_ms <= audio_end_ms)
        self._text = self._text[: max(lengths, default=0)]
        if self.message:
            self.message["content"] = [self._build_item_content()]
        return self._text

    def finish(self, cancel_reason: str | None = None) -> None:
        if self.message:
            content_ids = self._ensure_message()
            if self.has_audio:
                self._send_event("response.output_audio.done", **content_ids)
                self._send_event(
                    "response.output_audio_transcript.done", **content_ids, transcript=self._text
                )
            else:
                self._send_event("response.output_text.done", **content_ids, text=self._text)
            self._send_event("response.content_part.done", **content_ids, part=self._build_content_part())
            status = "incomplete" if cancel_reason else "completed"
            self._finish_output_item(self.message, status=status, content=[self._build_item_content()])
        response = self._build_response_object("cancelled" if cancel_reason else "completed")
        details = {"type": "cancelled", "reason": cancel_reason} if cancel_reason else None
        self._send_event("response.done", response=response | {"status_details": details})

    def _ensure_message(self) -> Json:
        """Create the message if there is none, and return the event fields that identify its content."""
        if not self.message:
            self.message = self._add_output_item({"type": "message", "role": "assistant", "content": []})
            self._send_event(
                "response.content_part.added", **self._ensure_message(), part=self._build_content_part()
            )
        return self._get_item_ids(self.message) | {"content_index": 0}

    def _get_item_ids(self, item: Json) -> Json:
        return {"response_id": self.id, "item_id": item["id"], "output_index": self._output_items.index(item)}

    def _build_content_part(self) -> Json:
        if self.has_audio:
            return {"type": "audio", "transcript": self._text}
        return {"type": "text", "text": self._text}

    def _build_item_content(self) -> Json:
        return self._build_content_part() | {"type": "output_audio" if self.has_audio else "output_text"}

    def _add_output_item(self, fields: Json) -> Json:
        item, index = build_item("in_progress", fields), len(self._output_items)
        self._send_event("response.output_item.added", response_id=self.id, output_index=index, item=item)
        self._output_items.append(stored_item := self._items.add_item(item))
        return stored_item

    def _finish_output_item(self, item: Json, **fields: object) -> None:
        item.update(fields)
        index = self._output_items.index(item)
        self._send_event("response.output_item.done", response_id=self.id, output_index=index, item=item)
        self._items.finish_item(item)

    def _build_response_object(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "output": self._output_items,
            "output_modalities": ["audio" if self.has_audio else "text"],
        }
