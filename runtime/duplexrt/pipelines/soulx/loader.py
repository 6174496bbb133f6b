"""Registers the `soulx` Listener."""

from functools import partial

from duplexrt.models.soulx import WINDOW_SAMPLES, Soulx, SoulxStream
from duplexrt.pipelines.load_context import WARM_UP_AUDIO, LoadContext
from duplexrt.pipelines.registry import LISTENERS, ListenerBuilder, ListenerLoader
from duplexrt.pipelines.soulx.listener import SoulxListener


def load_listener(context: LoadContext) -> ListenerBuilder:
    def warm_up(model: Soulx) -> None:
        model.decoder.warm_up_buckets()
        SoulxStream(model).open_chunk(model.encode_audio(WARM_UP_AUDIO[:WINDOW_SAMPLES]))

    return partial(SoulxListener, context.load_model("turn_state", Soulx, warm_up, "turn-state model"))


# The VAD is exported but not loaded, so that the same bundle also serves `models.listener = "vad"`.
LISTENERS.register_loader("soulx", ListenerLoader(("vad", "turn_state"), load_listener))
