"""Wake-phrase gating and the idle reset, for a device that successive visitors share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, runtime_checkable

from duplexrt import events
from duplexrt.config import Visitors
from duplexrt.duplex.signals import (
    InterimTranscript,
    ListenerSignal,
    SpeechPaused,
    SpeechStarted,
    StopCommandDetected,
)
from duplexrt.duplex.state_machine import ControlSignal, DuplexState, Signal
from duplexrt.text.phonetic_match import extract_text_after_phrase
from duplexrt.utils.arrays import ms_to_samples, samples_to_seconds

MAX_PHRASE_PAUSE_SAMPLES = ms_to_samples(700)  # The longest pause inside the wake phrase.


@runtime_checkable
class WakeAwareListener(Protocol):
    """A Listener that uses the speech before the wake phrase to estimate the level of background speech."""

    def set_awake(self, is_awake: bool, /) -> None: ...


class WakeGate:
    """Filters the Listener's signals: until the wake phrase is said, only a stop command passes."""

    def __init__(
        self,
        settings: Visitors,
        language: str,
        forward_signal: Callable[[Signal], None],
        emit_event: Callable[[events.Event], None],
    ) -> None:
        self._phrase = settings.wake_phrase.strip()
        self._language = language
        self._sleep_timeout_s = settings.sleep_after_s
        self._forward_signal = forward_signal
        self._emit_event = emit_event
        self.is_awake = not self._phrase
        self._is_phrase_in_turn = False
        self._drop_deadline_samples: int | None = None  # When a turn without the phrase is dropped.
        self._now_samples = self._last_wake_samples = 0

    def filter_signal(self, signal: ListenerSignal) -> None:
        if isinstance(signal, InterimTranscript | SpeechPaused) and (
            self._is_phrase_in_turn or not self.is_awake
        ):
            signal = self._strip_phrase(signal)
        if self.is_awake or isinstance(signal, StopCommandDetected):
            self._forward_signal(signal)
        elif isinstance(signal, SpeechStarted):
            self._drop_deadline_samples = None
        elif isinstance(signal, SpeechPaused):
            self._drop_deadline_samples = signal.speech_end_samples + MAX_PHRASE_PAUSE_SAMPLES

    def force_wake(self) -> None:
        """Open the gate without the phrase, and drop any speech that started while it was closed."""
        if not self.is_awake:
            self._forward_signal(ControlSignal.DROP_TURN)
        self._set_awake(True)

    def close_turn(self) -> None:
        self._is_phrase_in_turn, self._drop_deadline_samples = False, None

    def reset(self) -> None:
        self._set_awake(not self._phrase)

    def on_tick(self, state: DuplexState) -> None:
        self._now_samples = state.now_samples
        if state.is_replying or state.is_button_pressed:  # Any reply can be answered without the phrase.
            self.force_wake()
        if self._drop_deadline_samples is not None and state.now_samples >= self._drop_deadline_samples:
            self._forward_signal(ControlSignal.DROP_TURN)
        awake_s = samples_to_seconds(state.now_samples - self._last_wake_samples)
        if self._phrase and not state.is_busy and awake_s >= self._sleep_timeout_s:
            self._set_awake(False)

    def _strip_phrase(self, signal: InterimTranscript | SpeechPaused) -> InterimTranscript | SpeechPaused:
        """If `signal` contains the phrase, open the gate and remove the text up to the phrase's end."""
        text = signal.text if isinstance(signal, InterimTranscript) else signal.turn.text
        remaining_text = extract_text_after_phrase(self._phrase, text, self._language)
        if remaining_text is None:
            return signal
        if not self.is_awake:
            self._is_phrase_in_turn, self._drop_deadline_samples = True, None
            self._set_awake(True)
            self._forward_signal(SpeechStarted())
        if isinstance(signal, InterimTranscript):
            return replace(signal, text=remaining_text)
        return replace(signal, turn=replace(signal.turn, text=remaining_text))

    def _set_awake(self, is_awake: bool) -> None:
        if is_awake:
            self._last_wake_samples = self._now_samples
        if is_awake != self.is_awake:
            self.is_awake = is_awake
            self._emit_event(events.WakeChanged(samples_to_seconds(self._now_samples), is_awake))


class IdleTimer:
    """Sends RESET once the conversation has been idle for `timeout_s`. A timeout of 0 disables it."""

    def __init__(self, timeout_s: float, send_signal: Callable[[Signal], None]) -> None:
        self._timeout_s = timeout_s
        self._send_signal = send_signal
        self._last_activity_samples: int | None = None  # None while there is no history to clear.

    def reset(self) -> None:
        self._last_activity_samples = None

    def restart(self, now_samples: int) -> None:
        self._last_activity_samples = now_samples

    def on_tick(self, state: DuplexState, is_reset_deferred: bool) -> None:
        if state.is_replying:
            self._last_activity_samples = state.now_samples
        if state.is_busy or is_reset_deferred or self._last_activity_samples is None:
            return
        if 0 < self._timeout_s <= samples_to_seconds(state.now_samples - self._last_activity_samples):
            self._send_signal(ControlSignal.RESET)
