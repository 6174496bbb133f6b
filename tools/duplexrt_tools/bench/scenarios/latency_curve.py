"""Simulates latency and cut-ins at each `turns.patience`, from one pass in which no turn is allowed to end."""

import dataclasses
import math
from collections.abc import AsyncIterator

import numpy as np
from msgspec.structs import replace

from duplexrt.audio.resample import resample_audio
from duplexrt.config import Turns
from duplexrt.duplex.state_machine import DuplexState
from duplexrt.events import UserStateChanged
from duplexrt.pipelines.bundle_resolver import get_listener_loader, open_bundle
from duplexrt.pipelines.cascade.listener import PAUSE_SAMPLES
from duplexrt.turn_detection.onset_detector import EnergyOnsetDetector
from duplexrt.utils.arrays import BLOCK_SAMPLES, CLOCK_RATE_HZ, Floats, samples_to_seconds
from duplexrt_tools.bench.clips import Clip
from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.metrics import LATENCY_TITLE, Metric, compute_latency, compute_rate
from duplexrt_tools.bench.scenarios.turn_taking import CUT_IN_TITLE, select_timed_turns
from duplexrt_tools.conversation_runner import RATE_HZ

DELAY_SCALES = (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2, 3)
NEVER_ENDING_DELAY_SCALE = 100
PLAYBACK_DELAY_S = 0.02  # from a turn's end to audible sound, when the reply is ready


async def measure_latency_curve(context: BenchContext) -> AsyncIterator[Metric]:
    config = context.local_system.assistant.config
    uses_energy_onset = get_listener_loader(config, open_bundle(config)).emits_energy_onset
    pauses = []
    for clip in context.track_progress(select_timed_turns(context)):
        # Without energy onsets, the audio in a pause cannot delay the endpoint.
        samples = read_at_clock_rate(clip)
        if not uses_energy_onset:
            samples = np.zeros_like(samples)
        pauses.append((clip, samples, await _find_pauses(context, clip)))
    for delay_scale in DELAY_SCALES:
        latencies, cut_ins = {}, {}
        for clip, samples, clip_pauses in pauses:
            ends_s = [
                due_s
                for start_s, wait_s, end_s in clip_pauses
                if (due_s := simulate_endpoint_s(samples, start_s, delay_scale * wait_s) + PLAYBACK_DELAY_S)
                < end_s
            ]
            cut_ins[clip.name] = any(end_s < clip.end_s for end_s in ends_s)
            if clip.label == "complete" and (
                latencies_s := [end_s - clip.end_s for end_s in ends_s if end_s >= clip.end_s]
            ):
                latencies[clip.name] = latencies_s[0]
        yield compute_latency(f"patience {delay_scale}: {LATENCY_TITLE}", latencies)
        yield compute_rate(f"patience {delay_scale}: {CUT_IN_TITLE}", cut_ins)


def read_at_clock_rate(clip: Clip) -> Floats:
    return resample_audio(clip.read_samples(), RATE_HZ, CLOCK_RATE_HZ)


def simulate_endpoint_s(samples: Floats, silent_from_s: float, wait_s: float) -> float:
    """Return when a pause that starts at `silent_from_s` would end the turn, if the VAD reports no more speech."""
    now_samples = round(silent_from_s * CLOCK_RATE_HZ) + PAUSE_SAMPLES
    state = DuplexState(
        now_samples - now_samples % BLOCK_SAMPLES,
        endpoint_deadline_samples=round((silent_from_s + wait_s) * CLOCK_RATE_HZ),
    )
    onset_detector = EnergyOnsetDetector(samples[:now_samples])
    while not state.is_endpoint_due:
        if len(block := samples[state.now_samples :][:BLOCK_SAMPLES]) and onset_detector.detect_onset(block):
            state = state.apply_energy_onset()
        state = dataclasses.replace(state, now_samples=state.now_samples + BLOCK_SAMPLES)
    return samples_to_seconds(state.now_samples)


async def _find_pauses(context: BenchContext, clip: Clip) -> list[tuple[float, float, float]]:
    """Return the start, the endpointing delay at `turns.patience` = 1, and the end of each pause in `clip`."""
    assistant = context.local_system.assistant
    async with assistant.conversation(
        RATE_HZ, replace(assistant.config, turns=Turns(patience=NEVER_ENDING_DELAY_SCALE))
    ) as conversation:
        await conversation.process(np.pad(clip.read_samples(), (0, RATE_HZ // 2)))
        states = [event for event in conversation.take_events() if isinstance(event, UserStateChanged)]
    ends_s = [*(event.t for event in states[1:]), math.inf]
    return [
        (event.silent_from, event.wait_s / NEVER_ENDING_DELAY_SCALE, end_s)
        for event, end_s in zip(states, ends_s, strict=False)
        if event.silent_from is not None and event.wait_s is not None
    ]
