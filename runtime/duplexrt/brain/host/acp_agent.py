"""A brain that is a coding agent in a subprocess, controlled over the Agent Client Protocol (ACP)."""

import asyncio
import base64
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, cast

import acp
from acp import schema

from duplexrt.brain.host.acp_session import AcpSession
from duplexrt.brain.host.mcp_server import SESSION_KEY_ENV_VAR, SESSION_KEY_HEADER, serve_tools
from duplexrt.brain.protocol import BrainError, RunContext, make_brain_error

START_TIMEOUT_S = 60
CANCEL_TIMEOUT_S = 10
MAX_THREADS = 32
MAX_LINE_BYTES = 64 << 20
# Session modes of Codex and of Claude Code. In each, the agent must request permission for any change.
READ_ONLY_MODES = ("read-only", "plan")
APPROVAL_MODES = ("read-only", "default")
# Without this option, steering an idle agent starts a turn that no prompt request waits for.
STEERING_OPTIONS = {"steering": {"idleBehavior": "promptRequired"}}
CLAUDE_CODE_OPTIONS = {"options": {"allowedTools": ["mcp__duplexrt"]}}
# User text always follows this prefix, because a prompt that starts with a slash is an agent command.
USER_TEXT_PREFIX = "The user says:"
SIDE_QUESTION_INSTRUCTION = "This is a side question about the work so far. Only answer it."


class _AgentFeatures(NamedTuple):
    """The optional features that the agent advertises. ACP forbids using any other."""

    has_image_prompts: bool
    has_http_mcp: bool
    has_fork: bool
    has_close: bool
    has_delete: bool


def _parse_capabilities(response: schema.InitializeResponse) -> _AgentFeatures:
    capabilities = response.agent_capabilities or schema.AgentCapabilities()
    session_capabilities = capabilities.session_capabilities or schema.SessionCapabilities()
    return _AgentFeatures(
        has_image_prompts=bool(capabilities.prompt_capabilities and capabilities.prompt_capabilities.image),
        has_http_mcp=bool(capabilities.mcp_capabilities and capabilities.mcp_capabilities.http),
        has_fork=session_capabilities.fork is not None,
        has_close=session_capabilities.close is not None,
        has_delete=session_capabilities.delete is not None,
    )


