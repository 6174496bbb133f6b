"""Resolves a config to its models and its bundle, and a bundle to the loaders that it was exported for."""

from pathlib import Path
from typing import Any

from duplexrt.bundles.manifest import Bundle
from duplexrt.bundles.profile import get_cached_bundle_directory, get_model_overrides, load_profile
from duplexrt.config import Config
from duplexrt.errors import BundleError, ConfigError
from duplexrt.pipelines.registry import LISTENERS, RESPONDERS, ListenerLoader, ResponderLoader

# Every Listener gets a StreamingAsr, and the TTS voice synthesizes the audio that export validates models on.
COMMON_MODEL_NAMES = "voice", "recogniser"


def get_model_sources(config: Config) -> dict[str, str]:
    """Return the source of each model that `config` needs, by model name. An optional model's may be empty."""
    profile = load_profile(config.models.profile)
    model_names = _list_model_names(config.models.listener or profile.listener, profile.responder)
    sources = profile.models | get_model_overrides(config)
    if missing_names := [name for name in model_names if name not in sources]:
        raise ConfigError(
            f"the profile `{config.models.profile}` has no source for the models {', '.join(missing_names)}"
        )
    return {name: sources[name] for name in model_names}


def get_bundle_directory(config: Config) -> Path:
    if config.models.bundle:
        return Path(config.models.bundle)
    target = config.devices.compute or "cpu"
    return get_cached_bundle_directory(config.models.profile, get_model_sources(config), target)


def open_bundle(config: Config) -> Bundle:
    """Open the bundle of `config`, and check that it has the requested target and model sources."""
    bundle = Bundle(get_bundle_directory(config))
    if (requested_target := config.devices.compute) not in (None, bundle.manifest.target):
        raise BundleError(
            f"{bundle.directory} was exported for {bundle.manifest.target}; "
            f"run `duplexrt export --target {requested_target}`"
        )
    if config.models.bundle:
        for name, source in get_model_overrides(config).items():
            # Only the last path components are compared, because a bundle is often exported on another machine.
            if (entry := bundle.manifest.models.get(name)) and Path(entry.source).name != Path(source).name:
                raise BundleError(
                    f"the config's {name} is {source}, but {bundle.directory} holds {entry.source}"
                )
    return bundle


def get_responder_loader(bundle: Bundle) -> ResponderLoader[Any]:
    return RESPONDERS.get_loader(load_profile(bundle.manifest.profile).responder)


def get_listener_loader(config: Config, bundle: Bundle) -> ListenerLoader:
    """Return the loader of `models.listener` if it is set, or else of the Listener that `bundle` was exported for.

    `models.listener` may have overridden the profile at export, and the manifest does not record that. The
    Listener whose model list is closest to the bundle's contents is therefore chosen, and the profile's on a tie.
    """
    profile = load_profile(bundle.manifest.profile)

    def count_mismatches(listener_name: str) -> int:
        return len(bundle.manifest.models.keys() ^ _list_model_names(listener_name, profile.responder))

    candidates = [profile.listener, *LISTENERS.list_names()]
    return LISTENERS.get_loader(config.models.listener or min(candidates, key=count_mismatches))


def _list_model_names(listener_name: str, responder_name: str) -> tuple[str, ...]:
    listener, responder = LISTENERS.get_loader(listener_name), RESPONDERS.get_loader(responder_name)
    return COMMON_MODEL_NAMES + listener.model_names + responder.model_names
