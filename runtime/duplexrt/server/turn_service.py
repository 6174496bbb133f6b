"""SoulX-Duplug's /turn protocol on any Listener: each audio message is answered with the user's turn state."""

import asyncio
import base64
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any
from uuid import UUID

import msgspec
import numpy as np
from websockets import CloseCode, State
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from duplexrt import events
from duplexrt.assistant import Assistant
from duplexrt.conversation import Conversation
from duplexrt.server.connection import JSON_DECODE_ERRORS, close_with_reason
from duplexrt.text.words import join_words, split_words
from duplexrt.utils.arrays import BLOCK_SAMPLES, CLOCK_RATE_HZ, Floats, ms_to_samples

MAX_SESSIONS = 16
SESSION_IDLE_TIMEOUT_S = 60
RESUME_TIMEOUT_S = 5  # Replaces the idle timeout once a session's connection has closed.
SWEEP_INTERVAL_S = 10
STATE_INTERVAL_SAMPLES = ms_to_samples(160)  # The protocol reports `blank` until this much new audio arrives.
# A response waits for inference until it lags the audio by this much. Upstream's client times out after 1 s.
MAX_LAG_S = 0.6


class _TurnRequest(msgspec.Struct):
    type: Any = None
    session_id: Annotated[str, msgspec.Meta(max_length=256)] | int | None = None
    audio: Any = None


class _TurnSession:
    def __init__(self, session_id: str | int, connection: ServerConnection, listener: Conversation) -> None:
        self.session_id = session_id
        self.connection = connection
        self.client_host = _get_client_host(connection)
        self.listener = listener
        self.lock = asyncio.Lock()
        self._last_used_s = time.monotonic()
        self._partial_block = np.zeros(0, np.float32)
        self._processed_samples = 0
        self._lag_s = 0.0
        self._is_user_speaking = False
        self._has_word_events = False  # SoulX-Duplug's listener reports new words itself.
        self._final_transcripts: deque[str] = deque(maxlen=64)
        self._new_words: list[str] = []
        self._recent_text = ""

    @property
    def is_expired(self) -> bool:
        timeout_s = SESSION_IDLE_TIMEOUT_S if self.connection.state is State.OPEN else RESUME_TIMEOUT_S
        return time.monotonic() - self._last_used_s > timeout_s and not self.lock.locked()

    async def process_audio(self, samples: Floats) -> dict[str, str]:
        """Run the listener on `samples`, and return the `state` object of the response."""
        start_s, duration_s = time.monotonic(), len(samples) / CLOCK_RATE_HZ
        samples = np.concatenate([self._partial_block, samples])
        samples, self._partial_block = np.split(samples, [len(samples) - len(samples) % BLOCK_SAMPLES])
        await self.listener.process(samples, duration_s + MAX_LAG_S - self._lag_s)
        self._last_used_s = time.monotonic()
        self._lag_s = max(self._lag_s + self._last_used_s - start_s - duration_s, 0)
        for event in self.listener.take_events():
            self._apply_event(event)
        previous_interval = self._processed_samples // STATE_INTERVAL_SAMPLES
        self._processed_samples += len(samples)
        is_same_interval = self._processed_samples // STATE_INTERVAL_SAMPLES == previous_interval
        if is_same_interval and not self._final_transcripts:
            return {"state": "blank", "asr_segment": "", "asr_buffer": ""}
        asr_fields = {"asr_segment": join_words(self._new_words), "asr_buffer": self._recent_text}
        self._new_words = []
        if not self._final_transcripts:
            return {"state": "nonidle" if self._is_user_speaking else "idle", **asr_fields}
        if not self._is_user_speaking:
            self._recent_text = ""
        return {"state": "speak", "text": self._final_transcripts.popleft(), **asr_fields}

    def _apply_event(self, event: events.Event) -> None:
        match event:
            case events.UserStateChanged(state=state):
                self._is_user_speaking = state == "nonidle"
            case events.UserTurn(text=text):
                self._final_transcripts.append(text)
            case events.UserWords(new=new_text, recent=recent_text):
                self._has_word_events, self._recent_text = True, recent_text
                self._new_words += split_words(new_text)
            case events.UserTranscript(text=text) if not self._has_word_events:
                self._new_words += split_words(text)[len(split_words(self._recent_text)) :]
                self._recent_text = text


