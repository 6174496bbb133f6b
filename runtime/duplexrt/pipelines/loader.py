"""Loads the models of a bundle once, and creates a Listener and a Responder for each conversation.

Every model runs once at load time, so the first reply is not slow and an out-of-memory error occurs at startup.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from duplexrt.bundles.manifest import Bundle
from duplexrt.config import Config
from duplexrt.duplex.protocols import (
    Clauses,
    Listener,
    ReplySteps,
    Responder,
    TaskSnapshot,
)
from duplexrt.duplex.scheduler import JobGroup
from duplexrt.duplex.signals import SignalCallback, Turn
from duplexrt.engines.protocols import Engine
from duplexrt.models.asr import AsrHintSource
from duplexrt.pipelines.bundle_resolver import get_listener_loader, get_responder_loader
from duplexrt.pipelines.load_context import LoadContext
from duplexrt.pipelines.registry import ListenerBuilder, ResponderLoader
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.memory import translate_oom_error, trim_heap


class PipelineSession(NamedTuple):
    """The models' state for one conversation. The supervisor creates the Listener, because it owns the arguments."""

    create_listener: Callable[[JobGroup, SignalCallback], Listener]
    responder: Responder
    asr_hint_source: AsrHintSource


class NullResponder(Responder):
    """Produces no reply, for a program that uses only turn detection."""

    def generate_reply(self, turn: Turn, task_snapshot: TaskSnapshot | None = None) -> ReplySteps:
        return iter(())

    def synthesize_clauses(self, clauses: Clauses) -> ReplySteps:
        return iter(())


class LoadedPipeline:
    def __init__(self, config: Config, bundle: Bundle, engine: Engine, silent: bool) -> None:
        self.silent = silent
        listener_loader = get_listener_loader(config, bundle)
        responder_loader = (
            ResponderLoader((), lambda _: NullResponder) if silent else get_responder_loader(bundle)
        )
        self._wrap_listener = responder_loader.wrap_listener
        with ExitStack() as exit_stack:
            # Loading a graph uses one core and running it uses all, so two load at a time and warm-ups run last.
            with ThreadPoolExecutor(1) as executor:
                context = LoadContext(config, bundle, engine, executor, exit_stack)
                listener_future = executor.submit(lambda: (listener_loader.load(context), context.load_asr()))
                self._create_responder: Callable[[], Responder] = responder_loader.load(context)
                self._build_listener, self._create_asr_stream = listener_future.result()
            context.run_warm_ups()
            self._exit_stack = exit_stack.pop_all()
        self._health_checks = context.health_checks
        trim_heap()

    def check_health(self) -> bool:
        """Return False while a model's helper process, such as eSpeak NG, is down and cannot be restarted."""
        return all(check() for check in self._health_checks)

    def create_session(self) -> PipelineSession:
        with translate_oom_error("language model"):
            responder = self._create_responder()
        build_listener = self._build_listener
        if self._wrap_listener:
            build_listener = self._wrap_listener(responder, build_listener)
        return self._build_session(build_listener, responder)

    def create_listen_only_session(self) -> PipelineSession:
        return self._build_session(self._build_listener, NullResponder())

    def close(self) -> None:
        self._exit_stack.close()

    def _build_session(self, build_listener: ListenerBuilder, responder: Responder) -> PipelineSession:
        hint_source = AsrHintSource()
        return PipelineSession(
            partial(self._create_listener, build_listener, hint_source), responder, hint_source
        )

    def _create_listener(
        self, build: ListenerBuilder, hint_source: AsrHintSource, jobs: JobGroup, emit_signal: SignalCallback
    ) -> Listener:
        with translate_oom_error("listener"):
            return build(StreamingAsr(self._create_asr_stream(), jobs, hint_source.get_hints), emit_signal)
