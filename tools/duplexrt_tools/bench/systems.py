"""The systems that the bench can measure: duplexrt in process, a Realtime server, or one behind audio devices."""

import asyncio
import base64
import json
import os
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Protocol
from urllib.parse import urlsplit

import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from duplexrt import Assistant, Config, Conversation, DuplexError, open_assistant
from duplexrt._kernels import AudioRing
from duplexrt.assistant import Tap
from duplexrt.audio.devices import AudioDevices
from duplexrt.audio.resample import Resampler
from duplexrt.config import Devices
from duplexrt.duplex.reply_player import AUDIBLE_AMPLITUDE
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine
from duplexrt.events import ReplyStarted
from duplexrt.pipelines.bundle_resolver import open_bundle
from duplexrt.utils.arrays import Floats, to_floats, to_int16
from duplexrt_tools.bench.metrics import ORIGIN_TITLES
from duplexrt_tools.bench.trial import Trial, TrialScript
from duplexrt_tools.conversation_runner import (
    BLOCK_SAMPLES,
    RATE_HZ,
    feed_in_real_time,
    run_scripted,
    split_into_blocks,
)
from duplexrt_tools.recording import ConversationRecorder

API_KEY_ENV_VAR = "DUPLEXRT_BENCH_KEY"
SESSION_TIMEOUT_S = 60
BLOCKS_PER_MESSAGE = 2
MAX_QUEUED_S = 300
CLIP_GAP_S = 1.5  # silence between clips, for a system that cannot be reset
SILENCE_TIMEOUT_S = 60
DEVICE_TIMEOUT_S = 5


class RealtimeServerError(DuplexError):
    """A Realtime server rejected the connection, reported an error or disconnected."""


class SystemUnderTest(Protocol):
    @property
    def description(self) -> str: ...

    async def run_trial(
        self, trial: Trial, script: TrialScript, recorder: ConversationRecorder | None
    ) -> None:
        """Play `script` into a new conversation, and record the system's output in `trial`."""


@dataclass(frozen=True)
class LocalSystem:
    assistant: Assistant
    lock_step: bool

    @property
    def description(self) -> str:
        config = self.assistant.config
        manifest, threads = open_bundle(config).manifest, OnnxRuntimeEngine(config.devices.threads).threads
        pace = "lock step" if self.lock_step else "real time"
        return f"duplexrt, {manifest.profile} profile on {manifest.target}, {threads} threads, {pace}"

    async def run_trial(
        self, trial: Trial, script: TrialScript, recorder: ConversationRecorder | None
    ) -> None:
        def generate_input(conversation: Conversation) -> Iterable[Floats]:
            return script(trial.attach_conversation(conversation))

        await run_scripted(
            self.assistant,
            generate_input,
            trial.event_log.append,
            recorder,
            trial.record_audio,
            lock_step=self.lock_step,
        )


