"""A profile is a TOML file that names a Listener, a Responder and the default source of each model."""

import hashlib
from pathlib import Path

import msgspec

from duplexrt.config import Config
from duplexrt.errors import ConfigError
from duplexrt.utils.disk_cache import get_cache_directory
from duplexrt.utils.plugins import FAMILY_ENTRY_POINT_GROUP, load_plugins

# The keys of a config's `[models]` section that are not model sources.
SELECTOR_KEYS = "profile", "bundle", "listener"

_profile_paths = {path.stem: path for path in Path(__file__).with_name("profiles").glob("*.toml")}


class WheelSource(msgspec.Struct, frozen=True):
    requirement: str
    sha256: str
    member: str


class Profile(msgspec.Struct, frozen=True):
    language: str
    listener: str
    responder: str
    on_cpu: list[str]  # The names of the models that run on the CPU for every target.
    models: dict[str, str]
    revisions: dict[str, str]
    wheels: dict[str, WheelSource]


def register_profile(path: Path) -> None:
    """Make the TOML file at `path` available as the profile that its stem names."""
    if _profile_paths.setdefault(path.stem.lower(), path) != path:
        raise ConfigError(f"the profile `{path.stem}` is already registered")


def load_profile(name: str) -> Profile:
    """Return the profile `name`, merged over the default profile."""
    load_plugins(FAMILY_ENTRY_POINT_GROUP)
    if name.lower() not in _profile_paths:
        raise ConfigError(
            f"there is no profile `{name}`; the profiles are {', '.join(sorted(_profile_paths))}"
        )
    defaults, overrides = (
        msgspec.toml.decode(_profile_paths[key].read_bytes()) for key in ("default", name.lower())
    )
    tables = {key: defaults[key] | value for key, value in overrides.items() if isinstance(value, dict)}
    return msgspec.convert(defaults | overrides | tables, Profile)


def get_language_code(config: Config) -> str:
    """Return the lowercase primary subtag of the language: `en` for `EN`, `en-GB` or `en_US`."""
    language = config.language.strip() or load_profile(config.models.profile).language
    return language.lower().replace("_", "-").partition("-")[0]


def get_model_overrides(config: Config) -> dict[str, str]:
    """Return the sources that `config` sets in place of the profile's, by model name."""
    sources = msgspec.structs.asdict(config.models) | {"voice": config.voice}
    return {name: source for name, source in sources.items() if source and name not in SELECTOR_KEYS}


def get_cached_bundle_directory(profile_name: str, sources: dict[str, str], target: str = "cpu") -> Path:
    digest = hashlib.sha256(msgspec.json.encode(sources, order="sorted")).hexdigest()
    return get_cache_directory() / "bundles" / f"{profile_name.lower()}-{target}-{digest[:10]}"
