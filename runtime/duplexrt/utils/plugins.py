"""Imports the modules that other installed distributions declare as entry points."""

from functools import cache
from importlib.metadata import entry_points

from duplexrt.errors import ConfigError

FAMILY_ENTRY_POINT_GROUP = "duplexrt.families"


@cache
def load_plugins(group: str) -> None:
    """Import each entry point of `group` once. A plugin registers itself when it is imported."""
    for entry_point in entry_points(group=group):
        try:
            entry_point.load()
        except ImportError as error:
            raise ConfigError(
                f"cannot import the {group} plugin `{entry_point.name}` ({error}); repair or uninstall it"
            ) from error
