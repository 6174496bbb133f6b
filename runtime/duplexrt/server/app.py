"""The server's entry point: request authorization and routing."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from websockets import CloseCode
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from duplexrt.assistant import Assistant
from duplexrt.events import Event
from duplexrt.server.connection import RateLimitedConnection
from duplexrt.server.kiosk import handler as kiosk_handler
from duplexrt.server.metrics import ServerMetrics, log_event
from duplexrt.server.realtime import session as realtime_session
from duplexrt.server.turn_service import TurnService
from duplexrt.utils import auth

MAX_CONNECTIONS = 128
MAX_MESSAGE_BYTES = 1 << 20
CLOSE_TIMEOUT_S = 2
TURN_SERVICE_PATH = "/turn"

ConversationHandler = Callable[
    [Assistant, RateLimitedConnection, Request, Callable[[Event], None]], Awaitable[None]
]
CONVERSATION_HANDLERS: dict[str, ConversationHandler] = {
    "/v1/realtime": realtime_session.handle_connection,
    "/conversation": kiosk_handler.handle_connection,
}


@asynccontextmanager
async def serving(
    assistant: Assistant,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str = "",
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[int]:
    """Serve `assistant` until the context exits. Yields the bound port."""
    auth.validate_bind_address(host, token)
    router = _RequestRouter(assistant, token)
    expiry_task = asyncio.create_task(router.turn_service.expire_sessions())
    try:
        async with serve(
            router.handle_connection,
            host,
            port,
            process_request=router.process_request,
            max_size=MAX_MESSAGE_BYTES,
            max_queue=4,
            compression=None,
            ping_timeout=None,  # SoulX-Duplug's client answers pings only while it waits for a response.
            close_timeout=CLOSE_TIMEOUT_S,
            server_header=None,
            ssl=tls,
            logger=auth.websockets_logger,
        ) as server:
            yield next(iter(server.sockets)).getsockname()[1]
    finally:
        expiry_task.cancel()
        await asyncio.wait([expiry_task])


class _RequestRouter:
    def __init__(self, assistant: Assistant, token: str) -> None:
        self.turn_service = TurnService(assistant)
        self._assistant = assistant
        self._token = token
        self._settings = assistant.config.serve
        self._metrics = ServerMetrics(self._settings.log_transcripts)
        self._handlers = {} if assistant.silent else CONVERSATION_HANDLERS
        self._static_files = {} if assistant.silent else kiosk_handler.load_static_files()
        self._conversation_count = 0
        self._metrics.conversations.set_function(lambda: self._conversation_count)

    def process_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return the HTTP response to `request`, or None to continue with the WebSocket handshake."""
        path = _get_path(request)
        if path in self._static_files:
            return _build_response(connection, HTTPStatus.OK, *self._static_files[path])
        if path == "/health":
            return self._build_health_response(connection)
        if rejection := self._find_rejection(connection, request):
            status, reason = rejection
            self._metrics.rejections.labels(status.value).inc()
            return connection.respond(status, f"{reason}\n")
        if path == "/metrics":
            return _build_response(
                connection, HTTPStatus.OK, CONTENT_TYPE_LATEST, self._metrics.render_text()
            )
        return None

    async def handle_connection(self, connection: ServerConnection) -> None:
        assert connection.request
        if _get_path(connection.request) == TURN_SERVICE_PATH:
            await self.turn_service.handle_connection(connection)
        elif self._is_full:  # The last slot was taken during the handshake.
            await connection.close(CloseCode.TRY_AGAIN_LATER, "the conversation limit is reached")
        else:
            await self._run_conversation(connection, connection.request)

    @property
    def _is_full(self) -> bool:
        return self._conversation_count >= self._settings.conversations

    async def _run_conversation(self, connection: ServerConnection, request: Request) -> None:
        path, conversation_id = _get_path(request), connection.id.hex[:12]
        record_event = partial(self._metrics.record_event, conversation_id)
        self._conversation_count += 1
        log_event("connection.opened", conversation=conversation_id, path=path)
        try:
            with suppress(ConnectionClosed):
                await self._handlers[path](
                    self._assistant, RateLimitedConnection(connection), request, record_event
                )
        finally:
            self._conversation_count -= 1
            log_event("connection.closed", conversation=conversation_id, code=connection.close_code)

    def _build_health_response(self, connection: ServerConnection) -> Response:
        is_healthy = self._assistant.healthy
        body = {
            "healthy": is_healthy,
            "conversations": self._conversation_count,
            "limit": self._settings.conversations,
        }
        status = HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE
        return _build_response(connection, status, "application/json", msgspec.json.encode(body).decode())

    def _find_rejection(
        self, connection: ServerConnection, request: Request
    ) -> tuple[HTTPStatus, str] | None:
        """Return the status and reason with which to reject `request`, or None to accept it."""
        path, known_paths = _get_path(request), [*self._handlers, TURN_SERVICE_PATH, "/metrics"]
        if not auth.is_authorized(request, self._token):
            return HTTPStatus.UNAUTHORIZED, "The token is missing or invalid."
        if not auth.is_allowed_origin(request, self._token, self._settings.origins):
            return HTTPStatus.FORBIDDEN, "The request's origin is not listed in `serve.origins`."
        if path not in known_paths:
            return HTTPStatus.NOT_FOUND, f"Unknown path; expected {', '.join(known_paths)} or /health."
        if path in self._handlers and self._is_full:
            limit = self._settings.conversations
            return HTTPStatus.SERVICE_UNAVAILABLE, f"The limit `serve.conversations` = {limit} is reached."
        if path == TURN_SERVICE_PATH and len(connection.server.connections) >= MAX_CONNECTIONS:
            return HTTPStatus.SERVICE_UNAVAILABLE, f"The limit of {MAX_CONNECTIONS} connections is reached."
        return None


def _get_path(request: Request) -> str:
    return request.path.partition("?")[0]


def _build_response(
    connection: ServerConnection, status: HTTPStatus, content_type: str, body: str
) -> Response:
    response = connection.respond(status, body)
    del response.headers["Content-Type"]
    response.headers.update(
        {
            "Content-Type": content_type,
            "Cache-Control": "no-store",
            "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'self'",
            "X-Content-Type-Options": "nosniff",
        }
    )
    return response
