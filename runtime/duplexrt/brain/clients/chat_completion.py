"""Assemble one assistant message from the chunks of a chat completion, allowing for differences between servers."""

import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from duplexrt.brain.clients.chat_thread import Message
from duplexrt.brain.protocol import BrainError, BrainErrorCode, make_brain_error
from duplexrt.text.tag_filter import TagFilter

# The first pattern that is found in a finish reason gives the error code. Any other reason is a success.
FINISH_REASON_ERRORS: list[tuple[str, BrainErrorCode]] = [
    ("length|max_tokens", "too_long"),
    ("malformed", "garbled"),
    ("filter|safety|recitation|sensitive", "filtered"),
    ("refusal", "declined"),
    ("error|abort|insufficient", "failed"),
]


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: Any = None  # a fragment of JSON text, or on some servers the decoded object


class _ToolCallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class _ContentPart(msgspec.Struct):
    type: str = "text"
    text: str = ""


class _MessageDelta(msgspec.Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    # Providers require these in later requests, or lose the model's reasoning without them.
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Any] | None = None
    extra_content: dict[str, Any] | None = None


class _Choice(msgspec.Struct):
    delta: _MessageDelta | None = None
    message: _MessageDelta | None = None  # in a non-streamed response
    finish_reason: str | None = None


class CompletionChunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    error: Any = None


@dataclass
class StreamedToolCall:
    index: int | None = None
    id: str = ""
    name: str = ""
    arguments: str = ""  # as received, so it may be malformed
    provider_fields: dict[str, Any] = field(default_factory=dict)  # such as Gemini's thought signature

    @property
    def has_valid_arguments(self) -> bool:
        with suppress(msgspec.DecodeError):
            return isinstance(msgspec.json.decode(self.arguments), dict)
        return False

    def build_history_entry(self) -> Message:
        """Return this call as an entry of a message's `tool_calls`.

        llama.cpp, vLLM and Ollama reject a history with malformed arguments, so those become `{}`.
        """
        arguments = self.arguments if self.has_valid_arguments else "{}"
        function = {"name": self.name or "unnamed", "arguments": arguments}
        return self.provider_fields | {"id": self.id, "type": "function", "function": function}


class CompletionAssembler:
    def __init__(self, may_start_in_reasoning: bool) -> None:
        self.text = ""  # without reasoning and textual tool calls
        self.tool_calls: list[StreamedToolCall] = []
        self.is_finished = False
        self.tag_filter = TagFilter(may_start_in_reasoning)
        self._refusal = ""
        self._provider_fields: dict[str, Any] = {}

    def add_chunk(self, chunk: CompletionChunk) -> bool:
        """Merge `chunk`, and return whether it had any content. Raises BrainError at a failing finish reason."""
        if not chunk.choices:
            return False
        choice = chunk.choices[0]
        if choice.finish_reason:
            _check_finish_reason(choice.finish_reason)
        if choice.finish_reason or (choice.message and not choice.delta):
            self.is_finished = True
        delta = choice.delta or choice.message or _MessageDelta()
        has_provider_fields = self._merge_provider_fields(delta)
        content = delta.content or ""
        if isinstance(content, list):
            content = "".join(part.text for part in content if part.type == "text")
        self.text += self.tag_filter.push(content)
        self._refusal += delta.refusal or ""
        tool_call_changes = [self._merge_tool_call(fields) for fields in delta.tool_calls or ()]
        return bool(content or delta.refusal or has_provider_fields or any(tool_call_changes))

    def finish_message(self, tool_names: Collection[str]) -> None:
        """Validate the completion, and recover calls to `tool_names` that the server left in the text."""
        if self._refusal:
            raise BrainError("declined", f"the model refused: {self._refusal}", "the model refused")
        if not self.is_finished:
            raise make_brain_error("garbled", "the stream ended before the answer was complete")
        self.text += self.tag_filter.flush()
        self.tool_calls = [call for call in self.tool_calls if call.name or call.arguments] or [
            _parse_textual_tool_call(text, tool_names) for text in self.tag_filter.tool_call_texts
        ]
        used_ids = {""}
        for call in self.tool_calls:
            if call.id in used_ids:
                call.id = f"call_{secrets.token_hex(8)}"
            used_ids.add(call.id)

    def build_history_entry(self) -> Message:
        message = self._provider_fields | {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [call.build_history_entry() for call in self.tool_calls]
        return message

    def _merge_provider_fields(self, delta: _MessageDelta) -> bool:
        fields = self._provider_fields
        for name, text in ("reasoning", delta.reasoning), ("reasoning_content", delta.reasoning_content):
            if text is not None:
                fields[name] = fields.get(name, "") + text
        if delta.reasoning_details:
            fields.setdefault("reasoning_details", []).extend(delta.reasoning_details)
        if delta.extra_content:
            fields.setdefault("extra_content", {}).update(delta.extra_content)
        has_reasoning = bool(delta.reasoning or delta.reasoning_content or delta.reasoning_details)
        if has_reasoning:  # the server separates the reasoning itself
            self.tag_filter.may_start_in_reasoning = False
        return has_reasoning

    def _merge_tool_call(self, fields: dict[str, Any]) -> bool:
        """Merge one entry of `tool_calls`, and return whether it changed a name or arguments.

        Ollama has sent index 0 for every call, and Gemini sends no index, so the index alone identifies no call.
        """
        delta = msgspec.convert(fields, _ToolCallDelta)
        function = delta.function or _FunctionDelta()
        name, arguments = function.name or "", _encode_arguments(function.arguments)
        candidates = [call for call in self.tool_calls if delta.index in (None, call.index)]
        candidates = [call for call in candidates if delta.id and call.id == delta.id] or candidates
        call = candidates[-1] if candidates else None
        if call and call.id == delta.id != "" and call.arguments == arguments and call.has_valid_arguments:
            arguments = ""  # a complete call that is sent again must not run twice
        if not call or _starts_new_call(call, delta.id, name, arguments):
            self.tool_calls.append(call := StreamedToolCall(delta.index))
        is_changed = bool(arguments or (name and not call.name))
        call.id, call.name = call.id or delta.id or "", call.name or name
        call.arguments += arguments
        call.provider_fields |= {
            key: value
            for key, value in fields.items()
            if value and key not in _ToolCallDelta.__struct_fields__
        }
        return is_changed


def _check_finish_reason(finish_reason: str) -> None:
    for pattern, error_code in FINISH_REASON_ERRORS:
        if match := re.search(pattern, finish_reason.lower()):
            raise make_brain_error(error_code, f"the completion ended early: finish_reason has `{match[0]}`")


def _starts_new_call(call: StreamedToolCall, delta_id: str | None, name: str, arguments: str) -> bool:
    """Some servers repeat the name in each fragment, so a name alone does not start a new call."""
    if not (name and call.name):
        return False
    has_other_id = bool(delta_id and call.id and delta_id != call.id)
    return has_other_id or name != call.name or (call.has_valid_arguments and bool(arguments.strip()))


def _encode_arguments(arguments: Any) -> str:
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def _parse_textual_tool_call(text: str, tool_names: Collection[str]) -> StreamedToolCall:
    """Parse the Hermes format. Ignoring the call instead would leave an answer about an action that never ran."""
    with suppress(msgspec.DecodeError):
        function = msgspec.json.decode(text, type=_FunctionDelta)
        if function.name and function.name in tool_names:
            return StreamedToolCall(name=function.name, arguments=_encode_arguments(function.arguments))
    raise make_brain_error(
        "garbled",
        "the answer has a tool call as text that cannot be run; enable the server's tool call parser",
    )
