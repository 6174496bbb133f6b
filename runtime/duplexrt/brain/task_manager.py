"""Executes the actions of one conversation's task state machines. Every method runs on the supervisor thread."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from duplexrt import events
from duplexrt.brain import task_state
from duplexrt.brain.announcements import Announcement, AnnouncementTopic
from duplexrt.brain.builtin_tools import create_builtin_tools
from duplexrt.brain.command_run import CommandPlan
from duplexrt.brain.history import ChatHistory
from duplexrt.brain.ledger import MAX_TASKS, Ledger, generate_id
from duplexrt.brain.permissions import PermissionQueue, PermissionRequest
from duplexrt.brain.protocol import BrainRequest
from duplexrt.brain.status_messages import format_report, get_status_messages
from duplexrt.brain.task import RunHandle, Task, TaskDependencies
from duplexrt.brain.task_run import DeviceRun
from duplexrt.brain.task_state import RunSignal, TaskSignal
from duplexrt.brain.tool_calls import CallState
from duplexrt.bundles.profile import get_language_code
from duplexrt.video.frames import Frame, encode_jpegs

MAX_FINISHED_TASKS = 8  # that a turn can still follow up


class TaskManager:
    """A reset replaces the manager, so that late output cannot reach the next visitor."""

    def __init__(self, dependencies: TaskDependencies) -> None:
        self.messages = get_status_messages(get_language_code(dependencies.config))
        self.history = ChatHistory()
        self.permissions = PermissionQueue(self.messages)
        self.finished_tasks: deque[Task] = deque()
        self.announcements: list[Announcement] = []
        self._dependencies = dependencies
        self._service = dependencies.service
        self._context = dependencies.context
        self._project_id = generate_id()
        self._unfinished_tasks: dict[str, Task] = {}
        self._results: deque[tuple[str, str]] = deque(maxlen=MAX_TASKS)  # for `memory_search`
        self._is_detached = False
        self._early_prompt: Announcement | None = None  # spoken before its call has requested consent

    @property
    def _ledger(self) -> Ledger:
        return self._service.ledger

    @property
    def active_tasks(self) -> list[Task]:
        """The tasks that can still be corrected or cancelled."""
        return [task for task in self._unfinished_tasks.values() if not task.state.end_reason]

    @property
    def has_task_work(self) -> bool:
        """Whether a run or a tool call is in progress, or a task's output waits to be spoken."""
        return (
            bool(self._unfinished_tasks)
            or any(task.side_run for task in self.finished_tasks)
            or any(announcement.task_id and not announcement.outcome for announcement in self.announcements)
        )

    @property
    def is_busy(self) -> bool:
        return self.has_task_work or any(not announcement.outcome for announcement in self.announcements)

    def start_task(self, text: str, frames: Sequence[Frame], previous_task: Task | None = None) -> Task:
        """Start a task for `text`. A follow-up to the finished `previous_task` reuses its thread."""
        task = Task(text, previous_task.thread_id if previous_task else generate_id())
        if previous_task:
            self.discard_output(previous_task)
            self.finished_tasks.remove(previous_task)
        return self._add_task(task, frames)

    def start_command_task(self, text: str, plan: CommandPlan, prompt: Announcement | None) -> Task:
        """Start a local command task. `prompt` confirms its first call, and is already being spoken."""
        task = self._add_task(Task(text, generate_id(), plan=plan))
        if prompt:
            prompt.task_id = task.id
            self._early_prompt = self._add_announcement(prompt)
        return task

    def _add_task(self, task: Task, frames: Sequence[Frame] = ()) -> Task:
        text = task.text
        self._ledger.add_task(self._project_id, self._dependencies.config.brain.memory, task.id, text)
        task.main_run = self._start_run(task, text, frames)
        self._unfinished_tasks[task.id] = task
        self._context.emit_event(events.TaskStarted(self._context.get_time_s(), task.id, text))
        return task

    def correct_task(self, task: Task, text: str) -> None:
        self.discard_output(task)
        self._apply_signal(task, task_state.CorrectionAdded(text))
        self._emit_update(task, "correction", text)

    def cancel_task(self, task: Task) -> None:
        """Cancel `task` unless its run is over, so that a result that arrived first is still spoken."""
        if not task.state.end_reason:
            self.discard_output(task)
            self._apply_signal(task, task_state.CancelRequested())

    def start_side_question(self, task: Task, text: str, frames: Sequence[Frame]) -> RunHandle:
        self.cancel_side_question(task)
        self._emit_update(task, "side_question", text)
        task.side_run = self._start_run(task, text, frames, is_side_question=True)
        return task.side_run

    def cancel_side_question(self, task: Task) -> None:
        if task.side_run:
            task.side_run.future.cancel()
            task.side_run = None
        self._drop_announcements(task, "side_answer")

    def discard_output(self, task: Task) -> None:
        """Drop the brain's unspoken text about `task`. A report of what its tools did is kept."""
        self.cancel_side_question(task)
        self._drop_announcements(task, "result", "progress")

    def cancel_tool_calls(self) -> None:
        for task in self._unfinished_tasks.values():
            task.is_plan_stopped = task.plan is not None
            self._service.call_soon(task.main_run.run.cancel_tool_calls)

    def on_final_turn_tick(self, now_samples: int) -> None:
        for task in self.active_tasks:
            if task.is_plan_stopped and task.state.get_calls(CallState.DEFERRED):
                self.cancel_task(task)
            self._apply_signal(task, task_state.FinalTurnTick(now_samples, self.permissions.prompted_call_id))

    def answer_permission(
        self, request: PermissionRequest, is_granted: bool, for_session: bool = False
    ) -> None:
        """Grant or deny `request`, if it is still the current request."""
        if request is self.permissions.current_request:
            if is_granted and for_session:
                self.permissions.session_grants.add(request.call.grant_scope)
            signal = task_state.ConsentAnswered(request.call.id, is_granted)
            self._apply_signal(self._unfinished_tasks[request.task_id], signal)

    def repeat_permission_prompt(self) -> None:
        """Queue the current prompt again if it has been played or dropped."""
        self._drop_early_prompt()
        if (request := self.permissions.current_request) and self.permissions.prompted_call_id:
            self._queue_prompt(request)

    def queue_notice(self, message_key: str) -> Announcement:
        return self._queue_announcement("notice").finish_text(self.messages[message_key])

    def detach_tasks(self) -> None:
        """Let the tasks run on without a user: nothing more is spoken, and no permission is requested."""
        self._silence_output()
        if request := self.permissions.current_request:
            self.answer_permission(request, False)

    def close(self) -> None:
        self._silence_output()
        self.permissions.session_grants.clear()
        tasks = [*self._unfinished_tasks.values(), *self.finished_tasks]
        for task in tasks:
            self._apply_signal(task, task_state.CancelRequested(is_immediate=True))
            self._release_thread(task)
        if tasks:
            self._ledger.close_project(self._project_id)

    def _release_thread(self, task: Task) -> None:
        if self._service.brain:
            self._service.call_soon(self._service.brain.release_thread, task.thread_id)

    def _silence_output(self) -> None:
        self._is_detached = True
        for task in *self._unfinished_tasks.values(), *self.finished_tasks:
            self.cancel_side_question(task)
        for announcement in self.announcements:
            announcement.close()

    def _start_run(
        self, task: Task, text: str, frames: Sequence[Frame] = (), is_side_question: bool = False
    ) -> RunHandle:
        config, run_id = self._dependencies.config, generate_id()

        def post_progress(progress_text: str) -> None:
            self._context.post_callback(partial(self._on_progress, task, progress_text))

        def post_signal(signal: RunSignal) -> None:
            if is_side_question:
                self._context.post_callback(partial(self._on_side_run_signal, task, run_id, signal))
            else:
                self._context.post_callback(partial(self._apply_signal, task, signal))

        builtin_tools = create_builtin_tools(
            self.history, self._get_results, None if is_side_question else post_progress
        )
        device_tools = {} if is_side_question else self._dependencies.device_tools
        other_requests = [other.text for other in self.active_tasks if other is not task]
        request = BrainRequest(
            run_id,
            task.thread_id,
            text,
            self.history.build_system_prompt(config, other_requests),
            [tool.definition for tool in (builtin_tools | device_tools).values()],
            is_side_question,
            encode_jpegs(frames) if config.brain.send_frames else [],
        )
        run = DeviceRun(request, builtin_tools, device_tools, post_signal, get_language_code(config) == "en")
        self._ledger.add_run(task.id, run_id, "fork" if is_side_question else "main")
        if task.plan and not is_side_question:
            coroutine = run.run(task.plan.execute)
        else:
            assert self._service.brain, "without a brain, no turn is routed to one"
            coroutine = run.run(self._service.brain.run)
        return RunHandle(run_id, run, self._service.submit_coroutine(coroutine))

    def _get_results(self) -> list[tuple[str, str]]:
        """Return the requests and results that `memory_search` can find. Runs on a tool thread."""
        remembered = self._ledger.get_remembered_results() if self._dependencies.config.brain.memory else []
        return [*remembered, *self._results]

    def _apply_signal(self, task: Task, signal: TaskSignal) -> None:
        task.state, actions = task_state.apply_task_signal(task.state, signal)
        for action in actions:
            self._execute_action(task, action)
        self._open_next_request()

    def _execute_action(self, task: Task, action: task_state.TaskAction) -> None:
        handle = task.main_run
        match action:
            case task_state.AppendAnswer(text):
                if not handle.answer:
                    handle.answer = self._queue_announcement("result", task.id, handle.id)
                    task.answers.append(handle.answer)
                handle.answer.append_text(text)
            case task_state.DropAnswer():
                self._drop_announcements(task, "result")
                handle.answer = None
            case task_state.ResolveCall(call_id, is_allowed):
                self._service.call_soon(handle.run.resolve_call, call_id, is_allowed)
                # The user dismissed only the text before the call.
                if handle.answer and handle.answer.outcome:
                    handle.answer = None
            case task_state.RequestConsent(call):
                self.permissions.add_request(task.id, call)
            case task_state.CloseConsent(call_id, is_granted, has_timed_out):
                request = self.permissions.pop_request(call_id)
                if request.is_open:
                    self._emit_update(task, "granted" if is_granted else "denied", request.text)
                if has_timed_out:
                    self.queue_notice("consent_timeout")
            case task_state.SendCorrection(text):
                self._service.call_soon(handle.run.add_correction, text)
            case task_state.RestartRun(text):
                task.main_run = self._start_run(task, text)
            case task_state.CancelRun():
                handle.future.cancel()
            case task_state.EndTask():
                self._end_task(task, action)

    def _open_next_request(self) -> None:
        request = self.permissions.current_request
        if not request or request.is_open:
            return
        if not self._is_detached:
            request.is_open = True
            self._emit_update(self._unfinished_tasks[request.task_id], "permission", request.text)
        if not request.is_readable:
            self.queue_notice("unreadable")
            self.answer_permission(request, False)
        elif (
            request.call.grant_scope in self.permissions.session_grants and not request.call.is_grant_ignored
        ):
            self.answer_permission(request, True)
        elif self._is_detached:
            self.answer_permission(request, False)
        else:
            self._queue_prompt(request)

    def _queue_prompt(self, request: PermissionRequest) -> None:
        if self._early_prompt and self._early_prompt.task_id == request.task_id:
            request.prompt, self._early_prompt = self._early_prompt, None
            return
        self._drop_early_prompt()
        request.prompt = self._queue_announcement("permission", request.task_id).finish_text(
            request.prompt_text
        )

    def _drop_early_prompt(self) -> None:
        """Something else is spoken after it, so its call must be prompted again."""
        if self._early_prompt:
            self._early_prompt.close()
            self._early_prompt = None

    def _end_task(self, task: Task, end: task_state.EndTask) -> None:
        del self._unfinished_tasks[task.id]
        self.permissions.release_task(task.id)
        self.finished_tasks.append(task)
        if len(self.finished_tasks) > MAX_FINISHED_TASKS:
            oldest_task = self.finished_tasks.popleft()
            self.cancel_side_question(oldest_task)
            self._release_thread(oldest_task)

        self._drop_announcements(task, "progress", "permission")
        if task.main_run.answer:
            task.main_run.answer.finish_text()
        has_spoken_answer = any(answer.has_started for answer in task.answers)
        report_lines = end.report + end.retraction if has_spoken_answer else end.report
        is_declined_command = task.plan and not task.started_commands and end.status == "cancelled"
        if report_lines and not is_declined_command:
            task.spoken_report = format_report(report_lines, self.messages, is_spoken=True)
            notice = self._queue_announcement("notice", task.id, task.main_run.id)
            notice.is_corrective = has_spoken_answer and end.status != "completed"
            notice.finish_text(f"{task.spoken_report} {end.question}")

        report = format_report(report_lines, self.messages, is_spoken=False)
        text = summary = " ".join(filter(None, [end.answer, report, end.question]))
        if end.error:
            end.error.log_failure()
            if end.status == "failed":
                text = end.error.detail
            else:
                self._emit_update(task, "error", end.error.detail)
        if end.status == "completed":
            self._results.append((task.text, text))
        self._ledger.end_task(task.id, end.status, text)
        shown_summary = "" if self._is_detached else summary
        self._context.emit_event(
            events.TaskEnded(self._context.get_time_s(), task.id, end.status, text, shown_summary)
        )

    def _on_progress(self, task: Task, text: str) -> None:
        if not (task.state.end_reason or self._is_detached):
            self._drop_announcements(task, "progress")  # only the latest is spoken
            self._queue_announcement("progress", task.id, task.main_run.id).finish_text(text)
            self._emit_update(task, "progress", text)

    def _on_side_run_signal(self, task: Task, run_id: str, signal: RunSignal) -> None:
        handle = task.side_run
        if not (
            handle and handle.id == run_id and isinstance(signal, task_state.TextDelta | task_state.RunEnded)
        ):
            return
        answer = handle.answer = handle.answer or self._queue_announcement("side_answer", task.id, run_id)
        if isinstance(signal, task_state.TextDelta):
            answer.append_text(signal.text)
            return
        task.side_run = None
        if signal.error:
            signal.error.log_failure()
            answer.close()
            self._queue_announcement("notice", task.id, run_id).finish_text(
                self.messages[signal.error.error_code]
            )
            self._emit_update(task, "error", signal.error.detail)
        else:
            text = answer.text.strip()
            if not task_state.has_words(text):
                answer.append_text(self.messages["no_side_answer"])
            # The brain's thread may contain a claim that was withheld, so the report follows its answer.
            answer.finish_text("" if task.state.status == "completed" else f"\n{task.spoken_report}")
            self._emit_update(task, "side_answer", text)

    def _queue_announcement(
        self, topic: AnnouncementTopic, task_id: str = "", run_id: str = ""
    ) -> Announcement:
        return self._add_announcement(Announcement(topic, run_id, task_id))

    def _add_announcement(self, announcement: Announcement) -> Announcement:
        if self._is_detached:
            announcement.close()
        elif announcement.task_id:
            self._ledger.add_delivery(announcement.task_id, delivery_id := generate_id(), announcement.topic)
            announcement.on_close = partial(self._ledger.end_delivery, delivery_id)
        self.announcements = [*(queued for queued in self.announcements if not queued.outcome), announcement]
        return announcement

    def _drop_announcements(self, task: Task, *topics: AnnouncementTopic) -> None:
        for announcement in self.announcements:
            if announcement.task_id == task.id and announcement.topic in topics:
                announcement.close()

    def _emit_update(self, task: Task, kind: events.TaskUpdateType, text: str) -> None:
        self._ledger.add_event(task.id, kind, text)
        self._context.emit_event(events.TaskUpdated(self._context.get_time_s(), task.id, kind, text))
