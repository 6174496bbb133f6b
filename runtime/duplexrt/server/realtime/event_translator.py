"""Translates conversation events into Realtime server events."""

from collections import deque
from collections.abc import Callable

from duplexrt import events
from duplexrt.server.realtime.items import ItemStore, generate_id
from duplexrt.server.realtime.response import RealtimeResponse


class EventTranslator:
    def __init__(self, items: ItemStore, on_truncate: Callable[[str], None]) -> None:
        self.has_audio_output = True  # The default for new responses.
        self.active_response: RealtimeResponse | None = None
        self.last_message_response: RealtimeResponse | None = None
        self.client_turns: deque[str] = deque(maxlen=8)  # Sent by the client, so not echoed as items.
        self._items = items
        self._on_truncate = on_truncate
        self._speech_item_id = ""  # Set between `speech_started` and `speech_stopped`.
        self._speech_start_ms: int | None = None

    @property
    def is_user_speaking(self) -> bool:
        return self._speech_start_ms is not None

    def ensure_response(self, has_audio: bool | None = None) -> RealtimeResponse:
        """Return the active response, creating one if there is none."""
        if not self.active_response:
            self.active_response = RealtimeResponse(
                self._items, self.has_audio_output if has_audio is None else has_audio
            )
        return self.active_response

    def finish_response(self, cancel_reason: str | None = None) -> None:
        response, self.active_response = self.active_response, None
        if not response:
            return
        response.finish(cancel_reason)
        if response.message:
            self.last_message_response = response
        if response.pending_truncation_ms is not None:
            self._on_truncate(response.truncate(response.pending_truncation_ms))

    def translate_event(self, event: events.Event) -> None:
        now_ms = round(1000 * event.t)
        match event:
            case events.UserStateChanged(state="nonidle"):
                self._speech_start_ms = self._speech_start_ms or now_ms
                # Clients flush playback on `speech_started`, so during a reply it is deferred to the reply's end.
                if not (self.active_response and self.active_response.message):
                    self._send_speech_started()
            case events.UserStateChanged(state="idle"):
                self._send_speech_stopped(now_ms)
            case events.UserTurn(text=text) if text in self.client_turns:
                self.client_turns.remove(text)
            case events.UserTurn(text=text):
                self._send_speech_started()
                duration_s = (now_ms - (self._speech_start_ms or now_ms)) / 1000
                self._items.add_user_speech(self._send_speech_stopped(now_ms), text, duration_s)
                self.ensure_response()
            case events.ReplyStarted(origin=origin) if self.active_response:
                self.active_response.origin = origin
            case events.ReplyProgress(text=text):
                self.ensure_response().update_text(text)
            case events.ReplyEnded(interrupted=interrupted):
                if self.is_user_speaking:
                    self._send_speech_started()
                cancel_reason = "turn_detected" if self.is_user_speaking else "client_cancelled"
                self.finish_response(cancel_reason if interrupted else None)
            case events.Forgotten():
                self._items.clear_content()
                self.last_message_response = None

    def _send_speech_started(self) -> None:
        if not self._speech_item_id:
            self._speech_item_id = generate_id("item")
            self._items.send_event(
                "input_audio_buffer.speech_started",
                audio_start_ms=self._speech_start_ms or 0,
                item_id=self._speech_item_id,
            )

    def _send_speech_stopped(self, now_ms: int) -> str:
        """Return the speech's item id, which is empty if `speech_started` was not sent."""
        item_id, self._speech_item_id, self._speech_start_ms = self._speech_item_id, "", None
        if item_id:
            self._items.send_event("input_audio_buffer.speech_stopped", audio_end_ms=now_ms, item_id=item_id)
        return item_id
