"""Plots a recorded conversation: both waveforms, the user's states, transcripts and each reply's latency."""

import textwrap
import wave
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from duplexrt import events

STATE_COLORS = {
    "nonidle": "#c8e6c9",
    "incomplete": "#ffe082",
    "complete": "#90caf9",
    "backchannel": "#ce93d8",
}
POINTS_PER_SECOND = 100
INCHES_PER_SECOND = 0.45


def draw_timeline(wav_path: Path, event_log: list[events.Event], output_path: Path) -> None:
    with wave.open(str(wav_path)) as wav:
        samples_per_point = wav.getframerate() // POINTS_PER_SECOND
        frames = np.frombuffer(
            wav.readframes(wav.getnframes() // samples_per_point * samples_per_point), np.int16
        )
    peaks = np.abs(frames.reshape(-1, samples_per_point, 2) / 32768).max(axis=1)
    times_s = np.arange(len(peaks)) / POINTS_PER_SECOND
    figure = Figure((max(8, times_s[-1] * INCHES_PER_SECOND), 5.5), layout="constrained")
    user_axes, assistant_axes = figure.subplots(2, sharex=True)
    for axes, name, channel, color in (
        (user_axes, "user", 0, "#2e7d32"),
        (assistant_axes, "assistant", 1, "#1565c0"),
    ):
        level = peaks[:, channel] / max(peaks[:, channel].max(), 1e-3)
        axes.fill_between(times_s, -level, level, color=color, linewidth=0, zorder=2)
        axes.set(ylabel=name, yticks=[], ylim=(-1.5, 3), xlim=(0, times_s[-1]))
    assistant_axes.set_xlabel("seconds")
    figure.legend(
        handles=[Patch(color=color, label=label) for label, color in STATE_COLORS.items()],
        loc="outside upper right",
        ncols=4,
    )

    state, state_start_s, turn_start_s, reply_start_s = "idle", 0.0, 0.0, 0.0
    for event in event_log:
        match event:
            case events.UserStateChanged():
                if state == "idle":
                    turn_start_s = event.t
                else:
                    user_axes.axvspan(
                        state_start_s, event.t, ymax=0.57, color=STATE_COLORS[state], linewidth=0
                    )
                state, state_start_s = event.state, event.t
            case events.UserTurn():
                _draw_caption(user_axes, turn_start_s, event.t, event.text)
            case events.ReplyStarted():
                reply_start_s = event.t
                if event.latency_s:
                    assistant_axes.axvspan(
                        event.t - event.latency_s, event.t, ymax=0.57, color="#eeeeee", linewidth=0
                    )
                    assistant_axes.text(
                        event.t, -1.4, f"{event.latency_s * 1000:.0f} ms", fontsize=8, ha="right"
                    )
            case events.ReplyEnded():
                text = f"{event.text} [interrupted]" if event.interrupted else event.text
                _draw_caption(assistant_axes, reply_start_s, event.t, text)
    figure.savefig(output_path, dpi=110)


def _draw_caption(axes: Axes, start_s: float, end_s: float, text: str) -> None:
    width = max(16, round((end_s - start_s) * 7))
    axes.text(start_s, 1.2, textwrap.fill(text, width), fontsize=8, va="bottom", parse_math=False)
