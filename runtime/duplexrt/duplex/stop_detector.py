"""Detects stop commands in a Listener's transcripts and in typed turns."""

from collections.abc import Sequence
from dataclasses import replace

from duplexrt.duplex.protocols import TaskHandler
from duplexrt.duplex.signals import (
    InterimTranscript,
    ListenerSignal,
    SignalCallback,
    SpeechPaused,
    SpeechStarted,
    StopCommandDetected,
    UtteranceType,
)
from duplexrt.text.stop_classifier import (
    StopLabel,
    classify_last_sentence,
    contains_stop_command,
    contains_stop_phrase,
)
from duplexrt.text.words import join_words, split_words
from duplexrt.utils.arrays import ms_to_samples

# "Wait" often introduces a correction, so it counts only after this much silence.
HOLD_DELAY_SAMPLES = ms_to_samples(280)


class StopDetector:
    """Forwards every Listener signal, and adds at most one StopCommandDetected for each turn."""

    def __init__(
        self,
        stop_phrases: Sequence[str],
        forward_signal: SignalCallback,
        task_handler: TaskHandler,
    ) -> None:
        self._stop_phrases = stop_phrases
        self._forward_signal = forward_signal
        self._task_handler = task_handler
        self._has_stopped = False
        self._hold_deadline_samples: int | None = None

    def filter_signal(self, signal: ListenerSignal) -> None:
        match signal:
            case StopCommandDetected():
                self._stop_once()
                return
            case SpeechStarted():
                self._hold_deadline_samples = None
            case InterimTranscript(text) if self._is_interim_stop_command(text):
                self._stop_once()
            case SpeechPaused(turn) if contains_stop_command(turn.text, self._stop_phrases):
                self._stop_once()
                if contains_stop_phrase(turn.text, self._stop_phrases):
                    signal = replace(signal, utterance_type=UtteranceType.COMPLETE)
            case SpeechPaused(turn, speech_end_samples) if (
                classify_last_sentence(turn.text) is StopLabel.HOLD
            ):
                self._hold_deadline_samples = speech_end_samples + HOLD_DELAY_SAMPLES
        self._forward_signal(signal)

    def on_typed_turn(self, text: str) -> None:
        if contains_stop_command(text, self._stop_phrases) or (
            classify_last_sentence(text) is StopLabel.HOLD and self._cancel_tool_tasks()
        ):
            self._forward_signal(StopCommandDetected())

    def on_tick(self, now_samples: int) -> None:
        if self._hold_deadline_samples is not None and now_samples >= self._hold_deadline_samples:
            self._apply_hold()

    def close_turn(self) -> None:
        # If the turn ends before the deadline, its reply acknowledges the hold.
        if self._hold_deadline_samples is not None:
            self._apply_hold()
        self._has_stopped = False

    def _is_interim_stop_command(self, text: str) -> bool:
        """The next word can change the meaning, as in "stop by", so the command must also hold without the last."""
        if contains_stop_phrase(text, self._stop_phrases):
            return True
        return contains_stop_command(text) and contains_stop_command(join_words(split_words(text)[:-1]))

    def _apply_hold(self) -> None:
        self._hold_deadline_samples = None
        if self._cancel_tool_tasks():
            self._stop_once()

    def _cancel_tool_tasks(self) -> bool:
        """Cancel the tasks that are running a tool, so that none calls it again. Return whether there were any."""
        task_ids = self._task_handler.get_tool_task_ids()
        for task_id in task_ids:
            self._task_handler.cancel_task(task_id)
        return bool(task_ids)

    def _stop_once(self) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            self._forward_signal(StopCommandDetected())
