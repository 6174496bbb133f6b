"""The single inference thread, which all conversations share. It runs jobs one small step at a time.

`select_job` is the scheduling policy. It is evaluated before every step, so a job is preempted within one step.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from duplexrt.utils.steps import Result, Steps

STALL_TIMEOUT_S = 10
MAX_CONSECUTIVE_FAILURES = 3  # A failed job ends its conversation, so this counts conversations.
UNDERRUN_MARGIN_S = 1.0  # Covers the LLM tokens and the first TTS chunk of one clause.
TIME_SLICE_S = 0.3  # After each slice of run time, a job yields to equally urgent jobs that have run less.
STARVATION_TIMEOUT_S = 2.0  # A job that has waited this long gets one step, whatever its urgency.


class Priority(IntEnum):
    """A lower value runs first. One conversation's jobs of equal priority run in order, and may share a KV cache."""

    LISTENING = 0
    REPLYING = 1


class Urgency(IntEnum):
    """The order of different conversations' REPLYING jobs. A lower value runs first."""

    STARVED = 0
    UNDERRUN = 1  # The reply has audio buffered, but less than UNDERRUN_MARGIN_S.
    FIRST_AUDIO = 2  # The reply has no audio buffered, so the user is waiting in silence.
    LOOKAHEAD = 3
    PREFILL = 4  # A speculative prefill or a history update.
    PROMPT_PREFILL = 5  # The prefill of a new system prompt, which can take seconds.


class Stage(IntEnum):
    """The deepest stage that a REPLYING job uses. A complete reply shows that its stage and all lower ones work."""

    SYNTHESIS = 0  # A greeting or an announcement.
    ROUTING = 1  # A fact, a canned reply or a task's reply to a turn.
    GENERATION = 2  # The model's own reply, or a prefill for one.


@dataclass(eq=False)
class Job:
    priority: Priority
    steps: Steps[Any]
    on_end: Callable[["Job"], None]  # Called on the scheduler thread.
    group: "JobGroup | None" = None
    # The unplayed audio of the job's reply. None if the job generates no audio.
    buffered_s: float | None = None
    get_stage: Callable[[], Stage] = lambda: Stage.GENERATION  # Called on the scheduler thread.
    run_time_s: float = 0.0
    wait_start_time: float = 0.0
    is_cancelled: bool = False
    result: Any = None
    error: Exception | None = None

    @property
    def urgency(self) -> Urgency:
        if self.buffered_s is not None and self.buffered_s > 0:
            return Urgency.UNDERRUN if self.buffered_s < UNDERRUN_MARGIN_S else Urgency.LOOKAHEAD
        if self.group and self.group.has_unfilled_prompt:
            return Urgency.PROMPT_PREFILL
        return Urgency.PREFILL if self.buffered_s is None else Urgency.FIRST_AUDIO


def select_job(jobs: Sequence[Job], now: float, has_undelivered_results: bool = False) -> Job | None:
    """Return the job whose step runs next, or None to wait. `jobs` is in submission order.

    A prompt prefill waits while `has_undelivered_results`: a result usually leads to a more urgent job within a
    millisecond, and that job would otherwise wait for a whole prefill step.
    """
    queues: dict[JobGroup | None, list[Job]] = {}
    for job in jobs:
        if job.priority is Priority.LISTENING:
            return job
        queues.setdefault(job.group, []).append(job)
    ranks = {queue[0]: _rank_queue(queue, now) for queue in queues.values()}
    selected_job = min(ranks, key=ranks.__getitem__, default=None)
    if selected_job and has_undelivered_results and ranks[selected_job][0] is Urgency.PROMPT_PREFILL:
        return None
    return selected_job


def _rank_queue(queue: list[Job], now: float) -> tuple[Urgency, float]:
    """Return the sort key of one conversation's jobs. The first job inherits the urgency of those that it blocks."""
    first_job = queue[0]
    if first_job.is_cancelled or now - first_job.wait_start_time >= STARVATION_TIMEOUT_S:
        return Urgency.STARVED, first_job.wait_start_time
    most_urgent_job = min(queue, key=lambda job: job.urgency)
    if buffered_s := most_urgent_job.buffered_s:
        return most_urgent_job.urgency, buffered_s  # Earliest deadline first.
    return most_urgent_job.urgency, first_job.run_time_s // TIME_SLICE_S


