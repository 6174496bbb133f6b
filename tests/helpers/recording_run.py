"""A RunContext that records what a brain client does, for tests that need no models."""

import asyncio
import os

from duplexrt.brain.protocol import BrainRequest, RunContext, ToolDefinition

TOOLS = [ToolDefinition(name, "", {"type": "object"}) for name in ("order", "pay")]


class RecordingRun(RunContext):
    def __init__(self, text="Order a tea.", tool_result="Ordered.", is_granted=True, **request_fields):
        """Create a run that answers permission requests with `is_granted`, or never if that is None."""
        super().__init__(
            BrainRequest(os.urandom(4).hex(), "thread", text, "Be brief.", TOOLS, **request_fields)
        )
        self.text_chunks, self.tool_calls, self.permission_requests = [], [], []
        self.permission_requested = asyncio.Event()
        self._tool_result, self._is_granted = tool_result, is_granted

    @property
    def answer(self):
        return "".join(self.text_chunks).strip()

    def emit_text(self, text):
        self.text_chunks.append(text)

    async def request_permission(self, action, tool_name=""):
        self.permission_requests.append((action, tool_name))
        self.permission_requested.set()
        return await asyncio.Future() if self._is_granted is None else self._is_granted

    async def call_tool(self, tool_name, arguments):
        self.tool_calls.append((tool_name, arguments))
        return self._tool_result
