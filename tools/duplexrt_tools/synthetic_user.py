"""Synthesizes a user's speech, in a different voice from the assistant's."""

from collections.abc import Iterable
from contextlib import closing

from duplexrt import Config
from duplexrt.audio.resample import resample_audio
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine
from duplexrt.models.piper import Piper
from duplexrt.pipelines.bundle_resolver import get_model_sources
from duplexrt.utils.arrays import Floats
from duplexrt_tools.commands.export import ensure_voice_bundle
from duplexrt_tools.conversation_runner import RATE_HZ

VOICES = ("en_US-john-medium", "en_US-ljspeech-medium")


def synthesize_user_speech(config: Config, texts: Iterable[str]) -> list[Floats]:
    """Return the audio of each text at `RATE_HZ`. The voice is exported on first use."""
    name = next(voice for voice in VOICES if voice != get_model_sources(config)["voice"])
    tts = Piper(OnnxRuntimeEngine(), ensure_voice_bundle(name).get_model_directory("voice"))
    with closing(tts.phonemizer):
        return [resample_audio(tts.synthesize(text), tts.spec.rate_hz, RATE_HZ) for text in texts]
