"""The thread that feeds one conversation's state machine and executes its actions."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from queue import SimpleQueue

from duplexrt import events
from duplexrt.audio.input_stream import AudioInputStream
from duplexrt.bundles.profile import get_language_code
from duplexrt.config import Config
from duplexrt.duplex.protocols import CANNED, ConversationContext, Listener, Responder, TaskHandler
from duplexrt.duplex.reply_controller import ReplyController
from duplexrt.duplex.scheduler import InferenceScheduler, JobGroup, Priority
from duplexrt.duplex.signals import SignalCallback, Turn, UnpromptedReply
from duplexrt.duplex.state_machine import (
    Action,
    ActionType,
    ControlSignal,
    DuplexState,
    Prefill,
    PrepareReply,
    Signal,
    SpeakText,
    TextInput,
    Tick,
    apply_signal,
    is_signal_deferred,
)
from duplexrt.duplex.stop_detector import StopDetector
from duplexrt.duplex.wake_gate import IdleTimer, WakeAwareListener, WakeGate
from duplexrt.text.clause_splitter import split_clauses
from duplexrt.utils.arrays import Array, Floats, samples_to_seconds
from duplexrt.utils.memory import trim_heap
from duplexrt.video.frames import Frame, FrameBuffer

IDLE_BATCH_BLOCKS = 10  # While idle, input is batched, because a thread wake-up costs more than one block.

ListenerFactory = Callable[[JobGroup, SignalCallback], Listener]
TaskHandlerFactory = Callable[[ConversationContext], TaskHandler]


class Supervisor:
    """Owns the conversation's state, which only its own thread mutates."""

    def __init__(
        self,
        create_listener: ListenerFactory,
        responder: Responder,
        create_task_handler: TaskHandlerFactory,
        scheduler: InferenceScheduler,
        config: Config,
        rate_hz: int,
        on_event: Callable[[events.Event], None],
    ) -> None:
        self.finished: Future[None] = _create_running_future()
        self.input_stream = AudioInputStream(rate_hz, config.devices.echo_cancellation)
        self._state = DuplexState()
        self._config = config
        self._on_event = on_event
        self._callback_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._pending_signals: deque[tuple[Signal, object]] = deque()
        self._pending_signal_tokens: set[object] = set()  # One for each sent signal that is not applied yet.
        self._idle_waiters: dict[Future[None], tuple[Priority, ...]] = {}
        self._jobs = JobGroup(scheduler, self._callback_queue.put)
        self._frames = FrameBuffer()
        self._wake_gate = WakeGate(
            config.visitors, get_language_code(config), self._apply_signal, self._emit_event
        )
        self._idle_timer = IdleTimer(config.visitors.forget_after_s, self._apply_signal)
        self._responder = responder
        self._task_handler = create_task_handler(
            ConversationContext(self._callback_queue.put, self._emit_event, self.get_time_s)
        )
        self._stop_detector = StopDetector(
            config.stop_phrases, self._wake_gate.filter_signal, self._task_handler
        )
        self._listener = create_listener(self._jobs, self._stop_detector.filter_signal)
        self._notify_models(events.WakeChanged(0, self._wake_gate.is_awake))
        self.replies = ReplyController(
            responder, self._task_handler, self._jobs, rate_hz, self._emit_event, self.get_time_s
        )
        self._publish_activity()
        threading.Thread(target=self._run, name="duplexrt-supervisor", daemon=True).start()

    # Thread-safe, non-blocking members.

    @property
    def is_busy(self) -> bool:
        if self.finished.done():
            return False
        return self.input_stream.has_backlog or bool(self._pending_signal_tokens) or self._is_active

    @property
    def is_healthy(self) -> bool:
        return not (self.input_stream.is_stalled or self._jobs.is_scheduler_stalled)

    def get_time_s(self) -> float:
        return samples_to_seconds(self._state.now_samples)

    def push_audio(self, near_end: Floats, far_end: Floats) -> None:
        self.input_stream.push(near_end, far_end)
        is_due = self._is_active or self.input_stream.unread_block_count >= IDLE_BATCH_BLOCKS
        if is_due and self._callback_queue.empty():
            self._callback_queue.put(lambda: None)  # Input is processed after every callback.

    def post_callback(self, callback: Callable[..., None], *arguments: object) -> None:
        """Run `callback(*arguments)` on the supervisor thread."""
        self._callback_queue.put(partial(callback, *arguments))

    def send_signal(self, signal: Signal) -> None:
        token = object()
        self._pending_signal_tokens.add(token)
        self.post_callback(self._pending_signals.append, (signal, token))

    def create_idle_future(self, *priorities: Priority) -> Future[None]:
        """Return a future that resolves once the input so far is processed and `priorities` have no jobs."""
        future = _create_running_future()
        self.post_callback(self._idle_waiters.__setitem__, future, priorities)
        return future

    def close(self) -> None:
        self.post_callback(self._apply_signal, ControlSignal.CLOSE)
        self._callback_queue.put(None)

    # Members that must be called through `post_callback`.

    def set_config(self, config: Config) -> None:
        previous_config, self._config = self._config, config
        self._task_handler.set_config(config)
        if config.persona != previous_config.persona:
            self.replies.set_persona(config.persona)

    def set_frame(self, pixels: Array | None) -> None:
        frame = None if pixels is None else Frame(self.input_stream.write_position_samples, pixels)
        if frame:
            self._frames.add_frame(frame)
        else:
            self._frames.clear()
        self._responder.on_event(frame)

    def force_wake(self) -> None:
        self._wake_gate.force_wake()

    def restart_idle_timer(self) -> None:
        self._idle_timer.restart(self._state.now_samples)
        self._task_handler.record_activity()

    def answer_permission(self, task_id: str, action: str, is_granted: bool) -> None:
        self.restart_idle_timer()
        if self._task_handler.answer_permission(task_id, action, is_granted):
            self._apply_signal(ControlSignal.PROMPT_ANSWERED)

    def cancel_task(self, task_id: str) -> None:
        self.restart_idle_timer()
        self._task_handler.cancel_task(task_id)

    def cancel_detached_tasks(self) -> None:
        self._task_handler.cancel_detached_tasks()

    def _run(self) -> None:
        try:
            with closing(self._task_handler):
                while callback := self._callback_queue.get():
                    callback()
                    self._apply_pending_signals()
                    self._process_input()
                    self._publish_activity()
                    self._resolve_idle_waiters()
        except Exception as error:  # Conversation raises it in the application.
            self.replies.playback.flush()
            self.finished.set_exception(error)
        else:
            self.finished.set_result(None)
        finally:
            self._release_resources()

    def _release_resources(self) -> None:
        """Free the KV caches and the rings now, instead of at the next cyclic garbage collection."""
        self._jobs.close()
        self.replies.close()
        self.input_stream.close()
        del self._listener, self._responder, self._task_handler, self._stop_detector, self._frames
        trim_heap()

    def _publish_activity(self) -> None:
        """Update the flag that other threads read, so that they never observe an intermediate state."""
        state = self._state
        self._is_active = state.is_busy or state.is_backchannel_playing or self._task_handler.is_busy

    def _resolve_idle_waiters(self) -> None:
        for future, priorities in list(self._idle_waiters.items()):
            if not self._jobs.has_pending_jobs(*priorities):
                del self._idle_waiters[future]
                future.set_result(None)

    def _apply_pending_signals(self) -> None:
        while self._pending_signals:
            if self._task_handler.is_routing:
                self._task_handler.on_tick(self._state)
            signal, token = self._pending_signals[0]
            if is_signal_deferred(signal, self._task_handler.is_routing):
                return
            self._pending_signals.popleft()
            if isinstance(signal, TextInput):
                self._stop_detector.on_typed_turn(signal.text)
            self._apply_signal(signal)
            self._publish_activity()
            self._pending_signal_tokens.remove(token)

    def _process_input(self) -> None:
        while self.input_stream.unread_samples:
            # During a burst the clock waits for the Listener's jobs, so that the turns equal those of live input.
            if self.input_stream.has_backlog and self._jobs.has_pending_jobs(Priority.LISTENING):
                return
            for block in self.input_stream.pull(1 if self._is_active else IDLE_BATCH_BLOCKS):
                self._listener.push_audio(block, self._state.is_reply_interruptible)
            self._advance_clock(self.input_stream.read_position_samples)
            self._publish_activity()
        if dropped_duration_s := self.input_stream.take_dropped_duration_s():
            self._emit_event(events.AudioDropped(self.get_time_s(), dropped_duration_s))

    def _advance_clock(self, now_samples: int) -> None:
        self._apply_signal(Tick(now_samples))
        self._stop_detector.on_tick(now_samples)
        self._task_handler.on_tick(self._state)
        if self._task_handler.has_announcement:
            self._apply_signal(ControlSignal.ANNOUNCEMENT_READY)
        for signal in self.replies.poll_playback():
            self._apply_signal(signal)
        state = self._state
        self._wake_gate.on_tick(state)
        self._idle_timer.on_tick(state, self._task_handler.is_idle_reset_deferred)

    def _apply_signal(self, signal: Signal) -> None:
        self._state, actions = apply_signal(self._state, signal, self._config.turns)
        for action in actions:
            self._execute_action(action)

    def _execute_action(self, action: Action) -> None:
        match action:
            case events.Event():
                self._emit_event(action)
            case Prefill(text, turn_start_samples):
                frames = self._frames.get_frames_since(turn_start_samples)
                self.replies.start_prefill(Turn(text, frames=frames))
            case PrepareReply():
                self._prepare_turn_reply(action)
            case SpeakText(text):
                self.replies.prepare_reply(
                    self._responder.synthesize_clauses(chain([CANNED], split_clauses(text)))
                )
            case UnpromptedReply(reply_id, is_backchannel=True):
                self.replies.start_backchannel(self._responder.generate_unprompted_reply(reply_id))
            case UnpromptedReply(reply_id):
                self.replies.prepare_reply(self._responder.generate_unprompted_reply(reply_id))
                self._task_handler.on_unprompted_reply()
            case ActionType.PREPARE_ANNOUNCEMENT:
                self.replies.prepare_reply(self._task_handler.generate_announcement())
            case ActionType.RELEASE_REPLY:
                self.replies.release_reply(self._state)
            case ActionType.END_REPLY:
                self._listener.set_last_reply(self.replies.end_reply())
            case ActionType.DISCARD_REPLY:
                self.replies.discard_reply()
            case ActionType.END_BACKCHANNEL:
                self.replies.end_backchannel()
            case ActionType.PAUSE_PLAYBACK:
                self.replies.playback.pause()
            case ActionType.RESUME_PLAYBACK:
                self.replies.playback.resume()
            case ActionType.CLOSE_TURN:
                self._listener.close_turn()
                self._stop_detector.close_turn()
                self._wake_gate.close_turn()
            case ActionType.CANCEL_TOOL_CALLS:
                self._task_handler.cancel_tool_calls()
            case ActionType.DROP_ANNOUNCEMENTS:
                self._task_handler.on_interrupt()
            case ActionType.CLEAR_HISTORY:
                self._listener.set_last_reply("")
                self._wake_gate.reset()
                self._idle_timer.reset()
                self.set_frame(None)
                self.replies.clear_history()

    def _prepare_turn_reply(self, action: PrepareReply) -> None:
        turn = replace(action.turn, frames=self._frames.get_frames_since(action.turn_start_samples))
        reply = self.replies.prepare_reply(self._task_handler.generate_reply(turn), turn)
        if action.speech_end_samples is not None:
            reply.stage_times_s["speech_end"] = samples_to_seconds(action.speech_end_samples)
            reply.record_stage("transcript")

    def _emit_event(self, event: events.Event) -> None:
        self._notify_models(event)
        self._on_event(event)

    def _notify_models(self, event: events.Event) -> None:
        self._responder.on_event(event)
        if isinstance(event, events.WakeChanged) and isinstance(self._listener, WakeAwareListener):
            self._listener.set_awake(event.awake)


def _create_running_future() -> Future[None]:
    """Return a future that a cancelled asyncio wrapper cannot cancel."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
