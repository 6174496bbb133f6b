"""Exports a profile's models into a bundle."""

import errno
import hashlib
import inspect
import os
import shutil
from pathlib import Path

import msgspec
from rich.progress import Progress

from duplexrt.bundles.manifest import FORMAT_VERSION, MANIFEST_FILE, Bundle, Manifest, ModelEntry
from duplexrt.bundles.profile import load_profile
from duplexrt.config import Compute
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine
from duplexrt.errors import BundleError, ExportError
from duplexrt.utils.disk_cache import compute_file_sha256, get_cache_directory
from duplexrt_export.atomic_directory import replace_directory_atomically
from duplexrt_export.checkpoints.download import download_model, get_pinned_revision
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.graph.cuda_ops import CudaOps, HybridOps
from duplexrt_export.graph.gpu_ops import TensorRtOps
from duplexrt_export.graph.ops import Target
from duplexrt_export.job import Exporter, ExportJob, Precision, wrap_export_error
from duplexrt_export.registry import load_exporters

TARGETS: dict[str, Target] = {"cpu": CpuOps, "cuda": CudaOps, "tensorrt": TensorRtOps, "hybrid": HybridOps}


def export_bundle(
    profile_name: str,
    sources: dict[str, str],
    destination: Path,
    progress: Progress,
    *,
    target: Compute = "cpu",
    precision: Precision = "int4",
    keep_other_models: bool = False,
) -> Manifest:
    """Export `sources`, which maps model names to sources. Identical models in cached bundles are reused.

    With `keep_other_models`, raises ExportError if `destination` has a model of another source, precision or target.
    """
    profile = load_profile(profile_name)
    exporters = load_exporters([name for name, source in sources.items() if source])
    for exporter in exporters.values():
        if exporter.check_sources:
            exporter.check_sources(sources)
    engine = OnnxRuntimeEngine()
    entries = {
        name: ModelEntry(
            sources[name],
            get_pinned_revision(name, sources[name], profile),
            precision if exporter.is_quantized else "float",
            _hash_exporter_source(exporter),
        )
        for name, exporter in exporters.items()
    }
    is_cache_entry = destination.parent == get_cache_directory() / "bundles"
    try:
        with replace_directory_atomically(destination, is_cache_entry=is_cache_entry) as (staging, scratch):
            if keep_other_models:  # Checked under the lock, since a concurrent export may just have finished.
                _require_same_models(destination, entries, target)
            # All downloads precede the first export, so that an invalid source fails early.
            downloads = {}
            for name, entry in entries.items():
                if cached_entry := _reuse_cached_model(name, entry, target, staging / name):
                    entries[name] = cached_entry
                else:
                    downloads[name] = download_model(name, sources[name], profile, progress)
            for name, source in downloads.items():
                (directory := staging / name).mkdir()
                model_target = TARGETS["cpu" if name in profile.on_cpu else target]
                job = ExportJob(
                    source.path, directory, scratch, precision, model_target, engine, progress, sources
                )
                with wrap_export_error(f"{source.path} does not match its config"):
                    result = exporters[name].export(job)
                entries[name] = msgspec.structs.replace(
                    entries[name],
                    revision=source.revision,
                    storage=result.weight_format,
                    checks=result.checks,
                    files={path.name: compute_file_sha256(path) for path in sorted(directory.iterdir())},
                )
            manifest = Manifest(FORMAT_VERSION, profile_name.lower(), target, entries)
            (staging / MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    except OSError as error:
        reason = "the disk is full" if error.errno == errno.ENOSPC else str(error)
        raise ExportError(f"cannot write the bundle {destination}: {reason}") from error
    return manifest


def _require_same_models(destination: Path, entries: dict[str, ModelEntry], target: Compute) -> None:
    try:
        manifest = Bundle(destination).manifest
    except BundleError:
        return  # There is no bundle, or it is damaged and the export repairs it.
    for name, existing in manifest.models.items():
        entry = entries.get(name)
        if not entry or (existing.source, existing.precision, manifest.target) != (
            entry.source,
            entry.precision,
            target,
        ):
            raise ExportError(
                f"this export would replace the {name} in {destination} "
                f"({existing.source}, {existing.precision}, {manifest.target}); "
                f"pass `-o DIR` to write a separate bundle, or `-o {destination}` to replace that one"
            )


def _hash_exporter_source(exporter: Exporter) -> str:
    """Return a digest of this package and of the module that defines `exporter`, which may be a plugin."""
    paths = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".txt"))
    if module_file := getattr(inspect.getmodule(exporter.export), "__file__", None):
        paths.append(Path(module_file))
    return hashlib.sha256("".join(map(compute_file_sha256, paths)).encode()).hexdigest()[:16]


def _reuse_cached_model(name: str, requested: ModelEntry, target: str, directory: Path) -> ModelEntry | None:
    """Copy the model to `directory` from a cached bundle with the same cache key, and return its entry."""
    # Within the cache, hard links let bundles share one copy on disk.
    copy_file = os.link if directory.is_relative_to(get_cache_directory().resolve()) else shutil.copy
    for manifest_path in sorted(get_cache_directory().glob(f"bundles/[!.]*/{MANIFEST_FILE}")):
        try:
            bundle = Bundle(manifest_path.parent)
            entry = bundle.manifest.models.get(name)
            if entry and bundle.manifest.target == target and entry.cache_key == requested.cache_key:
                shutil.copytree(bundle.get_model_directory(name), directory, copy_function=copy_file)
                return entry
        except BundleError:
            continue  # A damaged model is exported again.
    return None
