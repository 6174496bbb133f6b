"""A conversation whose microphone and speaker belong to a remote client.

Reply audio is sent at playback speed, so that the server can still pause or cut it on barge-in.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import numpy as np
from msgspec.structs import replace

from duplexrt import events
from duplexrt.assistant import Assistant
from duplexrt.config import Config
from duplexrt.conversation import Conversation
from duplexrt.utils.arrays import BLOCKS_PER_SECOND, to_int16

BLOCK_S = 1 / BLOCKS_PER_SECOND
JITTER_BUFFER_S = 0.06  # How far ahead of playback the audio is sent.
MIN_CHUNK_S = 0.02
UNPACED_CHUNK_S = 4
# Input counts as stopped after 1.5 times the duration of the client's last chunk, clamped to this range.
MIN_INPUT_TIMEOUT_S = 0.25
MAX_INPUT_TIMEOUT_S = 1.0


class RemoteConversation:
    def __init__(self, conversation: Conversation, on_audio: Callable[[bytes], None]) -> None:
        self.conversation = conversation
        self.is_paced = True  # False drains the reply as fast as it is synthesized, for text-only output.
        self._on_audio = on_audio
        self._rate_hz = conversation.rate_hz
        self._input_deadline_s = self._playback_end_s = time.monotonic()

    def push_audio(self, pcm: bytes) -> None:
        """Feed 16-bit mono PCM from the client's microphone."""
        samples = np.frombuffer(pcm, "<i2")
        self.conversation.hear(samples)
        timeout_s = min(max(1.5 * len(samples) / self._rate_hz, MIN_INPUT_TIMEOUT_S), MAX_INPUT_TIMEOUT_S)
        self._input_deadline_s = time.monotonic() + timeout_s

    async def run_output_loop(self, on_tick: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(BLOCK_S)
            now_s = time.monotonic()
            # Input audio drives the conversation's clock, so missing input is replaced by silence.
            if (missing_samples := int((now_s - self._input_deadline_s) * self._rate_hz)) > 0:
                self.conversation.hear(np.zeros(min(missing_samples, self._rate_hz), np.float32))
                self._input_deadline_s = now_s
            target_end_s = now_s + JITTER_BUFFER_S
            self._playback_end_s = min(max(self._playback_end_s, now_s), target_end_s)
            chunk_s = target_end_s - self._playback_end_s if self.is_paced else UNPACED_CHUNK_S
            if chunk_s >= MIN_CHUNK_S:
                self._send_audio(chunk_s)
            on_tick()

    async def forward_events(self, on_event: Callable[[events.Event], None]) -> None:
        async for event in self.conversation:
            if isinstance(event, events.ReplyEnded) and event.interrupted:
                self._send_audio(BLOCK_S)  # The fade-out lasts one block, and must precede the event.
            on_event(event)

    def _send_audio(self, duration_s: float) -> None:
        # Every sample that is requested but unavailable counts as underrun, so request one block first.
        sample_count, block_samples = round(duration_s * self._rate_hz), self._rate_hz // BLOCKS_PER_SECOND
        audio = self.conversation.play(block_samples)
        if len(audio) == block_samples < sample_count:
            audio = np.concatenate([audio, self.conversation.play(sample_count - block_samples)])
        if len(audio):
            self._playback_end_s += len(audio) / self._rate_hz
            self._on_audio(to_int16(audio).tobytes())


@asynccontextmanager
async def open_remote_conversation(
    assistant: Assistant,
    config: Config,
    rate_hz: int,
    on_audio: Callable[[bytes], None],
    on_event: Callable[[events.Event], None],
    on_tick: Callable[[], None] = lambda: None,
) -> AsyncIterator[RemoteConversation]:
    """Open a conversation and run its output and event loops until the context exits.

    If either loop fails, the calling task is cancelled and the loop's exception is raised in it.
    """
    calling_task = asyncio.current_task()
    assert calling_task

    def cancel_caller_on_failure(task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and task.exception():
            calling_task.cancel()

    # Only the client knows when audio is played, so AEC is its job.
    config = replace(config, devices=replace(config.devices, echo_cancellation=False))
    async with assistant.conversation(rate_hz, config) as conversation:
        remote = RemoteConversation(conversation, on_audio)
        output_task = asyncio.create_task(remote.run_output_loop(on_tick))
        event_task = asyncio.create_task(remote.forward_events(on_event))
        for task in output_task, event_task:
            task.add_done_callback(cancel_caller_on_failure)
        try:
            yield remote
        finally:
            for task in output_task, event_task:
                task.remove_done_callback(cancel_caller_on_failure)
            output_task.cancel()
            await asyncio.gather(conversation.close(), event_task)  # Closing emits final events.
            if output_task.done() and not output_task.cancelled():
                output_task.result()
