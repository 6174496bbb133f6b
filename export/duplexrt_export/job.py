"""The interface between the bundle writer and the exporter of each model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from rich.progress import Progress

from duplexrt.engines.protocols import Engine
from duplexrt.errors import DuplexError, ExportError
from duplexrt_export.graph.ops import Target

Precision = Literal["int4", "int8", "float"]

CHECKPOINT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.j*",
    "model*.safetensors",
)


@dataclass(frozen=True)
class ExportJob:
    source_path: Path
    output_directory: Path  # Empty at first. Models that were exported earlier are its siblings.
    scratch_directory: Path
    precision: Precision
    target: Target
    engine: Engine
    progress: Progress
    sources: Mapping[str, str]  # The source of every model in the bundle, by model name.

    def promote_int4_to_int8(self) -> "ExportJob":
        return replace(self, precision="int8") if self.precision == "int4" else self


@dataclass(frozen=True)
class ExportResult:
    weight_format: str
    checks: dict[str, float] = field(default_factory=dict)  # Validation metrics, stored in the manifest.


@dataclass(frozen=True)
class Exporter:
    """Describes how one model of a bundle is located and exported.

    Attributes:
        export: Writes the model's files to `job.output_directory`.
        file_patterns: Globs for the files that are downloaded, or hashed in a local directory.
        single_file_pattern: If set, the source is one file, and `--from` finds it with this glob.
        model_types: The values of `model_type` in config.json by which `--from` recognizes a checkpoint.
        is_quantized: False if the output does not depend on `job.precision`.
        check_sources: Raises ExportError for an invalid setting. It runs before any download.
    """

    export: Callable[[ExportJob], ExportResult]
    file_patterns: tuple[str, ...] = CHECKPOINT_FILES
    single_file_pattern: str = ""
    model_types: tuple[str, ...] = ()
    is_quantized: bool = True
    check_sources: Callable[[Mapping[str, str]], object] | None = None


@contextmanager
def wrap_export_error(message: str) -> Iterator[None]:
    """Convert library errors to ExportError. ONNX Runtime and tokenizers have no base class but Exception."""
    try:
        yield
    except (OSError, MemoryError, DuplexError):
        raise
    except Exception as error:
        raise ExportError(f"{message}: {' '.join(str(error).split())[:200]}") from error


def import_extra(module_name: str, path: Path) -> Any:
    """Import a module of the `checkpoints` extra, which is required to read `path`."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise ExportError(
            f"reading {path} needs the `checkpoints` extra: run `tools/install.sh mic,checkpoints` ({error})"
        ) from error
