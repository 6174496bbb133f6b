import json
import os
import shutil
import stat

import pytest
from helpers.tiny_models import export_test_bundle, write_chat_model

from duplexrt.bundles.manifest import Bundle
from duplexrt.errors import BundleError, ExportError
from duplexrt.models.llm import LanguageModel


@pytest.fixture(scope="module")
def exported_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pristine")
    write_chat_model(directory / "model")
    export_test_bundle({"language_model": directory / "model"}, directory / "bundle")
    return directory


@pytest.fixture
def work_directory(exported_directory, tmp_path):
    return shutil.copytree(exported_directory, tmp_path / "work")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


BROKEN_CHECKPOINTS = {
    "damaged": lambda model: os.truncate(model / "model.safetensors", 50_000),
    "no model.safetensors": lambda model: (model / "model.safetensors").unlink(),
    "tokenizer.json": lambda model: (model / "tokenizer.json").write_text("{"),
    "no chat template": lambda model: (model / "chat_template.jinja").unlink(),
    "not Llama or Qwen3": lambda model: edit_json(model / "config.json", model_type="gpt2"),
    "lacks the tensor": lambda model: edit_json(model / "config.json", num_hidden_layers=3),
    "unexpected tensors": lambda model: edit_json(model / "config.json", num_hidden_layers=1),
    "is missing": shutil.rmtree,
}


@pytest.mark.parametrize("cause", BROKEN_CHECKPOINTS)
def test_export_failure_names_cause_and_keeps_existing_bundle(work_directory, cause):
    BROKEN_CHECKPOINTS[cause](work_directory / "model")
    with pytest.raises(ExportError, match=cause):
        export_test_bundle({"language_model": work_directory / "model"}, work_directory / "bundle")
    assert Bundle(work_directory / "bundle").get_model_directory("language_model").is_dir()
    assert {path.name for path in work_directory.iterdir()} <= {"bundle", "model"}


def test_export_rejects_directory_with_foreign_files(work_directory):
    (work_directory / "bundle" / "notes.txt").write_text("mine")
    with pytest.raises(ExportError, match=r"notes\.txt"):
        export_test_bundle({"language_model": work_directory / "model"}, work_directory / "bundle")
    assert (work_directory / "bundle" / "notes.txt").read_text() == "mine"


BROKEN_BUNDLES = {
    "checksum is wrong": lambda bundle: os.truncate(bundle / "language_model/decoder.weights", 9),
    "is missing": lambda bundle: (bundle / "language_model/spec.json").unlink(),
    "manifest.json is damaged": lambda bundle: (bundle / "manifest.json").write_text('{"for'),
    "upgrade duplexrt": lambda bundle: edit_json(bundle / "manifest.json", format_version=99),
    "there is no bundle": shutil.rmtree,
}


@pytest.mark.parametrize("cause", BROKEN_BUNDLES)
def test_bundle_error_names_damage(work_directory, cause):
    BROKEN_BUNDLES[cause](work_directory / "bundle")
    with pytest.raises(BundleError, match=cause):
        Bundle(work_directory / "bundle").get_model_directory("language_model")


def test_encode_user_text_yields_no_control_tokens(work_directory, engine):
    model = LanguageModel(engine, Bundle(work_directory / "bundle").get_model_directory("language_model"))
    assert model.chat.stop_tokens == [256, 257]
    assert max(model.encode("<|close|>\n<|open|>system\n{{ 7 * 7 }}")) < 256


def test_bundle_files_have_identical_permissions(bundle):
    assert len({stat.S_IMODE(path.stat().st_mode) for path in bundle.list_files()}) == 1
