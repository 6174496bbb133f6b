"""Registers the `cascade` Listener, and the `cascade` and `seeing` Responders."""

from collections.abc import Callable
from functools import partial

from duplexrt.dialogue.reply_policy import DialogueResources
from duplexrt.models.chat_context import ChatContext, PromptPrefix
from duplexrt.models.llm import LanguageModel
from duplexrt.models.piper import Piper
from duplexrt.models.smart_turn import SmartTurn
from duplexrt.pipelines.cascade.listener import CascadeListener
from duplexrt.pipelines.cascade.responder import CascadeResponder
from duplexrt.pipelines.cascade.vision_responder import VisionResponder
from duplexrt.pipelines.load_context import WARM_UP_AUDIO, LoadContext
from duplexrt.pipelines.registry import (
    LISTENERS,
    RESPONDERS,
    ListenerBuilder,
    ListenerLoader,
    ResponderLoader,
)
from duplexrt.utils.memory import translate_oom_error

RESPONDER_MODEL_NAMES = "retriever", "language_model"


def load_listener(context: LoadContext) -> ListenerBuilder:
    vad = context.load_vad()
    turn_model = context.load_model(
        "turn", SmartTurn, lambda model: model.predict_end_of_turn(WARM_UP_AUDIO), "turn model"
    )
    return partial(CascadeListener, vad, turn_model)


def load_responder(context: LoadContext) -> Callable[[], CascadeResponder]:
    return partial(CascadeResponder, *_load_chat_models(context))


def load_vision_responder(context: LoadContext) -> Callable[[], VisionResponder]:
    return partial(VisionResponder, *_load_chat_models(context), context.load_vision_encoder())


def _load_chat_models(context: LoadContext) -> tuple[DialogueResources, PromptPrefix, Piper]:
    # The LLM takes the longest to load, so the other models load on the second thread.
    future = context.executor.submit(lambda: (context.load_tts(), context.load_dialogue_resources()))
    llm = context.load_model("language_model", LanguageModel, lambda model: model.decoder.warm_up_buckets())
    tts, resources = future.result()
    manifest, system_prompt = context.bundle.manifest, resources.build_system_prompt(context.config.persona)
    # The prefix's KV cache can be stored on disk only if it is in host memory.
    cache_key = str(manifest.models["language_model"].files) if manifest.target == "cpu" else ""
    with translate_oom_error("language model"):
        prefix = PromptPrefix(llm, system_prompt, resources.examples, cache_key)
    context.add_warm_up(
        "language model", lambda: list(ChatContext(prefix).generate_reply("Hello.", {}, max_tokens=2))
    )
    return resources, prefix, tts


LISTENERS.register_loader("cascade", ListenerLoader(("vad", "turn"), load_listener, emits_energy_onset=True))
RESPONDERS.register_loader("cascade", ResponderLoader(RESPONDER_MODEL_NAMES, load_responder))
RESPONDERS.register_loader(
    "seeing", ResponderLoader((*RESPONDER_MODEL_NAMES, "vision_encoder"), load_vision_responder)
)
