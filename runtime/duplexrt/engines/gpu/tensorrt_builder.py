"""Builds TensorRT engines on the device, with progress output, and caches them on disk."""

import hashlib
import mmap
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, TaskID, TimeElapsedColumn

from duplexrt.engines.gpu.graph import InputRanges
from duplexrt.engines.protocols import get_ranges_path, get_weights_path
from duplexrt.errors import DeviceError
from duplexrt.utils.disk_cache import compute_file_sha256, get_cache_directory

WORKSPACE_BYTES = 1 << 30  # TensorRT's default is all device memory, which a Jetson shares with its CPU.
CHECKSUM_BYTES = 32  # A cache file is a serialized engine followed by its SHA-256.

Deserializer = Callable[[memoryview], Any]


class EngineCache:
    def __init__(self, trt: Any, gpu_name: str) -> None:
        self._trt = trt
        self._platform = f"{gpu_name} {trt.__version__}"
        errors = self._errors = deque[str](maxlen=3)

        class ErrorLogger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)

        self.logger = ErrorLogger()

    def require_success(self, is_success: bool, action: str) -> None:
        """TensorRT signals a failure by its return value, and gives the reason only to its logger."""
        if not is_success:
            raise DeviceError(f"TensorRT could not {action}: {' '.join(self._errors)}")

    def load(self, path: Path, ranges: InputRanges, deserialize: Deserializer) -> Any:
        """Return the engine for the graph at `path`, building it if it is missing, damaged or rejected."""
        digests = map(compute_file_sha256, [path, get_weights_path(path), get_ranges_path(path)])
        cache_key = hashlib.sha256(" ".join([self._platform, *digests]).encode()).hexdigest()
        plan_path = (
            get_cache_directory() / "engines" / f"{path.parent.name}-{path.stem}-{cache_key[:16]}.plan"
        )
        if (engine := _read_plan(plan_path, deserialize)) is not None:
            return engine
        self._errors.clear()
        # The builder's weights and the serialized engine are freed before the engine is loaded.
        _write_plan(plan_path, self._build_plan(path, ranges, is_stale=plan_path.exists()))
        engine = _read_plan(plan_path, deserialize)
        self.require_success(engine is not None, f"load {plan_path}")
        return engine

    def create_builder_config(self, builder: Any, ranges: InputRanges) -> Any:
        config = builder.create_builder_config()
        config.set_memory_pool_limit(self._trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
        profile = builder.create_optimization_profile()
        for name, input_range in ranges.items():
            profile.set_shape(name, input_range.min_shape, input_range.opt_shape, input_range.max_shape)
        config.add_optimization_profile(profile)
        return config

    def _build_plan(self, path: Path, ranges: InputRanges, is_stale: bool) -> memoryview:
        trt, console = self._trt, Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        action = "Rebuilding the stale" if is_stale else "Building the"
        console.print(
            f"{action} TensorRT engine for {path.parent.name}/{path.stem}. This can take minutes, once."
        )
        builder = trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse_from_file(str(path)):
            self._errors.extend(str(parser.get_error(index)) for index in range(parser.num_errors))
            self.require_success(False, f"read {path}")
        config = self.create_builder_config(builder, ranges)
        columns = *Progress.get_default_columns()[:2], TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            config.progress_monitor = _create_progress_monitor(trt, progress)
            plan = builder.build_serialized_network(network, config)
        self.require_success(plan is not None, f"build {path}")
        return memoryview(plan)


def _create_progress_monitor(trt: Any, progress: Progress) -> Any:
    tasks: dict[str, TaskID] = {}

    class ProgressMonitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, parent: str | None, step_count: int) -> None:
            tasks[name] = progress.add_task(name, total=step_count)

        def step_complete(self, name: str, step: int) -> bool:
            progress.update(tasks[name], completed=step + 1)
            return True

        def phase_finish(self, name: str) -> None:
            progress.remove_task(tasks.pop(name))

    return ProgressMonitor()


def _read_plan(plan_path: Path, deserialize: Deserializer) -> Any:
    """Return the engine, or None if the file is missing or damaged. The file is mapped, never copied."""
    if not plan_path.exists() or plan_path.stat().st_size <= CHECKSUM_BYTES:
        return None
    with plan_path.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    plan, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
    return deserialize(plan) if hashlib.sha256(plan).digest() == checksum else None


def _write_plan(plan_path: Path, plan: memoryview) -> None:
    plan_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=plan_path.parent) as directory:
        temporary_path = Path(directory) / plan_path.name
        with temporary_path.open("wb") as file:
            file.write(plan)
            file.write(hashlib.sha256(plan).digest())
        temporary_path.replace(plan_path)
