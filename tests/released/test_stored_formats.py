"""What commit 9c0b68b stored or sent must still load. tests/data/released holds that commit's own output."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import onnx
import pytest
from helpers.cli import run_cli
from stored_schema import describe_type

from duplexrt import Config, events, load_config
from duplexrt.brain.host_messages import ClientMessage, HelloMessage, HostMessage
from duplexrt.brain.ledger import Ledger
from duplexrt.bundles.manifest import Bundle
from duplexrt.engines.protocols import InputRange
from duplexrt.models import llm, mimi, minimind, piper, sense_voice, siglip, soulx, whisper
from duplexrt.models.gander import talker, thinker

RELEASED_DIRECTORY = Path(__file__).parents[1] / "data/released"
STORED_TYPES = {
    "config": Config,
    "input_range": InputRange,
    "llm": llm.LanguageModelSpec,
    "mimi": mimi.MimiSpec,
    "minimind": minimind.MiniMindSpec,
    "piper": piper.PiperSpec,
    "sense_voice": sense_voice.SenseVoiceSpec,
    "siglip": siglip.SiglipSpec,
    "soulx": soulx.SoulxSpec,
    "speakers": minimind.Speakers,
    "talker": talker.TalkerSpec,
    "thinker": thinker.ThinkerSpec,
    "whisper": whisper.WhisperSpec,
}


def read_released_json(filename):
    return json.loads((RELEASED_DIRECTORY / filename).read_text())


def assert_contains(actual, expected):
    """Assert equality, except that a dict in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_round_trips(value, struct_type):
    decoded = msgspec.json.decode(json.dumps(value), type=struct_type)
    assert_contains(json.loads(msgspec.json.encode(decoded)), value)


def test_manifest_loads_with_every_field():
    manifest = Bundle(RELEASED_DIRECTORY).manifest
    assert_contains(json.loads(msgspec.json.encode(manifest)), read_released_json("manifest.json"))


@pytest.mark.parametrize("name", read_released_json("schemas.json"))
def test_stored_type_keeps_released_fields_and_requires_no_new_one(name):
    released_fields, fields = set(read_released_json("schemas.json")[name]), describe_type(STORED_TYPES[name])
    assert released_fields <= fields.keys()
    new_fields = {
        path for path in fields.keys() - released_fields if path.rpartition(".")[0] in {"", *released_fields}
    }
    assert not [path for path in new_fields if fields[path]]


def test_default_bundle_keeps_released_file_and_input_names(bundle):
    for model_name, entry in read_released_json("manifest.json")["parts"].items():
        assert bundle.manifest.models[model_name].files.keys() == entry["files"].keys()
    for filename, released_names in read_released_json("graph_inputs.json").items():
        graph = onnx.load(bundle.directory / filename, load_external_data=False).graph
        assert set(released_names) <= {graph_input.name for graph_input in graph.input}


def test_config_loads_with_its_values():
    config = load_config(RELEASED_DIRECTORY / "config.toml")
    assert (config.devices.microphone, config.turns.patience) == ("ReSpeaker", 1.3)
    assert config.facts.splitlines()[1] == "A single ticket to the airport is $9.50."


def test_event_log_decodes_to_public_event_classes():
    event_types = {
        event_type.__struct_config__.tag: event_type for event_type in events.Event.__subclasses__()
    }
    for event in map(json.loads, (RELEASED_DIRECTORY / "events.jsonl").read_text().splitlines()):
        assert_round_trips(event, event_types[event["type"]])


@pytest.mark.parametrize(
    ("sender", "message_type"), [("hello", HelloMessage), ("device", ClientMessage), ("host", HostMessage)]
)
def test_host_messages_keep_their_tags_and_fields(sender, message_type):
    for message in read_released_json("host_messages.json")[sender]:
        assert_round_trips(message, message_type)


def test_ledger_keeps_remembered_result_and_reports_interrupted_task(tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as database:
        database.executescript((RELEASED_DIRECTORY / "ledger.sql").read_text())
    with closing(Ledger(tmp_path / "ledger.db")) as ledger:
        assert ledger.get_remembered_results() == [("Book a table for two.", "Booked for seven.")]
        assert ledger.has_unreported_crash


def test_bench_compare_shows_every_metric_of_report(tmp_path):
    shutil.copy(RELEASED_DIRECTORY / "report.json", tmp_path)
    run_cli("bench", "--compare", tmp_path, tmp_path, "-o", tmp_path)
    page = (tmp_path / "comparison.html").read_text()
    for metric in read_released_json("report.json")["scenarios"]["turns"]:
        assert metric["name"] in page
        assert metric["text"] in page
