"""A Realtime session's most recent conversation items, and the server events that announce them."""

import secrets
from typing import Any

from duplexrt.server.connection import RateLimitedConnection

MAX_STORED_ITEMS = 64

Json = dict[str, Any]


def generate_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(10)}"


def build_item(status: str, fields: Json) -> Json:
    """Return a conversation item. `fields` may override the generated `id` and the `status`."""
    return {"id": generate_id("item"), "object": "realtime.item", "status": status} | fields


class ItemStore:
    def __init__(self, connection: RateLimitedConnection) -> None:
        self.items_by_id: dict[str, Json] = {}
        self._connection = connection

    @property
    def last_item_id(self) -> str | None:
        return next(reversed(self.items_by_id), None)

    def send_event(self, event_type: str, /, **fields: Any) -> None:
        self._connection.send({"type": event_type, "event_id": generate_id("event"), **fields})

    def add_item(self, fields: Json) -> Json:
        item = build_item("completed", fields)
        self.send_event("conversation.item.added", previous_item_id=self.last_item_id, item=item)
        self.items_by_id[item["id"]] = item
        if len(self.items_by_id) > MAX_STORED_ITEMS:
            del self.items_by_id[next(iter(self.items_by_id))]
        return item

    def finish_item(self, item: Json) -> None:
        self.send_event("conversation.item.done", item=item)

    def add_user_speech(self, item_id: str, transcript: str, duration_s: float) -> None:
        self.send_event("input_audio_buffer.committed", previous_item_id=self.last_item_id, item_id=item_id)
        content = [{"type": "input_audio", "transcript": transcript}]
        item = self.add_item({"id": item_id, "type": "message", "role": "user", "content": content})
        self.send_event(
            "conversation.item.input_audio_transcription.completed",
            item_id=item_id,
            content_index=0,
            transcript=transcript,
            usage={"type": "duration", "seconds": duration_s},
        )
        self.finish_item(item)

    def clear_content(self) -> None:
        """Drop all content. Assistant items keep their ids, because a client may still truncate one."""
        replies = (item for item in self.items_by_id.values() if item.get("role") == "assistant")
        self.items_by_id = {item["id"]: item | {"content": []} for item in replies}
