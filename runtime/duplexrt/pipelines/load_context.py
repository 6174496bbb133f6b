"""What a family's loader is given, with loaders for the models that several families use."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from duplexrt.bundles.manifest import Bundle
from duplexrt.bundles.profile import get_language_code
from duplexrt.config import Config
from duplexrt.dialogue.reply_policy import DialogueResources
from duplexrt.engines.protocols import Engine
from duplexrt.errors import ConfigError
from duplexrt.models import sense_voice
from duplexrt.models.asr import AsrStream
from duplexrt.models.piper import Piper
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.models.siglip import Siglip
from duplexrt.models.silero_vad import WINDOW_SAMPLES, SileroVad, VadStream
from duplexrt.models.whisper import Whisper
from duplexrt.models.whisper_biasing import BiasedWhisperStream
from duplexrt.utils.arrays import CLOCK_RATE_HZ
from duplexrt.utils.memory import translate_oom_error
from duplexrt.utils.steps import run_to_completion

WARM_UP_AUDIO = np.zeros(2 * CLOCK_RATE_HZ, np.float32)
WARM_UP_IMAGE = np.zeros((48, 64, 3), np.uint8)

ModelT = TypeVar("ModelT")


class LoadContext:
    """The Listener's loader runs on `executor`'s single thread, and the Responder's loader runs concurrently.

    The Responder's loader may submit some of its models to `executor`.
    """

    def __init__(
        self, config: Config, bundle: Bundle, engine: Engine, executor: Executor, exit_stack: ExitStack
    ) -> None:
        self.config = config
        self.bundle = bundle
        self.executor = executor
        self.exit_stack = exit_stack  # It is closed with the assistant.
        self.health_checks: list[Callable[[], bool]] = []  # Each must return without blocking.
        self._engine = engine
        self._warm_ups: list[tuple[str, Callable[[], object]]] = []

    def load_model(
        self,
        model_name: str,
        constructor: Callable[[Engine, Path], ModelT],
        warm_up: Callable[[ModelT], object] | None = None,
        description: str = "",
    ) -> ModelT:
        """Verify and load the bundle's `model_name`.

        `warm_up` is called with the model once every model is loaded. `description` replaces `model_name` in an
        out-of-memory error.
        """
        description = description or model_name.replace("_", " ")
        with translate_oom_error(description):
            model = constructor(self._engine, self.bundle.get_model_directory(model_name))
        if warm_up:
            self.add_warm_up(description, partial(warm_up, model))
        return model

    def add_warm_up(self, description: str, warm_up: Callable[[], object]) -> None:
        """Call `warm_up` once every model is loaded. `description` names the model if memory runs out."""
        self._warm_ups.append((description, warm_up))

    def run_warm_ups(self) -> None:
        for description, warm_up in self._warm_ups:
            with translate_oom_error(description):
                warm_up()

    def require_language(self, family_name: str, supported_languages: Sequence[str]) -> None:
        if (language := get_language_code(self.config)) not in supported_languages:
            choices = " and ".join(f"`{code}`" for code in supported_languages)
            raise ConfigError(f"the language is `{language}`, but {family_name} speaks {choices}")

    def load_vad(self) -> SileroVad:
        return self.load_model(
            "vad", SileroVad, lambda vad: VadStream(vad).predict_speech(WARM_UP_AUDIO[:WINDOW_SAMPLES]), "VAD"
        )

    def load_asr(self) -> Callable[[], AsrStream]:
        """Return a function that creates the ASR stream of one conversation."""
        return self.load_model(
            "recogniser",
            partial(load_asr_model, language=get_language_code(self.config)),
            lambda create: run_to_completion(create().transcribe_steps(WARM_UP_AUDIO[:CLOCK_RATE_HZ])),
        )

    def load_tts(self) -> Piper:
        tts = self.load_model("voice", Piper, lambda tts: tts.synthesize("1"))
        self.exit_stack.callback(tts.phonemizer.close)
        self.health_checks.append(tts.phonemizer.check_health)
        if tts.spec.language != (language := get_language_code(self.config)):
            raise ConfigError(
                f"the language is `{language}`, but the voice speaks `{tts.spec.language}`; "
                "set `language` and `voice` to agree"
            )
        return tts

    def load_vision_encoder(self) -> Siglip:
        return self.load_model("vision_encoder", Siglip, lambda encoder: encoder.encode(WARM_UP_IMAGE))

    def load_dialogue_resources(self) -> DialogueResources:
        return self.load_model(
            "retriever",
            lambda engine, directory: DialogueResources(self.config, SentenceEncoder(engine, directory)),
        )


def load_asr_model(engine: Engine, model_directory: Path, language: str) -> Callable[[], AsrStream]:
    """Load whichever ASR architecture `model_directory` contains, and return a factory of its streams."""
    if (model_directory / sense_voice.GRAPH_FILE).exists():
        return partial(
            sense_voice.SenseVoiceStream, sense_voice.SenseVoice(engine, model_directory), language
        )
    create_stream = partial(BiasedWhisperStream, Whisper(engine, model_directory), language)
    create_stream().warm_up_buckets()
    return create_stream
