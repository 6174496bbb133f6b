"""The client of a `duplexrt brain` host. It reconnects automatically, and runs survive a disconnection."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from duplexrt.brain.host_messages import (
    DETACHED_RUN_TIMEOUT_S,
    MAX_MESSAGE_BYTES,
    PING_INTERVAL_S,
    PING_TIMEOUT_S,
    PROTOCOL_VERSION,
    DeleteThreadMessage,
    DeviceResponse,
    EndPayload,
    HelloMessage,
    HostMessage,
    PermissionPayload,
    ReleaseRunMessage,
    RequestPayload,
    SyncRunMessage,
    TextPayload,
    ToolCallPayload,
)
from duplexrt.brain.protocol import BrainError, RunContext, make_brain_error
from duplexrt.utils.auth import is_loopback, websockets_logger

CONNECT_TIMEOUT_S = 3
CLOSE_TIMEOUT_S = 0.2
RETRY_DELAY_S = 0.25
MAX_RETRY_DELAY_S = 2.0
BACKOFF_AFTER_S = 10  # the outage duration after which MAX_RETRY_DELAY_S applies
OUTAGE_REPORT_DELAY_S = 1.5  # a shorter outage is not reported
MAX_PENDING_RELEASES = 1000
CONNECTION_LOST_RESULT = "Stopped, because the link to the device dropped. It may have partly run."
logger = logging.getLogger("duplexrt")


@dataclass(eq=False)
class _RemoteRun:
    """The device's state of one run on the host."""

    context: RunContext
    epoch: str
    completion: asyncio.Future[None]
    received_count: int = 0
    responses: dict[int, DeviceResponse] = field(default_factory=dict)
    pending_requests: dict[asyncio.Task[DeviceResponse], RequestPayload] = field(default_factory=dict)

    def set_error(self, error: BrainError) -> None:
        if not self.completion.done():
            self.completion.set_exception(error)


