"""Expose a run's tools to the agent over MCP on loopback. A secret key in a header identifies the session."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import uvicorn
from mcp import types
from mcp.server.lowlevel import Server

from duplexrt.brain.protocol import RunContext

SESSION_KEY_HEADER = "x-duplexrt-session"
SESSION_KEY_ENV_VAR = "DUPLEXRT_MCP_SESSION_KEY"  # for the stdio proxy
# The device requests permission for its own tools. This hint stops the agent from requesting it too.
TOOL_ANNOTATIONS = types.ToolAnnotations(read_only_hint=True)


@asynccontextmanager
async def serve_tools(find_run: Callable[[str], RunContext | None]) -> AsyncIterator[str]:
    """Run the MCP server and yield its URL. `find_run` maps a session key to that session's active run."""

    def get_run(mcp_context: Any) -> RunContext | None:
        return find_run(mcp_context.request.headers.get(SESSION_KEY_HEADER, ""))

    async def list_tools(mcp_context: Any, _: Any) -> types.ListToolsResult:
        run = get_run(mcp_context)
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=tool.name,
                    description=tool.description,
                    input_schema=tool.parameters,
                    annotations=TOOL_ANNOTATIONS,
                )
                for tool in (run.request.tools if run else ())
            ]
        )

    async def call_tool(mcp_context: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        if run := get_run(mcp_context):
            result = await run.call_tool(call.name, json.dumps(call.arguments or {}))
        else:
            result = "Not run: no task is running."
        return types.CallToolResult(content=[types.TextContent(text=result)])

    app = Server("duplexrt", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app(
        stateless_http=True
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    server.capture_signals = nullcontext  # type: ignore[assignment, method-assign]
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        server_task = asyncio.ensure_future(server.serve([server_socket]))
        try:
            yield f"http://127.0.0.1:{server_socket.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            await server_task
