"""The order in which different conversations' jobs run. The scheduler's clock is a constant or an argument."""

import threading
from contextlib import closing
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from duplexrt.audio.types import SpeechChunk
from duplexrt.duplex.null_task_handler import NullTaskHandler
from duplexrt.duplex.protocols import Responder
from duplexrt.duplex.reply_controller import ReplyController
from duplexrt.duplex.scheduler import (
    MAX_CONSECUTIVE_FAILURES,
    STARVATION_TIMEOUT_S,
    TIME_SLICE_S,
    InferenceScheduler,
    Job,
    JobGroup,
    Priority,
    Stage,
    select_job,
)
from duplexrt.duplex.signals import Turn
from duplexrt.utils.steps import wrap_as_step

RATE_HZ = 16_000
PROMPT_STEP_COUNT = 100
CHUNK_COUNT = 3


def make_job(priority=Priority.REPLYING, group=None, has_unfilled_prompt=False, **fields):
    """Return a job in `group`, or else in a conversation of its own."""
    group = group or JobGroup(None, None)
    group.has_unfilled_prompt = has_unfilled_prompt
    return Job(priority, None, None, group, **fields)


def test_select_job_orders_conversations_by_deadline_not_by_age():
    expected_order = [
        make_job(Priority.LISTENING),
        make_job(buffered_s=0.1),
        make_job(buffered_s=0.5, has_unfilled_prompt=True),
        make_job(buffered_s=0),
        make_job(buffered_s=0, run_time_s=2 * TIME_SLICE_S),
        make_job(buffered_s=2),
        make_job(buffered_s=3),
        make_job(),
        make_job(buffered_s=0, has_unfilled_prompt=True),
    ]
    jobs, actual_order = expected_order[::-1], []
    while job := select_job(jobs, now=0):
        jobs.remove(job)
        actual_order.append(job)
    assert actual_order == expected_order


def test_select_job_keeps_one_conversation_in_order_and_inherits_urgency():
    lookahead, history_update = make_job(buffered_s=2), make_job()
    first_audio = make_job(group=history_update.group, buffered_s=0)
    assert select_job([lookahead, history_update, first_audio], now=0) is history_update


def test_select_job_prefers_older_of_two_short_first_audio_jobs():
    older, newer = make_job(buffered_s=0, run_time_s=TIME_SLICE_S / 2), make_job(buffered_s=0)
    assert select_job([older, newer], now=0) is older


def test_select_job_gives_starved_job_one_step():
    now = STARVATION_TIMEOUT_S
    reply, prefill = make_job(buffered_s=0.1, wait_start_time=now), make_job(has_unfilled_prompt=True)
    assert select_job([reply, prefill], now, has_undelivered_results=True) is prefill
    prefill.wait_start_time = now
    assert select_job([reply, prefill], now) is reply


class RecordingResponder(Responder):
    """Appends `name` to `step_log` for each step. A new persona costs PROMPT_STEP_COUNT steps."""

    def __init__(self, name, step_log):
        self.name, self.step_log, self.remaining_prompt_steps = name, step_log, 0

    def set_system_prompt(self, persona):
        self.remaining_prompt_steps = PROMPT_STEP_COUNT

    def prefill_turn(self, turn):
        while self.remaining_prompt_steps:
            self.remaining_prompt_steps -= 1
            self.step_log.append(self.name)
            yield

    def generate_reply(self, turn, task_snapshot=None):
        yield from self.prefill_turn(turn)
        yield from self.synthesize_clauses([])

    def synthesize_clauses(self, clauses):
        for _ in range(CHUNK_COUNT):
            self.step_log.append(self.name)
            yield SpeechChunk(np.zeros(RATE_HZ // 2, np.float32), RATE_HZ)


@pytest.fixture
def conversations():
    """Two ReplyControllers on one scheduler, which is blocked until `run_jobs` is called."""
    callback_queue, step_log, groups = SimpleQueue(), [], []
    is_blocked, can_resume = threading.Event(), threading.Event()

    def create_controller(name):
        responder = RecordingResponder(name, step_log)
        groups.append(JobGroup(scheduler, callback_queue.put))
        controller = ReplyController(
            responder, NullTaskHandler(responder), groups[-1], RATE_HZ, lambda event: None, lambda: 0.0
        )
        return controller, lambda: controller.prepare_reply(responder.generate_reply(Turn("Hello.")))

    def block_scheduler():
        is_blocked.set()
        can_resume.wait()

    def run_jobs():
        can_resume.set()
        while any(group.has_pending_jobs(*Priority) for group in groups):
            callback_queue.get()()
        return step_log

    with closing(InferenceScheduler(get_time=lambda: 0.0)) as scheduler:
        first, second = create_controller("first"), create_controller("second")
        groups[0].submit(Priority.LISTENING, wrap_as_step(block_scheduler))
        is_blocked.wait()
        yield SimpleNamespace(first=first, second=second, run_jobs=run_jobs, groups=groups)
        can_resume.set()


@pytest.mark.parametrize("is_first_replying", [False, True])
def test_long_persona_delays_no_step_of_another_conversations_reply(conversations, is_first_replying):
    (first, start_first_reply), (_, start_second_reply) = conversations.first, conversations.second
    first.set_persona("A long persona.")
    first_step_count = PROMPT_STEP_COUNT
    if is_first_replying:
        start_first_reply()
        first_step_count += CHUNK_COUNT
    start_second_reply()
    assert conversations.run_jobs() == ["second"] * CHUNK_COUNT + ["first"] * first_step_count


def test_completed_prompt_prefill_restores_normal_urgency(conversations):
    conversations.first[0].set_persona("A long persona.")
    assert conversations.groups[0].has_unfilled_prompt
    conversations.run_jobs()
    assert not conversations.groups[0].has_unfilled_prompt


def test_closed_conversation_with_undelivered_result_does_not_block_prompt_prefill():
    closed_queue, open_queue = SimpleQueue(), SimpleQueue()
    with closing(InferenceScheduler(get_time=lambda: 0.0)) as scheduler:
        closed_group, open_group = JobGroup(scheduler, closed_queue.put), JobGroup(scheduler, open_queue.put)
        closed_group.submit(Priority.REPLYING, wrap_as_step(lambda: None))
        closed_queue.get()  # The result is posted, but never delivered.
        open_group.has_unfilled_prompt = True
        job = open_group.submit(Priority.REPLYING, wrap_as_step(lambda: "prefilled"))
        closed_group.close()
        open_queue.get()()
    assert job.result == "prefilled"


def test_scheduler_is_failing_after_consecutive_errors_until_a_reply_succeeds():
    def run_job(function, priority=Priority.REPLYING, buffered_s=0.0, stage=Stage.GENERATION):
        ended_jobs = SimpleQueue()
        scheduler.submit(
            Job(priority, wrap_as_step(function), ended_jobs.put, None, buffered_s, lambda: stage)
        )
        scheduler.acknowledge_result(ended_jobs.get())

    with closing(InferenceScheduler()) as scheduler:
        for _ in range(MAX_CONSECUTIVE_FAILURES):
            assert not scheduler.is_failing
            run_job(lambda: 1 / 0)
            run_job(lambda: None, buffered_s=None)
            run_job(lambda: None, Priority.LISTENING)
            run_job(lambda: None, stage=Stage.SYNTHESIS)
            run_job(lambda: None, stage=Stage.ROUTING)
            run_job(lambda: "a chunk of an unfinished reply")
        assert scheduler.is_failing
        run_job(lambda: None)
        assert not scheduler.is_failing
