"""Maps the `listener` and `responder` names of a profile to the loaders that the model families register.

A built-in family registers from `pipelines/<family>/loader.py`, and any other from a module that its distribution
declares in the `duplexrt.families` entry point group. Both are imported on the first lookup.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Generic, TypeVar

from duplexrt import pipelines
from duplexrt.duplex.protocols import Listener, Responder
from duplexrt.duplex.signals import SignalCallback
from duplexrt.errors import ConfigError
from duplexrt.pipelines.load_context import LoadContext
from duplexrt.turn_detection.streaming_asr import StreamingAsr
from duplexrt.utils.plugins import FAMILY_ENTRY_POINT_GROUP, load_plugins

ListenerBuilder = Callable[[StreamingAsr, SignalCallback], Listener]
ResponderT = TypeVar("ResponderT", bound=Responder)
LoaderT = TypeVar("LoaderT")


@dataclass(frozen=True)
class ListenerLoader:
    model_names: tuple[str, ...]  # The models to export, besides the TTS voice and the ASR model.
    # Loads the shared weights once, and returns a function that builds the Listener of one conversation.
    load: Callable[[LoadContext], ListenerBuilder]
    emits_energy_onset: bool = False  # Whether noise in a pause can delay the endpoint.


@dataclass(frozen=True)
class ResponderLoader(Generic[ResponderT]):
    model_names: tuple[str, ...]
    # Loads the shared weights once, and returns a function that builds the Responder of one conversation.
    load: Callable[[LoadContext], Callable[[], ResponderT]]
    # For a model that also makes turn-taking decisions: returns a builder that wraps the profile's Listener.
    wrap_listener: Callable[[ResponderT, ListenerBuilder], ListenerBuilder] | None = None


class LoaderRegistry(Generic[LoaderT]):
    def __init__(self, role: str) -> None:
        self._role = role
        self._loaders: dict[str, LoaderT] = {}

    def register_loader(self, name: str, loader: LoaderT) -> None:
        if self._loaders.setdefault(name.lower(), loader) is not loader:
            raise ConfigError(f"the {self._role} `{name}` is already registered")

    def list_names(self) -> list[str]:
        _import_families()
        return sorted(self._loaders)

    def get_loader(self, name: str) -> LoaderT:
        if name.lower() not in (names := self.list_names()):
            raise ConfigError(f"there is no {self._role} `{name}`; the {self._role}s are {', '.join(names)}")
        return self._loaders[name.lower()]


LISTENERS = LoaderRegistry[ListenerLoader]("listener")
RESPONDERS = LoaderRegistry[ResponderLoader[Any]]("responder")


@cache
def _import_families() -> None:
    for module in pkgutil.iter_modules(pipelines.__path__, f"{pipelines.__name__}."):
        if module.ispkg:
            import_module(f"{module.name}.loader")
    load_plugins(FAMILY_ENTRY_POINT_GROUP)
