"""Finds checkpoints in the directory that `duplexrt export --from` names."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from duplexrt.errors import ExportError
from duplexrt_export.checkpoints.reader import CheckpointConfig
from duplexrt_export.job import Exporter
from duplexrt_export.registry import BUILTIN_EXPORTERS, load_exporters

MAX_SEARCH_DEPTH = 2


def discover_checkpoints(directory: Path, sources: dict[str, str]) -> dict[str, str]:
    """Return `sources`, with each source replaced by a matching checkpoint in `directory` if there is one."""
    if not directory.is_dir():
        raise ExportError(f"there is no directory {directory}")
    exporters = BUILTIN_EXPORTERS | load_exporters(sources)
    discovered: dict[str, str] = {}
    for model_name, path in _find_models(directory.resolve(), exporters, MAX_SEARCH_DEPTH):
        if model_name == "audio_encoder" and model_name not in sources:
            model_name = "recogniser"  # SenseVoice serves as either.
        if model_name not in sources:
            continue
        # Among several candidates, prefer the one whose name matches the configured source.
        if model_name not in discovered or path.name == Path(sources[model_name]).name:
            discovered[model_name] = str(path)
    if not discovered:
        raise ExportError(f"{directory} contains no checkpoint for this profile's {', '.join(sources)}")
    return sources | discovered


def _find_models(
    directory: Path, exporters: Mapping[str, Exporter], depth: int
) -> Iterator[tuple[str, Path]]:
    """Yield the model name and path of each checkpoint in `directory` or up to `depth` levels below it."""
    if (directory / "SoulX-Duplug").is_dir() and (directory / "config.yaml").is_file():
        yield "turn_state", directory
        return  # The Qwen3 and Whisper directories inside this release are not standalone models.
    if (directory / "release_manifest.json").is_file():
        yield from (("thinker", directory), ("talker", directory))
        return
    config_path = directory / "config.json"
    if (directory / "am.mvn").is_file():
        yield "audio_encoder", directory
    elif config_path.is_file() and (model_type := CheckpointConfig(config_path).get("model_type")):
        model_names = [name for name, exporter in exporters.items() if model_type in exporter.model_types]
        yield from ((name, directory) for name in model_names or ["language_model"])
    for model_name, exporter in exporters.items():
        if exporter.single_file_pattern:
            for path in sorted(directory.glob(exporter.single_file_pattern)):
                # A Piper voice is recognized by the config file beside its graph.
                yield model_name, path.with_suffix("") if path.name.endswith(".onnx.json") else path
    if depth:
        for subdirectory in sorted(filter(Path.is_dir, directory.glob("[!.]*"))):
            yield from _find_models(subdirectory, exporters, depth - 1)
