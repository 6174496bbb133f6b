"""`duplexrt export` replaces a bundle of other models only when `-o` names it."""

import shutil

import pytest

from duplexrt import Config
from duplexrt.bundles.manifest import MANIFEST_FILE, Bundle
from duplexrt.config import Models
from duplexrt.errors import ExportError
from duplexrt.pipelines.bundle_resolver import get_bundle_directory
from duplexrt_export.job import Exporter, ExportResult
from duplexrt_export.registry import BUILTIN_EXPORTERS
from duplexrt_tools.commands import export


def copy_weights(job):
    shutil.copy(job.source_path, job.output_directory / "weights")
    return ExportResult("float", {})


def read_weights(bundle_directory):
    return (Bundle(bundle_directory).get_model_directory("turn") / "weights").read_text()


@pytest.fixture(autouse=True)
def cached_directory(tmp_path, monkeypatch):
    """Reduce the profile to one fake model, with checkpoints `stock` and `tuned`. Return its cached bundle's path."""
    for name in "stock", "tuned":
        (tmp_path / name).mkdir()
        (tmp_path / name / "turn.onnx").write_text(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(BUILTIN_EXPORTERS, "turn", Exporter(copy_weights, single_file_pattern="turn.onnx"))
    monkeypatch.setattr(export, "get_model_sources", lambda _: {"turn": str(tmp_path / "stock/turn.onnx")})
    return get_bundle_directory(Config())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((None, "int4"), ("tuned", "int4")),
        ((None, "int4"), (None, "int8")),
        (("tuned", "int4"), (None, "int4")),
        ((None, "float"), (None, "int4")),
    ],
)
def test_export_of_other_models_replaces_cached_bundle_only_with_output(
    tmp_path, cached_directory, first, second
):
    def run_export(checkpoint_name, precision, output_directory=None):
        export.run_export(
            Config(), checkpoint_name and tmp_path / checkpoint_name, output_directory, precision
        )

    run_export(*first)
    manifest = Bundle(cached_directory).manifest
    with pytest.raises(ExportError, match=f"-o {cached_directory}"):
        run_export(*second)
    assert Bundle(cached_directory).manifest == manifest
    assert read_weights(cached_directory) == (first[0] or "stock")
    run_export(*second, cached_directory)
    assert read_weights(cached_directory) == (second[0] or "stock")
    assert Bundle(cached_directory).manifest.models["turn"].precision == second[1]


def test_export_keeps_the_configs_bundle_of_other_models(tmp_path):
    export.run_export(Config(), tmp_path / "tuned", tmp_path / "bundle", "int4")
    with pytest.raises(ExportError, match="would replace the turn"):
        export.run_export(Config(models=Models(bundle=str(tmp_path / "bundle"))), None, None, "int4")
    assert read_weights(tmp_path / "bundle") == "tuned"


def test_first_use_keeps_a_bundle_that_a_concurrent_export_wrote(tmp_path, cached_directory, monkeypatch):
    # create_engine runs between ensure_bundle's existence check and its export.
    monkeypatch.setattr(
        export, "create_engine", lambda _: export.run_export(Config(), tmp_path / "tuned", None, "int4")
    )
    with pytest.raises(ExportError, match="would replace the turn"):
        export.ensure_bundle(Config())
    assert read_weights(cached_directory) == "tuned"


@pytest.mark.parametrize("damaged_file", [MANIFEST_FILE, "turn/weights"])
def test_export_of_the_same_models_repairs_the_cached_bundle_and_says_so(
    cached_directory, capsys, damaged_file
):
    export.ensure_bundle(Config())
    (cached_directory / damaged_file).write_text("damaged")
    export.run_export(Config(), None, None, "int4")
    assert read_weights(cached_directory) == "stock"
    assert "Replaced the earlier bundle" in capsys.readouterr().err
