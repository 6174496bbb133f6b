"""Timing and memory helpers for the benchmark scripts."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from duplexrt.bundles.manifest import Bundle
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine

ENGINE = OnnxRuntimeEngine()
ROUND_COUNT = 3

Cases = Mapping[str, Callable[[], object]]


def compare_timings(title: str, cases: Cases, call_count: int = 7) -> None:
    """Print the median time of each case and its speedup over the first. Cases are interleaved in rounds."""
    times_ms: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUND_COUNT):
        for name, case in cases.items():
            time.sleep(0.3)  # lets the previous case's thread pool stop spinning
            case()
            for _ in range(call_count):
                start_s = time.perf_counter()
                case()
                times_ms[name].append(1000 * (time.perf_counter() - start_s))
    medians = {name: np.median(times) for name, times in times_ms.items()}
    print(title)
    for name, median in medians.items():
        print(f"  {name}: {median:.1f} ms, {next(iter(medians.values())) / median:.1f}x", flush=True)


def read_peak_resident_mb(pid: int) -> float:
    """Return the process's peak RSS, or 0 if it has just exited."""
    fields = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()
    return int(fields[0]) * 1024 / 1e6 if fields else 0


def export_and_measure(
    profile: str, work_directory: Path, write_checkpoint: Callable[[Path], object], *options: str
) -> Bundle:
    """Export `profile` and print the duration and peak memory. An existing bundle is reused."""
    if not (bundle_directory := work_directory / f"{profile}-bundle").exists():
        if not (checkpoint_directory := work_directory / profile).exists():
            write_checkpoint(checkpoint_directory)
        start_s = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "duplexrt_tools",
            "export",
            profile,
            "--from",
            checkpoint_directory,
            "-o",
            bundle_directory,
        ]
        with subprocess.Popen([*map(str, command), *options]) as process:
            peak_mb = 0.0
            while process.poll() is None:  # getrusage would include the parent's RSS
                peak_mb = max(peak_mb, read_peak_resident_mb(process.pid))
                time.sleep(0.2)
        print(f"Export of {profile}: {time.perf_counter() - start_s:.0f} s, peak {peak_mb / 1000:.1f} GB")
    return Bundle(bundle_directory)