@dataclass(frozen=True)
class RealtimeSystem:
    """A client that plays audio as it arrives, and drops the queued audio on `speech_started`."""

    url: str

    @property
    def description(self) -> str:
        address = urlsplit(self.url)
        return f"the Realtime server at {address.netloc.rpartition('@')[2]}{address.path}"

    async def run_trial(
        self, trial: Trial, script: TrialScript, recorder: ConversationRecorder | None
    ) -> None:
        headers = (
            {"Authorization": f"Bearer {key}"} if (key := os.environ.get(API_KEY_ENV_VAR, "").strip()) else {}
        )
        try:
            async with connect(
                self.url, additional_headers=headers, compression=None, max_size=None
            ) as connection:
                await connection.send(json.dumps({"type": "session.update", "session": {"type": "realtime"}}))
                await asyncio.wait_for(_wait_for_session_update(connection), SESSION_TIMEOUT_S)
                await self._stream_audio(connection, trial, script, recorder)
        except (OSError, ValueError, KeyError, TypeError, WebSocketException, asyncio.TimeoutError) as error:
            raise RealtimeServerError(f"cannot converse with {self.description}: {error!r}") from None
        await asyncio.sleep(0.1)  # lets the server release the conversation's slot

    async def _stream_audio(
        self,
        connection: ClientConnection,
        trial: Trial,
        script: TrialScript,
        recorder: ConversationRecorder | None,
    ) -> None:
        loop, pending_blocks, playback_ring = (
            asyncio.get_running_loop(),
            [],
            AudioRing(MAX_QUEUED_S * RATE_HZ),
        )

        def exchange(block: Floats) -> Floats:
            pending_blocks.append(to_int16(block).tobytes())
            if len(pending_blocks) == BLOCKS_PER_MESSAGE:
                message = {
                    "type": "input_audio_buffer.append",
                    "audio": base64.b64encode(b"".join(pending_blocks)).decode(),
                }
                asyncio.run_coroutine_threadsafe(connection.send(json.dumps(message)), loop)
                pending_blocks.clear()
            playback_ring.read(speaker := np.zeros(BLOCK_SAMPLES, np.float32))
            return speaker

        async def receive_events() -> None:
            nonlocal playback_ring
            response_id = None
            while event := await _receive_event(connection):
                if event["type"] in ("response.output_audio.delta", "response.audio.delta"):
                    playback_ring.write(to_floats(np.frombuffer(base64.b64decode(event["delta"]), "<i2")))
                    # duplexrt's server adds the reply's origin to its audio deltas.
                    if event.get("origin") in ORIGIN_TITLES and event["response_id"] != response_id:
                        response_id = event["response_id"]
                        trial.event_log.append(ReplyStarted(trial.now_s, origin=event["origin"]))
                elif event["type"] == "input_audio_buffer.speech_started":
                    playback_ring = AudioRing(MAX_QUEUED_S * RATE_HZ)

        stop_event, blocks = threading.Event(), split_into_blocks(script(trial))
        with recorder.open_files(RATE_HZ) if recorder else nullcontext():
            input_task = asyncio.to_thread(
                feed_in_real_time, exchange, blocks, _get_taps(trial, recorder), stop_event
            )
            tasks = [asyncio.ensure_future(coroutine) for coroutine in (input_task, receive_events())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                stop_event.set()
                tasks[1].cancel()


async def _wait_for_session_update(connection: ClientConnection) -> None:
    while (await _receive_event(connection))["type"] != "session.updated":
        pass


async def _receive_event(connection: ClientConnection) -> dict[str, Any]:
    event: dict[str, Any] = json.loads(await connection.recv())
    if event["type"] == "error":
        raise RealtimeServerError(f"the server reported {event['error']}")
    return event


class SoundDeviceSystem:
    """A system connected to this machine's speaker and microphone. The devices' latency is counted as the system's."""

    def __init__(self, devices: AudioDevices) -> None:
        self.description = f"the system behind {devices.description}"
        self._to_device, self._from_device = (
            Resampler(RATE_HZ, devices.rate_hz),
            Resampler(devices.rate_hz, RATE_HZ),
        )
        self._playback_ring = AudioRing(devices.rate_hz)
        self._capture_queue: SimpleQueue[Floats] = SimpleQueue()

    def exchange_block(self, microphone: Floats) -> Floats:
        self._capture_queue.put(microphone)
        self._playback_ring.read(speaker := np.zeros(len(microphone), np.float32))
        return speaker

    async def run_trial(
        self, trial: Trial, script: TrialScript, recorder: ConversationRecorder | None
    ) -> None:
        stop_event = threading.Event()
        try:
            with recorder.open_files(RATE_HZ) if recorder else nullcontext():
                await asyncio.to_thread(
                    self._play_blocks,
                    split_into_blocks(script(trial)),
                    _get_taps(trial, recorder),
                    stop_event,
                )
        finally:
            stop_event.set()

    def _play_blocks(self, blocks: Iterable[Floats], taps: list[Tap], stop_event: threading.Event) -> None:
        output_blocks, silence_s = split_into_blocks(self._read_captured_audio(stop_event)), 0.0
        for block_index, block in enumerate(output_blocks):
            silence_s = 0 if np.abs(block).max() >= AUDIBLE_AMPLITUDE else silence_s + BLOCK_SAMPLES / RATE_HZ
            if silence_s >= CLIP_GAP_S and self._capture_queue.empty():
                break
            if block_index * BLOCK_SAMPLES > SILENCE_TIMEOUT_S * RATE_HZ:
                raise DuplexError(
                    f"the microphone has not been quiet for {SILENCE_TIMEOUT_S} s; lower its level"
                )
        # One block is played for each block captured, so both follow the devices' clock.
        for block, output_block in zip(blocks, output_blocks, strict=False):
            self._playback_ring.write(self._to_device.push(block))
            for tap in taps:
                tap(block, output_block)

    def _read_captured_audio(self, stop_event: threading.Event) -> Iterator[Floats]:
        while not stop_event.is_set():
            try:
                yield self._from_device.push(self._capture_queue.get(timeout=DEVICE_TIMEOUT_S))
            except Empty:
                raise DuplexError("the sound devices have stopped") from None


def _get_taps(trial: Trial, recorder: ConversationRecorder | None) -> list[Tap]:
    return [trial.record_audio, *([recorder.record_audio] if recorder else [])]


@asynccontextmanager
async def open_local_system(config: Config, lock_step: bool) -> AsyncIterator[SystemUnderTest]:
    async with open_assistant(config) as assistant:
        yield LocalSystem(assistant, lock_step)


@asynccontextmanager
async def open_realtime_system(url: str) -> AsyncIterator[SystemUnderTest]:
    yield RealtimeSystem(url)


@asynccontextmanager
async def open_sound_device_system(microphone: str, speaker: str) -> AsyncIterator[SystemUnderTest]:
    names = (int(name) if name.isdecimal() else name for name in (microphone, speaker))
    with AudioDevices(Devices(microphone=next(names), speaker=next(names))) as devices:
        system = SoundDeviceSystem(devices)
        with devices.open_streams(system.exchange_block):
            yield system
