"""A chat LLM: its weights, tokenizer and message format."""

from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import DecoderSpec, Engine
from duplexrt.models.decoder import TOKENIZER_FILE, Decoder


class ChatFormat(msgspec.Struct, frozen=True):
    """The separator tokens of the chat template. Each `after_*` closes one message and opens the next."""

    before_system: list[int]
    after_system: list[int]
    after_user: list[int]
    after_assistant: list[int]
    stop_tokens: list[int]
    message_prefix: str = msgspec.field(default="", name="lead")  # Prepended to the text of each message.


class LanguageModelSpec(msgspec.Struct, frozen=True):
    decoder: DecoderSpec
    chat: ChatFormat


class LanguageModel:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        spec = read_spec(model_directory, LanguageModelSpec)
        self.chat = spec.chat
        self.decoder = Decoder(engine, model_directory, spec.decoder)
        self.tokenizer = Tokenizer.from_file(str(model_directory / TOKENIZER_FILE))

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text).ids
        return tokens

    def encode_message(self, text: str) -> list[int]:
        return self.encode(self.chat.message_prefix + text)

    def encode_exchange(self, user_tokens: list[int], assistant_text: str) -> list[int]:
        """Return a user message and its reply, up to the start of the next user message's text."""
        assistant_tokens = self.encode_message(assistant_text)
        return user_tokens + self.chat.after_user + assistant_tokens + self.chat.after_assistant
