"""The `brain` scenario. Tasks go to a loopback host that never completes them, so only the device is timed."""

import asyncio
import dataclasses
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from duplexrt import open_assistant
from duplexrt.brain.host.server import serve_brain
from duplexrt.brain.protocol import RunContext
from duplexrt.config import BrainSettings
from duplexrt.duplex.reply_player import AUDIBLE_AMPLITUDE
from duplexrt.events import ReplyStarted, TaskStarted, UserTurn
from duplexrt.utils.arrays import Floats
from duplexrt_tools.bench.clips import Clip
from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.metrics import Metric, compute_latency, compute_rate
from duplexrt_tools.bench.scenarios.turn_taking import REPLY_TIMEOUT_S, ReplyLatencies
from duplexrt_tools.bench.systems import LocalSystem
from duplexrt_tools.bench.trial import Trial, TrialScript
from duplexrt_tools.conversation_runner import RATE_HZ, generate_silence, generate_silence_while
from duplexrt_tools.synthetic_user import synthesize_user_speech

SMALL_TALK = (
    "Good morning, how are you?",
    "What is your name?",
    "Thank you, that is very kind.",
    "Do you like being a robot?",
    "Have you had a good day?",
    "Can you tell me a joke?",
)
TASK = "Book a table for two at seven."
TOKEN_ENV_VAR = "DUPLEXRT_BENCH_TOKEN"


class _BlockingBrain:
    def __init__(self) -> None:
        self.on_request: Callable[[], None] = lambda: None

    async def maintain_connection(self, report: Callable[[bool], None]) -> None:
        await asyncio.Future()

    async def run(self, work: RunContext) -> None:
        self.on_request()
        await asyncio.Future()

    def release_thread(self, thread: str) -> None:
        """There is no state to release."""


async def measure_brain(context: BenchContext) -> AsyncIterator[Metric]:
    os.environ[TOKEN_ENV_VAR] = token = secrets.token_hex()
    brain, config = _BlockingBrain(), context.local_system.assistant.config
    async with AsyncExitStack() as stack, AsyncExitStack() as host:
        port = await host.enter_async_context(serve_brain(brain, token, "127.0.0.1", 0))
        ledger = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ledger.sqlite"
        settings = BrainSettings(url=f"ws://127.0.0.1:{port}", key_variable=TOKEN_ENV_VAR, ledger=str(ledger))
        assistant = await stack.enter_async_context(open_assistant(replace(config, brain=settings)))
        context = dataclasses.replace(context, system=LocalSystem(assistant, context.local_system.lock_step))
        yield await _measure_delegation(context, brain)
        questions = SMALL_TALK[:: context.every]
        speech = synthesize_user_speech(config, questions)
        for task, title in ("", "with no task"), (TASK, "while a task runs"):
            latencies = ReplyLatencies()
            for text, samples in zip(context.track_progress(questions), speech, strict=True):
                trial = await context.run_trial(
                    f"{text[:-1]} {title}", _make_small_talk_script(samples, task)
                )
                latencies.times_s[text] = REPLY_TIMEOUT_S  # the value if there is no reply
                latencies.add_trial(text, trial, speech_end_s=trial.user_spans[0][2])
            for metric in latencies.compute_metrics(f"small talk {title}"):
                yield metric
        await host.aclose()
        delays_s = {
            clip.name: await _measure_stop_delay_s(context, clip)
            for clip in context.track_progress(context.select_stop_commands())
        }
        detected_delays_s = {name: delay_s for name, delay_s in delays_s.items() if delay_s is not None}
        yield compute_rate(
            '"stop" that fires the callback, with the brain down',
            {name: name in detected_delays_s for name in delays_s},
        )
        yield compute_latency('from the end of "stop" to the callback', detected_delays_s)


async def _measure_delegation(context: BenchContext, brain: _BlockingBrain) -> Metric:
    delays_s = {}
    for clip in context.track_progress(context.select_requests()):
        arrivals_s: list[float] = []

        def generate_input(
            trial: Trial, clip: Clip = clip, times_s: list[float] = arrivals_s
        ) -> Iterator[Floats]:
            brain.on_request = lambda: times_s.append(trial.now_s)
            yield clip.read_samples()
            yield from generate_silence_while(
                lambda: not (times_s or trial.get_events(ReplyStarted)), REPLY_TIMEOUT_S
            )

        trial = await context.run_trial(f"brain-{clip.name}", generate_input)
        for started, arrival_s in zip(trial.get_events(TaskStarted)[:1], arrivals_s, strict=False):
            user_turn = [turn for turn in trial.get_events(UserTurn) if turn.t <= started.t][-1]
            delays_s[clip.name] = arrival_s - user_turn.t
    return compute_latency("from the turn decision to the brain", delays_s)


def _make_small_talk_script(samples: Floats, task: str) -> TrialScript:
    def generate_input(trial: Trial) -> Iterator[Floats]:
        if task:
            trial.conversation.send_text(task)
        yield from generate_silence(3 if task else 0)
        end_s = trial.now_s + np.flatnonzero(np.abs(samples) >= AUDIBLE_AMPLITUDE)[-1].item() / RATE_HZ
        trial.user_spans.append(("speech", trial.now_s, end_s))
        yield samples
        yield from generate_silence_while(lambda: not trial.find_onset_s(end_s), REPLY_TIMEOUT_S)

    return generate_input


async def _measure_stop_delay_s(context: BenchContext, clip: Clip) -> float | None:
    times_s: list[float] = []

    def generate_input(trial: Trial) -> Iterator[Floats]:
        trial.conversation.on_stop(lambda: times_s.append(trial.now_s))
        yield clip.read_normalized()
        yield from generate_silence(1)

    await context.run_trial(f"stop-{clip.name}", generate_input)
    return times_s[0] - clip.end_s if times_s else None
