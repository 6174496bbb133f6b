"""A subprocess that forwards MCP messages between stdio and the host's HTTP server.

ACP requires every agent to support MCP over stdio, and makes HTTP optional.
Usage: mcp_stdio_proxy.py URL, with the session key in the environment.
"""

import asyncio
import os
import sys
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.server.stdio import stdio_server

from duplexrt.brain.host.mcp_server import SESSION_KEY_ENV_VAR, SESSION_KEY_HEADER


async def _forward_messages(source: Any, destination: Any) -> None:
    async for message in source:
        if not isinstance(message, Exception):
            await destination.send(message)


async def main(url: str) -> None:
    headers = {SESSION_KEY_HEADER: os.environ[SESSION_KEY_ENV_VAR]}
    async with (
        # There is no timeout, because a tool call may wait for the user's permission.
        httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False) as http_client,
        streamable_http_client(url, http_client=http_client) as (host_reader, host_writer),
        stdio_server() as (agent_reader, agent_writer),
        agent_writer,
    ):
        response_task = asyncio.ensure_future(_forward_messages(host_reader, agent_writer))
        await _forward_messages(agent_reader, host_writer)
        response_task.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
