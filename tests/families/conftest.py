import pytest
from helpers.cli import run_cli
from helpers.export import GANDER_CONFIG, export_models

from duplexrt.bundles.manifest import Bundle


@pytest.fixture(scope="session")
def tiny_bundle(tiny_sources, tmp_path_factory):
    """A float bundle of the tiny checkpoints and the real Mimi codec."""
    return export_models(tmp_path_factory.mktemp("tiny"), **tiny_sources)


@pytest.fixture(scope="session")
def gander_bundle(bundle, gander_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gander") / "bundle"
    options = "--precision", "float", "--config", GANDER_CONFIG, "-o", directory
    run_cli("export", "gander", "--from", gander_directory / "tiny", *options)
    return Bundle(directory)
