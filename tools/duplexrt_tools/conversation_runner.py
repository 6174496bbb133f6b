"""Runs one conversation on live or scripted input, and passes its events to a callback and a recorder."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

import numpy as np

from duplexrt import Assistant, Conversation
from duplexrt.assistant import Tap
from duplexrt.audio.devices import AudioCallback
from duplexrt.conversation import DETECTION_S
from duplexrt.events import Event
from duplexrt.utils.arrays import Floats
from duplexrt_tools.recording import ConversationRecorder
from duplexrt_tools.systemd_notify import report_health

RATE_HZ = 24_000  # for conversations without an audio device; covers the full bandwidth of TTS
BLOCK_SAMPLES = RATE_HZ // 100
FLUSH_INTERVAL_S = 0.25

AudioScript = Callable[[Conversation], Iterable[Floats]]


async def run_live(
    assistant: Assistant, on_event: Callable[[Event], None], recorder: ConversationRecorder | None
) -> None:
    """Run a conversation on the audio devices until cancelled."""
    async with assistant.talk(recorder.record_audio if recorder else None) as conversation:
        health_task = asyncio.ensure_future(report_health(conversation))
        try:
            await _consume_events(conversation, asyncio.Future(), on_event, recorder)
        finally:
            health_task.cancel()


async def run_scripted(
    assistant: Assistant,
    script: AudioScript,
    on_event: Callable[[Event], None],
    recorder: ConversationRecorder | None,
    tap: Tap | None = None,
    *,
    lock_step: bool = False,
) -> None:
    """Run a conversation with `script` as its input, in real time or, with `lock_step`, with compute taking no time."""
    taps = [callback for callback in (tap, recorder and recorder.record_audio) if callback]
    stop_event = threading.Event()
    async with assistant.conversation(RATE_HZ) as conversation:
        blocks = split_into_blocks(script(conversation))
        input_task = asyncio.ensure_future(
            _feed_in_lock_step(conversation, blocks, taps)
            if lock_step
            else asyncio.to_thread(feed_in_real_time, conversation.exchange, blocks, taps, stop_event)
        )
        try:
            await _consume_events(conversation, input_task, on_event, recorder)
        finally:
            stop_event.set()
            input_task.cancel()


def generate_silence_while(condition: Callable[[], bool], timeout_s: float) -> Iterator[Floats]:
    for _ in range(round(timeout_s * RATE_HZ / BLOCK_SAMPLES)):
        if not condition():
            return
        yield np.zeros(BLOCK_SAMPLES, np.float32)


def generate_silence(duration_s: float) -> Iterator[Floats]:
    return generate_silence_while(lambda: True, duration_s)


def generate_silence_until_idle(conversation: Conversation, timeout_s: float) -> Iterator[Floats]:
    yield from generate_silence(min(DETECTION_S, timeout_s))
    yield from generate_silence_while(lambda: conversation.busy, timeout_s - DETECTION_S)


async def _consume_events(
    conversation: Conversation,
    input_task: asyncio.Future[None],
    on_event: Callable[[Event], None],
    recorder: ConversationRecorder | None,
) -> None:
    async def read_events() -> None:
        async for event in conversation:
            if recorder:
                recorder.record_event(event)
            on_event(event)

    with recorder.open_files(conversation.rate_hz) if recorder else nullcontext():
        reader_task = asyncio.ensure_future(read_events())
        try:
            while not (input_task.done() or reader_task.done()):
                await asyncio.wait(
                    [input_task, reader_task], timeout=FLUSH_INTERVAL_S, return_when=asyncio.FIRST_COMPLETED
                )
                if recorder:
                    recorder.flush()
        finally:
            await asyncio.gather(conversation.close(), reader_task)  # close() emits final events
    input_task.result()


def feed_in_real_time(
    exchange: AudioCallback, blocks: Iterable[Floats], taps: list[Tap], stop_event: threading.Event
) -> None:
    """Emulate a sound card: deliver each input block after its duration, and play the output a block later."""
    start_s = time.monotonic()
    output_block = np.zeros(BLOCK_SAMPLES, np.float32)
    for block_count, block in enumerate(blocks, 1):
        if stop_event.wait(start_s + block_count * BLOCK_SAMPLES / RATE_HZ - time.monotonic()):
            return
        for tap in taps:
            tap(block, output_block)
        output_block = exchange(block)


async def _feed_in_lock_step(conversation: Conversation, blocks: Iterable[Floats], taps: list[Tap]) -> None:
    output_block = np.zeros(BLOCK_SAMPLES, np.float32)
    for block in blocks:
        for tap in taps:
            tap(block, output_block)
        output_block = await conversation.process(block)


def split_into_blocks(audio: Iterable[Floats]) -> Iterator[Floats]:
    """Yield `audio` in blocks of `BLOCK_SAMPLES`, zero-padding the last."""
    remainder = np.zeros(0, np.float32)
    for chunk in audio:
        remainder = np.concatenate([remainder, chunk])
        while len(remainder) >= BLOCK_SAMPLES:
            yield remainder[:BLOCK_SAMPLES]
            remainder = remainder[BLOCK_SAMPLES:]
    if len(remainder):
        yield np.pad(remainder, (0, BLOCK_SAMPLES - len(remainder)))
