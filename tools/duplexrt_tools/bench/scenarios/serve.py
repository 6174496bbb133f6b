"""Response latency through the Realtime WebSocket: compared with the Python API, and under concurrent load."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from duplexrt import DuplexError, serving
from duplexrt.utils.arrays import Floats
from duplexrt_tools.bench.clips import Clip
from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.metrics import Metric, compute_latency, compute_rate
from duplexrt_tools.bench.scenarios.turn_taking import (
    REPLY_TIMEOUT_S,
    ReplyLatencies,
    make_turn_script,
    measure_latency_s,
)
from duplexrt_tools.bench.systems import RealtimeSystem
from duplexrt_tools.bench.trial import Trial
from duplexrt_tools.conversation_runner import generate_silence_while

END_OF_REPLY_SILENCE_S = 0.6


async def measure_server(context: BenchContext) -> AsyncIterator[Metric]:
    if context.local_system.lock_step:
        raise DuplexError("the `serve` scenario runs only in real time")
    clips, direct, remote = context.select_requests(), ReplyLatencies(), ReplyLatencies()
    async with serving(context.local_system.assistant, port=0) as port:
        remote_context = replace(
            context, system=RealtimeSystem(f"ws://127.0.0.1:{port}/v1/realtime"), output_directory=None
        )
        for clip in context.track_progress(clips):
            script = make_turn_script(clip, clip.read_samples())
            direct_trial = await context.run_trial(f"serve-{clip.name}", script)
            remote_trial = await remote_context.run_trial(f"serve-{clip.name}", script)
            if measure_latency_s(direct_trial, clip) and measure_latency_s(remote_trial, clip):
                direct.add_trial(clip.name, direct_trial, clip.end_s)
                remote.add_trial(clip.name, remote_trial, clip.end_s)
        for title, latencies in ("through the API, as `talk` is", direct), ("through the WebSocket", remote):
            for metric in latencies.compute_metrics(title):
                yield metric
        differences_s = {name: remote.times_s[name] - time_s for name, time_s in direct.times_s.items()}
        yield compute_latency("the difference, clip by clip", differences_s)
        for client_count in range(2, context.local_system.assistant.config.serve.conversations + 1):
            remaining_clips, latencies = iter(clips), ReplyLatencies()
            await asyncio.gather(
                *(_run_client(remote_context, remaining_clips, latencies) for _ in range(client_count))
            )
            for metric in latencies.compute_metrics(f"with {client_count} talking at once"):
                yield metric
            yield compute_rate(
                f"with {client_count} talking at once, answered",
                {clip.name: clip.name in latencies.times_s for clip in clips},
            )


async def _run_client(context: BenchContext, clips: Iterator[Clip], latencies: ReplyLatencies) -> None:
    for clip in clips:

        def generate_input(trial: Trial, clip: Clip = clip) -> Iterator[Floats]:
            yield from make_turn_script(clip, clip.read_samples())(trial)
            yield from generate_silence_while(
                lambda: any(
                    trial.now_s - end_s < END_OF_REPLY_SILENCE_S for _, end_s in trial.audible_spans_s
                ),
                REPLY_TIMEOUT_S,
            )

        latencies.add_trial(clip.name, await context.run_trial(clip.name, generate_input), clip.end_s)
