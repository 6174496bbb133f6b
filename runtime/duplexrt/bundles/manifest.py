"""A bundle is the directory that export writes: one subdirectory for each model, and a manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from duplexrt.config import Compute
from duplexrt.errors import BundleError
from duplexrt.utils.disk_cache import compute_file_sha256

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
SPEC_FILE = "spec.json"
REMEDY = "run `duplexrt export` again"

Spec = TypeVar("Spec")


class ModelEntry(msgspec.Struct, frozen=True):
    source: str  # The model's name or path in the config or profile.
    revision: str
    precision: str  # The requested precision.
    exporter: str = ""  # A digest of the exporter's source code.
    storage: str = ""  # The weight format that `precision` resulted in.
    checks: dict[str, float] = {}  # Accuracy metrics against the float graph.
    files: dict[str, str] = {}  # SHA-256 digests by file name.

    @property
    def cache_key(self) -> tuple[str, ...]:
        return self.source, self.revision, self.precision, self.exporter


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    profile: str
    target: Compute
    models: dict[str, ModelEntry] = msgspec.field(name="parts")


class _ManifestHeader(msgspec.Struct):
    format_version: int


def read_spec(model_directory: Path, spec_type: type[Spec]) -> Spec:
    return msgspec.json.decode((model_directory / SPEC_FILE).read_bytes(), type=spec_type)


def write_spec(model_directory: Path, spec: msgspec.Struct) -> None:
    (model_directory / SPEC_FILE).write_bytes(msgspec.json.encode(spec))


class Bundle:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise BundleError(f"there is no bundle in {directory}; make one with `duplexrt export`")
        try:
            version = msgspec.json.decode(path.read_bytes(), type=_ManifestHeader).format_version
            if version != FORMAT_VERSION:
                raise BundleError(f"{directory} has bundle format {version}; upgrade duplexrt to read it")
            self.manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BundleError(f"{path} is damaged ({error}); {REMEDY}") from error

    def list_files(self) -> list[Path]:
        entries = self.manifest.models.items()
        model_paths = (self.directory / name / file for name, entry in entries for file in entry.files)
        return [self.directory / MANIFEST_FILE, *model_paths]

    def get_model_directory(self, model_name: str) -> Path:
        """Verify the checksum of each file of `model_name`, and return its directory."""
        if model_name not in self.manifest.models:
            raise BundleError(f"the bundle in {self.directory} has no {model_name}; {REMEDY}")
        model_directory, checksums = self.directory / model_name, self.manifest.models[model_name].files
        with ThreadPoolExecutor() as pool:
            list(pool.map(_verify_checksum, map(model_directory.joinpath, checksums), checksums.values()))
        return model_directory


def _verify_checksum(path: Path, expected_sha256: str) -> None:
    if not path.is_file():
        raise BundleError(f"{path} is missing; {REMEDY}")
    if compute_file_sha256(path) != expected_sha256:
        raise BundleError(f"{path} is damaged (its checksum is wrong); {REMEDY}")
