"""A client's WebSocket connection, with rate, buffer and idle limits that protect the other clients."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from websockets import CloseCode
from websockets.asyncio.server import ServerConnection, broadcast

BURST_BYTES = 4 << 20  # About one minute of audio.
MAX_BYTES_PER_SECOND = 256 << 10
MIN_MESSAGE_COST_BYTES = 1024  # Bounds the rate of short messages.
MAX_WRITE_BUFFER_BYTES = 1 << 20
MAX_CLOSE_REASON_BYTES = 120
IDLE_TIMEOUT_S = 300
# What msgspec raises for a message that is not valid JSON of the expected type.
JSON_DECODE_ERRORS = msgspec.DecodeError, UnicodeError, RecursionError


async def close_with_reason(connection: ServerConnection, code: int, reason: str) -> None:
    """Close `connection`, with `reason` escaped to ASCII and truncated to fit a close frame."""
    await connection.close(code, ascii(reason)[1:-1][:MAX_CLOSE_REASON_BYTES])


class RateLimitedConnection:
    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection

    def send(self, message: Any) -> None:
        """Send bytes as a binary frame and anything else as JSON, without blocking.

        Aborts the connection if the client has more than MAX_WRITE_BUFFER_BYTES unread.
        """
        transport = self._connection.transport
        if transport.get_write_buffer_size() > MAX_WRITE_BUFFER_BYTES:
            transport.abort()
        elif not transport.is_closing():
            frame = message if isinstance(message, bytes) else msgspec.json.encode(message).decode()
            broadcast([self._connection], frame)

    async def close(self, code: int, reason: str) -> None:
        await close_with_reason(self._connection, code, reason)

    async def receive_messages(self) -> AsyncIterator[str | bytes]:
        """Yield messages until the client exceeds its token bucket or IDLE_TIMEOUT_S."""
        bucket_bytes, last_refill_s = float(BURST_BYTES), time.monotonic()
        while True:
            try:
                message = await asyncio.wait_for(self._connection.recv(), IDLE_TIMEOUT_S)
            except asyncio.TimeoutError:
                await self.close(CloseCode.GOING_AWAY, f"no message was received for {IDLE_TIMEOUT_S} s")
                return
            now_s = time.monotonic()
            bucket_bytes = min(bucket_bytes + (now_s - last_refill_s) * MAX_BYTES_PER_SECOND, BURST_BYTES)
            bucket_bytes -= max(len(message), MIN_MESSAGE_COST_BYTES)
            last_refill_s = now_s
            if bucket_bytes < 0:
                reason = f"the rate limit of {MAX_BYTES_PER_SECOND} bytes per second is exceeded"
                await self.close(CloseCode.POLICY_VIOLATION, reason)
                return
            yield message
            await asyncio.sleep(0)  # A backlog of messages must not starve the other clients' audio.
