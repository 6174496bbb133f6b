"""A full-duplex voice runtime. See docs/api.md."""

from duplexrt import events
from duplexrt.assistant import Assistant, open_assistant
from duplexrt.config import Config, load_config
from duplexrt.conversation import Conversation, watching
from duplexrt.errors import DuplexError
from duplexrt.server.app import serving

__all__ = [
    "Assistant",
    "Config",
    "Conversation",
    "DuplexError",
    "events",
    "load_config",
    "open_assistant",
    "serving",
    "watching",
]
