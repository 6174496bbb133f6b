"""The registration of model families, and the selection of a bundle's loaders."""

import os
from pathlib import Path

import msgspec
import pytest
from helpers.cli import read_events, read_wav, run_cli, write_wav

from duplexrt import Config
from duplexrt.bundles.manifest import MANIFEST_FILE, Bundle, Manifest, ModelEntry
from duplexrt.bundles.profile import load_profile, register_profile
from duplexrt.config import Models
from duplexrt.errors import ConfigError
from duplexrt.pipelines.bundle_resolver import (
    get_bundle_directory,
    get_listener_loader,
    get_model_sources,
    get_responder_loader,
)
from duplexrt.pipelines.registry import LISTENERS, RESPONDERS, ListenerLoader

TOY_FAMILY_DIRECTORY = Path(__file__).with_name("toy_family")
# The profile, the configured Listener, and the name under which earlier releases cached their bundle.
CACHED_BUNDLES = [
    ("default", None, "default-cpu-e97f2a1029"),
    ("soulx", None, "soulx-cpu-959235f0f5"),
    ("minimind-o", None, "minimind-o-cpu-fadfc4c946"),
    ("minimind-o", "cascade", "minimind-o-cpu-c65fb32364"),
    ("default", "vad", "default-cpu-e0b1455d30"),
    ("default", "soulx", "default-cpu-959235f0f5"),
    ("vision", None, "vision-cpu-f27f13d2ad"),
    ("gander", None, "gander-cpu-65f04e0901"),
    ("zh", None, "zh-cpu-dab8e8786f"),
]


@pytest.fixture
def toy_family_environment(tmp_path):
    """Write the metadata that pip would install for the toy family, and return an environment that finds it."""
    project = msgspec.toml.decode((TOY_FAMILY_DIRECTORY / "pyproject.toml").read_bytes())["project"]
    (metadata_directory := tmp_path / "site/duplexrt_parrot-1.0.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (metadata_directory / "entry_points.txt").open("w") as file:
        for group, entry_points in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, entry_points.items()), sep="\n", file=file)
    paths = TOY_FAMILY_DIRECTORY, metadata_directory.parent, os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def test_external_family_is_exported_and_holds_conversation(
    bundle, toy_family_environment, synthesize_user, tmp_path
):
    (checkpoint_directory := tmp_path / "checkpoint").mkdir()
    (checkpoint_directory / "prefix.txt").write_text("You said:")
    bundle_directory, output_directory = tmp_path / "bundle", tmp_path / "output"
    run_cli(
        "export", "parrot", "--from", checkpoint_directory, "-o", bundle_directory, env=toy_family_environment
    )
    assert set(Bundle(bundle_directory).manifest.models) == {"voice", "recogniser", "reply_prefix"}

    question = write_wav(tmp_path / "question.wav", synthesize_user("Where is the station?"))
    run_cli(
        "talk", question, "--bundle", bundle_directory, "-o", output_directory, env=toy_family_environment
    )
    (started,), (ended,) = (read_events(output_directory, name) for name in ("reply.started", "reply.ended"))
    assert (ended["text"], ended["interrupted"]) == ("You said: Where is the station?", False)
    assert started["origin"] == "canned"
    assert started["latency_s"] > 1.4  # The toy Listener's endpoint delay is 1.5 s. Load can only add to it.
    assert abs(read_wav(output_directory / "question.wav")[0][1]).max() > 0.01


@pytest.mark.parametrize(("profile_name", "listener_name", "directory_name"), CACHED_BUNDLES)
def test_bundle_keeps_cache_directory_and_selects_loaders_it_was_exported_for(
    tmp_path, profile_name, listener_name, directory_name
):
    config, profile = (
        Config(models=Models(profile=profile_name, listener=listener_name)),
        load_profile(profile_name),
    )
    assert get_bundle_directory(config).name == directory_name
    entries = {
        name: ModelEntry(source, "", "int4") for name, source in get_model_sources(config).items() if source
    }
    (tmp_path / MANIFEST_FILE).write_bytes(msgspec.json.encode(Manifest(1, profile_name, "cpu", entries)))
    bundle = Bundle(tmp_path)
    assert get_listener_loader(Config(), bundle) is LISTENERS.get_loader(listener_name or profile.listener)
    assert get_responder_loader(bundle) is RESPONDERS.get_loader(profile.responder)


def test_unknown_listener_error_lists_registered_names():
    with pytest.raises(ConfigError, match="no listener `soul`; the listeners are cascade, soulx, vad"):
        get_model_sources(Config(models=Models(listener="soul")))


def test_registration_rejects_name_in_use(tmp_path):
    with pytest.raises(ConfigError, match="listener `vad` is already registered"):
        LISTENERS.register_loader("vad", ListenerLoader((), LISTENERS.get_loader("vad").load))
    with pytest.raises(ConfigError, match="profile `default` is already registered"):
        register_profile(tmp_path / "default.toml")
