"""`duplexrt export`, and the export on first use. `duplexrt_export` is slow to import, so it is imported lazily."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress

from duplexrt import Config
from duplexrt.bundles.manifest import MANIFEST_FILE, Bundle, Manifest
from duplexrt.bundles.profile import get_cached_bundle_directory
from duplexrt.config import Compute
from duplexrt.engines.factory import create_engine
from duplexrt.pipelines.bundle_resolver import get_bundle_directory, get_model_sources

if TYPE_CHECKING:
    from duplexrt_export.job import Precision

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def run_export(
    config: Config, checkpoint_directory: Path | None, output_directory: Path | None, precision: "Precision"
) -> None:
    """Export the config's models. Only an explicit `output_directory` may replace a bundle of other models."""
    from duplexrt_export.checkpoints.discovery import discover_checkpoints

    sources = get_model_sources(config)
    if checkpoint_directory:
        sources = discover_checkpoints(checkpoint_directory, sources)
    bundle_directory = output_directory or get_bundle_directory(config)
    is_replacing = (bundle_directory / MANIFEST_FILE).exists()
    manifest = _export_with_progress(
        config.models.profile,
        sources,
        bundle_directory,
        config.devices.compute or "cpu",
        precision,
        keep_other_models=output_directory is None,
    )
    for name, model in manifest.models.items():
        checks = ", ".join(f"{check} {value:.3g}" for check, value in model.checks.items())
        console.print(f"{name}: {model.source} ({model.storage}; {checks})")
    if is_replacing:
        console.print(f"Replaced the earlier bundle in {bundle_directory}.")
    print(bundle_directory)


def ensure_bundle(config: Config) -> None:
    """Export the config's bundle into the cache, unless it is there or the config names a bundle."""
    if not config.models.bundle and not (bundle_directory := get_bundle_directory(config)).exists():
        create_engine(target := config.devices.compute or "cpu")  # fails early if there is no GPU
        console.print(
            f"Exporting the models to {bundle_directory}. This happens once, and takes a few minutes."
        )
        _export_with_progress(config.models.profile, get_model_sources(config), bundle_directory, target)


def ensure_voice_bundle(name: str) -> Bundle:
    """Return a cached bundle with only the TTS voice `name`, exporting it on first use."""
    if not (bundle_directory := get_cached_bundle_directory("voice", {"voice": name})).exists():
        _export_with_progress("default", {"voice": name}, bundle_directory)
    return Bundle(bundle_directory)


def _export_with_progress(
    profile: str,
    sources: dict[str, str],
    bundle_directory: Path,
    target: Compute = "cpu",
    precision: "Precision" = "int4",
    *,
    keep_other_models: bool = True,
) -> Manifest:
    from duplexrt_export.bundle import export_bundle

    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        return export_bundle(
            profile,
            sources,
            bundle_directory,
            progress,
            target=target,
            precision=precision,
            keep_other_models=keep_other_models,
        )