class InferenceScheduler:
    def __init__(self, get_time: Callable[[], float] = time.monotonic) -> None:
        self._get_time = get_time
        self._jobs: list[Job] = []
        self._undelivered_jobs: set[Job] = set()
        self._condition = threading.Condition()
        self._is_closed = False
        self._step_start_time: float | None = None  # None between steps.
        self._listener_failure_count = 0
        self._reply_failure_counts = dict.fromkeys(Stage, 0)
        self._thread = threading.Thread(target=self._run, name="duplexrt-models", daemon=True)
        self._thread.start()

    @property
    def is_stalled(self) -> bool:
        start_time = self._step_start_time
        return start_time is not None and self._get_time() - start_time > STALL_TIMEOUT_S

    @property
    def is_failing(self) -> bool:
        """True while jobs of one priority keep raising, which indicates a fault in a shared model."""
        reply_failure_count = sum(self._reply_failure_counts.values())
        return max(self._listener_failure_count, reply_failure_count) >= MAX_CONSECUTIVE_FAILURES

    def submit(self, job: Job) -> None:
        with self._condition:
            job.wait_start_time = self._get_time()
            self._jobs.append(job)
            self._condition.notify()

    def acknowledge_result(self, job: Job) -> None:
        """Record that the result of `job` has been handled, and any job that follows from it submitted."""
        with self._condition:
            self._undelivered_jobs.discard(job)
            if self._jobs:
                self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _run(self) -> None:
        while job := self._wait_for_job():
            self._step_start_time = start_time = self._get_time()
            if job.is_cancelled or not _run_step(job):
                self._end_job(job)
            self._step_start_time = None
            job.wait_start_time = self._get_time()
            job.run_time_s += job.wait_start_time - start_time
            del job  # An idle scheduler must not keep a closed conversation alive.

    def _wait_for_job(self) -> Job | None:
        """Return the next job to run, or None once the scheduler is closed."""
        with self._condition:
            while not self._is_closed:
                if job := select_job(self._jobs, self._get_time(), bool(self._undelivered_jobs)):
                    return job
                self._condition.wait(STARVATION_TIMEOUT_S if self._jobs else None)
            return None

    def _update_failure_counts(self, job: Job) -> None:
        if job.is_cancelled and not job.error:
            return
        if job.priority is Priority.LISTENING:
            self._listener_failure_count = self._listener_failure_count + 1 if job.error else 0
        elif job.error:
            self._reply_failure_counts[job.get_stage()] += 1
        elif job.buffered_s is not None and job.result is None:  # Only a reply's last job returns no chunk.
            self._reply_failure_counts.update((stage, 0) for stage in Stage if stage <= job.get_stage())

    def _end_job(self, job: Job) -> None:
        self._update_failure_counts(job)
        with self._condition:
            self._jobs.remove(job)
            if not job.is_cancelled:
                self._undelivered_jobs.add(job)
        job.steps.close()  # A suspended generator would keep its conversation's KV caches alive.
        job.on_end(job)


def _run_step(job: Job) -> bool:
    """Run one step of `job`, and return whether it has more."""
    try:
        next(job.steps)
    except StopIteration as stop:
        job.result = stop.value
    except Exception as error:  # Raised again in the conversation that submitted the job.
        job.error = error
    else:
        return True
    return False


class JobGroup:
    """One conversation's jobs. Results are delivered on its supervisor thread, through `post_callback`."""

    def __init__(
        self, scheduler: InferenceScheduler, post_callback: Callable[[Callable[[], None]], None]
    ) -> None:
        self.has_unfilled_prompt = False  # A new system prompt is not in the KV cache yet.
        self._scheduler = scheduler
        self._post_callback = post_callback
        self._pending_jobs: set[Job] = set()

    @property
    def is_scheduler_stalled(self) -> bool:
        return self._scheduler.is_stalled

    def submit(
        self,
        priority: Priority,
        steps: Steps[Result],
        on_result: Callable[[Result], None] | None = None,
        buffered_s: float | None = None,
        get_stage: Callable[[], Stage] = lambda: Stage.GENERATION,
    ) -> Job:
        def post_result(ended_job: Job) -> None:
            self._post_callback(partial(self._deliver_result, ended_job, on_result))

        job = Job(priority, steps, post_result, self, buffered_s, get_stage)
        self._pending_jobs.add(job)
        self._scheduler.submit(job)
        return job

    def has_pending_jobs(self, *priorities: Priority) -> bool:
        return any(job.priority in priorities for job in self._pending_jobs)

    def close(self) -> None:
        for job in self._pending_jobs:
            job.is_cancelled = True
            self._scheduler.acknowledge_result(job)

    def _deliver_result(self, job: Job, on_result: Callable[[Any], None] | None) -> None:
        self._pending_jobs.remove(job)
        try:
            if job.error:
                raise job.error
            if on_result and not job.is_cancelled:
                on_result(job.result)
        finally:
            self._scheduler.acknowledge_result(job)
