"""The output path of one conversation: speculative prefill, the current reply, and the playback ring."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from duplexrt._kernels import Playback
from duplexrt.duplex.protocols import ReplySteps, Responder, TaskHandler
from duplexrt.duplex.reply_player import MAX_LOOKAHEAD_S, ReplyPlayer
from duplexrt.duplex.scheduler import Job, JobGroup, Priority
from duplexrt.duplex.signals import Turn
from duplexrt.duplex.state_machine import ControlSignal, DuplexState
from duplexrt.events import Event
from duplexrt.utils.arrays import Floats
from duplexrt.utils.steps import wrap_as_step

FADE_DURATION_S = 0.01


class ReplyController:
    """Executes the state machine's reply actions. Only `pull_audio` is called from another thread."""

    def __init__(
        self,
        responder: Responder,
        task_handler: TaskHandler,
        jobs: JobGroup,
        rate_hz: int,
        emit_event: Callable[[Event], None],
        get_time_s: Callable[[], float],
    ) -> None:
        self.playback = Playback(2 * MAX_LOOKAHEAD_S * rate_hz, round(FADE_DURATION_S * rate_hz))
        self._responder = responder
        self._task_handler = task_handler
        self._jobs = jobs
        self._rate_hz = rate_hz
        self._emit_event = emit_event
        self._get_time_s = get_time_s
        self._reply: ReplyPlayer | None = None
        self._backchannel: ReplyPlayer | None = None
        self._prefill_job: Job | None = None

    def pull_audio(self, sample_count: int) -> tuple[Floats, int]:
        """Return `sample_count` output samples, padded with silence, and how many of them are reply audio."""
        playback, samples = self.playback, np.empty(sample_count, np.float32)
        previous_played_samples = playback.played_samples
        playback.pull(samples)
        return samples, playback.played_samples - previous_played_samples

    def start_prefill(self, turn: Turn) -> None:
        self._cancel_prefill()
        self._prefill_job = self._jobs.submit(
            Priority.REPLYING, self._responder.prefill_turn(turn), self._on_prefill_done
        )

    def prepare_reply(self, steps: ReplySteps, turn: Turn | None = None) -> ReplyPlayer:
        self._cancel_prefill()
        self._reply = self._create_player(steps, turn)
        return self._reply

    def release_reply(self, state: DuplexState) -> None:
        if self._reply:
            self._reply.release()
            self._task_handler.on_reply_released(state)

    def end_reply(self) -> str:
        """Stop the reply, commit its played text to the history, and return that text."""
        reply, self._reply = self._reply, None
        if not reply:
            return ""
        is_complete = reply.is_finished or reply.is_ending
        self._emit_events(reply.stop())
        self._task_handler.on_reply_ended(reply.played_text, is_complete)
        self._submit_update(partial(self._responder.commit_exchange, reply.turn, reply.played_text))
        self.start_prefill(Turn(""))
        return reply.played_text

    def discard_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            self._emit_events(reply.stop())
            self._task_handler.on_reply_discarded()

    def start_backchannel(self, steps: ReplySteps) -> None:
        self._backchannel = self._create_player(steps, None)
        self._backchannel.release()

    def end_backchannel(self) -> None:
        backchannel, self._backchannel = self._backchannel, None
        if backchannel:
            self._emit_events(backchannel.stop())

    def poll_playback(self) -> Iterator[ControlSignal]:
        """Emit the progress events, and yield the signals that report the playback position."""
        if self._reply:
            self._emit_events(self._reply.poll_progress())
            if self._reply.is_finished:
                yield ControlSignal.REPLY_PLAYED
            elif self._reply.is_ending:
                yield ControlSignal.REPLY_ENDING
        if self._backchannel:
            self._emit_events(self._backchannel.poll_progress())
            if self._backchannel.is_finished:
                yield ControlSignal.BACKCHANNEL_PLAYED

    def set_persona(self, persona: str) -> None:
        self._jobs.has_unfilled_prompt = True
        self._submit_update(partial(self._responder.set_system_prompt, persona))
        if not self._reply:
            self.start_prefill(Turn(""))

    def append_exchange(self, user_text: str, assistant_text: str) -> None:
        turn = Turn(user_text) if user_text else None
        self._submit_update(partial(self._responder.commit_exchange, turn, assistant_text))
        self._task_handler.append_exchange(user_text, assistant_text)

    def truncate_last_reply(self, played_text: str) -> None:
        self._submit_update(partial(self._responder.truncate_last_reply, played_text))
        self._task_handler.truncate_last_reply(played_text)

    def clear_history(self) -> None:
        self._cancel_prefill()
        self._submit_update(self._responder.clear_history)
        self._task_handler.reset()

    def close(self) -> None:
        """Free the KV caches and the ring now, instead of at the next cyclic garbage collection."""
        del self._responder, self._task_handler, self._reply, self._backchannel, self._prefill_job
        self.playback = Playback(1, 1)

    def _create_player(self, steps: ReplySteps, turn: Turn | None) -> ReplyPlayer:
        return ReplyPlayer(steps, turn, self._jobs, self.playback, self._rate_hz, self._get_time_s)

    def _submit_update(self, update: Callable[[], None]) -> None:
        """Run `update` on the scheduler thread, after this conversation's earlier Responder jobs."""
        self._jobs.submit(Priority.REPLYING, wrap_as_step(update))

    def _on_prefill_done(self, _: None) -> None:
        self._jobs.has_unfilled_prompt = False

    def _cancel_prefill(self) -> None:
        if self._prefill_job:
            self._prefill_job.is_cancelled = True

    def _emit_events(self, new_events: list[Event]) -> None:
        for event in new_events:
            self._emit_event(event)
