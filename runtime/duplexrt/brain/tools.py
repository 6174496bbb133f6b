"""Typed Python functions as tools that the device or the brain can call."""

import asyncio
import inspect
import logging
import re
import threading
import typing
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec

from duplexrt.brain.protocol import ToolDefinition
from duplexrt.bundles.profile import get_language_code
from duplexrt.commands.phrasing import validate_template
from duplexrt.commands.schema import ToolSpec, parse_parameters
from duplexrt.config import Config

MAX_RESULT_CHARACTERS = 12_000
EMPTY_RESULT = "Done."
MAX_HUNG_THREADS = 16  # for each tool; further calls fail until one of the threads exits
TOOL_NAME_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class DeviceTool:
    """A function with a JSON schema. The function validates its own arguments."""

    def __init__(
        self, definition: ToolDefinition, function: Callable[..., Any], is_safe: bool, timeout_s: float
    ) -> None:
        self.definition = definition
        self.is_safe = is_safe
        self._function = function
        self._timeout_s = timeout_s
        self._cancel_parameters: list[str] = []  # these receive a threading.Event that is set on cancellation
        self._abandoned_futures: list[Future[Any]] = []
        # A coroutine function runs on the loop that registered it.
        self._loop = asyncio.get_running_loop() if inspect.iscoroutinefunction(function) else None

    @property
    def is_interruptible(self) -> bool:
        """False for a plain function without a cancellation event, which always runs to completion."""
        return bool(self._loop or self._cancel_parameters)

    def parse_arguments(self, arguments: str) -> dict[str, Any]:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])

    async def run(self, arguments: dict[str, Any]) -> str:
        """Return the result as text. Raises the function's exception, or asyncio.TimeoutError."""
        cancel_event = threading.Event()
        call = partial(self._function, **arguments, **dict.fromkeys(self._cancel_parameters, cancel_event))
        future = (
            asyncio.run_coroutine_threadsafe(call(), self._loop) if self._loop else self._start_thread(call)
        )
        try:
            await asyncio.wait_for(asyncio.wrap_future(future), self._timeout_s)
        except (asyncio.CancelledError, asyncio.TimeoutError):
            if future.cancelled() or not future.done():  # otherwise the function finished first
                cancel_event.set()
                if future.running() and not self._loop:
                    self._abandoned_futures.append(future)
                raise
        result = future.result()
        if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError(
                f"not run: the tool `{self.definition.name}` returned an unstarted {type(result).__name__}; "
                "it must return its result, and a decorator of a coroutine function must be `async def`"
            )
        return _format_result(result)

    def _start_thread(self, call: Callable[[], Any]) -> Future[Any]:
        """Run `call` on its own daemon thread. In a shared pool, hung calls would block other tools, DNS and exit."""
        self._abandoned_futures = [future for future in self._abandoned_futures if not future.done()]
        if len(self._abandoned_futures) >= MAX_HUNG_THREADS:
            raise RuntimeError(f"not run: {MAX_HUNG_THREADS} earlier calls of this tool have not returned")
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run_call() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                # An asyncio future rejects StopIteration, and SystemExit would stop the brain's loop.
                can_propagate = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if can_propagate else RuntimeError(repr(error)))

        threading.Thread(target=run_call, name="duplexrt-tool", daemon=True).start()
        return future


def _format_result(result: object) -> str:
    if result is None:
        return EMPTY_RESULT
    try:
        text = result if isinstance(result, str) else msgspec.json.encode(result, enc_hook=str).decode()
    except (TypeError, ValueError, RecursionError):  # the call succeeded, so this must not count as a failure
        text = repr(result)
    return text[:MAX_RESULT_CHARACTERS]


class TypedTool(DeviceTool):
    """A tool whose schema comes from the function's type annotations, and whose arguments are validated against it."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        safe: bool = True,
        deadline_s: float = 30,
        examples: Iterable[str] = (),
        confirmation_template: str = "",
    ) -> None:
        name, hints = function.__name__, typing.get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        keyword_kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        if not TOOL_NAME_PATTERN.fullmatch(name) or not all(
            key in hints and parameter.kind in keyword_kinds for key, parameter in parameters.items()
        ):
            raise TypeError(
                f"the tool `{name}` needs a name that matches {TOOL_NAME_PATTERN.pattern}, "
                "and parameters that have type annotations and can be passed by keyword"
            )
        cancel_parameters = [key for key in parameters if hints[key] is threading.Event]
        fields = [
            (
                key,
                hints[key],
                msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default,
            )
            for key, parameter in parameters.items()
            if key not in cancel_parameters
        ]
        self._arguments_type = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
        definitions = msgspec.json.schema(self._arguments_type)["$defs"]
        schema = definitions.pop(name) | ({"$defs": definitions} if definitions else {})
        super().__init__(
            ToolDefinition(name, inspect.getdoc(function) or "", schema), function, safe, deadline_s
        )
        self._cancel_parameters = cancel_parameters
        description = self.definition.description
        self.spec = ToolSpec(
            name,
            description,
            parse_parameters(schema, description),
            (examples,) if isinstance(examples, str) else tuple(examples),
            confirmation_template,
            safe,
            returns_text=hints.get("return", str) in (str, type(None), str | None),
        )
        validate_template(self.spec)

    def parse_arguments(self, arguments: str) -> dict[str, Any]:
        return msgspec.structs.asdict(
            msgspec.json.decode(arguments or "{}", type=self._arguments_type, strict=False)
        )


def warn_if_brain_needed(tool: TypedTool, config: Config) -> None:
    if config.brain.url:
        return
    reason = ""
    if names := tool.spec.text_parameter_names:
        reason = (
            f"the device fills only Literal, Enum, int, float and bool parameters, and not {', '.join(names)}"
        )
    elif get_language_code(config) != "en":
        reason = "the device parses only English commands"
    if reason:
        message = "the tool `%s` needs a brain, and `brain.url` is not set: %s"
        logging.getLogger("duplexrt").warning(message, tool.definition.name, reason)