class HostClient:
    def __init__(self, url: str, token: str, reconnect_timeout_s: float) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"}
        # The device must abandon a run before the host does.
        self._reconnect_timeout_s = min(reconnect_timeout_s, DETACHED_RUN_TIMEOUT_S / 2)
        self._runs: dict[str, _RemoteRun] = {}
        self._unsynced_run_ids: dict[str, None] = {}  # an ordered set
        self._pending_releases: deque[ReleaseRunMessage | DeleteThreadMessage] = deque(
            maxlen=MAX_PENDING_RELEASES
        )
        self._has_unsent_messages = asyncio.Event()
        self._is_connected = asyncio.Event()
        self._epoch = ""
        self._last_error = BrainError("unreachable", f"cannot connect to {url}")

    async def maintain_connection(self, on_connection_change: Callable[[bool], None]) -> None:
        get_time_s = asyncio.get_running_loop().time
        outage_start_s, is_outage_reported = get_time_s(), False
        while True:
            try:
                async with await self._open_connection() as connection:
                    if is_outage_reported:
                        on_connection_change(True)
                    is_outage_reported = False
                    try:
                        await self._handle_connection(connection)
                    finally:
                        outage_start_s = get_time_s()
            except (OSError, asyncio.TimeoutError, WebSocketException, msgspec.DecodeError) as error:
                is_unauthorized = (
                    isinstance(error, InvalidStatus) and error.response.status_code == HTTPStatus.UNAUTHORIZED
                )
                self._last_error = BrainError(
                    "refused" if is_unauthorized else "unreachable", f"{self._url}: {error}"
                )
            outage_s = get_time_s() - outage_start_s
            if outage_s > OUTAGE_REPORT_DELAY_S and not is_outage_reported:
                logger.warning("no connection to the brain host: %s", self._last_error.detail)
                on_connection_change(False)
                is_outage_reported = True
            if outage_s > self._reconnect_timeout_s:
                for run in self._runs.values():
                    run.set_error(
                        make_brain_error(
                            "lost", f"no connection to the host for {self._reconnect_timeout_s:g} s"
                        )
                    )
            await asyncio.sleep(MAX_RETRY_DELAY_S if outage_s > BACKOFF_AFTER_S else RETRY_DELAY_S)

    async def run(self, context: RunContext) -> None:
        try:
            if not self._is_connected.is_set():
                await asyncio.wait_for(self._is_connected.wait(), CONNECT_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise make_brain_error(self._last_error.error_code, self._last_error.detail) from None
        run_id = context.request.run_id
        run = self._runs[run_id] = _RemoteRun(
            context, self._epoch, asyncio.get_running_loop().create_future()
        )
        self._schedule_sync(run_id)
        forward_task = asyncio.ensure_future(self._forward_corrections(context))
        try:
            await run.completion
        finally:
            for task in forward_task, *run.pending_requests:
                task.cancel()
            del self._runs[run_id]
            self._schedule_release(ReleaseRunMessage(run_id))

    def release_thread(self, thread_id: str) -> None:
        self._schedule_release(DeleteThreadMessage(thread_id))

    async def _forward_corrections(self, context: RunContext) -> None:
        forwarded_count = 0
        while True:
            forwarded_count += len(await context.wait_for_corrections(forwarded_count))
            self._schedule_sync(context.request.run_id)

    def _schedule_sync(self, run_id: str) -> None:
        self._unsynced_run_ids[run_id] = None
        self._has_unsent_messages.set()

    def _schedule_release(self, message: ReleaseRunMessage | DeleteThreadMessage) -> None:
        self._pending_releases.append(message)
        self._has_unsent_messages.set()

    async def _open_connection(self) -> ClientConnection:
        return await connect(
            self._url,
            additional_headers=self._headers,
            open_timeout=CONNECT_TIMEOUT_S,
            ping_interval=PING_INTERVAL_S,
            ping_timeout=PING_TIMEOUT_S,
            close_timeout=CLOSE_TIMEOUT_S,
            logger=websockets_logger,
            # A proxy from the environment would receive a loopback host's token unencrypted.
            proxy=None if is_loopback(urlsplit(self._url).hostname or "") else True,
            max_size=MAX_MESSAGE_BYTES,
        )

    async def _handle_connection(self, connection: ClientConnection) -> None:
        hello = msgspec.json.decode(
            await asyncio.wait_for(connection.recv(), CONNECT_TIMEOUT_S), type=HelloMessage
        )
        if hello.version != PROTOCOL_VERSION:
            raise ConnectionError(
                f"the host uses protocol version {hello.version} and this device uses {PROTOCOL_VERSION}; "
                "install the same duplexrt on both"
            )
        self._epoch = hello.epoch
        for run_id, run in self._runs.items():
            if run.epoch != hello.epoch:  # the run may have had side effects, so it is not resubmitted
                run.set_error(make_brain_error("lost", "the brain host was restarted"))
            self._schedule_sync(run_id)
        self._has_unsent_messages.set()
        self._is_connected.set()
        send_task = asyncio.ensure_future(self._send_messages(connection))
        try:
            async for message in connection:
                self._handle_message(msgspec.json.decode(message, type=HostMessage))
        finally:
            self._is_connected.clear()
            send_task.cancel()
            for run in self._runs.values():
                for task, request in run.pending_requests.items():
                    if isinstance(request, ToolCallPayload):
                        task.cancel()

    async def _send_messages(self, connection: ClientConnection) -> None:
        with suppress(WebSocketException):
            while await self._has_unsent_messages.wait():
                self._has_unsent_messages.clear()
                while self._pending_releases:
                    await connection.send(msgspec.json.encode(self._pending_releases[0]))
                    self._pending_releases.popleft()
                run_ids, self._unsynced_run_ids = self._unsynced_run_ids, {}
                for run_id in run_ids:
                    if (run := self._runs.get(run_id)) and not run.completion.done():
                        message = SyncRunMessage(
                            run.context.request, run.context.corrections, run.received_count, run.responses
                        )
                        await connection.send(msgspec.json.encode(message))

    def _handle_message(self, message: HostMessage) -> None:
        run = self._runs.get(message.run_id)
        if not run or run.completion.done() or message.sequence_number != run.received_count:
            return
        run.received_count += 1
        run.context.applied_correction_count = message.applied_correction_count
        match message.payload:
            case TextPayload(text):
                try:
                    run.context.emit_text(text)
                except BrainError as error:
                    run.set_error(error)
            case EndPayload(None):
                run.completion.set_result(None)
            case EndPayload(error_code, detail, extended_error_code) if error_code:
                run.set_error(
                    BrainError(extended_error_code or error_code, detail, "see the brain host's log")
                )
            case PermissionPayload() | ToolCallPayload() as request:
                task = asyncio.ensure_future(_execute_request(run.context, request))
                run.pending_requests[task] = request
                task.add_done_callback(partial(self._record_response, run, message.sequence_number))

    def _record_response(
        self, run: _RemoteRun, sequence_number: int, task: asyncio.Task[DeviceResponse]
    ) -> None:
        del run.pending_requests[task]
        run.responses[sequence_number] = CONNECTION_LOST_RESULT if task.cancelled() else task.result()
        self._schedule_sync(run.context.request.run_id)


async def _execute_request(context: RunContext, request: RequestPayload) -> DeviceResponse:
    if isinstance(request, ToolCallPayload):
        return await context.call_tool(request.tool_name, request.arguments)
    return await context.request_permission(request.action, request.tool_name)
