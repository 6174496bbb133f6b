"""Registers the `gander` Responder, which also wraps the profile's Listener."""

from collections.abc import Callable
from functools import partial

import numpy as np

from duplexrt.audio.types import SpeechChunk
from duplexrt.duplex.protocols import Pending
from duplexrt.models.gander.encoders import UNIT_SAMPLES
from duplexrt.models.gander.talker import Talker, TalkerStream
from duplexrt.models.gander.thinker import Thinker
from duplexrt.pipelines.gander.listener import GanderListener
from duplexrt.pipelines.gander.responder import GanderResponder, warn_if_persona_is_set
from duplexrt.pipelines.gander.thinker_loop import ThinkerLoop
from duplexrt.pipelines.load_context import WARM_UP_AUDIO, WARM_UP_IMAGE, LoadContext
from duplexrt.pipelines.registry import RESPONDERS, ListenerBuilder, ResponderLoader
from duplexrt.utils.steps import run_to_completion

MODEL_NAMES = "retriever", "thinker", "talker", "system_prompt", "task_tools", "reference_voice"


def load_responder(context: LoadContext) -> Callable[[], GanderResponder]:
    context.require_language("Gander", ("en", "zh"))
    warn_if_persona_is_set(context.config.persona)
    config, resources = context.config, context.load_dialogue_resources()
    thinker = context.load_model(
        "thinker",
        partial(Thinker, has_tools=bool(config.brain.url)),
        lambda thinker: thinker.encode_image(WARM_UP_IMAGE),
    )
    talker = context.load_model("talker", Talker)

    for decoder in thinker.decoder, talker.decoder:
        context.add_warm_up("Gander model", decoder.warm_up_buckets)

    def create_responder() -> GanderResponder:
        rng = np.random.default_rng()
        thinker_loop = ThinkerLoop(thinker, config.gander.window_tokens, rng)
        return GanderResponder(resources, thinker_loop, TalkerStream(talker, rng))

    context.add_warm_up("Gander model", lambda: _warm_up_responder(create_responder()))
    return create_responder


def wrap_listener(responder: GanderResponder, build_asr_listener: ListenerBuilder) -> ListenerBuilder:
    return partial(GanderListener, responder.thinker_loop, build_asr_listener)


def _warm_up_responder(responder: GanderResponder) -> None:
    """Run one unit of the thinker, and the talker up to its first audio."""
    reply_steps = responder.synthesize_clauses(["Hello."])
    next(reply_steps)
    run_to_completion(responder.thinker_loop.run_unit(WARM_UP_AUDIO[:UNIT_SAMPLES], False))
    next((step for step in reply_steps if isinstance(step, SpeechChunk | Pending)), None)


RESPONDERS.register_loader("gander", ResponderLoader(MODEL_NAMES, load_responder, wrap_listener))