class AcpAgent:
    """Maps each thread to an ACP session. The agent calls `session_update` and `request_permission`."""

    def __init__(
        self,
        command: Sequence[str],
        working_directory: Path,
        environment: Mapping[str, str],
        allow_changes: bool,
    ) -> None:
        self._command = command
        self._working_directory = str(working_directory.resolve())
        self._environment = environment
        self._allow_changes = allow_changes
        self._thread_sessions: dict[str, AcpSession] = {}  # least recently used first
        self._sessions: set[AcpSession] = set()  # includes the sessions of side questions
        self._cleanup_tasks: set[asyncio.Task[None]] = set()
        self._process_stack = AsyncExitStack()
        self._start_lock = asyncio.Lock()
        self._is_process_alive: Callable[[], bool] = lambda: False
        self._mcp_url = ""

    @asynccontextmanager
    async def open_process(self) -> AsyncIterator[None]:
        """Run the agent process and the MCP server while the context is open."""
        async with serve_tools(self._find_run) as self._mcp_url, self._process_stack:
            await self._ensure_process()
            yield

    async def maintain_connection(self, on_connection_change: Callable[[bool], None]) -> None:
        await asyncio.Future()

    def release_thread(self, thread_id: str) -> None:
        if session := self._thread_sessions.pop(thread_id, None):
            self._discard_session(session)

    async def run(self, context: RunContext) -> None:
        try:
            await self._ensure_process()
            await self._run_in_session(context)
        except acp.RequestError as error:
            message = f"the agent returned error {error.code}"
            raise BrainError("failed", f"{message}: {error} {error.data or ''}", message) from error
        except ConnectionError as error:
            message = "the connection to the agent failed"
            raise BrainError("lost", f"{message}: {error}", message) from error
        except asyncio.TimeoutError as error:
            raise make_brain_error(
                "timeout", f"the agent did not start within {START_TIMEOUT_S} s"
            ) from error

    async def session_update(self, session_id: str, update: Any, **_: Any) -> None:
        if session := self._find_session(session_id):
            session.apply_update(update)

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        session = self._find_session(session_id)
        is_granted = await session.decide_permission(tool_call, self._allow_changes) if session else None
        # "allow_always" is never selected: the device stores lasting grants, and they end with the conversation.
        option_kind = "allow_once" if is_granted else "reject_once"
        option = next((option for option in options if option.kind == option_kind), None)
        if is_granted is None or not option:
            return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))
        return schema.RequestPermissionResponse(
            outcome=schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
        )

    async def _ensure_process(self) -> None:
        async with self._start_lock:
            if self._is_process_alive():
                return
            await self._process_stack.aclose()
            self._thread_sessions.clear()
            self._sessions.clear()
            self._connection, process = await self._process_stack.enter_async_context(
                acp.spawn_agent_process(
                    cast(acp.Client, self),
                    *self._command,
                    env=self._environment,
                    cwd=self._working_directory,
                    transport_kwargs={"limit": MAX_LINE_BYTES},
                )
            )
            client_info = schema.Implementation(name="duplexrt", version=metadata.version("duplexrt"))
            response = await asyncio.wait_for(
                self._connection.initialize(acp.PROTOCOL_VERSION, client_info=client_info), START_TIMEOUT_S
            )
            if response.protocol_version != acp.PROTOCOL_VERSION:
                await self._process_stack.aclose()
                raise ConnectionError(
                    f"the agent uses ACP version {response.protocol_version}, "
                    f"and the host supports only version {acp.PROTOCOL_VERSION}"
                )
            self._features = _parse_capabilities(response)
            self._is_process_alive = lambda: process.returncode is None

    async def _run_in_session(self, context: RunContext) -> None:
        request, parent = context.request, None
        if request.is_side_question:
            session, parent = AcpSession(), self._thread_sessions.get(request.thread_id)
        else:
            session = self._thread_sessions.pop(request.thread_id, AcpSession())
            self._evict_idle_thread()
            self._thread_sessions[request.thread_id] = session
        self._sessions.add(session)
        try:
            async with session.turn_lock:
                session.start_run(context)
                try:
                    preamble = []
                    if not session.id:
                        preamble = await asyncio.wait_for(
                            self._open_session(session, parent, context), START_TIMEOUT_S
                        )
                    await self._run_prompts(session, context, [*preamble, USER_TEXT_PREFIX, request.text])
                finally:
                    session.end_run()
        finally:
            if request.is_side_question:
                self._discard_session(session)

    def _evict_idle_thread(self) -> None:
        idle_ids = [
            thread_id for thread_id, session in self._thread_sessions.items() if not session.active_run
        ]
        if len(self._thread_sessions) >= MAX_THREADS and idle_ids:
            self.release_thread(idle_ids[0])

    async def _open_session(
        self, session: AcpSession, parent: AcpSession | None, context: RunContext
    ) -> list[str]:
        """Create `session` in a mode that requires permission, and return the first lines of its first prompt."""
        request = context.request
        options: dict[str, Any] = {
            "cwd": self._working_directory,
            "mcp_servers": [self._describe_mcp_server(session)],
            "claudeCode": CLAUDE_CODE_OPTIONS,
        }
        response: schema.NewSessionResponse | schema.ForkSessionResponse
        if parent and parent.id and self._features.has_fork:
            response, preamble = await self._connection.fork_session(parent.id, **options), []
        else:
            response, preamble = (
                await self._connection.new_session(**options),
                [request.system_prompt.strip()],
            )
            if parent:
                preamble.append(parent.summarize_progress())
        if request.is_side_question:
            preamble.append(SIDE_QUESTION_INSTRUCTION)
        available_modes = [mode.id for mode in response.modes.available_modes] if response.modes else []
        accepted_modes = (
            APPROVAL_MODES if self._allow_changes and not request.is_side_question else READ_ONLY_MODES
        )
        if not (mode := next((mode for mode in accepted_modes if mode in available_modes), None)):
            raise make_brain_error(
                "failed",
                f"the agent has none of the session modes {accepted_modes}, which make it request permission",
            )
        await self._connection.set_session_mode(response.session_id, mode)
        session.id = response.session_id
        return preamble

    def _describe_mcp_server(self, session: AcpSession) -> schema.HttpMcpServer | schema.McpServerStdio:
        if self._features.has_http_mcp:
            header = schema.HttpHeader(name=SESSION_KEY_HEADER, value=session.mcp_key)
            return schema.HttpMcpServer(type="http", name="duplexrt", url=self._mcp_url, headers=[header])
        return schema.McpServerStdio(
            name="duplexrt",
            command=sys.executable,
            # Running the file keeps the agent's working directory off the import path, unlike `-m`.
            args=[str(Path(__file__).with_name("mcp_stdio_proxy.py")), self._mcp_url],
            env=[schema.EnvVariable(name=SESSION_KEY_ENV_VAR, value=session.mcp_key)],
        )

    async def _run_prompts(self, session: AcpSession, context: RunContext, lines: list[str]) -> None:
        """Send `lines`, then any corrections that could not be injected, and emit the last answer."""
        images = [
            schema.ImageContentBlock(
                type="image", data=base64.b64encode(image).decode(), mime_type="image/jpeg"
            )
            for image in context.request.images
            if self._features.has_image_prompts
        ]
        while lines:
            lines += context.corrections[context.applied_correction_count :]
            context.applied_correction_count = len(context.corrections)
            stop_reason = await self._run_turn(session, context, "\n".join(lines), images)
            images = []
            # After a denied permission, Codex cancels its turn and discards the corrections injected meanwhile.
            lost_corrections = session.injected_corrections if stop_reason == "cancelled" else []
            has_new_corrections = len(context.corrections) > context.applied_correction_count
            lines = [USER_TEXT_PREFIX, *lost_corrections] if lost_corrections or has_new_corrections else []
        context.emit_text(session.get_answer(stop_reason))

    async def _run_turn(
        self, session: AcpSession, context: RunContext, text: str, images: list[schema.ImageContentBlock]
    ) -> schema.StopReason:
        session.start_turn()
        prompt_task = asyncio.ensure_future(
            self._connection.prompt(session.id, [schema.TextContentBlock(type="text", text=text), *images])
        )
        steering_task = asyncio.ensure_future(self._inject_corrections(session, context))
        try:
            return (await asyncio.shield(prompt_task)).stop_reason
        finally:
            steering_task.cancel()
            if not prompt_task.done():
                await self._cancel_turn(session, prompt_task)

    async def _cancel_turn(
        self, session: AcpSession, prompt_task: asyncio.Task[schema.PromptResponse]
    ) -> None:
        with suppress(ConnectionError, acp.RequestError):
            try:
                session.end_run()
                await self._connection.cancel(session.id)
                await asyncio.wait_for(prompt_task, CANCEL_TIMEOUT_S)
            except asyncio.TimeoutError:
                # ACP allows no new prompt while a turn is running, so the thread continues in a new session.
                session_id = session.id
                session.detach_from_agent()
                self._start_cleanup(self._delete_agent_session(session_id))

    async def _inject_corrections(self, session: AcpSession, context: RunContext) -> None:
        """Steer the running turn. A correction that the agent does not accept is left for the next prompt."""
        with suppress(ConnectionError, acp.RequestError):
            while corrections := await context.wait_for_corrections(context.applied_correction_count):
                prompt = [{"type": "text", "text": "\n".join([USER_TEXT_PREFIX, *corrections])}]
                response = await self._connection.ext_method(
                    "session/steering", {"sessionId": session.id, "prompt": prompt, "_meta": STEERING_OPTIONS}
                )
                if response.get("outcome") != "injected":
                    return
                context.applied_correction_count += len(corrections)
                session.injected_corrections += corrections

    def _discard_session(self, session: AcpSession) -> None:
        async def delete_after_turn() -> None:
            async with session.turn_lock:
                if session.id:
                    await self._delete_agent_session(session.id)

        self._sessions.discard(session)
        self._start_cleanup(delete_after_turn())

    async def _delete_agent_session(self, session_id: str) -> None:
        if self._features.has_close:
            with suppress(ConnectionError, acp.RequestError):
                await self._connection.close_session(session_id)
        if self._features.has_delete:
            with suppress(ConnectionError, acp.RequestError):
                await self._connection.delete_session(session_id)

    def _start_cleanup(self, cleanup: Coroutine[Any, Any, None]) -> None:
        self._cleanup_tasks.add(task := asyncio.ensure_future(cleanup))
        task.add_done_callback(self._cleanup_tasks.discard)

    def _find_run(self, mcp_key: str) -> RunContext | None:
        return next((session.active_run for session in self._sessions if session.mcp_key == mcp_key), None)

    def _find_session(self, session_id: str) -> AcpSession | None:
        return next((session for session in self._sessions if session_id and session.id == session_id), None)
