"""Builds the kernels, compares the CUDA ones with the CPU ones, and times them beside plain CuPy."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from kernel_cases import CASES, create_harness_caller
from step_runner import skip_step

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
KERNELS_DIRECTORY = SCRIPT_DIRECTORY.parents[1] / "kernels"
TARGET_SPEEDUP = 2
TIMING_BUDGET_S = 0.2  # For each implementation of each kernel.


def build_harness(output_directory: Path) -> ctypes.CDLL:
    sources = [
        SCRIPT_DIRECTORY / "harness.cu",
        *KERNELS_DIRECTORY.glob("*.cpp"),
        *KERNELS_DIRECTORY.glob("cuda/*.cu"),
    ]
    library_path = output_directory / "harness.so"
    options = ["-arch=native", "-Xcompiler=-fPIC", "-std=c++17", "-O3", "-shared", f"-I{KERNELS_DIRECTORY}"]
    subprocess.run(["nvcc", *options, *sources, "-o", library_path], check=True)
    return ctypes.CDLL(str(library_path))


def check_kernels(library: ctypes.CDLL, cupy: Any) -> bool:
    """Print a row for each kernel, and return whether all of them match the CPU's results."""
    call_cpu, call_gpu = (
        create_harness_caller(library, on_gpu=False),
        create_harness_caller(library, on_gpu=True),
    )
    failure_count = 0
    print(f"{'kernel':<20}{'error':>9}{'CUDA, µs':>11}{'CuPy, µs':>11}{'ratio':>8}")
    for name, create_case in CASES.items():
        expected = _flatten_result(np.asarray, create_case(call_cpu, np).run_kernel())
        reference = _flatten_result(cupy.asnumpy, create_case(call_gpu, cupy).run_reference())
        case = create_case(call_gpu, cupy)
        actual = _flatten_result(cupy.asnumpy, case.run_kernel())
        error = float(np.abs(np.stack([actual, reference]) - expected).max())
        kernel_us, reference_us = (
            _measure_median_us(run, cupy) for run in (case.run_kernel, case.run_reference)
        )
        speedup, status = reference_us / kernel_us, "ok"
        if not error <= case.tolerance:  # True for NaN.
            status = "WRONG"
            failure_count += 1
        elif speedup < TARGET_SPEEDUP:
            status = f"under {TARGET_SPEEDUP}x"
        print(f"{name:<20}{error:>9.1e}{kernel_us:>11.1f}{reference_us:>11.1f}{speedup:>7.1f}x  {status}")
    return failure_count == 0


def _flatten_result(copy_to_host: Callable[[Any], Any], result: Any) -> Any:
    arrays = result if isinstance(result, tuple) else [result]
    return np.concatenate([copy_to_host(array).ravel() for array in arrays]).astype(np.float32)


def _measure_median_us(run: Callable[[], Any], cupy: Any) -> float:
    """Time from the call until the GPU is idle."""
    durations_s: list[float] = []
    end_s = time.perf_counter() + TIMING_BUDGET_S
    while (start_s := time.perf_counter()) < end_s or not durations_s:
        run()
        cupy.cuda.runtime.deviceSynchronize()
        durations_s.append(time.perf_counter() - start_s)
    return 1e6 * float(np.median(durations_s))


def main() -> int:
    try:
        import cupy

        print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "with CuPy", cupy.__version__)
    except (ImportError, RuntimeError) as error:
        skip_step(f"The kernel check needs CuPy and a GPU: {error}")
    if not shutil.which("nvcc"):
        skip_step("nvcc is not on the PATH; it is usually in /usr/local/cuda/bin")
    with tempfile.TemporaryDirectory() as directory:
        return 0 if check_kernels(build_harness(Path(directory)), cupy) else 1


if __name__ == "__main__":
    sys.exit(main())
