"""The config schema and its TOML loader."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from duplexrt.errors import ConfigError

MAX_CONFIG_BYTES = 1 << 20

Compute = Literal["cpu", "cuda", "tensorrt", "hybrid"]


class Models(Struct, frozen=True, kw_only=True):
    """Model overrides. An empty value selects the profile's model."""

    profile: str = "default"
    bundle: str = ""
    vad: str = ""
    turn: str = ""
    recogniser: str = ""
    retriever: str = ""
    language_model: str = ""
    listener: str | None = None  # The name of a registered Listener.
    turn_state: str = ""
    omni: str = ""
    audio_encoder: str = ""
    vision_encoder: str = ""
    codec: str = ""
    speakers: str = ""
    thinker: str = ""
    talker: str = ""
    system_prompt: str = ""
    task_tools: str = ""
    reference_voice: str = ""


class Omni(Struct, frozen=True, kw_only=True):
    """MiniMind-O settings."""

    speaker: str = ""
    overlap_frames: Literal[0, 2, 4] = 0  # 0 selects stateful streaming decoding.
    history_turns: Annotated[int, Meta(ge=0, le=16)] = 0
    thinking: bool = False


class Gander(Struct, frozen=True, kw_only=True):
    window_tokens: Annotated[int, Meta(ge=1024, le=16_384)] = 12_288  # Holds 128 units with video.


class Devices(Struct, frozen=True, kw_only=True):
    microphone: str | int = ""  # A name substring or an index. Empty for the system default.
    speaker: str | int = ""
    camera: str = ""  # A V4L2 device or a file. Empty for none.
    echo_cancellation: bool = True
    compute: Compute | None = None  # None selects the target of `models.bundle`, or else the CPU.
    threads: Annotated[int, Meta(ge=0, le=256)] = 0  # 0 selects one for each core, up to four.


class Turns(Struct, frozen=True, kw_only=True):
    patience: Annotated[float, Meta(ge=0.25, le=4)] = 1.0  # Scales the endpointing delay.


class Replies(Struct, frozen=True, kw_only=True):
    """Canned replies. An empty value selects the language's default."""

    unknown: str = ""  # Replaces an ungrounded price or time.
    cannot: str = ""  # Replaces a claim to have performed an action.
    stopped: str = ""
    blind: str = ""  # Answers a vision query when there is no frame.


class BrainSettings(Struct, frozen=True, kw_only=True):
    url: str = ""  # Empty for no brain.
    model: str = ""  # Empty to select one from the endpoint's model list.
    key_variable: str = "DUPLEXRT_BRAIN_KEY"
    tools: bool = True
    timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 60
    memory: bool = False
    ledger: str = ""
    send_frames: bool = False
    local_calls: bool = False  # The device makes the tool calls that it is confident of.
    allow_plaintext_key: bool = False  # Send the key over http:// or ws:// to a host that is not loopback.


class Visitors(Struct, frozen=True, kw_only=True):
    """Settings for a device that successive visitors share."""

    wake_phrase: str = ""
    sleep_after_s: Annotated[float, Meta(gt=0, le=86_400)] = 15
    push_to_talk: bool = False
    forget_after_s: Annotated[float, Meta(ge=0, le=86_400)] = 60  # 0 disables the idle reset.


class Serve(Struct, frozen=True, kw_only=True):
    title: str = "Assistant"
    conversations: Annotated[int, Meta(ge=1, le=64)] = 4
    origins: tuple[str, ...] = ()  # Other origins whose pages may connect.
    log_transcripts: bool = False
    camera: bool = False  # The kiosk page streams the browser's camera.


class Config(Struct, frozen=True, kw_only=True):
    persona: str = ""
    facts: tuple[str, ...] | str = ()  # A list, or one string with a fact on each line.
    greeting: str = ""
    language: str = ""  # Empty for the profile's language.
    voice: str = ""
    vocabulary: tuple[str, ...] = ()  # Words and names that ASR should favour.
    stop_phrases: tuple[str, ...] = ()  # More phrases that always count as a stop command.
    models: Models = field(default_factory=Models)
    devices: Devices = field(default_factory=Devices)
    replies: Replies = field(default_factory=Replies)
    omni: Omni = field(default_factory=Omni)
    gander: Gander = field(default_factory=Gander)
    turns: Turns = field(default_factory=Turns)
    brain: BrainSettings = field(default_factory=BrainSettings)
    visitors: Visitors = field(default_factory=Visitors)
    serve: Serve = field(default_factory=Serve)

    @property
    def fact_list(self) -> list[str]:
        lines = self.facts.splitlines() if isinstance(self.facts, str) else self.facts
        return [fact for line in lines if (fact := " ".join(line.split()).removeprefix("- "))]


def load_config(path: str | Path) -> Config:
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ValueError(f"a config can be at most {MAX_CONFIG_BYTES} bytes")
        table = _normalize_keys(msgspec.toml.decode(content.decode("utf-8-sig")), Config)
        return _resolve_paths(msgspec.convert(table, Config, strict=False), path.parent)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path}: {str(error).replace('$.', '')}") from error


def _normalize_keys(table: dict[str, Any], struct_type: type[Struct], prefix: str = "") -> dict[str, Any]:
    """Return `table` with lower-case, underscored keys. Raise ValueError for an unknown or duplicate key."""
    field_types = {info.name: info.type for info in msgspec.structs.fields(struct_type)}
    normalized_table: dict[str, Any] = {}
    for raw_key, value in table.items():
        key = raw_key.lower().replace("-", "_")
        if key not in field_types:
            raise ValueError(f"unknown key `{prefix}{raw_key}`; {_format_key_hint(key, list(field_types))}")
        if key in normalized_table:
            raise ValueError(f"`{prefix}{key}` is set twice")
        if key in ("compute", "listener"):
            normalized_table[key] = str(value).lower()
        elif isinstance(value, dict) and hasattr(field_types[key], "__struct_fields__"):
            normalized_table[key] = _normalize_keys(value, field_types[key], f"{key}.")
        else:
            normalized_table[key] = value
    return normalized_table


def _format_key_hint(key: str, valid_keys: list[str]) -> str:
    if key in Config.__struct_fields__:
        return "it belongs at the top, before any [section]"
    if matches := difflib.get_close_matches(key, valid_keys, n=1):
        return f"did you mean `{matches[0]}`?"
    return f"the keys here are {', '.join(valid_keys)}"


def _resolve_paths(config: Config, config_directory: Path) -> Config:
    """Return `config` with its paths resolved against `config_directory`."""

    def resolve_value(value: str, is_always_path: bool = False) -> str:
        try:
            path = config_directory / Path(value).expanduser()
            is_path = is_always_path or value.startswith((".", "/", "~")) or path.exists()
            return str(path.resolve()) if value and is_path else value
        except (OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"cannot resolve the path {value!r}: {error}") from error

    model_sources = {
        key: resolve_value(value, is_always_path=key == "bundle")
        for key, value in asdict(config.models).items()
        if key not in ("profile", "listener")
    }
    return replace(
        config,
        voice=resolve_value(config.voice),
        models=replace(config.models, **model_sources),
        brain=replace(config.brain, ledger=resolve_value(config.brain.ledger, is_always_path=True)),
        devices=replace(config.devices, camera=resolve_value(config.devices.camera, is_always_path=True)),
    )
