"""Serve a brain to devices over WebSocket. The host owns the runs, so they continue while a device reconnects."""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import msgspec
from websockets import http11
from websockets.asyncio.server import ServerConnection, broadcast, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from duplexrt.brain.host_messages import (
    DETACHED_RUN_TIMEOUT_S,
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    ClientMessage,
    DeleteThreadMessage,
    DeviceResponse,
    EndPayload,
    HelloMessage,
    HostMessage,
    HostPayload,
    PermissionPayload,
    ReleaseRunMessage,
    RequestPayload,
    SyncRunMessage,
    TextPayload,
    ToolCallPayload,
)
from duplexrt.brain.ledger import generate_id
from duplexrt.brain.protocol import (
    MAX_ANSWER_CHARACTERS,
    Brain,
    BrainError,
    BrainRequest,
    RunContext,
    log_exception,
)
from duplexrt.utils.auth import has_bearer_token, websockets_logger

MAX_RUNS = 64
MAX_EXPIRED_RUN_IDS = 10_000
SWEEP_INTERVAL_S = 5


class _HostedRun(RunContext):
    """One run on the host. It keeps every message that it sends, to replay them after a reconnection."""

    def __init__(self, request: BrainRequest, brain: Brain) -> None:
        super().__init__(request)
        self.connection: ServerConnection | None = None
        self.detached_s = 0
        self._sent_messages: list[bytes] = []
        self._pending_responses: dict[int, asyncio.Future[DeviceResponse]] = {}
        self.task = asyncio.ensure_future(self._run_brain(brain))

    def sync_state(self, connection: ServerConnection, state: SyncRunMessage) -> None:
        if connection is not self.connection:
            self.connection, self.detached_s = connection, 0
            for message in self._sent_messages[state.received_count :]:
                broadcast([connection], message)
        for text in state.corrections[len(self.corrections) :]:
            self.add_correction(text)
        for sequence_number, response in state.responses.items():
            if (future := self._pending_responses.pop(sequence_number, None)) and not future.done():
                future.set_result(response)

    def emit_text(self, text: str) -> None:
        # The extra character lets the device detect that the answer exceeds the limit.
        self._send_payload(TextPayload(text[: MAX_ANSWER_CHARACTERS + 1]))

    async def request_permission(self, action: str, tool_name: str = "") -> bool:
        return (
            await self._send_request(
                PermissionPayload(action[:MAX_ANSWER_CHARACTERS], tool_name[:MAX_ANSWER_CHARACTERS])
            )
            is True
        )

    async def call_tool(self, tool_name: str, arguments: str) -> str:
        if len(arguments) > MAX_MESSAGE_BYTES // 8:
            return "Not run: the arguments are too long."
        return str(await self._send_request(ToolCallPayload(tool_name, arguments)))

    async def _send_request(self, request: RequestPayload) -> DeviceResponse:
        future: asyncio.Future[DeviceResponse] = asyncio.Future()
        self._pending_responses[len(self._sent_messages)] = future
        self._send_payload(request)
        return await future

    async def _run_brain(self, brain: Brain) -> None:
        try:
            await brain.run(self)
        except BrainError as error:
            error.log_failure()
            self._send_payload(EndPayload.from_error(error))
        except Exception as error:  # the device must receive an EndPayload after any failure
            log_exception("a task failed", error)
            self._send_payload(EndPayload("failed", repr(error)[:MAX_ANSWER_CHARACTERS]))
        else:
            self._send_payload(EndPayload())
        finally:
            for future in self._pending_responses.values():
                if not future.done():
                    future.set_result(False)

    def _send_payload(self, payload: HostPayload) -> None:
        message = msgspec.json.encode(
            HostMessage(self.request.run_id, len(self._sent_messages), self.applied_correction_count, payload)
        )
        self._sent_messages.append(message)
        if self.connection:
            broadcast([self.connection], message)  # unlike send(), it neither blocks nor raises


class _BrainHost:
    def __init__(self, brain: Brain, token: str) -> None:
        self.runs: dict[str, _HostedRun] = {}
        self._brain = brain
        self._expired_run_ids: deque[str] = deque(maxlen=MAX_EXPIRED_RUN_IDS)
        self._token = token
        self._hello_message = msgspec.json.encode(HelloMessage(PROTOCOL_VERSION, generate_id()))

    def authorize_request(
        self, connection: ServerConnection, request: http11.Request
    ) -> http11.Response | None:
        if has_bearer_token(request, self._token):
            return None
        return connection.respond(HTTPStatus.UNAUTHORIZED, "The token is missing or wrong.\n")

    async def handle_connection(self, connection: ServerConnection) -> None:
        try:
            with suppress(ConnectionClosed):
                await connection.send(self._hello_message)
                async for message in connection:
                    self._dispatch_message(connection, msgspec.json.decode(message, type=ClientMessage))
        except msgspec.DecodeError as error:
            await connection.close(CloseCode.POLICY_VIOLATION, str(error)[:30])
        finally:
            for run in self.runs.values():
                if run.connection is connection:
                    run.connection = None

    async def expire_detached_runs(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_S)
            for run_id, run in list(self.runs.items()):
                if not run.connection:
                    run.detached_s += SWEEP_INTERVAL_S
                if run.detached_s > DETACHED_RUN_TIMEOUT_S:
                    self._expired_run_ids.append(run_id)
                    self.runs.pop(run_id).task.cancel()
                    self._brain.release_thread(run.request.thread_id)

    def _dispatch_message(self, connection: ServerConnection, message: ClientMessage) -> None:
        match message:
            case DeleteThreadMessage(thread_id):
                self._brain.release_thread(thread_id)
            case ReleaseRunMessage(run_id) if run_id in self.runs:
                self.runs.pop(run_id).task.cancel()
            case SyncRunMessage(request) if request.run_id in self._expired_run_ids:
                # The run may have had side effects, so it is not restarted.
                detail = f"the device was disconnected for over {DETACHED_RUN_TIMEOUT_S} s"
                _reject_run(connection, message, EndPayload("lost", detail))
            case SyncRunMessage(request) if request.run_id not in self.runs and len(self.runs) >= MAX_RUNS:
                _reject_run(
                    connection, message, EndPayload("busy", f"the host is at its limit of {MAX_RUNS} runs")
                )
            case SyncRunMessage(request):
                if request.run_id not in self.runs:
                    self.runs[request.run_id] = _HostedRun(request, self._brain)
                self.runs[request.run_id].sync_state(connection, message)


def _reject_run(connection: ServerConnection, state: SyncRunMessage, payload: EndPayload) -> None:
    message = HostMessage(state.request.run_id, state.received_count, 0, payload)
    broadcast([connection], msgspec.json.encode(message))


@asynccontextmanager
async def serve_brain(
    brain: Brain, token: str, address: str, port: int, tls_context: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Serve `brain` while the context is open, and yield the bound port."""
    host = _BrainHost(brain, token)
    async with serve(
        host.handle_connection,
        address,
        port,
        process_request=host.authorize_request,
        max_size=MAX_MESSAGE_BYTES,
        ssl=tls_context,
        logger=websockets_logger,
    ) as server:
        expiry_task = asyncio.ensure_future(host.expire_detached_runs())
        try:
            yield next(iter(server.sockets)).getsockname()[1]
        finally:
            for task in expiry_task, *(run.task for run in host.runs.values()):
                task.cancel()
