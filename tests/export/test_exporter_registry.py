"""Exporters that another distribution registers through an entry point."""

import json
import sys

import pytest
from rich.progress import Progress

from duplexrt.bundles.manifest import Bundle
from duplexrt.errors import ExportError
from duplexrt_export.bundle import export_bundle
from duplexrt_export.checkpoints.discovery import discover_checkpoints

PLUGIN_SOURCE = """
from duplexrt_export.job import Exporter, ExportResult

def export_gain(job):
    (job.output_directory / "gain.txt").write_text((job.source_path / "gain.txt").read_text())
    return ExportResult("float", {"error": 0.0})

GAIN = Exporter(export_gain, file_patterns=("gain.txt",), model_types=("gain",))
"""
ENTRY_POINTS = """
[duplexrt.exporters]
gain = gain_plugin:GAIN
missing_module = absent_plugin:EXPORTER
wrong_type = gain_plugin:export_gain
"""


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """Install the plugin, and return the directory of a checkpoint that it can export."""
    (metadata := tmp_path / "site/gain_plugin-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: gain-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site/gain_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    (directory := tmp_path / "checkpoints/gain").mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps({"model_type": "gain"}))
    (directory / "gain.txt").write_text("0.5")
    yield directory
    sys.modules.pop("gain_plugin", None)


def test_plugin_checkpoint_is_discovered_and_exported(checkpoint, tmp_path):
    sources = discover_checkpoints(checkpoint.parent, {"gain": "owner/gain"})
    assert sources == {"gain": str(checkpoint)}
    manifest = export_bundle("default", sources, tmp_path / "bundle", Progress(disable=True))
    assert manifest.models["gain"].checks == {"error": 0.0}
    assert (Bundle(tmp_path / "bundle").get_model_directory("gain") / "gain.txt").read_text() == "0.5"


@pytest.mark.parametrize(
    ("model_name", "message"),
    [("missing_module", "cannot load the exporter absent_plugin"), ("wrong_type", "export_gain is not a")],
)
def test_export_bundle_error_names_invalid_entry_point(checkpoint, tmp_path, model_name, message):
    with pytest.raises(ExportError, match=message):
        export_bundle("default", {model_name: str(checkpoint)}, tmp_path / "bundle", Progress(disable=True))
