"""Runs a conversation in lock step: the audio clock stops during inference, so results do not depend on load."""

import asyncio
from contextlib import asynccontextmanager, closing, contextmanager

import numpy as np

from duplexrt import open_assistant
from duplexrt.events import ReplyEnded, ReplyProgress, TaskEnded, TaskStarted, TaskUpdated

RATE_HZ = 16_000
BLOCK_SAMPLES = 160
# Ends a wait that can never succeed. A count, so that a slow machine cannot reach it.
MAX_POLL_COUNT = 100_000
MAX_EVENTLESS_S = 20  # On the audio clock. Longer than any silence that the runtime itself inserts.
POLL_INTERVAL_S = 0.002
LONG_REPLY = (
    "The museum has three floors, with paintings on the first, sculpture on the second, "
    "and a small garden on the roof, where you can rest before you leave."
)


def make_silence(duration_s):
    return np.zeros(round(duration_s * RATE_HZ), np.float32)


def trim_silence(speech):
    audible_indices = np.flatnonzero(np.abs(speech) > 0.02 * np.abs(speech).max())
    return speech[audible_indices[0] : audible_indices[-1]]


def scale_to_level(samples, level_db):
    return samples * np.float32(10 ** (level_db / 20) / np.sqrt(np.square(samples).mean()))


class EchoSimulator:
    """An echo path: a speaker that may clip, a direct path, and 150 ms of reverberation."""

    def __init__(self, delay_s, clip_level=np.inf, gain=1, seed=0):
        self._random, self._clip_level = np.random.default_rng(seed), clip_level
        reverb_tail = 0.04 * self._random.normal(size=2400) * np.logspace(0, -3, 2400)
        self._impulse_response = gain * np.concatenate([make_silence(delay_s), [0.5], reverb_tail])
        self._pending_echo = np.zeros(len(self._impulse_response) + BLOCK_SAMPLES)

    def mix_microphone(self, near_end):
        noise = self._random.normal(0, 3e-4, len(near_end))
        return (near_end + self._pending_echo[: len(near_end)] + noise).astype(np.float32)

    def push_far_end(self, far_end):
        echo = np.convolve(far_end.clip(-self._clip_level, self._clip_level), self._impulse_response)
        self._pending_echo[: len(echo)] += echo
        self._pending_echo = np.pad(self._pending_echo[len(far_end) :], (0, len(far_end)))


class ConversationHarness:
    def __init__(self, conversation, echo_simulator):
        self.conversation = conversation
        self.echo_simulator = echo_simulator
        self.event_log = []
        self._output_blocks = []
        self._output_sample_count = 0

    @property
    def speaker_samples(self):
        return np.concatenate([make_silence(0), *self._output_blocks])

    @property
    def now_s(self):
        return self._output_sample_count / RATE_HZ

    def get_events(self, event_type):
        return [event for event in self.event_log if isinstance(event, event_type)]

    def get_texts(self, event_type):
        return [event.text for event in self.get_events(event_type)]

    def has_spoken(self, text):
        return any(text in reply.text and not reply.interrupted for reply in self.get_events(ReplyEnded))

    async def push_audio(self, *segments):
        for segment in segments:
            if not self.echo_simulator:
                await self._process_audio(segment)
                continue
            for start in range(0, len(segment), BLOCK_SAMPLES):
                near_end = self.echo_simulator.mix_microphone(segment[start : start + BLOCK_SAMPLES])
                self.echo_simulator.push_far_end(await self._process_audio(near_end))

    async def wait_until(self, condition, poll_interval_s=POLL_INTERVAL_S):
        """Push silence until `condition()` is true, yielding the CPU to a brain for `poll_interval_s` each block.

        A brain is not in lock step. While one is working and nothing else happens, the clock advances by only one
        sample for each poll, so that a slow brain cannot cause an audio-clock timeout such as the idle reset.
        """
        start_s = self.now_s
        for _ in range(MAX_POLL_COUNT):
            if condition():
                return
            last_event_s = max(start_s, self.event_log[-1].t) if self.event_log else start_s
            is_eventless = self.now_s - last_event_s > MAX_EVENTLESS_S
            sample_count = 1 if is_eventless and self._is_waiting_for_brain() else BLOCK_SAMPLES
            await self.push_audio(np.zeros(sample_count, np.float32))
            await asyncio.sleep(POLL_INTERVAL_S if is_eventless else poll_interval_s)
        last_events = [event for event in self.event_log if not isinstance(event, ReplyProgress)][-12:]
        raise AssertionError(f"the condition is false after {MAX_POLL_COUNT} polls: {last_events}")

    async def wait_for_event(self, event_type, count=1):
        await self.wait_until(lambda: len(self.get_events(event_type)) >= count, poll_interval_s=0)

    async def wait_until_spoken(self, text):
        await self.wait_until(lambda: self.has_spoken(text))

    async def wait_until_idle(self):
        """Wait until the conversation is idle, including its tasks."""
        await self.push_audio(make_silence(0.3))
        await self.wait_until(lambda: not self.conversation.busy)

    async def run_until_idle(self, max_duration_s=60):
        """Push silence until a conversation without tasks is idle, for at most `max_duration_s` of audio."""
        await self.push_audio(make_silence(0.3))
        for _ in range(max_duration_s * 10):
            if not self.conversation.busy:
                return
            await self.push_audio(make_silence(0.1))
        raise AssertionError(f"still busy after {max_duration_s} s: {self.event_log[-5:]}")

    async def _process_audio(self, near_end):
        far_end = await self.conversation.process(near_end)
        self._output_blocks.append(far_end)
        self._output_sample_count += len(far_end)
        self.event_log += self.conversation.take_events()
        return far_end

    def _is_waiting_for_brain(self):
        """Return whether a task is running, and no task is waiting for the user's permission."""
        last_events = {event.task: event for event in self.get_events(TaskStarted | TaskUpdated | TaskEnded)}
        running = [event for event in last_events.values() if not isinstance(event, TaskEnded)]
        return bool(running) and all(getattr(event, "kind", "") != "permission" for event in running)


@contextmanager
def open_assistant_sync(config, **options):
    """Open an assistant for a synchronous fixture. An assistant is not bound to the loop that opened it."""
    context_manager = open_assistant(config, **options)
    with closing(asyncio.new_event_loop()) as loop:
        yield loop.run_until_complete(context_manager.__aenter__())
        loop.run_until_complete(context_manager.__aexit__(None, None, None))


@asynccontextmanager
async def open_harness(assistant, echo_simulator=None, config=None):
    async def read_events():
        async for event in conversation:
            harness.event_log.append(event)

    async with assistant.conversation(config=config) as conversation:
        harness = ConversationHarness(conversation, echo_simulator)
        reader = asyncio.ensure_future(read_events())
        yield harness
    await reader


async def run_conversation(assistant, *segments, initial_reply="", echo_simulator=None):
    """Push `segments` to a new conversation, run it until it is idle, and return its closed harness."""
    async with open_harness(assistant, echo_simulator) as harness:
        if initial_reply:
            harness.conversation.say(initial_reply)
        await harness.push_audio(*segments)
        await harness.run_until_idle()
    return harness
