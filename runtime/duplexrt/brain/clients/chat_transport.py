"""HTTP requests to an OpenAI-compatible endpoint: retries, timeouts, size limits and error classification."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx2
import msgspec

from duplexrt.brain.protocol import BrainError, BrainErrorCode, make_brain_error
from duplexrt.utils.auth import is_loopback

CONNECT_TIMEOUT_S = 3
RETRY_DELAYS_S = (0.3, 1.0)  # the minimum; a Retry-After header can extend them
MAX_RESPONSE_BYTES = 4 << 20
MAX_ERROR_CHARACTERS = 4000
STATUS_ERROR_CODES: dict[int, BrainErrorCode] = {
    401: "refused",
    403: "refused",
    408: "timeout",
    429: "busy",
    503: "busy",
    504: "timeout",
}
# No status or error code for these is common to all servers, so the error body is searched.
CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](length|size|window|limit)|prompt is too long|maximum (number of tokens|model length)", re.I
)
NON_CHAT_MODEL_PATTERN = re.compile(r"does not support chat|not a chat model", re.I)
CONTENT_FILTER_PATTERN = re.compile(r"content_(filter|policy)", re.I)


class ContextOverflowError(BrainError):
    """The request does not fit in the model's context window."""


class NonChatModelError(BrainError):
    """The requested model does not support chat completions."""


class ChatTransport:
    def __init__(self, url: str, key: str, timeout_s: float) -> None:
        self._key = key
        self._timeout_s = timeout_s
        base_url = httpx2.URL(url)
        self._client = httpx2.AsyncClient(
            base_url=base_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(timeout_s, connect=CONNECT_TIMEOUT_S),
            # An HTTP_PROXY would receive a loopback endpoint's key unencrypted.
            trust_env=base_url.scheme == "https" or not is_loopback(base_url.host),
        )

    async def close(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def open_request(
        self, method: str, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[AsyncIterator[str]]:
        """Yield the JSON documents of the response. Transport and parse errors in the context become BrainError."""
        try:
            response = await self._send_with_retries(self._client.build_request(method, path, json=body))
            async with aclosing(response), aclosing(_read_documents(response)) as documents:
                if not response.is_success:
                    raise self.classify_error(
                        f"HTTP {response.status_code} from {response.url}",
                        await self._read_error_body(response),
                        STATUS_ERROR_CODES.get(response.status_code, "failed"),
                    )
                yield documents
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            message = f"cannot connect to {self._client.base_url}: {error!r}"
            raise make_brain_error("unreachable", message) from None
        except (httpx2.TimeoutException, asyncio.TimeoutError):
            raise make_brain_error(
                "timeout", f"the endpoint sent no content for {self._timeout_s:g} s"
            ) from None
        except httpx2.HTTPError as error:
            message = f"the request failed with {type(error).__name__}"
            raise BrainError("lost", self._format_detail(message, str(error)), message) from None
        except (msgspec.DecodeError, UnicodeError) as error:
            message = "the response is malformed"
            raise BrainError("garbled", self._format_detail(message, str(error)), message) from None

    def classify_error(
        self, message: str, error_body: str, error_code: BrainErrorCode = "failed"
    ) -> BrainError:
        """Return the error for a server's `error_body`. The body may quote the user, so only `message` is logged."""
        detail = self._format_detail(message, error_body)
        if error_code == "failed":
            if CONTEXT_OVERFLOW_PATTERN.search(error_body):
                return ContextOverflowError("too_long", detail, f"{message}: the context window is exceeded")
            if NON_CHAT_MODEL_PATTERN.search(error_body):
                return NonChatModelError("failed", detail, f"{message}: set `brain.model` to a chat model")
            if CONTENT_FILTER_PATTERN.search(error_body):
                error_code = "filtered"
        return BrainError(error_code, detail, message)

    def _format_detail(self, message: str, server_text: str) -> str:
        if self._key:  # some servers quote the key that they reject
            server_text = server_text.replace(self._key, "[key]")
        return f"{message}: {server_text}"[:MAX_ERROR_CHARACTERS]

    async def _read_error_body(self, response: httpx2.Response) -> str:
        """Return an empty string for an unreadable body, so that the status is still reported."""
        with suppress(BrainError, httpx2.HTTPError, asyncio.TimeoutError):
            body = await asyncio.wait_for(_join_chunks(_read_chunks(response)), self._timeout_s)
            return body.decode(errors="replace")
        return ""

    async def _send_with_retries(self, request: httpx2.Request) -> httpx2.Response:
        """Retry only requests that the endpoint cannot have processed, because it may have side effects."""
        remaining_s = self._timeout_s
        for delay_s in RETRY_DELAYS_S:
            with suppress(httpx2.ConnectError):
                response = await self._client.send(request, stream=True)
                retry_after_s = get_retry_after_s(response)
                if retry_after_s is None or retry_after_s > remaining_s:
                    return response
                remaining_s -= retry_after_s
                delay_s = max(delay_s, retry_after_s)
                await response.aclose()
            await asyncio.sleep(delay_s)
        return await self._client.send(request, stream=True)


def get_retry_after_s(response: httpx2.Response) -> float | None:
    """Return the delay that the server asks for before a retry, or None if `response` allows no retry."""
    header = response.headers.get("Retry-After", "")
    if not (response.status_code == 429 or (response.status_code == 503 and header)):
        return None
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(header):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0


async def _read_chunks(response: httpx2.Response) -> AsyncIterator[bytes]:
    size_bytes = 0
    async for chunk in response.aiter_bytes():
        if (size_bytes := size_bytes + len(chunk)) > MAX_RESPONSE_BYTES:
            raise make_brain_error("too_long", f"the response exceeds {MAX_RESPONSE_BYTES} bytes")
        yield chunk


async def _join_chunks(chunks: AsyncIterator[bytes]) -> bytes:
    return b"".join([chunk async for chunk in chunks])


async def _read_documents(response: httpx2.Response) -> AsyncGenerator[str, None]:
    """Yield the data of each server-sent event, or the whole body if the server did not stream.

    The first byte selects the format, because some servers send a wrong Content-Type.
    """
    chunks, first_chunk = _read_chunks(response), b""
    async for chunk in chunks:
        if first_chunk := chunk.lstrip():
            break
    if first_chunk.startswith(b"{"):
        yield (first_chunk + await _join_chunks(chunks)).decode()
        return

    async def read_event_stream() -> AsyncIterator[bytes]:
        yield first_chunk
        async for chunk in chunks:
            yield chunk
        yield b"\n\n"  # some servers do not terminate their last event

    headers = {"Content-Type": "text/event-stream; charset=utf-8"}
    stream = httpx2.Response(200, headers=headers, content=read_event_stream(), request=response.request)
    async for event in httpx2.EventSource(stream, max_event_size=None):
        if data := event.data.strip():
            yield data
