"""Registers the `vad` Listener and the `omni` Responder."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

from duplexrt.bundles.manifest import read_spec
from duplexrt.duplex.signals import Turn
from duplexrt.errors import ConfigError
from duplexrt.models.mimi import Mimi, MimiStream
from duplexrt.models.minimind import CODEBOOKS, MiniMind, Speaker, Speakers
from duplexrt.models.sense_voice import SenseVoice
from duplexrt.pipelines.load_context import WARM_UP_AUDIO, LoadContext
from duplexrt.pipelines.minimind.responder import MiniMindModels, MiniMindResponder
from duplexrt.pipelines.minimind.vad_listener import VadListener
from duplexrt.pipelines.registry import (
    LISTENERS,
    RESPONDERS,
    ListenerBuilder,
    ListenerLoader,
    ResponderLoader,
)

RESPONDER_MODEL_NAMES = "retriever", "omni", "audio_encoder", "vision_encoder", "codec", "speakers"


def load_listener(context: LoadContext) -> ListenerBuilder:
    return partial(VadListener, context.load_vad())


def load_responder(context: LoadContext) -> Callable[[], MiniMindResponder]:
    context.require_language("MiniMind-O", ("en", "zh"))
    config, speaker, resources = context.config, _load_speaker(context), context.load_dialogue_resources()
    # A speaker's reference audio is truncated to the prompt's length, so a speaker gets the longer prompt.
    system_prompt = resources.build_system_prompt(config.persona) if speaker or config.persona.strip() else ""
    models = MiniMindModels(
        context.load_model("omni", MiniMind, description="MiniMind-O model"),
        context.load_model("audio_encoder", SenseVoice),
        context.load_vision_encoder(),
        context.load_model(
            "codec", Mimi, lambda mimi: MimiStream(mimi).decode(np.zeros((1, CODEBOOKS), int))
        ),
        speaker,
    )
    create_responder = partial(MiniMindResponder, resources, models, config.omni, system_prompt)
    context.add_warm_up(
        "MiniMind-O model",
        lambda: list(islice(create_responder().generate_chat_reply(Turn("", WARM_UP_AUDIO)), 3)),
    )
    return create_responder


def _load_speaker(context: LoadContext) -> Speaker | None:
    if not (requested_name := context.config.omni.speaker.strip()):
        return None
    hint = "set `models.speakers` to a voices.pt, and export"
    if "speakers" in context.bundle.manifest.models:
        speakers = read_spec(context.bundle.get_model_directory("speakers"), Speakers).by_name
        for name, speaker in speakers.items():
            if name.lower() == requested_name.lower():
                return speaker
        hint = f"it has {', '.join(speakers)}"
    raise ConfigError(f"the bundle has no speaker `{requested_name}`; {hint}")


LISTENERS.register_loader("vad", ListenerLoader(("vad",), load_listener))
RESPONDERS.register_loader("omni", ResponderLoader(RESPONDER_MODEL_NAMES, load_responder))
