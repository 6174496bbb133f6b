"""Runs a Listener and the state machine on one thread, with a simulated scheduler and no Responder."""

from duplexrt.audio.types import InputBlock
from duplexrt.config import Turns
from duplexrt.duplex import state_machine
from duplexrt.duplex.scheduler import Job
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.steps import run_to_completion


class ListenerHarness:
    """Also acts as the Listener's JobGroup. Jobs run in order, and each takes `job_duration_samples`."""

    def __init__(self, build_listener, asr_stream, job_duration_samples=0):
        self.state, self.actions, self.queue = state_machine.DuplexState(), [], []
        self._job_duration_samples, self._last_job_end_sample = job_duration_samples, 0
        self.listener = build_listener(StreamingAsr(asr_stream, self), self.handle_signal)

    def submit(self, priority, steps, on_result):
        start_sample = max(self._last_job_end_sample, self.state.now_samples)
        self._last_job_end_sample = start_sample + self._job_duration_samples
        job = Job(priority, steps, on_result)
        self.queue.append((self._last_job_end_sample, job))
        return job

    def has_pending_jobs(self, *priorities):
        return bool(self.queue)

    def handle_signal(self, signal):
        self.state, actions = state_machine.apply_signal(self.state, signal, Turns())
        self.actions += actions
        if state_machine.ActionType.CLOSE_TURN in actions:
            self.listener.close_turn()

    def push_audio(self, samples, end_replies=True):
        """Return the actions that `samples` caused. With `end_replies`, any reply finishes playing at once."""
        self.actions = []
        self.listener.push_audio(InputBlock(samples), self.state.is_replying)
        self.handle_signal(state_machine.Tick(self.state.now_samples + len(samples)))
        while self.queue and self.queue[0][0] <= self.state.now_samples:
            if not (job := self.queue.pop(0)[1]).is_cancelled:
                job.on_end(run_to_completion(job.steps))
        if end_replies:
            self.handle_signal(state_machine.ControlSignal.REPLY_PLAYED)
        return self.actions
