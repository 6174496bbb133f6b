"""The public interface of one conversation."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from duplexrt.brain.protocol import ToolDefinition
from duplexrt.brain.tools import DeviceTool, TypedTool, warn_if_brain_needed
from duplexrt.config import Config, Turns
from duplexrt.duplex.scheduler import Priority
from duplexrt.duplex.state_machine import ControlSignal, PushToTalk, SpeakText, TextInput
from duplexrt.duplex.supervisor import Supervisor
from duplexrt.errors import AudioError, DuplexError
from duplexrt.events import DeviceChanged, Event, UserStop
from duplexrt.utils.arrays import BLOCKS_PER_SECOND, Array, Floats, to_floats
from duplexrt.video.frames import ImageInput, decode_image
from duplexrt.video.sources import stream_video

MAX_UNREAD_EVENTS = 10_000  # Beyond this the oldest events are dropped.
MAX_TEXT_CHARACTERS = 10_000
DETECTION_S = 0.2  # The VAD reports speech at the very end of the input within this duration.


class Conversation:
    """An async iterator of events. The synchronous methods never block, and are thread-safe."""

    def __init__(
        self,
        create_supervisor: Callable[[Callable[[Event], None]], Supervisor],
        tools: dict[str, DeviceTool],
        config: Config,
        rate_hz: int,
    ) -> None:
        self.config = config
        self.rate_hz = rate_hz
        self.tools = tools
        self._client_tool_names: set[str] = set()
        self._is_muted = self._is_button_pressed = False
        self._is_present: bool | None = None  # None until a presence sensor has reported.
        self._loop = asyncio.get_running_loop()
        self._unread_events: deque[Event] = deque(maxlen=MAX_UNREAD_EVENTS)
        self._event_available = asyncio.Event()
        self._stop_callbacks: list[Callable[[], object]] = []
        self._supervisor = create_supervisor(self._emit_event)
        self._update_input_muting()
        self._finished = asyncio.wrap_future(self._supervisor.finished)
        self._finished.add_done_callback(lambda _: self._event_available.set())

    async def __aiter__(self) -> AsyncIterator[Event]:
        """Yield events until the conversation closes. Each event is delivered to one reader only."""
        while self._unread_events or not self._finished.done():
            if self._unread_events:
                yield self._unread_events.popleft()
            else:
                self._event_available.clear()
                await self._event_available.wait()
        self._finished.result()

    async def __aenter__(self) -> "Conversation":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def take_events(self) -> list[Event]:
        """Remove and return the unread events. This is the polling alternative to iteration."""
        return [self._unread_events.popleft() for _ in range(len(self._unread_events))]

    @property
    def now_s(self) -> float:
        """The time on the conversation's audio clock."""
        return self._supervisor.get_time_s()

    @property
    def has_events(self) -> bool:
        return bool(self._unread_events)

    @property
    def busy(self) -> bool:
        """Whether a turn is open, a reply is queued or playing, or a task is running."""
        return self._supervisor.is_busy

    @property
    def healthy(self) -> bool:
        """Whether input audio is being processed and no inference step has stalled."""
        return self._supervisor.is_healthy

    def say(self, text: str) -> None:
        """Speak `text` verbatim, once neither side is speaking."""
        self._supervisor.send_signal(SpeakText(_validate_text(text)))

    def send_text(self, text: str) -> None:
        """Send a typed turn. It ends any reply that is playing."""
        self._supervisor.send_signal(TextInput(_validate_text(text)))

    def see(self, picture: ImageInput | None) -> None:
        """Set the current video frame, or clear it with None. `picture` is decoded on the caller's thread."""
        pixels = None if picture is None else decode_image(picture)
        self._supervisor.post_callback(
            lambda: self._supervisor.set_frame(None if self._is_present is False else pixels)
        )

    def interrupt(self) -> None:
        """End the current reply, and drop everything that is queued to be spoken."""
        self._supervisor.send_signal(ControlSignal.INTERRUPT)

    def mute(self, muted: bool = True) -> None:
        """Replace the input audio with silence while `muted` is true."""
        self._is_muted = muted
        self._update_input_muting()

    def press(self, down: bool = True) -> None:
        """Set the push-to-talk button. Pressing it ends any reply, and releasing it ends the turn."""
        if down != self._is_button_pressed:
            self._is_button_pressed = down
            self._supervisor.send_signal(PushToTalk(down))
            self._update_input_muting()

    def presence(self, present: bool) -> None:
        """Report a presence sensor's value. An arrival is greeted; a departure resets and mutes the input."""
        was_present, self._is_present = self._is_present, present
        self._update_input_muting()
        if not present and was_present is not False:
            self.reset()
        elif present and not was_present:
            self._supervisor.post_callback(self._supervisor.force_wake)
            if was_present is False:
                self.greet()

    def report_activity(self) -> None:
        """Start or restart the `visitors.forget_after_s` timeout, for input that is not a turn, such as typing."""
        self._supervisor.post_callback(self._supervisor.restart_idle_timer)

    def greet(self) -> None:
        """Speak the configured greeting, if there is one."""
        if self.config.greeting.strip():
            self.say(self.config.greeting)

    def configure(self, *, persona: str | None = None, patience: float | None = None) -> None:
        """Change these settings for this conversation only, from its next turn on."""
        if persona is not None:
            self.config = replace(self.config, persona=_validate_optional_text(persona))
        if patience is not None:
            self.config = replace(self.config, turns=msgspec.convert({"patience": patience}, Turns))
        self._supervisor.post_callback(self._supervisor.set_config, self.config)

    def remember(self, user: str, assistant: str) -> None:
        """Append an exchange to the history without speaking it. Either text may be empty."""
        self._supervisor.post_callback(
            self._supervisor.replies.append_exchange,
            _validate_optional_text(user),
            _validate_optional_text(assistant),
        )

    def amend_reply(self, heard: str) -> None:
        """Truncate the last reply in the history to `heard`, the part that a remote client played."""
        self._supervisor.post_callback(self._supervisor.replies.truncate_last_reply, heard)

    def add_tool(
        self,
        function: Callable[..., Any],
        *,
        safe: bool = False,
        deadline_s: float = 30,
        examples: Iterable[str] = (),
        confirmation_template: str = "",
    ) -> None:
        """Register a tool as `Assistant.add_tool` does, for this conversation only."""
        tool = TypedTool(
            function,
            safe=safe,
            deadline_s=deadline_s,
            examples=examples,
            confirmation_template=confirmation_template,
        )
        warn_if_brain_needed(tool, self.config)
        self.tools[tool.definition.name] = tool

    def set_client_tools(
        self,
        definitions: Iterable[Mapping[str, Any]],
        execute: Callable[..., Awaitable[str]],
        *,
        deadline_s: float = 30,
    ) -> None:
        """Replace the tools that a remote client executes. Asking for the user's consent is the client's job.

        A definition has a `name`, and optionally a `description` and a JSON schema in `parameters`. Each call
        awaits `execute(name, **arguments)`, a coroutine function, on the event loop that calls this method.
        """
        client_tools = {}
        for fields in definitions:
            name, parameters = (
                fields["name"],
                fields.get("parameters") or {"type": "object", "properties": {}},
            )
            definition = ToolDefinition(name, fields.get("description", ""), parameters)
            client_tools[name] = DeviceTool(definition, partial(execute, name), True, deadline_s)
        for name in self._client_tool_names:
            del self.tools[name]
        self.tools.update(client_tools)
        self._client_tool_names = set(client_tools)

    def answer(self, task: str, action: str, *, allow: bool) -> None:
        """Resolve the permission request whose update had this `task` and the text `action`, if it is open."""
        self._supervisor.post_callback(self._supervisor.answer_permission, task, action, allow)

    def cancel(self, task: str) -> None:
        """Cancel the task with the id `task`."""
        self._supervisor.post_callback(self._supervisor.cancel_task, task)

    def reset(self) -> None:
        """End the current turn and reply, cancel the tasks, and clear the history."""
        self._supervisor.post_callback(self._supervisor.cancel_detached_tasks)
        self._supervisor.send_signal(ControlSignal.RESET)

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Call `callback` on a new thread for each spoken stop command. This is not an emergency stop."""
        self._stop_callbacks.append(callback)

    def exchange(self, microphone: Array) -> Floats:
        """Push one block of live input, and return the same number of output samples."""
        near_end = _convert_to_mono_floats(microphone)
        far_end, _ = self._supervisor.replies.pull_audio(len(near_end))
        self._supervisor.push_audio(near_end, far_end)
        return far_end

    def hear(self, microphone: Array) -> None:
        """Push input audio without AEC. Use it with `play` when input and output have different clocks."""
        near_end = _convert_to_mono_floats(microphone)
        self._supervisor.push_audio(near_end, np.zeros_like(near_end))

    def play(self, count: int) -> Floats:
        """Return up to `count` output samples. The result is empty while no reply audio is available."""
        samples, reply_sample_count = self._supervisor.replies.pull_audio(count)
        return samples[:reply_sample_count]

    async def process(self, microphone: Array, limit_s: float | None = None) -> Floats:
        """Run `exchange` in lock step: the clock stops during inference, for at most `limit_s` in total."""
        deadline = None if limit_s is None else self._loop.time() + limit_s
        near_end = _convert_to_mono_floats(microphone)
        far_end = np.empty_like(near_end)
        block_samples = self.rate_hz // BLOCKS_PER_SECOND
        for start in range(0, len(near_end), block_samples):
            await self._wait_for_jobs(tuple(Priority), deadline)
            far_end[start : start + block_samples] = self.exchange(near_end[start : start + block_samples])
        await self._wait_for_jobs(tuple(Priority), deadline)
        return far_end

    async def finish_turn(self) -> None:
        """Push silence, faster than real time, until any open turn has ended. Use it at the end of the input."""
        silence = np.zeros(round(DETECTION_S * self.rate_hz), np.float32)
        await self.process(silence)
        while self.busy:
            await self.process(silence)

    async def drop_turn(self) -> None:
        """Discard the open turn."""
        await self._wait_for_jobs((Priority.LISTENING,))
        self._supervisor.send_signal(ControlSignal.DROP_TURN)
        await self._wait_for_jobs((Priority.LISTENING,))

    async def close(self) -> None:
        self._supervisor.close()
        await asyncio.shield(self._finished)

    def report_device(self, connected: bool) -> None:
        """Emit DeviceChanged. A transport calls this when its audio device disconnects or reconnects."""
        self._emit_event(DeviceChanged(self.now_s, connected))

    def _update_input_muting(self) -> None:
        is_button_required = self.config.visitors.push_to_talk and not self._is_button_pressed
        is_absent = self._is_present is False
        self._supervisor.input_stream.is_muted = self._is_muted or is_button_required or is_absent

    async def _wait_for_jobs(self, priorities: tuple[Priority, ...], deadline: float | None = None) -> None:
        """Wait until the input is processed and `priorities` have no jobs. After `deadline`, ignore the jobs."""
        timeout_s = None if deadline is None else deadline - self._loop.time()
        if timeout_s is not None and timeout_s <= 0:
            priorities, timeout_s = (), None
        idle = asyncio.wrap_future(self._supervisor.create_idle_future(*priorities))
        await asyncio.wait([idle, self._finished], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if self._finished.done():
            self._finished.result()
            raise DuplexError("the conversation has closed")

    def _emit_event(self, event: Event) -> None:
        if isinstance(event, UserStop):
            for callback in self._stop_callbacks:
                threading.Thread(target=callback, name="duplexrt-stop", daemon=True).start()
        self._unread_events.append(event)
        with suppress(RuntimeError):  # The application's event loop has closed.
            self._loop.call_soon_threadsafe(self._event_available.set)


def watching(conversation: Conversation, source: str | Path) -> AbstractContextManager[None]:
    """Return a context manager that streams the frames of a camera, a video or an image to `conversation`."""
    return stream_video(source, conversation.see, lambda: conversation.now_s)


def _validate_text(text: str) -> str:
    if not text.strip() or len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"the text must have between 1 and {MAX_TEXT_CHARACTERS} characters, not all blank")
    return text.encode(errors="ignore").decode().strip()  # The round trip removes lone surrogates.


def _validate_optional_text(text: str) -> str:
    return _validate_text(text) if text.strip() else ""


def _convert_to_mono_floats(samples: Array) -> Floats:
    if samples.ndim != 1 or not (samples.dtype == np.int16 or samples.dtype.kind == "f"):
        raise AudioError(
            f"audio must be a mono array of floats or int16, not {samples.dtype} {samples.shape}"
        )
    return to_floats(samples)
