"""Reduces the chat template of a checkpoint to the tokens between messages.

The runtime then needs no template engine, and user text is never parsed as template syntax or control tokens.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from duplexrt.errors import ExportError
from duplexrt.models.decoder import TOKENIZER_FILE
from duplexrt.models.llm import ChatFormat
from duplexrt_export.checkpoints.reader import CheckpointConfig
from duplexrt_export.job import wrap_export_error

ROLES = ("system", "user", "assistant", "user")
PLACEHOLDER_MARK = "\ue000"  # A private-use character, which occurs in no template.


def export_tokenizer(source: Path, directory: Path, *, decode_only: bool = False) -> Tokenizer:
    """Write the tokenizer without its control tokens, and return the complete tokenizer."""
    tokenizer_config = CheckpointConfig(source / TOKENIZER_FILE)
    text_only: dict[str, Any] = {
        **tokenizer_config,
        "added_tokens": [],
        "post_processor": None,
        "truncation": None,
        "padding": None,
    }
    exported_config = (
        text_only | {"model": tokenizer_config["model"] | {"merges": []}} if decode_only else text_only
    )
    (directory / TOKENIZER_FILE).write_text(json.dumps(exported_config), encoding="utf-8")
    with wrap_export_error(f"cannot read {tokenizer_config.path}"):
        return Tokenizer.from_str(json.dumps({**text_only, "added_tokens": tokenizer_config["added_tokens"]}))


def read_chat_format(source: Path, tokenizer: Tokenizer) -> ChatFormat:
    texts = _render_separators(source, ROLES)
    message_prefix = " " * texts[1].endswith(" ")  # Tokenizers merge this space into the next word.
    separators = [tokenizer.encode(text.removesuffix(message_prefix)).ids for text in texts]
    control_tokens = tokenizer.get_added_tokens_decoder()
    return ChatFormat(
        before_system=separators[0],
        after_system=separators[1],
        after_assistant=separators[3],
        after_user=separators[4],
        stop_tokens=sorted(token for token, added in control_tokens.items() if added.content.strip()),
        message_prefix=message_prefix,
    )


def read_message_separators(
    source: Path, tokenizer: Tokenizer, roles: Sequence[str], **options: bool
) -> list[list[int]]:
    """Return the tokens before each message, and those after the last one."""
    return [tokenizer.encode(text).ids for text in _render_separators(source, roles, **options)]


def _render_separators(source: Path, roles: Sequence[str], **options: bool) -> list[str]:
    config = CheckpointConfig(source / "tokenizer_config.json")
    messages = [
        {"role": role, "content": f"{PLACEHOLDER_MARK}{index}{PLACEHOLDER_MARK}"}
        for index, role in enumerate(roles)
    ]
    special_tokens = {key: _get_token_text(value) for key, value in config.items() if key.endswith("_token")}
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        rendered = environment.from_string(_read_template(source, config)).render(
            special_tokens | options,
            messages=messages,
            add_generation_prompt=True,
            enable_thinking=False,
            raise_exception=_raise_template_error,
        )
    except TemplateError as error:
        raise ExportError(f"the chat template in {source} failed: {error}") from error
    separators = re.split(rf"{PLACEHOLDER_MARK}\d{PLACEHOLDER_MARK}", rendered)
    if len(separators) != len(roles) + 1:
        raise ExportError(f"the chat template in {source} drops or repeats messages")
    return separators


def _read_template(source: Path, config: CheckpointConfig) -> str:
    path = source / "chat_template.jinja"
    if (source / "chat_template.json").is_file():  # A processor's template overrides the tokenizer's.
        config = CheckpointConfig(source / "chat_template.json")
    template = path.read_text(encoding="utf-8") if path.is_file() else config.get("chat_template")
    if not isinstance(template, str):
        raise ExportError(f"{source} has no chat template; use the model's instruction-tuned release")
    return template


def _get_token_text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token or ""


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)
