"""An Assistant loads a config's models once, and shares them between any number of conversations."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from duplexrt.audio.devices import AudioDevices
from duplexrt.audio.reconnect import stream_with_reconnect
from duplexrt.brain.dispatcher import TaskDispatcher
from duplexrt.brain.service import BrainService
from duplexrt.brain.task import TaskDependencies
from duplexrt.brain.tools import DeviceTool, TypedTool, warn_if_brain_needed
from duplexrt.config import Config, Visitors, load_config
from duplexrt.conversation import Conversation, watching
from duplexrt.duplex.null_task_handler import NullTaskHandler
from duplexrt.duplex.protocols import ConversationContext, TaskHandler
from duplexrt.duplex.scheduler import InferenceScheduler
from duplexrt.duplex.supervisor import Supervisor
from duplexrt.engines.factory import create_engine
from duplexrt.errors import AudioError
from duplexrt.pipelines.bundle_resolver import get_model_sources, open_bundle
from duplexrt.pipelines.loader import LoadedPipeline, PipelineSession
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Floats

SUPPORTED_RATES_HZ = range(8000, 192_001)

# Receives each microphone block and speaker block on the audio thread, so it must not block.
Tap = Callable[[Floats, Floats], None]

logger = logging.getLogger("duplexrt")


class Assistant:
    def __init__(
        self,
        config: Config,
        pipeline: LoadedPipeline,
        scheduler: InferenceScheduler,
        brain_service: BrainService | None,
    ) -> None:
        self.config = config
        self.conversations: set[Conversation] = set()  # The open conversations.
        self.silent = pipeline.silent
        self._pipeline = pipeline
        self._scheduler = scheduler
        self._brain_service = brain_service

    def add_tool(
        self,
        function: Callable[..., Any],
        *,
        safe: bool = False,
        deadline_s: float = 30,
        examples: Iterable[str] = (),
        confirmation_template: str = "",
    ) -> None:
        """Let the device or the brain call a type-annotated function. Unless it is `safe`, each call is confirmed.

        `examples` are requests that should select it. `confirmation_template` is the question that confirms a call,
        with a `{field}` for any parameter.
        """
        tool = TypedTool(
            function,
            safe=safe,
            deadline_s=deadline_s,
            examples=examples,
            confirmation_template=confirmation_template,
        )
        warn_if_brain_needed(tool, self.config)
        if self._brain_service:
            self._brain_service.open_ledger()
            self._brain_service.device_tools[tool.definition.name] = tool

    @property
    def voice_name(self) -> str:
        """The name of the TTS voice, such as `en_US-ljspeech-medium`."""
        return get_model_sources(self.config)["voice"].rpartition("/")[2]

    @property
    def healthy(self) -> bool:
        """False while an inference step has stalled, inference keeps failing, or eSpeak NG cannot be restarted."""
        return (
            not (self._scheduler.is_stalled or self._scheduler.is_failing) and self._pipeline.check_health()
        )

    @asynccontextmanager
    async def conversation(
        self, rate_hz: int = CLOCK_RATE_HZ, config: Config | None = None
    ) -> AsyncIterator[Conversation]:
        """Open a conversation whose audio the application transports.

        `config` overrides the assistant's `greeting`, `turns` and `visitors` settings.
        """
        session = await asyncio.to_thread(self._pipeline.create_session)
        async with self._create_conversation(
            rate_hz, config or self.config, session, self._brain_service
        ) as conversation:
            self.conversations.add(conversation)
            try:
                conversation.greet()
                yield conversation
            finally:
                self.conversations.remove(conversation)

    def listener(self, rate_hz: int = CLOCK_RATE_HZ) -> Conversation:
        """Open a conversation that detects turns and never speaks. Push its input with `hear`."""
        devices = replace(self.config.devices, echo_cancellation=False)
        config = replace(self.config, devices=devices, visitors=Visitors(forget_after_s=0))
        return self._create_conversation(rate_hz, config, self._pipeline.create_listen_only_session(), None)

    @asynccontextmanager
    async def talk(self, tap: Tap | None = None) -> AsyncIterator[Conversation]:
        """Open a conversation on the configured microphone, speaker and camera. `tap` receives each block."""
        guarded_tap = _guard_tap(tap) if tap else None

        def exchange_block(microphone: Floats) -> Floats:
            speaker = conversation.exchange(microphone)
            if guarded_tap:
                guarded_tap(microphone, speaker)
            return speaker

        settings = self.config.devices
        devices = AudioDevices(settings)
        async with self.conversation(devices.rate_hz) as conversation:
            with (
                watching(conversation, settings.camera) if settings.camera else nullcontext(),
                stream_with_reconnect(devices, settings, exchange_block, conversation.report_device),
            ):
                yield conversation

    def _create_conversation(
        self, rate_hz: int, config: Config, session: PipelineSession, brain_service: BrainService | None
    ) -> Conversation:
        if rate_hz not in SUPPORTED_RATES_HZ:
            raise AudioError(
                f"the sample rate must lie between {SUPPORTED_RATES_HZ[0]} and {SUPPORTED_RATES_HZ[-1]} Hz, "
                f"but rate_hz is {rate_hz}"
            )
        create_listener, responder, asr_hint_source = session
        asr_hint_source.configured_phrases = (
            config.visitors.wake_phrase,
            *config.stop_phrases,
            *config.vocabulary,
        )
        tools: dict[str, DeviceTool] = {}

        def create_task_handler(context: ConversationContext) -> TaskHandler:
            if not brain_service:
                return NullTaskHandler(responder)
            dispatcher = TaskDispatcher(TaskDependencies(brain_service, config, context, tools), responder)
            asr_hint_source.get_dialogue_hints = dispatcher.get_asr_hints
            return dispatcher

        create_supervisor = partial(
            Supervisor, create_listener, responder, create_task_handler, self._scheduler, config, rate_hz
        )
        return Conversation(create_supervisor, tools, config, rate_hz)


def _guard_tap(tap: Tap) -> Tap:
    """Wrap `tap` so that it never raises. Its first exception is logged on the event loop, off the audio thread."""
    loop, has_failed = asyncio.get_running_loop(), False

    def call_tap(microphone: Floats, speaker: Floats) -> None:
        nonlocal has_failed
        try:
            tap(microphone, speaker)
        except Exception as error:
            if not has_failed:
                has_failed = True
                message = "the `tap` callback raised an exception; later ones are not logged"
                loop.call_soon_threadsafe(partial(logger.error, message, exc_info=error))

    return call_tap


@asynccontextmanager
async def open_assistant(
    config: Config | str | Path | None = None, *, silent: bool = False
) -> AsyncIterator[Assistant]:
    """Load the models for `config`, a Config or the path of a TOML file. With `silent`, load only the Listener."""
    if not isinstance(config, Config):
        config = load_config(config) if config else Config()
    bundle = open_bundle(config)
    engine = create_engine(bundle.manifest.target, config.devices.threads)
    with ExitStack() as resources:
        brain_service = None
        if not silent:
            brain_service = resources.enter_context(closing(BrainService(config.brain)))
        pipeline = await asyncio.to_thread(LoadedPipeline, config, bundle, engine, silent)
        resources.callback(pipeline.close)
        scheduler = resources.enter_context(closing(InferenceScheduler()))
        yield Assistant(config, pipeline, scheduler, brain_service)