class TurnService:
    """A session belongs to one connection, so clients that choose the same `session_id` never share one.

    The exception is upstream's client, which generates a UUID and reconnects after a timeout. See `_can_resume`.
    """

    def __init__(self, assistant: Assistant) -> None:
        self._assistant = assistant
        self._sessions: list[_TurnSession] = []

    async def handle_connection(self, connection: ServerConnection) -> None:
        try:
            with suppress(ConnectionClosed):
                async for frame in connection:
                    if rejection := await self._handle_frame(connection, frame):
                        await close_with_reason(connection, *rejection)
        finally:
            await self._close_sessions(
                lambda session: session.connection is connection and not _is_uuid(session.session_id)
            )

    async def expire_sessions(self) -> None:
        """Close idle sessions periodically, and all sessions when cancelled."""
        try:
            while True:
                await asyncio.sleep(SWEEP_INTERVAL_S)
                await self._close_sessions(lambda session: session.is_expired)
        finally:
            await self._close_sessions(lambda _: True)

    async def _close_sessions(self, predicate: Callable[[_TurnSession], bool]) -> None:
        closed_sessions = [session for session in self._sessions if predicate(session)]
        self._sessions = [session for session in self._sessions if session not in closed_sessions]
        await asyncio.gather(*(session.listener.close() for session in closed_sessions))

    async def _handle_frame(self, connection: ServerConnection, frame: str | bytes) -> tuple[int, str] | None:
        """Respond to one frame. Returns a close code and reason if the connection must be closed."""
        try:
            request = msgspec.json.decode(frame, type=_TurnRequest)
        except JSON_DECODE_ERRORS as error:
            return CloseCode.INVALID_DATA, str(error)
        if request.type != "audio":
            return None
        if (session_id := request.session_id) is None:
            return CloseCode.INVALID_DATA, "the message has no session_id"
        try:
            samples = np.frombuffer(base64.b64decode(request.audio), "<f4")
        except (ValueError, TypeError):
            return None  # Upstream also ignores undecodable audio.
        if not (session := self._acquire_session(connection, session_id)):
            return CloseCode.TRY_AGAIN_LATER, f"the limit of {MAX_SESSIONS} sessions is reached"
        async with session.lock:
            state = await session.process_audio(samples)
        response = {"type": "turn_state", "session_id": session_id, "state": state, "ts": time.time()}
        await connection.send(msgspec.json.encode(response), text=True)
        return None

    def _acquire_session(self, connection: ServerConnection, session_id: str | int) -> _TurnSession | None:
        """Return the connection's session, or a resumed one, or a new one. Returns None at MAX_SESSIONS."""
        candidates = [session for session in self._sessions if session.session_id == session_id]
        for session in candidates:
            if session.connection is connection:
                return session
        for session in candidates:
            if _can_resume(session, connection):
                session.connection = connection
                return session
        if len(self._sessions) >= MAX_SESSIONS:
            return None
        self._sessions.append(_TurnSession(session_id, connection, self._assistant.listener()))
        return self._sessions[-1]


def _can_resume(session: _TurnSession, connection: ServerConnection) -> bool:
    """Return whether `connection` is the session's own client reconnecting.

    Only a UUID identifies a client. Any other id may be a constant that several clients use.
    """
    return (
        _is_uuid(session.session_id)
        and session.connection.state is not State.OPEN
        and not session.is_expired
        and session.client_host == _get_client_host(connection)
    )


def _is_uuid(session_id: str | int) -> bool:
    try:
        return UUID(str(session_id)).version is not None
    except ValueError:
        return False


def _get_client_host(connection: ServerConnection) -> str:
    return str(connection.remote_address[0]) if connection.remote_address else ""
