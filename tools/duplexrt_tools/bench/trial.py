"""One scripted conversation, optionally with simulated echo, and the audio and events that it produced."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from duplexrt import Conversation, DuplexError, events
from duplexrt.duplex.reply_player import AUDIBLE_AMPLITUDE
from duplexrt.utils.arrays import Floats
from duplexrt_tools.bench.clips import USER_LEVEL_DB
from duplexrt_tools.conversation_runner import BLOCK_SAMPLES, RATE_HZ, split_into_blocks

EventType = TypeVar("EventType", bound=events.Event)

MICROPHONE_NOISE_RMS = 3e-4  # RMS in a simulated room, -70 dBFS
MAX_GAP_S = 0.3  # audible spans with a shorter gap are merged
LOCAL_ONLY_MESSAGE = "this scenario runs only on duplexrt itself, with neither --realtime nor --sound"
YIELD_DB = 15
YIELD_BLOCKS = 35  # longer than a pause between clauses


@dataclass(frozen=True)
class SimulatedRoom:
    name: str
    impulse_response: Floats  # from the output to the microphone; at least one block long


def create_room(name: str, impulse_response: Floats, delay_s: float, reply: Floats) -> SimulatedRoom:
    """Return a room in which the echo of `reply` is delayed by `delay_s` and is as loud as the user's speech."""
    delayed = np.pad(
        impulse_response[max(int(np.abs(impulse_response).argmax()) - 24, 0) :], (round(delay_s * RATE_HZ), 0)
    )
    fft_size = len(reply) + len(delayed)
    echo = np.fft.irfft(np.fft.rfft(reply, fft_size) * np.fft.rfft(delayed, fft_size))
    gain = 10 ** (USER_LEVEL_DB / 20) / np.sqrt(np.square(echo).sum() / len(reply))
    return SimulatedRoom(name, (gain * delayed).astype(np.float32))


class Trial:
    def __init__(self, name: str = "", default_origin: events.ReplyOrigin | None = None) -> None:
        self.name = name
        self._default_origin = default_origin
        self.event_log: list[events.Event] = []  # empty unless the system is duplexrt
        self.user_spans: list[tuple[str, float, float]] = []  # (label, start_s, end_s) of the user's speech
        self._conversation: Conversation | None = None
        self._output_blocks: list[Floats] = []
        self.audible_spans_s: list[list[float]] = []  # [start_s, end_s] of the system's speech

    def record_audio(self, _: Floats, output_block: Floats) -> None:
        """Append one block of the system's output. This advances the trial's clock."""
        if len(audible_indices := np.flatnonzero(np.abs(output_block) >= AUDIBLE_AMPLITUDE)):
            start_s, end_s = (self.now_s + audible_indices[[0, -1]] / RATE_HZ).tolist()
            if self.audible_spans_s and start_s - self.audible_spans_s[-1][1] < MAX_GAP_S:
                self.audible_spans_s[-1][1] = end_s
            else:
                self.audible_spans_s.append([start_s, end_s])
        self._output_blocks.append(output_block)

    def find_onset_s(self, after_s: float) -> float | None:
        """Return the start of the first audible span that begins after `after_s`."""
        return next((start_s for start_s, _ in self.audible_spans_s if start_s > after_s), None)

    def find_reply_origin(self, after_s: float) -> events.ReplyOrigin | None:
        """Return the origin of the first reply that becomes audible after `after_s`, or None if it is unknown."""
        if (onset_s := self.find_onset_s(after_s)) is None:
            return None
        replies = [reply for reply in self.get_events(events.ReplyStarted) if reply.t <= onset_s + MAX_GAP_S]
        return replies[-1].origin if replies else self._default_origin

    @property
    def conversation(self) -> Conversation:
        if not self._conversation:
            raise DuplexError(LOCAL_ONLY_MESSAGE)
        return self._conversation

    def attach_conversation(self, conversation: Conversation) -> "Trial":
        self._conversation = conversation
        return self

    @property
    def now_s(self) -> float:
        return len(self._output_blocks) * BLOCK_SAMPLES / RATE_HZ

    @property
    def output_audio(self) -> Floats:
        return np.concatenate(self._output_blocks)

    def get_events(self, event_type: type[EventType], after_s: float = -1) -> list[EventType]:
        return [
            event for event in list(self.event_log) if isinstance(event, event_type) and event.t > after_s
        ]

    def measure_yield_latency_s(self, onset_s: float) -> float | None:
        """Return the time from `onset_s` until the output is `YIELD_DB` down and stays there, or else None."""
        powers = np.square(self._output_blocks).mean(axis=1)
        onset_block = round(onset_s * RATE_HZ / BLOCK_SAMPLES)
        is_attenuated = np.append(powers[onset_block:], np.zeros(YIELD_BLOCKS)) < powers[:onset_block][
            -100:
        ].mean() * 10 ** (-YIELD_DB / 10)
        stays_attenuated = np.lib.stride_tricks.sliding_window_view(is_attenuated, YIELD_BLOCKS).all(axis=1)
        block_count = int(stays_attenuated.argmax())
        return block_count * BLOCK_SAMPLES / RATE_HZ if onset_block + block_count < len(powers) else None

    def add_echo(self, audio: Iterable[Floats], room: SimulatedRoom) -> Iterator[Floats]:
        """Yield `audio` plus the output's echo, by partitioned overlap-save convolution (a block per partition)."""
        partitions = np.pad(room.impulse_response, (0, -len(room.impulse_response) % BLOCK_SAMPLES)).reshape(
            -1, BLOCK_SAMPLES
        )
        # The next output block is not known yet, so the first partition must be zero.
        weights = np.fft.rfft(partitions[1:], 2 * BLOCK_SAMPLES)
        spectra, rng = np.zeros_like(weights), np.random.default_rng(0)
        recent_blocks = deque([np.zeros(BLOCK_SAMPLES, np.float32)] * 2, maxlen=2)
        for block in split_into_blocks(audio):
            recent_blocks.extend(self._output_blocks[-1:])
            spectra[1:] = spectra[:-1]
            spectra[0] = np.fft.rfft(np.concatenate(recent_blocks))
            echo = np.fft.irfft((weights * spectra).sum(axis=0))[BLOCK_SAMPLES:]
            yield (block + echo + rng.normal(0, MICROPHONE_NOISE_RMS, BLOCK_SAMPLES)).astype(np.float32)


TrialScript = Callable[[Trial], Iterable[Floats]]  # yields the user's audio
