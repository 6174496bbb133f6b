"""The client of an OpenAI-compatible chat completions endpoint. It keeps the threads and runs the tool loop."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

import msgspec

from duplexrt.brain.clients.chat_completion import CompletionAssembler, CompletionChunk
from duplexrt.brain.clients.chat_thread import ChatThread, Message
from duplexrt.brain.clients.chat_transport import ChatTransport, ContextOverflowError, NonChatModelError
from duplexrt.brain.protocol import BrainError, BrainRequest, RunContext, make_brain_error
from duplexrt.config import BrainSettings

DRAIN_TIMEOUT_S = 1
MAX_TOOL_ROUNDS = 20  # in one run
MAX_THREAD_MESSAGES = 60  # a follow-up to a longer thread starts a new one
PENDING_TOOL_RESULT = "No result yet: it is still running, or was stopped."
SIDE_QUESTION_INSTRUCTION = "(A side question while that work goes on elsewhere. Only answer it.)"
# `GET /models` has no standard field for a model's type, so these match model IDs.
NON_CHAT_MODEL_ID_PATTERN = re.compile(
    r"embed|rerank|minilm|whisper|transcribe|moderation|dall-e|image|realtime|\b(bge|gte|e5|tts)\b", re.I
)
REASONING_MODEL_ID_PATTERN = re.compile(
    r"think|reason|qwq|qwen-?3|deepseek|\br1\b|glm|minimax|nemotron", re.I
)
# Families whose chat templates open no reasoning block. An ID that matches neither pattern may be an alias.
PLAIN_MODEL_ID_PATTERN = re.compile(
    r"gpt|claude|gemini|gemma|llama|mi[sx]tral|qwen-?2|smollm2|phi-?[34]", re.I
)


class _ListedModel(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_ListedModel] | None = None


class OpenAiChatClient:
    def __init__(self, url: str, key: str, settings: BrainSettings) -> None:
        self._settings = settings
        self._transport = ChatTransport(url, key, settings.timeout_s)
        self._model_ids = [settings.model] if settings.model else []  # candidates, best first
        self._threads: dict[str, ChatThread] = {}
        # Whether the chat template opens the reasoning block itself. None until an answer has shown it.
        self._has_implicit_reasoning: bool | None = None

    async def maintain_connection(self, on_connection_change: Callable[[bool], None]) -> None:
        try:
            with suppress(BrainError):  # the first task reports the error
                await self._select_model()
            await asyncio.Future()
        finally:
            await self._transport.close()

    def release_thread(self, thread_id: str) -> None:
        self._threads.pop(thread_id, None)

    async def run(self, context: RunContext) -> None:
        thread = self._open_thread(context.request)
        for _ in range(MAX_TOOL_ROUNDS):
            if not (completion := await self._complete_unless_corrected(context, thread)):
                continue
            calls = completion.tool_calls
            # Placeholder results keep the history valid for a side question, or after a cancellation.
            results = [
                {"role": "tool", "tool_call_id": call.id, "content": PENDING_TOOL_RESULT} for call in calls
            ]
            thread.messages += [completion.build_history_entry(), *results]
            for call, result in zip(calls, results, strict=True):
                context.emit_text("\n")
                result["content"] = await context.call_tool(call.name, call.arguments)
            if not calls:
                return
        raise make_brain_error(
            "too_long", f"there was no answer after {MAX_TOOL_ROUNDS} rounds of tool calls"
        )

    def _open_thread(self, request: BrainRequest) -> ChatThread:
        thread = self._threads.get(request.thread_id)
        if not thread or (len(thread.messages) > MAX_THREAD_MESSAGES and not request.is_side_question):
            thread = ChatThread([{"role": "system", "content": request.system_prompt}])
        if request.is_side_question:
            thread = ChatThread(thread.messages)
            thread.append_user_message(SIDE_QUESTION_INSTRUCTION)
        else:
            self._threads[request.thread_id] = thread
        thread.start_run(request.text, request.images)
        return thread

    async def _complete_unless_corrected(
        self, context: RunContext, thread: ChatThread
    ) -> CompletionAssembler | None:
        """Apply the pending corrections and request a completion. Return None if a new correction aborts it."""
        for text in context.corrections[context.applied_correction_count :]:
            thread.append_user_message(text)
        context.applied_correction_count = len(context.corrections)
        completion_task = asyncio.ensure_future(self._complete_with_recovery(context, thread))
        correction_task = asyncio.ensure_future(
            context.wait_for_corrections(context.applied_correction_count)
        )
        try:
            await asyncio.wait([completion_task, correction_task], return_when=asyncio.FIRST_COMPLETED)
            return completion_task.result() if completion_task.done() else None
        finally:
            completion_task.cancel()
            correction_task.cancel()

    async def _complete_with_recovery(self, context: RunContext, thread: ChatThread) -> CompletionAssembler:
        """Retry with a shorter history after a context overflow, and with the next model after a non-chat one."""
        while True:
            model_id = await self._select_model()
            try:
                return await self._request_completion(context, thread, model_id)
            except ContextOverflowError:
                if not thread.shrink_history():
                    raise
            except NonChatModelError:
                if self._settings.model:
                    raise
                self._model_ids = [other_id for other_id in self._model_ids if other_id != model_id]
                if not self._model_ids:  # the next run lists the models again
                    raise

    async def _request_completion(
        self, context: RunContext, thread: ChatThread, model_id: str
    ) -> CompletionAssembler:
        body: Message = {"model": model_id, "messages": thread.messages, "stream": True}
        tools = context.request.tools if self._settings.tools else []
        if tools:
            body["tools"] = [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in tools]
        completion = CompletionAssembler(self._may_start_in_reasoning(model_id))
        emitted_length = await self._stream_completion(context, body, completion)
        completion.finish_message([tool.name for tool in tools])
        if remaining_text := completion.text[emitted_length:]:
            context.emit_text(remaining_text)
        if completion.tag_filter.has_implicit_reasoning:
            self._has_implicit_reasoning = True
        elif self._has_implicit_reasoning is None and completion.text.strip():
            self._has_implicit_reasoning = False
        if not (completion.text.strip() or completion.tool_calls or thread.messages[-1]["role"] == "tool"):
            raise make_brain_error("garbled", "the completion has neither an answer nor a tool call")
        return completion

    async def _stream_completion(
        self, context: RunContext, body: Message, completion: CompletionAssembler
    ) -> int:
        """Read the response into `completion`, emit its text as it arrives, and return the emitted length."""
        get_time_s, emitted_length, has_content = asyncio.get_running_loop().time, 0, False
        async with self._transport.open_request("POST", "chat/completions", body) as documents:
            deadline_s = get_time_s() + self._settings.timeout_s
            while document := await asyncio.wait_for(anext(documents, ""), deadline_s - get_time_s()):
                if document == "[DONE]":
                    completion.is_finished = True
                    with suppress(asyncio.TimeoutError):  # reading to the end lets the connection be reused
                        await asyncio.wait_for(anext(documents, ""), DRAIN_TIMEOUT_S)
                    break
                chunk = msgspec.json.decode(document, type=CompletionChunk)
                if chunk.error:
                    error = self._transport.classify_error("the response has an error", str(chunk.error))
                    # After partial output, a retry would repeat that output.
                    raise (
                        BrainError(error.error_code, error.detail, error.log_message)
                        if has_content
                        else error
                    )
                # Empty deltas and keep-alive comments do not extend the timeout.
                if completion.add_chunk(chunk):
                    deadline_s, has_content = get_time_s() + self._settings.timeout_s, True
                if new_text := completion.text[emitted_length:]:
                    context.emit_text(new_text)
                    emitted_length += len(new_text)
        return emitted_length

    def _may_start_in_reasoning(self, model_id: str) -> bool:
        if self._has_implicit_reasoning is None:
            model_name = model_id.rpartition("/")[2]  # llama.cpp's ID is a path, which can contain "llama"
            return bool(
                REASONING_MODEL_ID_PATTERN.search(model_id) or not PLAIN_MODEL_ID_PATTERN.search(model_name)
            )
        return self._has_implicit_reasoning

    async def _select_model(self) -> str:
        """Return `brain.model`, or else the first listed model whose ID does not indicate another model type."""
        if not self._model_ids:
            async with self._transport.open_request("GET", "models") as documents:
                document = await asyncio.wait_for(anext(documents, ""), self._settings.timeout_s)
                models = msgspec.json.decode(document, type=_ModelList).data
            if not models:
                raise make_brain_error("failed", "the endpoint lists no model; set `brain.model`")
            self._model_ids = sorted(
                (model.id for model in models),
                key=lambda model_id: bool(NON_CHAT_MODEL_ID_PATTERN.search(model_id)),
            )
        return self._model_ids[0]
